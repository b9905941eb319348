"""The half of a source that no caller drives: its own link, and a listing that stays fresh."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import structlog
from tenacity import RetryCallState

from gateway.catalog.listing import Listing, RawListing
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.errors import (
    Rejected,
    RpcError,
    Unavailable,
)
from gateway.store import Store
from gateway.tasks import Tasks
from gateway.telemetry.redaction import redact
from gateway.upstreams.mcp.changes import fetch_offer, until_it_works
from gateway.upstreams.mcp.connection import Connection
from gateway.upstreams.mcp.dialer import Dialer
from gateway.upstreams.mcp.link import Link

log = structlog.get_logger()

State = Literal["starting", "ready", "down", "idle"]

MIN_PAUSE, MAX_PAUSE_IF_CHANGED, MAX_PAUSE = 0.05, 1.0, 5.0


@dataclass
class Surroundings:
    """What a source needs of the pool that it lives in."""

    store: Store
    state_dir: Path
    shape: partial[Listing]  # From settings and an offer.
    shaping: asyncio.Lock  # Several threads at once would only starve the event loop.
    on_change: Callable[[Any], None]  # It is given the source.
    # The links, by source and owner, that lost their state without their owner having been told.
    resets: dict[tuple[object, str], None]


class Lister:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        owner: str,
        around: Surroundings,
        after: asyncio.Task[None] | None,
    ) -> None:
        self.name, self.settings, self._around = name, settings, around
        self.listing: Listing | None = None
        self.failure: str | None = None
        self.last_failure: str | None = None
        self.started = time.monotonic()
        self.settled = asyncio.Event()  # Set once the first attempt has ended, either way.
        self.closed = False
        self._stale = asyncio.Event()
        self._listed = asyncio.Event()
        self._tasks = Tasks()
        self._dialer = Dialer(name, settings, around.store, around.state_dir, self._stale.set)
        self._main = self._new_slot(owner, legacy=False)
        self._supervisor: asyncio.Task[None] | None = self._tasks.spawn(self._supervise(after))

    @property
    def state(self) -> State:
        if self._supervisor is None:
            return "idle"
        return "down" if self.failure else "ready" if self.listing else "starting"

    @property
    def version(self) -> str | None:
        return self._dialer.version

    def _new_slot(self, owner: str, legacy: bool) -> Connection:
        return Connection(partial(self._dialer.dial, owner, legacy), self._link_ended, owner, self._tasks)

    def _link_ended(self, slot: Connection, link: Link) -> None:
        if slot is self._main and self._supervisor and not self.closed:
            if not (link.rejected or link.shared):
                self._fail(link.failure or "")
            self._stale.set()

    async def _next_listing(self) -> None:
        self._listed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_PAUSE * 2):
                await self._listed.wait()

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
        changed = self.listing is None or offer != self.listing.raw
        if changed:
            await self._reshape(offer)
        if self.failure or not self.settled.is_set():
            tools = len(self.listing.tools) if self.listing else 0
            log.info("upstream.ready", upstream=self.name, revision=self.version, tools=tools)
        self.failure = None
        self.settled.set()
        self._listed.set()
        return changed

    async def _fetch(self) -> RawListing:
        link = await self._main.connect(patient=True)
        self._stale.clear()
        try:
            async with asyncio.timeout(self.settings.connect_timeout):
                return await fetch_offer(link, self.listing.raw if self.listing else None)
        except Rejected as error:
            link.reject(error.message)
            raise
        except TimeoutError:
            reason = f"it did not list its tools within {self.settings.connect_timeout:g} s"
            if not self._main.calls:  # A server that takes one request at a time may only be busy.
                link.retire(reason)
            raise Unavailable(reason) from None

    async def _reshape(self, offer: RawListing) -> None:
        """Apply today's settings and pins, again if they change meanwhile."""
        shape = None
        while shape is not self._around.shape:
            shape = self._around.shape
            async with self._around.shaping:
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
