"""The methods that an endpoint serves, in no particular era."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from msgspec import Raw

from gateway.catalog.listing import Skill
from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS, SEARCH_TOOLS
from gateway.metatools.batch import execute_tools
from gateway.metatools.ledger import Arguments, Ledger, ToolTerms
from gateway.metatools.long_calls import outlast
from gateway.metatools.scripts.workers import Workers
from gateway.metatools.search import search_tools
from gateway.protocol import errors
from gateway.protocol.caller import Caller, RequestContext
from gateway.protocol.codec import Json, clip
from gateway.protocol.errors import InvalidParams, Refused, RpcError, UpstreamError
from gateway.protocol.messages import list_in, tool_error
from gateway.routing.audit import new_batch_id
from gateway.routing.call import COMPLETION, PROMPT, RESOURCE, TOOL, Call, Target
from gateway.routing.description import description_of, listed_tools, listed_tools_with_apps
from gateway.routing.guards import may_need_approval, may_need_confirmation
from gateway.routing.pipeline import Pipeline
from gateway.routing.resources import not_found
from gateway.routing.runtime import Current
from gateway.routing.views import View
from gateway.telemetry.activity import Activity
from gateway.telemetry.redaction import redact
from gateway.upstreams.backend import RESUMING

T = TypeVar("T")

HANDSHAKE_PATIENCE = 3.0
# How long a client may reuse a list. Changes are also announced, and policy is checked at each call.
LIST_TTL_MS = 60_000
MAX_QUERY_BYTES = 300  # Of a weak search that the console shows.


class Router:
    """Answers a caller's request, whatever its transport and era.

    Lists and searches are answered from the caller's view. Everything that runs becomes a ``Call`` and goes
    through the pipeline: one for a direct request, and one for each item of a batch.
    """

    def __init__(self, current: Current, pipeline: Pipeline, workers: Workers, activity: Activity) -> None:
        self._workers = workers
        self._current, self._pipeline, self._activity = current, pipeline, activity
        self._methods: dict[str, Callable[[Caller, Json], Coroutine[Any, Any, Json]]] = {
            TOOL: self._call_tool,
            PROMPT: self._get_prompt,
            RESOURCE: self._read_resource,
            COMPLETION: self._complete,
            "tools/list": self._list_tools,
            "prompts/list": self._list_prompts,
            "resources/list": self._list_resources,
            "resources/templates/list": self._list_templates,
            "skills/list": self._list_skills,
            "skills/get": self._get_skill,
            "resources/directory/read": self._read_directory,
        }

    def handle(self, caller: Caller, method: str, params: Json) -> Coroutine[Any, Any, Json]:
        if (handler := self._methods.get(method)) is None:
            raise RpcError(errors.METHOD_NOT_FOUND, f"Method not found: {method[:100]}")
        return handler(caller, params)

    async def describe(self, context: RequestContext) -> Json:
        """Return the endpoint's capabilities and instructions, for a handshake."""
        return description_of(await self._current.settled_view(context, patience=HANDSHAKE_PATIENCE))

    def _call_tool(self, caller: Caller, params: Json) -> Coroutine[Any, Any, Json]:
        if type(name := params.get("name")) is not str:
            raise InvalidParams("`name` must be a string.")
        if name in (SEARCH_TOOLS, EXECUTE_TOOLS, READ_TOOLS):
            view = self._current.runtime.views.of(caller.context)
            if view.has_meta_tools and (name != READ_TOOLS or view.settings.read_tools):
                return self._call_meta_tool(view, caller, name, params)
        if caller.takes_tasks or (
            self._current.runtime.config.has_approvals and self._may_wait(caller, name)
        ):
            view = self._current.runtime.views.of(caller.context)
            return self._call_as_job(self._ledger(view, caller, name, params), params)
        return self._call_directly(caller, params)

    async def _call_as_job(self, ledger: Ledger, params: Json) -> Json:
        return await outlast(ledger, self._call_directly(ledger.caller, params))

    def _may_wait(self, caller: Caller, name: str) -> bool:
        """Whether a direct call may need approval, and its caller has the meta-tools to collect it with."""
        view = self._current.runtime.views.of(caller.context)
        tool = view.catalog.tools.get(name)  # Its upstream may still be starting.
        return view.has_meta_tools and (tool is None or may_need_approval(view.config, tool))

    async def _call_directly(self, caller: Caller, params: Json) -> Json:
        try:
            result: Json = await self._pipeline.run(Call(caller, TOOL, params, caller.report_progress))
        except (UpstreamError, Refused) as error:
            return tool_error(error.message)  # The model can act on these, and clients show it only results.
        return result

    async def _call_meta_tool(self, view: View, caller: Caller, name: str, params: Json) -> Json:
        if not params.keys().isdisjoint(RESUMING):
            raise InvalidParams("This requestState is not one that the gateway gave out for this request.")
        if name != SEARCH_TOOLS:
            return await execute_tools(
                params.get("arguments"), self._ledger(view, caller, name, params), self._workers
            )
        self._activity.searches.inc()
        while True:
            limit = caller.context.byte_limit(view.settings.max_output_bytes)
            found = await search_tools(
                params.get("arguments"), view, limit, partial(self._note_weak_search, view, caller.context)
            )
            if view.config is self._current.runtime.config:  # A reload meanwhile may have hidden some tools.
                return found
            view = self._current.runtime.views.of(caller.context)

    def _note_weak_search(self, view: View, context: RequestContext, query: str, best: str | None) -> None:
        kept = clip(redact(query), MAX_QUERY_BYTES) if view.config.telemetry.keep_queries else None
        self._activity.record_weak_search(context.identity.name, context.endpoint, kept, best)

    def _ledger(self, view: View, caller: Caller, name: str, params: Json) -> Ledger:
        via: Literal["execute_tools", "read_tools"] = "read_tools" if name == READ_TOOLS else "execute_tools"
        toolbox = PipelineToolbox(self._pipeline, caller, params.get("_meta", {}), via)
        return Ledger(caller, toolbox, view.settings, self._current.runtime.saved, self._activity)

    async def _get_prompt(self, caller: Caller, params: Json) -> Json:
        return dict(await self._pipeline.run(Call(caller, PROMPT, params, caller.report_progress)))

    async def _read_resource(self, caller: Caller, params: Json) -> Json:
        call = Call(caller, RESOURCE, params, caller.report_progress)
        try:
            return dict(await self._pipeline.run(call))
        except RpcError as error:
            # The upstream's error names its own URI. The modern era says "not found" with INVALID_PARAMS.
            missing = error.code == errors.RESOURCE_NOT_FOUND or (
                error.code == errors.INVALID_PARAMS and params.keys().isdisjoint(RESUMING)
            )
            raise not_found(params["uri"]) if missing and call.sent else error from None

    async def _complete(self, caller: Caller, params: Json) -> Json:
        try:
            return dict(await self._pipeline.run(Call(caller, COMPLETION, params, caller.report_progress)))
        except RpcError as error:
            if error.code != errors.METHOD_NOT_FOUND:
                raise
        return {"completion": {"values": []}}  # The endpoint offers completion for another upstream's sake.

    async def _get_skill(self, caller: Caller, params: Json) -> Json:
        result, target = await self._about_a_resource(caller, "skills/get", params)
        skill, resources = (
            Skill.read(target.upstream, result.get("skill", Raw())),
            target.view.catalog.resources,
        )
        if skill is None or not resources.permits_skill(skill):
            raise InvalidParams("There is no skill at this URI.", {"uri": params["uri"]})
        return {**result, "skill": resources.publish_skill(skill)}

    async def _read_directory(self, caller: Caller, params: Json) -> Json:
        result, target = await self._about_a_resource(caller, "resources/directory/read", params)
        children = [each for each in list_in(result, "resources") if type(each) is dict]
        # Children stay under the folder as the client spelt it.
        result["resources"] = [
            {**child, "uri": params["uri"] + uri.removeprefix(target.original)}
            for child in children
            if (uri := str(child.get("uri"))).startswith(target.original)
            and target.view.catalog.resources.permitted(target.upstream, uri)
        ]
        return result

    async def _about_a_resource(self, caller: Caller, method: str, params: Json) -> tuple[Json, Target]:
        call = Call(caller, method, params, caller.report_progress)
        try:
            result = await self._pipeline.run(call)
        except RpcError as error:
            if error.code not in errors.ABOUT_THE_REQUEST:
                raise
            raise InvalidParams(
                "There is nothing of that kind at this URI.", {"uri": params.get("uri")}
            ) from None
        assert call.target
        return result, call.target

    async def _list_tools(self, caller: Caller, params: Json) -> Json:
        if caller.shows_apps:  # Any upstream may have a page.
            view = await self._view_to_list(caller, params)
            return _cacheable(view, tools=listed_tools_with_apps(view, caller.version))
        exposing = [name for name, each in self._current.runtime.config.upstreams.items() if each.expose]
        view = await self._view_to_list(caller, params, exposing)
        return _cacheable(view, tools=listed_tools(view, caller.version))

    async def _list_prompts(self, caller: Caller, params: Json) -> Json:
        view = await self._view_to_list(caller, params)
        prompts = [{**prompt.definition, "name": name} for name, prompt in view.catalog.prompts.items()]
        return _cacheable(view, prompts=prompts)

    async def _list_resources(self, caller: Caller, params: Json) -> Json:
        view = await self._view_to_list(caller, params)
        return _cacheable(view, resources=view.catalog.resources.listed())

    async def _list_templates(self, caller: Caller, params: Json) -> Json:
        view = await self._view_to_list(caller, params)
        return _cacheable(view, resourceTemplates=view.catalog.resources.templates())

    async def _list_skills(self, caller: Caller, params: Json) -> Json:
        resources = (view := await self._view_to_list(caller, params)).catalog.resources
        return _cacheable(view, skills=list(map(resources.publish_skill, resources.skills)))

    async def _view_to_list(self, caller: Caller, params: Json, upstreams: list[str] | None = None) -> View:
        if params.get("cursor"):
            raise InvalidParams("This cursor is not valid: every list comes in one page.")
        return await self._current.settled_view(caller.context, upstreams)


def _cacheable(view: View, **result: object) -> Json:
    """A list that lacks an upstream which is down or still starting must not be kept."""
    return {**result, "ttlMs": 0 if view.unavailable() else LIST_TTL_MS}


@dataclass(slots=True)
class PipelineToolbox:
    """Makes the calls of a batch or script. Each is resolved afresh, so a reload applies to the next."""

    pipeline: Pipeline
    caller: Caller
    meta: Json
    via: Literal["execute_tools", "read_tools"]
    batch: str = field(default_factory=new_batch_id)

    def call(self, name: str, arguments: Arguments, on_progress: Callable[[Json], None]) -> Awaitable[Json]:
        return self.pipeline.run(self._call(name, arguments, on_progress))

    def call_builtin(
        self, name: str, arguments: Arguments, run: Callable[[Json], Awaitable[T]]
    ) -> Awaitable[T]:
        return self.pipeline.run(self._call(name, arguments, self.caller.report_progress, run))

    def audit_refusal(self) -> None:
        call = Call(self.caller, TOOL, {"name": self.via}, self.caller.report_progress, self.via)
        self.pipeline.record_refusal(call, {"via": self.via, "batch": self.batch, "reason": "invalid_batch"})

    async def look_up(self, name: str) -> ToolTerms:
        target = await self.pipeline.check(self._call(name, {}, self.caller.report_progress))
        limits = target.view.config.upstreams[target.upstream].limits
        tool, can_ask = target.tool, "elicitation" in self.caller.capabilities
        instance = target.view.instances.get(target.upstream)
        asks = (
            bool(instance and instance.not_connected)
            or bool(tool and (tool.confirm or (tool.destructive and can_ask)))
            or may_need_confirmation(target.view.config, tool)
        )
        return ToolTerms(target.label, target.upstream, limits.concurrent_calls, asks)

    def _call(
        self,
        name: str,
        arguments: Arguments,
        on_progress: Callable[[Json], None],
        builtin: Callable[[Json], Awaitable[Any]] | None = None,
    ) -> Call:
        fill, known = (arguments, {}) if callable(arguments) else (None, arguments)
        params = {"name": name, "arguments": known, "_meta": self.meta}
        return Call(
            self.caller,
            TOOL,
            params,
            on_progress,
            self.via,
            fill,
            builtin,
            {"via": self.via, "batch": self.batch},
        )
