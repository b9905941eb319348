"""An upstream with its blanks filled: keeps its listing fresh, and gives each request the right link."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import structlog
from tenacity import RetryCallState

from gateway.catalog.listing import Listing, Offer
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
from gateway.store import Store
from gateway.tasks import Tasks
from gateway.telemetry.redaction import redact
from gateway.upstreams.calling import Request, send
from gateway.upstreams.changes import fetch_offer, until_it_works
from gateway.upstreams.dialer import Dialer
from gateway.upstreams.link import Link
from gateway.upstreams.slot import Slot

log = structlog.get_logger()

State = Literal["starting", "ready", "down", "idle"]

MIN_PAUSE, MAX_PAUSE_IF_CHANGED, MAX_PAUSE = 0.05, 1.0, 5.0
IDLE = "it was idle"


@dataclass
class Surroundings:
    """What a source needs of the pool that it lives in."""

    store: Store
    state_dir: Path
    shape: partial[Listing]  # From settings and an offer.
    on_change: Callable[["Source"], None]
    # The links, by source and owner, that lost their state without their owner having been told.
    resets: dict[tuple[object, str], None]


class Source:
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
        self.name, self.key, self.settings = name, key, settings
        self.listing: Listing | None = None
        self.failure: str | None = None
        self.last_failure: str | None = None
        self.started = time.monotonic()
        self.settled = asyncio.Event()  # Set once the first attempt has ended, either way.
        self.closed = False
        self.awaited = 0  # Requests that wait for ``settled``, and are about to use it.
        self._isolated, self._around = owner is None, around
        self._stale = asyncio.Event()
        self._listed = asyncio.Event()
        self._tasks = Tasks()
        self._dialer = Dialer(name, settings, around.store, around.state_dir, self._stale.set)
        self._main = self._new_slot(owner or "", legacy=False)
        self._slots: dict[tuple[str, bool], Slot] = {}
        self._speaks_legacy_too = settings.protocol == "auto"
        self._supervisor: asyncio.Task[None] | None = self._tasks.spawn(self._supervise(after))

    @property
    def state(self) -> State:
        if self._supervisor is None:
            return "idle"
        return "down" if self.failure else "ready" if self.listing else "starting"

    @property
    def version(self) -> str | None:
        return self._dialer.version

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
    def slots(self) -> list[Slot]:
        return [self._main, *self._slots.values()]

    def _new_slot(self, owner: str, legacy: bool) -> Slot:
        return Slot(partial(self._dialer.dial, owner, legacy), self._link_ended, owner, self._tasks)

    def slot_for(self, caller: Caller) -> Slot:
        if self.closed:
            raise Unavailable("its settings have just changed; try again")
        # A server of both eras is called in the caller's. Modern HTTP keeps no state to isolate.
        legacy = self._modern_http and self._speaks_legacy_too and not caller.modern
        owner = caller.scope.identity.id if self._isolated and (legacy or not self._modern_http) else ""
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

    async def slot_to_watch(self, caller: Caller) -> Slot:
        """A subscription keeps its slot, so it first learns whether the server speaks the caller's era."""
        if (slot := self.slot_for(caller)).link is None and self._modern_http and not self.failure:
            try:
                await slot.connect()
            except RpcError as error:
                self._recover(error, slot, None)
        return self.slot_for(caller)

    async def request(self, request: Request, *, retried: bool = False) -> Json:
        slot, link = self.slot_for(request.caller), None
        slot.calls += 1
        try:
            link = slot.link if slot.link and not slot.link.failure else await slot.connect()
            was_reset = self._around.resets and (self.key, slot.owner) in self._around.resets
            slot.served = True
            result = await send(link, request)
        except RpcError as error:
            if not self._recover(error, slot, link) or retried:
                raise
            if isinstance(error, HeadersRefused):
                await self._mark_afresh(request)
            return await self.request(request, retried=True)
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

    def _recover(self, error: RpcError, slot: Slot, link: Link | None) -> bool:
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
        self._listed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_PAUSE * 2):
                await self._listed.wait()
        if self.listing and request.method == "tools/call":
            name = request.params["name"]
            request.marks = next((tool.marks for tool in self.listing.tools if tool.original == name), {})

    def _link_ended(self, slot: Slot, link: Link) -> None:
        stateless = self.settings.stateless or (link.modern and link.transport.has_streams)
        lives_on = link.shared and not link.rejected
        if slot.served and not stateless and not lives_on and (slot.owner or link.failure == IDLE):
            self._around.resets[self.key, slot.owner] = None
        if slot is self._main and self._supervisor and not self.closed:
            if not (link.rejected or link.shared):
                self._fail(link.failure or "")
            self._stale.set()

    async def _supervise(self, after: asyncio.Task[None] | None = None) -> None:
        if after:
            await asyncio.wait([after])
        pause = MIN_PAUSE
        while True:
            retrying = until_it_works(self._attempt_failed).copy(sleep=self._doze)
            changed: bool = await retrying(self._refresh)
            listed_at = time.monotonic()
            await self._doze(self.settings.refresh * random.uniform(0.9, 1.1), at_least=0)
            # A server that announces changes without end, or keeps crashing, is listed ever more rarely.
            quiet = time.monotonic() - listed_at
            longest = MAX_PAUSE_IF_CHANGED if changed else MAX_PAUSE
            pause = MIN_PAUSE if quiet > pause else min(pause * 2, longest)
            await asyncio.sleep(max(pause - quiet, 0))

    async def _doze(self, seconds: float, at_least: float = 0.25) -> None:
        """Sleep, but wake early when there is a reason to list again."""
        await asyncio.sleep(at_least)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds - at_least):
                await self._stale.wait()

    async def _refresh(self) -> bool:
        try:
            offer = await self._fetch()
        except Rejected:
            if self.listing is None:
                raise
            offer = await self._fetch()
        changed = self.listing is None or offer != self.listing.offer
        if changed:
            await self.reshape(offer)
        if self.failure or not self.settled.is_set():
            tools = len(self.listing.tools) if self.listing else 0
            log.info("upstream.ready", upstream=self.name, revision=self.version, tools=tools)
        self.failure = None
        self.settled.set()
        self._listed.set()
        return changed

    async def _fetch(self) -> Offer:
        link = await self._main.connect(patient=True)
        self._stale.clear()
        try:
            async with asyncio.timeout(self.settings.connect_timeout):
                return await fetch_offer(link, self.listing.offer if self.listing else None)
        except Rejected as error:
            link.reject(error.message)
            raise
        except TimeoutError:
            reason = f"it did not list its tools within {self.settings.connect_timeout:g} s"
            if not self._main.calls:  # A server that takes one request at a time may only be busy.
                link.retire(reason)
            raise Unavailable(reason) from None

    async def reshape(self, offer: Offer) -> None:
        """Apply today's settings and pins, again if they change meanwhile."""
        shape = None
        while shape is not self._around.shape:
            shape = self._around.shape
            listing = await asyncio.to_thread(shape, self.settings, offer)
        self.listing = listing
        for tool in listing.withheld[:20]:
            log.warning("tool.withheld", upstream=self.name, tool=tool.name[:100], reason=tool.reason[:100])
        self._around.on_change(self)

    def _attempt_failed(self, attempt: RetryCallState) -> None:
        self._stale.clear()
        error = attempt.outcome.exception() if attempt.outcome else None
        if not isinstance(error, RpcError):
            log.error("upstream.failed", upstream=self.name, exc_info=error)
        self._fail(
            error.message if isinstance(error, RpcError) else "the gateway failed; its log has the details"
        )

    def _fail(self, reason: str) -> None:
        reason = redact(reason)[:1000]
        if reason != self.failure:
            log.warning("upstream.down", upstream=self.name, reason=reason)
        self.failure = self.last_failure = reason
        self.settled.set()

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
