"""One running copy of an upstream, whatever protocol it speaks."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import structlog
from tenacity import RetryCallState

from gateway.catalog.listing import Listing, RawListing, build_listing
from gateway.catalog.pins import UpstreamPins
from gateway.config.upstream import ConnectionSettings, ListingSettings, UpstreamSettings
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import HeadersRefused, RpcError, UpstreamError
from gateway.store import Store
from gateway.tasks import Tasks
from gateway.telemetry.redaction import redact
from gateway.upstreams.backend import Backend, Host, OnUpdate, Request, Subscription, until_it_works
from gateway.upstreams.mcp.backend import McpBackend

log = structlog.get_logger()

# The pause between two listings of a server that keeps announcing changes, in seconds.
MIN_PAUSE, MAX_PAUSE_IF_CHANGED, MAX_PAUSE = 0.05, 1.0, 5.0


def make_backend(host: Host) -> Backend:
    """Choose the backend that an upstream's settings ask for."""
    return McpBackend(host)


@dataclass(frozen=True)
class Upstream:
    """All that a config and the pins say about one upstream, before any route or caller value is known."""

    name: str
    settings: UpstreamSettings
    prefix: str
    pins: UpstreamPins | None
    isolated: bool  # Whether each caller gets a process or session of their own.

    def connects_like(self, other: "Upstream") -> bool:
        same = self.settings.part(ConnectionSettings) == other.settings.part(ConnectionSettings)
        return same and self.isolated == other.isolated

    def lists_like(self, other: "Upstream") -> bool:
        same = self.settings.part(ListingSettings) == other.settings.part(ListingSettings)
        return same and (self.prefix, self.pins) == (other.prefix, other.pins)

    def publish(self, raw: RawListing) -> Listing:
        return build_listing(self.name, self.prefix, self.settings, raw, self.pins)


class Instance:
    """An upstream with its route and caller values filled in. It owns the backend and the listing.

    A background loop lists the upstream at the start, when the backend reports a change or a failure,
    and every ``refresh`` seconds. The instance is *starting* until the first attempt ends, and then
    *ready* or *down* as the latest attempt went. While it is down, the last good listing stays in use
    and calls are still tried. One that runs on demand becomes *idle* when nobody uses it: its loop and
    its connections stop, its listing stays, and the next call starts it again.
    """

    def __init__(
        self,
        upstream: Upstream,
        key: tuple[str, ...],
        settings: UpstreamSettings,
        owner: str,
        *,
        store: Store,
        state_dir: Path,
        resets: dict[tuple[object, str], None],
        publishing: asyncio.Lock,
        on_change: Callable[["Instance"], None],
        after: asyncio.Task[None] | None,
    ) -> None:
        """``after`` is the closing of the instance whose place this one takes. See ``Host`` for the rest."""
        self.name, self.key, self.settings, self.owner = upstream.name, key, settings, owner
        self.store, self.state_dir, self.resets = store, state_dir, resets
        self.isolates_callers = upstream.isolated and not key
        self.listing: Listing | None = None
        self.own_listings: dict[str, Listing] = {}
        self.failure: str | None = None
        self.last_failure: str | None = None
        self.started = self.last_used = time.monotonic()
        self.settled = asyncio.Event()  # It is set once the first attempt has ended, either way.
        self.closed = False
        self.calls = 0
        self.awaited = 0  # The requests that wait for ``settled``, and are about to use the instance.
        self._upstream, self._publishing, self._on_change = upstream, publishing, on_change
        self._stale, self._listed = asyncio.Event(), asyncio.Event()
        self._tasks = Tasks()
        self.backend = make_backend(self)
        self._listing_loop: asyncio.Task[None] | None = self._tasks.spawn(self._keep_listing(after))

    @property
    def state(self) -> Literal["starting", "ready", "down", "idle"]:
        if self._listing_loop is None:
            return "idle"
        return "down" if self.failure else "ready" if self.listing else "starting"

    @property
    def version(self) -> str | None:
        return self.backend.version

    @property
    def open_connections(self) -> int:
        return self.backend.open_connections

    @property
    def expendable(self) -> bool:
        """Whether it has nothing running and no state to lose, and so may give its place to another."""
        in_use = self.state == "starting" or self.awaited or self.calls or self.backend.watching
        return not (in_use or self.backend.has_state_to_lose(self.state == "ready"))

    def listing_for(self, owner: str | None) -> Listing | None:
        return self.own_listings.get(owner or "", self.listing)

    async def wait_until_settled(self, seconds: float) -> None:
        """Wait for the first listing or failure, until at most ``seconds`` after the instance started."""
        self.awaited += 1
        try:
            await _wait(self.settled, self.started + seconds - time.monotonic())
        finally:
            self.awaited -= 1

    async def call(self, request: Request) -> Json:
        if self._listing_loop is None:
            self._wake()
        self.calls += 1
        try:
            try:
                result = await self.backend.call(request)
            except HeadersRefused:  # The call did not run, and the tool's schema may have changed.
                await self._update_marks(request)
                result = await self.backend.call(request)
        except UpstreamError:
            self._stale.set()  # Listing shows whether the whole upstream is down.
            raise
        finally:
            self.calls -= 1
            self.last_used = time.monotonic()
        if self.failure:
            self._stale.set()  # It is back, so there is no need to sit out the back-off.
        return result

    async def watch(self, caller: Caller, uri: str, on_update: OnUpdate) -> Subscription:
        self._wake()
        return await self.backend.watch(caller, uri, on_update)

    def _wake(self) -> None:
        self.last_used = time.monotonic()
        if self._listing_loop is None and not self.closed:
            self._listing_loop = self._tasks.spawn(self._keep_listing())

    async def _update_marks(self, request: Request) -> None:
        self._stale.set()
        self._listed.clear()
        await _wait(self._listed, MAX_PAUSE * 2)
        if self.listing and request.method == "tools/call":
            request.marks = next(
                (each.marks for each in self.listing.tools if each.original == request.name), {}
            )

    def listing_changed(self) -> None:
        self._stale.set()

    def went_down(self, reason: str) -> None:
        if self._listing_loop is None or self.closed:
            return  # The gateway stopped it on purpose.
        reason = redact(reason)[:1000]
        if reason != self.failure:
            log.warning("upstream.down", upstream=self.name, reason=reason)
        self.failure = self.last_failure = reason
        self.settled.set()

    async def _keep_listing(self, after: asyncio.Task[None] | None = None) -> None:
        if after:
            await asyncio.wait([after])
        pause = MIN_PAUSE
        while True:
            changed: bool = await until_it_works(self._listing_failed).copy(sleep=self._back_off)(self._list)
            listed_at = time.monotonic()
            await _wait(self._stale, self.settings.refresh * random.uniform(0.9, 1.1))
            # A server that announces changes without end, or keeps crashing, is listed ever more rarely.
            quiet = time.monotonic() - listed_at
            longest = MAX_PAUSE_IF_CHANGED if changed else MAX_PAUSE
            pause = MIN_PAUSE if quiet > pause else min(pause * 2, longest)
            await asyncio.sleep(max(pause - quiet, 0))

    async def _back_off(self, seconds: float) -> None:
        """Sleep between two attempts, but wake early when there is a reason to list again."""
        await asyncio.sleep(0.25)
        await _wait(self._stale, seconds - 0.25)

    async def _list(self) -> bool:
        """Fetch and publish the listing, and say whether it changed."""
        self._stale.clear()
        previous = self.listing.raw if self.listing else None
        raw = await self.backend.list(previous)
        if changed := raw != previous:
            self.listing = await self._publish(raw)
            self._on_change(self)
        if self.failure or not self.settled.is_set():
            tools = len(self.listing.tools) if self.listing else 0
            log.info("upstream.ready", upstream=self.name, revision=self.version, tools=tools)
        self.failure = None
        self.settled.set()
        self._listed.set()
        return changed

    async def _publish(self, raw: RawListing) -> Listing:
        """Apply the settings and pins in a thread, and do it again if a reload changes them meanwhile."""
        upstream = None
        while upstream is None or not upstream.lists_like(self._upstream):
            upstream = self._upstream
            async with self._publishing:
                listing = await asyncio.to_thread(upstream.publish, raw)
        for tool in listing.withheld[:20]:
            log.warning("tool.withheld", upstream=self.name, tool=tool.name[:100], reason=tool.reason[:100])
        return listing

    def _listing_failed(self, attempt: RetryCallState) -> None:
        self._stale.clear()
        error = attempt.outcome.exception() if attempt.outcome else None
        if not isinstance(error, RpcError):
            log.error("upstream.failed", upstream=self.name, exc_info=error)
        self.went_down(
            error.message if isinstance(error, RpcError) else "the gateway failed; its log has the details"
        )

    def update(self, upstream: Upstream) -> None:
        """Take the settings of a reload that needs no restart. The filled-in connection settings stay."""
        before, self._upstream = self._upstream, upstream
        self.settings = upstream.settings.model_copy(update=self.settings.part(ConnectionSettings))
        if self.listing and not upstream.lists_like(before):
            # This is not left to a thread: a tool that was just excluded must not be callable any longer.
            self.listing = upstream.publish(self.listing.raw)

    def stop_when_idle(self, now: float) -> None:
        since = now - self.settings.idle_timeout
        unused = self.last_used < since and not self.calls and not self.backend.watching
        if (self.settings.lazy or self.key) and unused and self.listing and self._listing_loop:
            self._listing_loop.cancel()
            self._listing_loop = self.failure = None
        self.backend.stop_idle(since, everything=self._listing_loop is None)

    def close(self) -> Coroutine[None, None, None]:
        """Refuse further calls at once, and return the work that stops the backend."""
        self.closed = True
        self.settled.set()
        return self._stop()

    async def _stop(self) -> None:
        await self._tasks.cancel()
        await self.backend.close()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
