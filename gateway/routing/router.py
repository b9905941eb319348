"""The methods that an endpoint serves, in no particular era."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS, SEARCH_TOOLS
from gateway.config import Config
from gateway.metatools.batch import BatchRun
from gateway.metatools.saved import SavedResults
from gateway.metatools.search import search_tools
from gateway.protocol import errors
from gateway.protocol.caller import ANYONE, Caller, RequestContext
from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams, RpcError
from gateway.routing.calls import CallPath
from gateway.routing.content import Content, name_in
from gateway.routing.description import description_of
from gateway.routing.listening import Listener, subscribable
from gateway.routing.tools import BatchTools, call_directly, listed_tools
from gateway.routing.views import View, Views
from gateway.store import Quota, Store
from gateway.tasks import Tasks
from gateway.telemetry.activity import Activity
from gateway.upstreams.backend import RESUMING
from gateway.upstreams.instance import Instance
from gateway.upstreams.pool import Pool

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
        content = Content(self.views, self._path)
        self._methods = {
            "tools/call": self._call_tool,
            "tools/list": self._list_tools,
            "prompts/list": self._list_prompts,
            "prompts/get": content.get_prompt,
            "resources/list": self._list_resources,
            "resources/templates/list": self._list_templates,
            "resources/read": content.read_resource,
            "completion/complete": content.complete,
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
        return await handler(caller, params)

    async def describe(self, context: RequestContext) -> Json:
        return description_of(await self.views.settled(context, patience=HANDSHAKE_PATIENCE))

    async def _call_tool(self, caller: Caller, params: Json) -> Json:
        view, name = self.views.of(caller.context), name_in(params)
        is_batch = name == EXECUTE_TOOLS or (name == READ_TOOLS and view.settings.read_tools)
        if not (view.has_meta_tools and (is_batch or name == SEARCH_TOOLS)):
            return await call_directly(self._path, view, caller, name, params)
        if not params.keys().isdisjoint(RESUMING):
            raise InvalidParams("This requestState is not one that the gateway gave out for this request.")
        if is_batch:
            tools = BatchTools(self._path, caller, params.get("_meta", {}), name == READ_TOOLS)
            return await BatchRun(caller, tools, view.settings, self._saved, self.activity).run(
                params.get("arguments")
            )
        self.activity.searches.inc()
        while True:
            limit = caller.context.byte_limit(view.settings.max_output_bytes)
            found = await search_tools(params.get("arguments"), view, limit)
            if view.config is self.config:  # A reload while it waited may have hidden some of these.
                return found
            view = self.views.of(caller.context)

    async def _list_tools(self, caller: Caller, params: Json) -> Json:
        exposing = [name for name, each in self.config.upstreams.items() if each.expose]
        return {"tools": listed_tools(await self._to_list(caller, params, exposing), caller.version)}

    async def _list_prompts(self, caller: Caller, params: Json) -> Json:
        prompts = (await self._to_list(caller, params)).catalog.prompts
        return {"prompts": [{**prompt.definition, "name": name} for name, prompt in prompts.items()]}

    async def _list_resources(self, caller: Caller, params: Json) -> Json:
        return {"resources": (await self._to_list(caller, params)).catalog.resources.listed()}

    async def _list_templates(self, caller: Caller, params: Json) -> Json:
        return {"resourceTemplates": (await self._to_list(caller, params)).catalog.resources.templates()}

    async def _to_list(self, caller: Caller, params: Json, upstreams: list[str] | None = None) -> View:
        if params.get("cursor"):
            raise InvalidParams("This cursor is not valid: every list comes in one page.")
        return await self.views.settled(caller.context, upstreams)

    async def check_subscription(self, context: RequestContext, uri: object) -> None:
        await subscribable(self.views, self._path.links, context, uri)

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

    def instance_changed(self, instance: Instance) -> None:
        self.views.changed(instance)
        if not instance.closed:
            self._stale_indexes.set()
            for listener in [each for each in self._listeners if each.follows(instance)]:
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
                        await self.views.of(RequestContext(ANYONE, name, {})).warm_up()

    async def close(self) -> None:
        await self._tasks.cancel()
