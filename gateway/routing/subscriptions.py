"""Change notifications: which lists and resources each open stream follows, and telling it of changes."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

from gateway.catalog.catalog import Catalog
from gateway.protocol.caller import Caller, RequestContext
from gateway.protocol.codec import Json, encode
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.messages import LIST_CHANGED, RESOURCE_UPDATED, object_in
from gateway.protocol.revisions import MODERN
from gateway.routing.description import listed_tools, listed_tools_with_apps
from gateway.routing.resources import ResourceLinks
from gateway.routing.runtime import Current
from gateway.routing.views import View
from gateway.tasks import Tasks
from gateway.upstreams.backend import Subscription
from gateway.upstreams.instance import Instance

MAX_SUBSCRIPTIONS = 256
SUBSCRIBE_PATIENCE = 5.0
# Work on listeners takes turns with pauses. A call needs several turns of the event loop, and without a pause
# it would wait in each of them.
_TURN_SECONDS, _PAUSE_SECONDS = 0.001, 0.002

_digests: WeakKeyDictionary[Catalog, dict[str, int]] = WeakKeyDictionary()


def _digest(view: View) -> dict[str, int]:
    """Hash each list as its clients see it, so that they hear only of changes that they could notice."""
    if (catalog := view.catalog) not in _digests:
        lists: Json = {
            "tools": listed_tools(view, MODERN),
            "prompts": {name: prompt.definition for name, prompt in catalog.prompts.items()},
            "resources": [catalog.resources.listed(), catalog.resources.templates()],
        }
        lists["apps"] = listed_tools_with_apps(view, MODERN) if catalog.apps.upstreams else None
        _digests[catalog] = {kind: hash(encode(items)) for kind, items in lists.items()}
    return _digests[catalog]


async def _subscribable(
    current: Current, links: ResourceLinks, context: RequestContext, uri: object
) -> tuple[Instance, str]:
    view = await current.settled_view(context)
    upstream, original = await links.locate(view, context, uri)
    if await view.start_own_instance(upstream):
        return await _subscribable(current, links, context, uri)
    instance = view.instances[upstream]
    if not (instance.listing and object_in(instance.listing.raw.capabilities, "resources").get("subscribe")):
        raise RpcError(METHOD_NOT_FOUND, f"The server [{upstream}] offers no subscriptions.")
    return instance, original


class Listener:
    """What one open stream follows: some kinds of list, and the resources that it has subscribed to."""

    def __init__(
        self,
        current: Current,
        links: ResourceLinks,
        caller: Caller,
        kinds: Collection[str],
        notify: Callable[[str, Json], None],
    ) -> None:
        self._current, self._links, self._caller = current, links, caller
        self._kinds, self._notify = kinds, notify
        self._wanted: Collection[str] = ()
        self._held: dict[str, Subscription] = {}
        self._lock = asyncio.Lock()
        self._closed = False
        self._followed: set[tuple[str, object]] = set()
        self._seen = self._read_lists()

    def _read_lists(self) -> dict[str, int]:
        view = self._current.runtime.views.of(self._caller.context)
        self._followed = view.followed
        digests = _digest(view)
        return (
            digests | {"tools": hash((digests["tools"], digests["apps"]))}
            if self._caller.shows_apps
            else digests
        )

    @property
    def has_subscriptions(self) -> bool:
        return bool(self._wanted)

    def follows(self, instance: Instance) -> bool:
        return (instance.name, instance.key) in self._followed

    def announce_changes(self) -> None:
        before, self._seen = self._seen, self._read_lists()
        for kind in self._kinds:
            if before[kind] != self._seen[kind]:
                self._notify(LIST_CHANGED[kind], {})

    async def subscribe(self, uris: Collection[str] | None = None) -> list[str]:
        """Hold exactly these subscriptions, or the same ones under new settings. Return those held."""
        self._wanted = self._wanted if uris is None else uris
        async with self._lock:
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
        instance, original = await _subscribable(self._current, self._links, context, uri)

        def on_update(params: Json) -> None:
            updated = str(params["uri"])
            if self._current.runtime.views.of(context).catalog.resources.permitted(instance.name, updated):
                self._notify(RESOURCE_UPDATED, {"uri": uri + updated.removeprefix(original)})

        subscription = await instance.watch(self._caller, original, on_update)
        if self._closed:
            subscription.cancel()
            raise RpcError(METHOD_NOT_FOUND, "The stream has ended.")
        self._held[uri] = subscription
        return subscription.tried

    def close(self) -> None:
        self._closed = True
        _release(self._held)


def _release(held: dict[str, Subscription]) -> None:
    while held:
        held.popitem()[1].cancel()


class Listeners:
    """Owns the listeners of all open streams, and updates them when a listing or the config changes."""

    def __init__(self, current: Current, links: ResourceLinks) -> None:
        self._current, self._links = current, links
        self._listeners: set[Listener] = set()
        self._stale: set[Listener] = set()
        self._refreshing: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    async def check_subscription(self, context: RequestContext, uri: object) -> None:
        await _subscribable(self._current, self._links, context, uri)

    @contextmanager
    def listen(
        self, caller: Caller, kinds: Collection[str], notify: Callable[[str, Json], None]
    ) -> Iterator[Listener]:
        listener = Listener(self._current, self._links, caller, kinds, notify)
        self._listeners.add(listener)
        try:
            yield listener
        finally:
            self._listeners.remove(listener)
            self._stale.discard(listener)
            listener.close()

    def refresh(self, changed: Instance | None = None) -> None:
        """Update the listeners that follow this instance, or all of them after a reload."""
        self._stale.update(each for each in self._listeners if changed is None or each.follows(changed))
        if self._stale and (self._refreshing is None or self._refreshing.done()):
            self._refreshing = self._tasks.spawn(self._refresh_stale())

    async def _refresh_stale(self) -> None:
        """Work in short turns. Changes that arrive meanwhile are handled together."""
        began = time.monotonic()
        while self._stale:
            listener = self._stale.pop()
            with suppress(RpcError):  # Its endpoint is gone, and its stream is about to end.
                listener.announce_changes()
                if listener.has_subscriptions:
                    self._tasks.spawn(listener.subscribe())
            if time.monotonic() - began > _TURN_SECONDS:
                await asyncio.sleep(_PAUSE_SECONDS)
                began = time.monotonic()

    async def close(self) -> None:
        await self._tasks.cancel()
