"""The place of one link: opened on demand by whoever needs it first, and again when it is lost."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from gateway.protocol.codec import Json
from gateway.protocol.errors import Unavailable
from gateway.tasks import Tasks
from gateway.upstreams.mcp.changes import check_life, until_it_works, watch_resource
from gateway.upstreams.mcp.link import Link

# After a failed attempt, calls fail at once for this long, and then wait only briefly for the next.
COOLDOWN = 0.25
PATIENCE_WHEN_DOWN = 3.0

OnUpdate = Callable[[Json], None]


@dataclass
class _Subscription:
    listeners: list[OnUpdate] = field(default_factory=list)
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)


class Connection:
    def __init__(
        self,
        dial: Callable[[Link | None], Awaitable[Link]],
        on_end: Callable[["Connection", Link], None],
        owner: str,
        tasks: Tasks,
    ) -> None:
        self.owner = owner
        self.link: Link | None = None
        self.calls = 0
        self.last_used = time.monotonic()
        self.served = False  # Whether this link has had a call, and so may hold state.
        self._dial, self._on_end, self._tasks = dial, on_end, tasks
        self._dialing: asyncio.Task[Link | Unavailable] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._failure: Unavailable | None = None
        self._failed_at = 0.0
        self._subscriptions: dict[str, _Subscription] = {}

    @property
    def busy(self) -> bool:
        return bool(self.calls or self._subscriptions)

    @property
    def live(self) -> bool:
        return bool(self.busy or self._dialing or (self.link and not self.link.failure))

    async def connect(self, *, patient: bool = False) -> Link:
        if self.link and not self.link.failure:
            return self.link
        failure = None if patient else self._failure
        if failure and time.monotonic() - self._failed_at < COOLDOWN:
            raise type(failure)(failure.message)
        dialing = self._dialing = self._dialing or self._tasks.spawn(self._open())
        await asyncio.wait([dialing], timeout=PATIENCE_WHEN_DOWN if failure else None)
        outcome = dialing.result() if dialing.done() and not dialing.cancelled() else failure
        if isinstance(outcome, Link):
            return outcome
        raise type(outcome)(outcome.message) if outcome else Unavailable("it was stopped")

    async def _open(self) -> Link | Unavailable:
        try:
            self.link = await self._dial(self.link)
        except Unavailable as error:
            self._failure, self._failed_at = error, time.monotonic()
            return error
        finally:
            if self._dialing is asyncio.current_task():  # After ``stop``, another may have begun.
                self._dialing = None
        self._failure = None
        self._tasks.spawn(self._hold(self.link))
        return self.link

    async def _hold(self, link: Link) -> None:
        await link.ended.wait()
        self._on_end(self, link)
        self.served = False
        await link.close()

    def check(self, link: Link) -> None:
        if link.silent and not link.failure and (self._checking is None or self._checking.done()):
            self._checking = link.tasks.spawn(check_life(link))

    def stop(self, reason: str) -> None:
        if self._dialing:
            self._dialing.cancel()
            self._dialing = None
        for subscription in self._subscriptions.values():
            subscription.task.cancel()
        if self.link:
            self.link.retire(reason)

    def subscribe(self, uri: str, listener: OnUpdate) -> asyncio.Event:
        """The event is set once the upstream has accepted, or has failed to for the first time."""
        if (subscription := self._subscriptions.get(uri)) is None:
            subscription = self._subscriptions[uri] = _Subscription()
            subscription.task = self._tasks.spawn(self._watch(uri, subscription))
        subscription.listeners.append(listener)
        return subscription.tried

    def unsubscribe(self, uri: str, listener: OnUpdate) -> None:
        subscription = self._subscriptions[uri]
        subscription.listeners.remove(listener)
        if not subscription.listeners:
            self._subscriptions.pop(uri).task.cancel()

    async def _watch(self, uri: str, subscription: _Subscription) -> None:
        def on_update(params: Json) -> None:
            for listener in subscription.listeners:
                listener(params)

        async def watch() -> None:
            await watch_resource(await self.connect(), uri, on_update, subscription.tried.set)

        await until_it_works(lambda _: subscription.tried.set())(watch)
