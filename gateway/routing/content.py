"""Prompts, resources and their completion: finding the upstream, and calling it under its own names."""

from gateway.catalog.listing import Item
from gateway.protocol import errors
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams, RpcError
from gateway.protocol.messages import object_in
from gateway.routing.calls import CallPath
from gateway.routing.links import not_found
from gateway.routing.views import View, Views
from gateway.upstreams.backend import RESUMING, Request

_GET, _READ, _COMPLETE = "prompts/get", "resources/read", "completion/complete"


def name_in(params: Json) -> str:
    if type(name := params.get("name")) is not str:
        raise InvalidParams("`name` must be a string.")
    return name


class Content:
    def __init__(self, views: Views, path: CallPath) -> None:
        self._views, self._path = views, path

    async def get_prompt(self, caller: Caller, params: Json) -> Json:
        view, prompt = await self._prompt(caller, _GET, name := name_in(params))
        request = Request(_GET, {**params, "name": prompt.original}, caller, caller.report_progress)
        return await self._path.send(view, prompt.upstream, name, request)

    async def read_resource(self, caller: Caller, params: Json) -> Json:
        view, upstream, original = await self._resource(caller, _READ, params.get("uri"))
        request = Request(_READ, {**params, "uri": original}, caller, caller.report_progress)
        # A URI's path and query are its arguments, which no log may show.
        label = view.catalog.resources.label(upstream, original)
        try:
            return await self._path.send(view, upstream, label, request)
        except RpcError as error:
            missing = error.code == errors.RESOURCE_NOT_FOUND or (
                error.code == errors.INVALID_PARAMS and params.keys().isdisjoint(RESUMING)
            )
            raise not_found(params["uri"]) if missing else error from None

    async def complete(self, caller: Caller, params: Json) -> Json:
        reference = object_in(params, "ref")
        if reference.get("type") == "ref/prompt":
            view, prompt = await self._prompt(caller, _COMPLETE, name_in(reference))
            upstream, reference = prompt.upstream, {**reference, "name": prompt.original}
        else:
            view, upstream, uri = await self._resource(caller, _COMPLETE, reference.get("uri"))
            reference = {**reference, "uri": uri}
        request = Request(_COMPLETE, {**params, "ref": reference}, caller, caller.report_progress)
        try:
            return await self._path.send(view, upstream, "completion", request)
        except RpcError as error:
            if error.code != errors.METHOD_NOT_FOUND:
                raise
        return {"completion": {"values": []}}  # Another upstream is why completion was advertised.

    async def _prompt(self, caller: Caller, method: str, name: str) -> tuple[View, Item]:
        if name not in (view := self._views.of(caller.context)).catalog.prompts:
            view = await self._views.settled(caller.context)
        if name not in view.catalog.prompts:
            self._path.record(caller, "", method, name, "refused")
            raise InvalidParams(f"Prompt [{name[:200]}] was not found.")
        return view, view.catalog.prompts[name]

    async def _resource(self, caller: Caller, method: str, uri: object) -> tuple[View, str, str]:
        view = await self._views.settled(caller.context)
        try:
            return view, *await self._path.links.locate(view, caller.context, uri)
        except RpcError:
            self._path.record(caller, "", method, "resource", "refused")
            raise
