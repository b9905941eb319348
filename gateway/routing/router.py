"""The methods that an endpoint serves, in no particular era."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from gateway.catalog.listing import Item
from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS, SEARCH_TOOLS
from gateway.config import Config
from gateway.metatools.batch import BatchRun
from gateway.metatools.definitions import instructions
from gateway.metatools.saved import SavedResults
from gateway.metatools.search import search_tools
from gateway.protocol import errors
from gateway.protocol.caller import ANYONE, Caller, Scope
from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams, RpcError
from gateway.protocol.messages import APPS_EXTENSION, object_in
from gateway.routing.calls import CallPath
from gateway.routing.links import not_found
from gateway.routing.listening import Listener, subscribable
from gateway.routing.tools import BatchTools, call_directly, listed_tools
from gateway.routing.views import View, Views
from gateway.store import Quota, Store
from gateway.tasks import Tasks
from gateway.telemetry.activity import Activity
from gateway.upstreams.calling import RESUMING, Request
from gateway.upstreams.pool import Pool
from gateway.upstreams.source import Source

if TYPE_CHECKING:
    from gateway.telemetry.traces import Tracer

HANDSHAKE_PATIENCE = 3.0
# The index waits this long after a change, so that it takes no time from the first calls, nor is built
# once for each of many upstreams.
WARM_UP_DELAY = 0.5


class Router:
    def __init__(self, pool: Pool, store: Store, activity: Activity, tracer: "Tracer | None") -> None:
        self.pool, self.views, self.activity = pool, Views(pool), activity
        self._store, self._path = store, CallPath(self.views, store, activity, tracer)
        self._listeners: set[Listener] = set()
        self._tasks = Tasks()
        self._stale_indexes = asyncio.Event()
        pool.on_change = self._source_changed
        self._methods = {
            "tools/call": self._call_tool,
            "tools/list": self._list_tools,
            "prompts/list": self._list_prompts,
            "prompts/get": self._get_prompt,
            "resources/list": self._list_resources,
            "resources/templates/list": self._list_templates,
            "resources/read": self._read_resource,
            "completion/complete": self._complete,
        }

    def configure(self, config: Config) -> None:
        self.config, saved = config, config.saved_results
        self._saved = SavedResults(
            self._store, Quota(saved.ttl, saved.max_caller_bytes, saved.max_total_bytes)
        )
        self.views.configure(config)
        self._stale_indexes.set()
        for listener in self._listeners:
            self._refresh(listener)

    async def handle(self, caller: Caller, method: str, params: Json) -> Json:
        if (handler := self._methods.get(method)) is None:
            raise RpcError(errors.METHOD_NOT_FOUND, f"Method not found: {method[:100]}")
        return await handler(self.views.of(caller.scope), caller, params)

    async def describe(self, scope: Scope) -> Json:
        """The capabilities and instructions. An upstream that has not yet listed may have anything."""
        view = self.views.of(scope)
        await view.settle(patience=HANDSHAKE_PATIENCE)
        listings = [view.sources[name].listing if name in view.sources else None for name in view.upstreams]
        offered = [listing.offer.capabilities if listing else _ANYTHING for listing in listings]
        capabilities: Json = {"tools": {"listChanged": True}}
        for name, feature in _CARRIED.items():
            if any(each.get(name) is not None for each in offered):
                capabilities[name] = dict(feature)
        if any(object_in(each, "resources").get("subscribe") for each in offered):
            capabilities["resources"]["subscribe"] = True
        if any(tool.app_uri for tool in view.catalog.exposed):
            capabilities["extensions"] = APPS_EXTENSION
        texts = [instructions(view.searched)] if view.has_meta_tools else []
        texts += [listing.instructions for listing in listings if listing and listing.instructions]
        return {"capabilities": capabilities, **({"instructions": "\n\n".join(texts)} if texts else {})}

    async def _call_tool(self, view: View, caller: Caller, params: Json) -> Json:
        name = _text(params, "name")
        is_batch = name == EXECUTE_TOOLS or (name == READ_TOOLS and view.settings.read_tools)
        if not (view.has_meta_tools and (is_batch or name == SEARCH_TOOLS)):
            return await call_directly(self._path, view, caller, name, params)
        if not params.keys().isdisjoint(RESUMING):
            raise InvalidParams("This requestState is not one that the gateway gave out for this request.")
        if is_batch:
            tools = BatchTools(self._path, self.views, caller, params.get("_meta", {}), name == READ_TOOLS)
            return await BatchRun(caller, tools, view.settings, self._saved, self.activity).run(
                params.get("arguments")
            )
        self.activity.searches.inc()
        return await search_tools(
            params.get("arguments"), view, caller.scope.byte_limit(view.settings.max_output_bytes)
        )

    async def _list_tools(self, view: View, caller: Caller, params: Json) -> Json:
        await _first_page(
            view, params, [name for name in view.upstreams if view.config.upstreams[name].expose]
        )
        return {"tools": listed_tools(view, caller.version)}

    async def _list_prompts(self, view: View, caller: Caller, params: Json) -> Json:
        await _first_page(view, params)
        return {
            "prompts": [{**prompt.definition, "name": name} for name, prompt in view.catalog.prompts.items()]
        }

    async def _list_resources(self, view: View, caller: Caller, params: Json) -> Json:
        await _first_page(view, params)
        return {"resources": view.catalog.resources.listed()}

    async def _list_templates(self, view: View, caller: Caller, params: Json) -> Json:
        await _first_page(view, params)
        return {"resourceTemplates": view.catalog.resources.templates()}

    async def _get_prompt(self, view: View, caller: Caller, params: Json) -> Json:
        prompt = await _prompt(view, name := _text(params, "name"))
        request = Request("prompts/get", {**params, "name": prompt.original}, caller, caller.report_progress)
        return await self._path.send(view, prompt.upstream, name, request)

    async def _read_resource(self, view: View, caller: Caller, params: Json) -> Json:
        upstream, original = await self._path.links.locate(view, caller.scope, uri := _text(params, "uri"))
        request = Request("resources/read", {**params, "uri": original}, caller, caller.report_progress)
        try:
            # A URI's path and query are its arguments, which no log may show.
            return await self._path.send(
                view, upstream, view.catalog.resources.label(upstream, original), request
            )
        except RpcError as error:
            missing = error.code == errors.RESOURCE_NOT_FOUND or (
                error.code == errors.INVALID_PARAMS and params.keys().isdisjoint(RESUMING)
            )
            raise not_found(uri) if missing else error from None

    async def _complete(self, view: View, caller: Caller, params: Json) -> Json:
        reference = object_in(params, "ref")
        if reference.get("type") == "ref/prompt":
            prompt = await _prompt(view, _text(reference, "name"))
            upstream, reference = prompt.upstream, {**reference, "name": prompt.original}
        else:
            upstream, uri = await self._path.links.locate(view, caller.scope, reference.get("uri"))
            reference = {**reference, "uri": uri}
        request = Request("completion/complete", {**params, "ref": reference}, caller, caller.report_progress)
        try:
            return await self._path.send(view, upstream, "completion", request)
        except RpcError as error:
            if error.code != errors.METHOD_NOT_FOUND:
                raise
        return {"completion": {"values": []}}  # Another upstream is why completion was advertised.

    async def check_subscription(self, scope: Scope, uri: object) -> None:
        await subscribable(self.views.of(scope), self._path.links, scope, uri)

    @contextmanager
    def listen(
        self, caller: Caller, kinds: Collection[str], notify: Callable[[str, Json], None]
    ) -> Iterator[Listener]:
        listener = Listener(self.views, self._path.links, caller, kinds, notify)
        self._listeners.add(listener)
        try:
            yield listener
        finally:
            self._listeners.remove(listener)
            listener.close()

    def _source_changed(self, source: Source) -> None:
        self.views.changed(source)
        if not source.closed:
            self._stale_indexes.set()
            for listener in [each for each in self._listeners if each.follows(source)]:
                self._refresh(listener)

    def _refresh(self, listener: Listener) -> None:
        with suppress(RpcError):  # Its endpoint is gone, and its stream is about to end.
            listener.announce_changes()
            if listener.has_subscriptions:
                self._tasks.spawn(listener.subscribe())

    async def keep_indexes_warm(self) -> None:
        """Build the search indexes before the first search needs them, and again after each change."""
        while await self._stale_indexes.wait():
            await asyncio.sleep(WARM_UP_DELAY)
            self._stale_indexes.clear()
            for name, endpoint in self.config.endpoints.items():
                if not any(self.config.upstreams[each].blanks for each in self.config.upstreams_of(endpoint)):
                    with suppress(RpcError):
                        await self.views.of(Scope(ANYONE, name, {})).warm_up()

    async def close(self) -> None:
        await self._tasks.cancel()


_CARRIED: dict[str, Json] = {
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True},
    "logging": {},
    "completions": {},
}
_ANYTHING: Json = {**_CARRIED, "resources": {"subscribe": True}}


def _text(params: Json, key: str) -> str:
    if type(value := params.get(key)) is not str:
        raise InvalidParams(f"`{key}` must be a string.")
    return value


async def _first_page(view: View, params: Json, upstreams: list[str] | None = None) -> None:
    if params.get("cursor"):
        raise InvalidParams("This cursor is not valid: every list comes in one page.")
    await view.settle(upstreams)


async def _prompt(view: View, name: str) -> Item:
    if name not in view.catalog.prompts:
        await view.settle()
    if name not in view.catalog.prompts:
        raise InvalidParams(f"Prompt [{name[:200]}] was not found.")
    return view.catalog.prompts[name]
