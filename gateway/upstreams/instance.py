"""An upstream with its blanks filled: gives each request the right link, and stops those that are idle."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from gateway.catalog.listing import Listing
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import (
    HeadersRefused,
    LimitReached,
    Rejected,
    RpcError,
    Unavailable,
    UpstreamError,
)
from gateway.protocol.messages import NOTICE_KEY, list_in, text_block
from gateway.protocol.revisions import MODERN
from gateway.upstreams.backend import OnUpdate, Request, Subscription
from gateway.upstreams.lister import Lister, Surroundings
from gateway.upstreams.mcp.connection import Connection
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.requests import send

IDLE = "it was idle"


class Instance(Lister):
    def __init__(
        self,
        name: str,
        key: object,
        settings: UpstreamSettings,
        owner: str | None,
        around: Surroundings,
        after: asyncio.Task[None] | None = None,
    ) -> None:
        """``owner`` is the one caller that it serves: "" for everyone alike, None for a link each.

        ``after`` is the closing of the source whose place it takes.
        """
        super().__init__(name, settings, owner or "", around, after)
        self.key = key
        self.own_listings: dict[str, Listing] = {}
        self.awaited = 0  # Requests that wait for ``settled``, and are about to use it.
        self._isolated = owner is None
        self._slots: dict[tuple[str, bool], Connection] = {}
        self._speaks_legacy_too = settings.protocol == "auto"

    @property
    def expendable(self) -> bool:
        """Whether it has nothing running and no state to lose, and so may give way to another."""
        if self.state == "starting" or self.awaited or any(slot.busy for slot in self.slots):
            return False
        in_session = any(slot.served for slot in self._slots.values())
        stateless = self.settings.stateless or (self._modern_http and not in_session)
        return stateless or (self.state != "ready" and not any(slot.served for slot in self.slots))

    @property
    def _modern_http(self) -> bool:
        return self._dialer.version == MODERN and self.settings.url is not None

    @property
    def slots(self) -> list[Connection]:
        return [self._main, *self._slots.values()]

    def slot_for(self, caller: Caller) -> Connection:
        if self.closed:
            raise Unavailable("its settings have just changed; try again")
        # A server of both eras is called in the caller's. Modern HTTP keeps no state to isolate.
        legacy = self._modern_http and self._speaks_legacy_too and not caller.modern
        owner = caller.context.identity.id if self._isolated and (legacy or not self._modern_http) else ""
        self._main.last_used = time.monotonic()  # The listing stays fresh while any link is in use.
        if self._supervisor is None:
            self._supervisor = self._tasks.spawn(self._supervise())
        if not (owner or legacy):
            return self._main
        if (slot := self._slots.get((owner, legacy))) is None:
            self._slots = {key: each for key, each in self._slots.items() if each.live}
            if len(self._slots) >= self.settings.max_instances:
                raise at_capacity(self.name, self.settings)
            slot = self._slots[owner, legacy] = self._new_slot(owner or self._main.owner, legacy)
        return slot

    async def watch(self, caller: Caller, uri: str, on_update: OnUpdate) -> Subscription:
        """A subscription keeps its slot, so it first learns whether the server speaks the caller's era."""
        if (slot := self.slot_for(caller)).link is None and self._modern_http and not self.failure:
            try:
                await slot.connect()
            except RpcError as error:
                self._recover(error, slot, None)
        slot = self.slot_for(caller)
        return Subscription(slot.subscribe(uri, on_update), partial(slot.unsubscribe, uri, on_update))

    @property
    def open_connections(self) -> int:
        return sum(slot.live for slot in self.slots)

    def listing_for(self, owner: str | None) -> Listing | None:
        return self.own_listings.get(owner or "", self.listing)

    async def wait_until_settled(self, patience: float) -> None:
        self.awaited += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.started + patience - time.monotonic()):
                    await self.settled.wait()
        finally:
            self.awaited -= 1

    async def call(self, request: Request, *, retried: bool = False) -> Json:
        slot, link = self.slot_for(request.caller), None
        slot.calls += 1
        try:
            link = slot.link if slot.link and not slot.link.failure else await slot.connect()
            was_reset = (self.key, slot.owner) in self._around.resets
            slot.served = True
            result = await send(link, request)
        except RpcError as error:
            if not self._recover(error, slot, link) or retried:
                raise
            if isinstance(error, HeadersRefused):
                await self._mark_afresh(request)
            return await self.call(request, retried=True)
        finally:
            slot.calls -= 1
            slot.last_used = time.monotonic()
        if self.failure:
            self._stale.set()  # It is back, so there is no need to sit out the back-off.
        if was_reset and request.method == "tools/call" and "resultType" not in result:
            self._around.resets.pop((self.key, slot.owner), None)
            notice = f"The server [{self.name}] was restarted since your last call, so its state was reset."
            result["content"] = [
                *list_in(result, "content"),
                {**text_block(notice), "_meta": {NOTICE_KEY: True}},
            ]
        return result

    def _recover(self, error: RpcError, slot: Connection, link: Link | None) -> bool:
        """Whether the request provably did not run, and may succeed if it is sent again."""
        if isinstance(error, Rejected):
            if link:
                link.reject(error.message)
            elif self._modern_http and slot is not self._main:
                self._speaks_legacy_too = False
            return True
        if isinstance(error, UpstreamError):
            self._stale.set()  # Listing shows whether the whole upstream is down.
            if link:
                slot.check(link)
        return isinstance(error, HeadersRefused)

    async def _mark_afresh(self, request: Request) -> None:
        await self._next_listing()
        if self.listing and request.method == "tools/call":
            name = request.params["name"]
            request.marks = next((tool.marks for tool in self.listing.tools if tool.original == name), {})

    def _link_ended(self, slot: Connection, link: Link) -> None:
        stateless = self.settings.stateless or (link.modern and link.transport.has_streams)
        lives_on = link.shared and not link.rejected
        if slot.served and not stateless and not lives_on and (slot.owner or link.failure == IDLE):
            self._around.resets[self.key, slot.owner] = None
        super()._link_ended(slot, link)

    def rest(self, now: float) -> None:
        """Stop the links that have been idle for too long. The listing stays."""
        settings = self.settings
        for slot in self.slots:
            on_demand = slot.owner or settings.lazy or self.key
            if not on_demand or slot.busy or now - slot.last_used < settings.idle_timeout:
                continue
            if slot is self._main and self._supervisor:
                if self.listing is None:
                    continue
                self._supervisor.cancel()
                self._supervisor = self.failure = None
            slot.stop(IDLE)

    async def close(self) -> None:
        self.closed = True
        self.settled.set()
        if self._supervisor:
            self._supervisor.cancel()
        for slot in self.slots:
            slot.stop("it was stopped")
        await self._tasks.finish()
        await self._dialer.close()


def at_capacity(name: str, settings: UpstreamSettings) -> LimitReached:
    what = f"The server [{name}] already serves {settings.max_instances} callers or routes (`max_instances`)."
    return LimitReached(what, min(round(settings.idle_timeout) or 1, 60))
