"""``tools/list`` and ``tools/call``: exposed tools directly, and all others through the meta-tools."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS, SEARCH_TOOLS
from gateway.catalog.tools import Tool
from gateway.metatools.arguments import checked
from gateway.metatools.definitions import meta_tools
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams, Refused, RpcError, Unavailable, UpstreamError
from gateway.protocol.headers import check_param_headers
from gateway.protocol.messages import object_in, tool_error
from gateway.protocol.revisions import adapt_tool
from gateway.routing.calls import CallPath
from gateway.routing.views import View
from gateway.search import nearest_names
from gateway.telemetry.activity import Outcome
from gateway.upstreams.backend import Request

# How long after an upstream began to start a call to it still waits: a first download takes a while.
CALL_PATIENCE = 30.0


def listed_tools(view: View, version: str) -> list[Json]:
    tools = [adapt_tool(_with_app(view, tool), version) for tool in view.catalog.exposed]
    return (
        tools + meta_tools(view.searched, view.settings, view.endpoint.read_only)
        if view.has_meta_tools
        else tools
    )


def _with_app(view: View, tool: Tool) -> Json:
    if (
        not tool.app_uri
        or (uri := view.catalog.resources.publish(tool.upstream, tool.app_uri)) == tool.app_uri
    ):
        return tool.definition
    meta = object_in(tool.definition, "_meta")
    meta["ui"]["resourceUri"] = uri
    return {
        **tool.definition,
        "_meta": {key: uri if each == tool.app_uri else each for key, each in meta.items()},
    }


async def _view_with(path: CallPath, view: View, caller: Caller, name: str) -> View:
    """The slow look-up, for a name that is not in the catalog: its upstream may be starting, or down."""
    prefixes = {each: view.config.prefix_of(each) for each in view.upstreams}
    likely = [each for each, prefix in prefixes.items() if prefix and name.startswith(f"{prefix}__")]
    likely = likely or [each for each, prefix in prefixes.items() if not prefix]
    view = await path.views.settled(caller.context, likely, CALL_PATIENCE)
    _held = view.catalog  # If nothing changed it is found again, with its index, instead of being rebuilt.
    view.forget_catalog()
    if name in view.catalog.tools:
        return view
    if name in view.catalog.duplicates:
        path.record(caller, "", "tools/call", name, "refused")
        raise InvalidParams(f"Duplicate tool name [{name}].")
    down = view.unavailable()
    for each in likely:
        never_listed = each not in view.instances or not view.instances[each].listing
        if never_listed and each in down:
            path.record(caller, each, "tools/call", name, "unavailable")
            raise Unavailable(f"Tool [{name}] is not available. {down[each]}")
    return view


async def call_directly(path: CallPath, view: View, caller: Caller, name: str, params: Json) -> Json:
    try:
        if name not in view.catalog.tools:
            view = await _view_with(path, view, caller, name)
        tool = view.catalog.tools.get(name)
        if tool is None or not tool.exposed:
            path.record(caller, "", "tools/call", name, "refused")
            hint = (
                f" Find tools with {SEARCH_TOOLS}, and run them with {EXECUTE_TOOLS}." * view.has_meta_tools
            )
            raise InvalidParams(f"Tool [{name[:200]}] was not found.{hint}")
        if tool.marks and caller.modern and caller.context.headers is not None:
            check_param_headers(caller.context.headers, tool.marks, params.get("arguments"))
        request = Request(
            "tools/call", {**params, "name": tool.original}, caller, caller.report_progress, tool.marks
        )
        return await path.call_tool(view, tool, request)
    except (UpstreamError, Refused) as error:
        return tool_error(error.message)  # The model can act on these, and clients show it only results.


@dataclass(slots=True)
class BatchTools:
    """What a batch is handed. Each call looks its view up afresh, so a reload applies to the next one."""

    path: CallPath
    caller: Caller
    meta: Json
    read_only: bool

    async def resolve(self, name: str) -> Tool:
        view = self.path.views.of(self.caller.context)
        if name not in view.catalog.tools:
            view = await _view_with(self.path, view, self.caller, name)
        tool = view.catalog.tools.get(name)
        try:
            if tool is None or not (tool.searchable or tool.exposed):
                nearest = nearest_names(name, [each.name for each in view.catalog.searchable])
                hint = f" Did you mean: {', '.join(nearest)}?" if nearest else ""
                raise Refused(f"Tool [{name}] was not found in the catalog.{hint}")
            if tool.exposed:
                raise Refused(f"Tool [{name}] is listed on its own, not in the catalog: call it directly.")
            if self.read_only and not tool.read_only:
                raise Refused(
                    f"Tool [{name}] is not read-only, so {READ_TOOLS} does not run it; {EXECUTE_TOOLS} does."
                )
        except RpcError:
            self.record(tool.upstream if tool else "", name, "refused")
            raise
        return tool

    async def call(self, tool: Tool, arguments: Json, on_progress: Callable[[Json], None]) -> Json:
        view = self.path.views.of(self.caller.context)
        if view.catalog.tools.get(tool.name) is not tool:  # It changed while its arguments were worked out.
            return await self.call(await self.resolve(tool.name), arguments, on_progress)
        try:
            arguments = checked(tool, arguments)
        except Refused:
            self.record(tool.upstream, tool.name, "refused")
            raise
        params = {"name": tool.original, "arguments": arguments, "_meta": self.meta}
        request = Request("tools/call", params, self.caller, on_progress, tool.marks, direct=False)
        return await self.path.call_tool(view, tool, request)

    def record(self, upstream: str, name: str, outcome: Outcome, seconds: float = 0) -> None:
        self.path.record(self.caller, upstream, "tools/call", name, outcome, seconds)
