"""An open stream's interests: which lists it wants to hear about, and which resources."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from weakref import WeakKeyDictionary

from gateway.catalog.catalog import Catalog
from gateway.protocol.caller import Caller, RequestContext
from gateway.protocol.codec import Json, encode
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.messages import LIST_CHANGED, RESOURCE_UPDATED, object_in
from gateway.protocol.revisions import MODERN
from gateway.routing.links import ResourceLinks
from gateway.routing.tools import listed_tools
from gateway.routing.views import View, Views
from gateway.upstreams.instance import Instance
from gateway.upstreams.mcp.connection import Connection, OnUpdate

MAX_SUBSCRIPTIONS = 256
SUBSCRIBE_PATIENCE = 5.0

_digests: WeakKeyDictionary[Catalog, dict[str, int]] = WeakKeyDictionary()


def _digest(view: View) -> dict[str, int]:
    """Of each list as its clients see it, so that they hear only of changes that they could notice."""
    if (catalog := view.catalog) not in _digests:
        lists = {
            "tools": listed_tools(view, MODERN),
            "prompts": {name: prompt.definition for name, prompt in catalog.prompts.items()},
            "resources": [catalog.resources.listed(), catalog.resources.templates()],
        }
        _digests[catalog] = {kind: hash(encode(items)) for kind, items in lists.items()}
    return _digests[catalog]


async def subscribable(
    views: Views, links: ResourceLinks, context: RequestContext, uri: object
) -> tuple[Instance, str]:
    view = await views.settled(context)
    upstream, original = await links.locate(view, context, uri)
    source = view.sources[upstream]
    if not (source.listing and object_in(source.listing.offer.capabilities, "resources").get("subscribe")):
        raise RpcError(METHOD_NOT_FOUND, f"The server [{upstream}] offers no subscriptions.")
    return source, original


class Listener:
    def __init__(
        self,
        views: Views,
        links: ResourceLinks,
        caller: Caller,
        kinds: Collection[str],
        notify: Callable[[str, Json], None],
    ) -> None:
        self._views, self._links, self._caller = views, links, caller
        self._kinds, self._notify = kinds, notify
        self._wanted: Collection[str] = ()
        self._held: dict[str, tuple[Connection, str, OnUpdate]] = {}
        self._turn = asyncio.Lock()
        self._closed = False
        self._sources: set[tuple[str, object]] = set()
        self._seen = self._look()

    def _look(self) -> dict[str, int]:
        view = self._views.of(self._caller.context)
        self._sources = {(name, source.key) for name, source in view.sources.items() if source.key}
        return _digest(view)

    @property
    def has_subscriptions(self) -> bool:
        return bool(self._wanted)

    def follows(self, source: Instance) -> bool:
        return not source.key or (source.name, source.key) in self._sources

    def announce_changes(self) -> None:
        before, self._seen = self._seen, self._look()
        for kind in self._kinds:
            if before[kind] != self._seen[kind]:
                self._notify(LIST_CHANGED[kind], {})

    async def subscribe(self, uris: Collection[str] | None = None) -> list[str]:
        """Hold exactly these subscriptions, or the same ones under new settings. Returns those held."""
        self._wanted = self._wanted if uris is None else uris
        async with self._turn:
            before, self._held, accepted = self._held, {}, []
            try:
                for uri in list(dict.fromkeys(self._wanted))[:MAX_SUBSCRIPTIONS]:
                    with suppress(RpcError):
                        accepted.append(await self._hold(uri))
            finally:
                _release(before)
            with suppress(TimeoutError):
                async with asyncio.timeout(SUBSCRIBE_PATIENCE):
                    for event in accepted:
                        await event.wait()
            return list(self._held)

    async def _hold(self, uri: str) -> asyncio.Event:
        context = self._caller.context
        source, original = await subscribable(self._views, self._links, context, uri)
        slot = await source.slot_to_watch(self._caller)
        if self._closed:
            raise RpcError(METHOD_NOT_FOUND, "The stream has ended.")

        def on_update(params: Json) -> None:
            updated = str(params["uri"])
            if self._views.of(context).catalog.resources.permitted(source.name, updated):
                self._notify(RESOURCE_UPDATED, {"uri": uri + updated.removeprefix(original)})

        self._held[uri] = (slot, original, on_update)
        return slot.subscribe(original, on_update)

    def close(self) -> None:
        self._closed = True
        _release(self._held)


def _release(held: dict[str, tuple[Connection, str, OnUpdate]]) -> None:
    while held:
        slot, original, on_update = held.popitem()[1]
        slot.unsubscribe(original, on_update)
