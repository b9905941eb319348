"""One running copy of an upstream, whatever protocol it speaks."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary

import structlog

from gateway.catalog.listing import Listing, RawListing, build_listing
from gateway.catalog.pins import UpstreamPins
from gateway.config.sandbox import GatewayPrivacy
from gateway.config.upstream import ConnectionSettings, ListingSettings, UpstreamSettings
from gateway.network import SharedConnections
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import HeadersRefused, NotConnected, Refused, RpcError, UpstreamError
from gateway.protocol.messages import NOTICE_KEY, list_in, text_block
from gateway.store import Store
from gateway.store.vault import Vault
from gateway.tasks import Tasks
from gateway.telemetry.redaction import redact
from gateway.upstreams.backend import Backend, Host, OnUpdate, Request, Subscription, until_it_works
from gateway.upstreams.filling import CALLER_DIR
from gateway.upstreams.listing_cache import ListingCache
from gateway.upstreams.mcp.backend import McpBackend
from gateway.upstreams.personal import PersonalAccess

log = structlog.get_logger()

# The pause between two listings of a server that keeps announcing changes, in seconds.
MIN_PAUSE, MAX_PAUSE_IF_CHANGED, MAX_PAUSE = 0.05, 1.0, 5.0
# How long the answer to a call waits for the tools that the call has added to its caller's session.
OWN_LISTING_WAIT = 2.0
MAX_SHARED_LISTINGS = 8
MAX_TRACKED_CLIENTS = 20_000


def make_backend(host: Host) -> Backend:
    """Choose the backend that an upstream's settings ask for."""
    if host.settings.openapi:
        from gateway.upstreams.openapi.backend import OpenApiBackend

        return OpenApiBackend(host)
    return McpBackend(host)


@dataclass(frozen=True)
class Upstream:
    """All that a config and the pins say about one upstream, before any route or caller value is known."""

    name: str
    settings: UpstreamSettings
    prefix: str
    pins: UpstreamPins | None
    isolated: bool  # Whether each caller gets a process or session of their own.
    privacy: GatewayPrivacy
    base_url: str | None = None  # Where people connect their own accounts, if it is personal.
    # The HTTP connections that the instances of a personal upstream have in common.
    connections: SharedConnections = field(default_factory=SharedConnections, compare=False)
    _published: deque[Listing] = field(
        default_factory=lambda: deque(maxlen=MAX_SHARED_LISTINGS), compare=False
    )

    def connects_like(self, other: "Upstream") -> bool:
        same = self.settings.part(ConnectionSettings) == other.settings.part(ConnectionSettings)
        same = same and self.settings.signs_in_each_caller == other.settings.signs_in_each_caller
        confined = self.settings.command and (self.settings.sandbox or self.privacy.by_default)
        confined_alike = not confined or other.privacy.covers(self.privacy)
        return same and confined_alike and (self.isolated, self.base_url) == (other.isolated, other.base_url)

    def lists_like(self, other: "Upstream") -> bool:
        same = self.settings.part(ListingSettings) == other.settings.part(ListingSettings)
        return same and (self.prefix, self.pins) == (other.prefix, other.pins)

    def publish(self, raw: RawListing) -> Listing:
        """People whose own accounts list the very same things share one copy, and so one search index."""
        if same := next((each for each in self._published.copy() if each.raw == raw), None):
            return same
        listing = build_listing(self.name, self.prefix, self.settings, raw, self.pins)
        if self.settings.is_personal:
            self._published.append(listing)
        return listing


class ResetTracker:
    """Remembers which state of an upstream each client last met, so that every client is told of a reset.

    A ``state`` names one process or session, and is None for a server that keeps nothing. Comparing states
    at each call covers every cause alike: a crash, an expired session, an idle stop or a reload. The pool
    keeps one tracker for each upstream, which outlives its instances.
    """

    def __init__(self, upstream: str) -> None:
        self._upstream = upstream
        self._last_met: dict[tuple[object, ...], str | None] = {}
        self._batches: WeakKeyDictionary[Caller, str] = WeakKeyDictionary()

    def was_reset(self, key: object, request: Request, state: str | None) -> bool:
        """Whether the caller has yet to hear of a reset. It refuses a call whose batch began before one."""
        caller = request.caller
        client = (key, caller.context.identity.id, caller.modern, caller.session)
        if request.direct and self._last_met.get(client) == state:
            return False
        if not request.direct and self._batches.get(caller, state) != state:
            self._record(client, state)
            raise Refused(
                f"The server [{self._upstream}] was restarted during this batch, so its state was reset. "
                "This call was not run, because it may depend on the earlier ones."
            )
        if state is not None and client not in self._last_met:
            # A new client takes over from the caller's other clients: it may be one that has reconnected.
            self._record(client, self._last_met.get(client[:2]) or state)
        return self._last_met.get(client) not in (state, None)

    def note_answer(
        self, key: object, request: Request, state: str | None, answer: Json | RpcError, reset: bool
    ) -> None:
        """Record that a call ran on ``state``, and after a ``reset`` add the notice to a tool's answer."""
        caller = request.caller
        if state is not None and not request.direct:
            self._batches[caller] = state
        if not reset or request.method != "tools/call":
            return
        notice = f"The server [{self._upstream}] was restarted since your last call, so its state was reset."
        if isinstance(answer, RpcError):
            answer.message += f" {notice}"
        elif "resultType" in answer:  # This is only a question, and the next round brings the answer.
            return
        else:
            answer["content"] = [
                *list_in(answer, "content"),
                {**text_block(notice), "_meta": {NOTICE_KEY: True}},
            ]
        self._record((key, caller.context.identity.id, caller.modern, caller.session), state)

    def _record(self, client: tuple[object, ...], state: str | None) -> None:
        for each in (client, client[:2]):
            self._last_met.pop(each, None)
            self._last_met[each] = state
        while len(self._last_met) > MAX_TRACKED_CLIENTS:
            del self._last_met[next(iter(self._last_met))]


class Instance:
    """An upstream with its route and caller values filled in. It owns the backend and the listing.

    A background loop lists the upstream at the start, when the backend reports a change or a failure,
    and every ``refresh`` seconds. The instance is *starting* until the first attempt ends, and then
    *ready* or *down* as the latest attempt went. While it is down, the last good listing stays in use
    and calls are still tried. One that runs on demand becomes *idle* when nobody uses it: its loop and
    its connections stop, its listing stays, and the next call starts it again.

    An instance that serves everyone begins with the listing of the gateway's last run, and a ``lazy`` one is
    then idle at once. That listing, like an idle instance's, may be *old*: it answers lists and searches,
    but a call first waits for ``relist``, so that pins and policy are applied to what the server has now.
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
        vault: Vault,
        personal: PersonalAccess | None,
        resets: ResetTracker,
        publishing: asyncio.Lock,
        on_change: Callable[["Instance"], None],
        after: asyncio.Task[None] | None,
    ) -> None:
        """``after`` is the closing of the instance whose place this one takes. See ``Host`` for the rest."""
        self.name, self.key, self.settings, self.owner = upstream.name, key, settings, owner
        self.store, self.state_dir, self._resets = store, state_dir, resets
        caller_dir = dict(zip(upstream.settings.blanks, key, strict=False)).get(CALLER_DIR)
        self.caller_dir, self.privacy = Path(caller_dir) if caller_dir else None, upstream.privacy
        self.vault, self.personal = vault, personal
        self.not_connected: NotConnected | None = None  # Only a ``PersonalInstance`` sets these two.
        self.outdated = False
        self.isolates_callers = upstream.isolated and not key
        self.listing: Listing | None = None
        self.own_listings: dict[str, Listing] = {}  # By caller, where their session offers something else.
        self.failure: str | None = None
        self.last_failure: str | None = None
        self.started = self.last_used = time.monotonic()
        self.settled = asyncio.Event()  # It is set once the first attempt has ended, either way.
        self.closed = False
        self.calls = 0
        self.awaited = 0  # The requests that wait for ``settled``, and are about to use the instance.
        self._upstream, self._publishing, self._on_change = upstream, publishing, on_change
        self._stale, self._listed = asyncio.Event(), asyncio.Event()
        self._stale_owners: set[str] = set()
        self._own_listing_tasks: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self.backend = make_backend(self)
        self.listing_is_old = False
        self.last_reached: float | None = None  # When the server last answered, by ``time.monotonic``.
        self._attempted = asyncio.Event()  # It is set once an attempt to list has ended since the last start.
        self._cache = None if key or owner else ListingCache(state_dir, self.name)
        self._wanted = False
        self._listing_loop: asyncio.Task[None] | None = self._tasks.spawn(self._begin(after))

    @property
    def state(self) -> Literal["starting", "ready", "down", "idle"]:
        if self._listing_loop is None:
            return "idle"
        return "down" if self.failure else "ready" if self.listing and not self.listing_is_old else "starting"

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

    async def relist(self) -> None:
        """Start the server if it is idle, and wait until it has been listed or has failed."""
        self._wake()
        if self.failure:
            self._stale.set()
        self.calls += 1  # This keeps it from being stopped as idle meanwhile.
        try:
            await self._attempted.wait()
        finally:
            self.calls -= 1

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
        self.last_reached = self.last_used
        if self.failure:
            self._stale.set()  # It is back, so there is no need to sit out the back-off.
        owner = request.caller.context.identity.id
        if owner in self._stale_owners or owner in self._own_listing_tasks:
            await asyncio.wait([self._relist_for(owner)], timeout=OWN_LISTING_WAIT)
        return result

    async def watch(self, caller: Caller, uri: str, on_update: OnUpdate) -> Subscription:
        self._wake()
        return await self.backend.watch(caller, uri, on_update)

    def _wake(self) -> None:
        self.last_used, self._wanted = time.monotonic(), True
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

    def was_reset(self, request: Request, state: str | None) -> bool:
        return self._resets.was_reset(self.key, request, state)

    def note_answer(self, request: Request, state: str | None, answer: Json | RpcError, reset: bool) -> None:
        self._resets.note_answer(self.key, request, state, answer, reset)

    def listing_changed(self, owner: str = "") -> None:
        self._stale.set()
        if owner and self.isolates_callers:
            self._stale_owners.add(owner)

    def forget_own_listing(self, owner: str) -> None:
        if self.own_listings.pop(owner, None) and not self.closed:
            self._on_change(self)

    def went_down(self, reason: str) -> None:
        if self._listing_loop is None or self.closed:
            return  # The gateway stopped it on purpose.
        reason = redact(reason)[:1000]
        if reason != self.failure:
            log.warning("upstream.down", upstream=self.name, reason=reason)
        self.failure = self.last_failure = reason
        self.settled.set()
        self._attempted.set()

    async def _begin(self, after: asyncio.Task[None] | None) -> None:
        if after:
            await asyncio.wait([after])
        if self._cache and (remembered := await asyncio.to_thread(self._cache.read, self.settings)):
            self.listing, self.listing_is_old = await self._publish(remembered.raw), True
            self._on_change(self)
            self.settled.set()
            if self.settings.lazy and remembered.recent and not self._wanted:
                self._listing_loop = None
                return
        await self._keep_listing()

    async def _keep_listing(self) -> None:
        pause, saved = MIN_PAUSE, False
        while True:
            retrying = until_it_works(self.name, "listing", self._listing_failed)
            changed: bool = await retrying.copy(sleep=self._back_off)(self._list)
            self.listing_is_old = False
            self._attempted.set()
            if self._cache and self.listing and (changed or not saved):
                # Closing the instance must not lose this: a command closes it as soon as it has been listed.
                loop, saved = asyncio.get_running_loop(), True
                await asyncio.shield(
                    loop.run_in_executor(None, self._cache.write, self.settings, self.listing.raw)
                )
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
        if self.failure or self.last_reached is None:
            tools = len(self.listing.tools) if self.listing else 0
            log.info("upstream.ready", upstream=self.name, revision=self.version, tools=tools)
        self.failure, self.last_reached = None, time.monotonic()
        self.settled.set()
        self._listed.set()
        self._stale_owners.update(self.own_listings if changed else ())
        for owner in self._stale_owners:
            self._relist_for(owner)
        return changed

    def _relist_for(self, owner: str) -> asyncio.Task[None]:
        """Each caller's session is listed in a task of its own, so that a slow one holds up nobody else."""
        if owner not in self._own_listing_tasks:
            self._own_listing_tasks[owner] = self._tasks.spawn(self._list_for(owner))
        return self._own_listing_tasks[owner]

    async def _list_for(self, owner: str) -> None:
        self._stale_owners.discard(owner)
        try:
            known = self.listing_for(owner)
            raw = await self.backend.list_for(owner, known.raw) if known else None
            shared = self.listing.raw if self.listing else None
            if raw is None or shared is None or raw.lists == shared.lists:
                self.forget_own_listing(owner)
            elif known and raw != known.raw:
                self.own_listings[owner] = await self._publish(raw)
                self._on_change(self)
        except RpcError as error:
            reason = redact(error.message)[:200]
            log.warning("upstream.list_failed", upstream=self.name, method="tools/list", reason=reason)
        finally:
            del self._own_listing_tasks[owner]
            if owner in self._stale_owners:  # It changed again meanwhile.
                self._stale.set()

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

    def _listing_failed(self, error: Exception) -> None:
        self._stale.clear()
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
            self.own_listings = {
                owner: upstream.publish(each.raw) for owner, each in self.own_listings.items()
            }
        if before.settings.refresh != upstream.settings.refresh:
            self._stale.set()

    def stop_when_idle(self, now: float) -> None:
        since = now - self.settings.idle_timeout
        unused = self.last_used < since and not self.calls and not self.backend.watching
        if (self.settings.lazy or self.key) and unused and self.listing and self._listing_loop:
            self._listing_loop.cancel()
            self._listing_loop = self.failure = None
            self.listing_is_old = True
            self._attempted.clear()
        self.backend.stop_idle(since, everything=self._listing_loop is None)

    def close(self) -> Coroutine[None, None, None]:
        """Refuse further calls at once, and return the work that stops the backend."""
        self.closed = True
        self.settled.set()
        self._attempted.set()
        return self._stop()

    async def _stop(self) -> None:
        await self._tasks.cancel()
        await self.backend.close()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
