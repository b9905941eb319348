"""The seam between an upstream instance and the protocol that its server speaks.

A backend turns "what do you offer?" and "run this" into its own protocol. Everything else is done
above it, once for all backends: filters, names, pins, policy, limits, retrying a failed listing and
reloading. Listings and results have MCP's shapes, because clients receive them, but nothing here is
JSON-RPC: there are no ids, no handshake and no notifications.
"""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import structlog
from tenacity import AsyncRetrying, RetryCallState, wait_exponential_jitter

from gateway.catalog.listing import RawListing
from gateway.config.sandbox import GatewayPrivacy
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import METHOD_NOT_FOUND, LimitReached, RpcError
from gateway.protocol.headers import Marks
from gateway.store import Store
from gateway.store.vault import Vault
from gateway.telemetry.redaction import redact
from gateway.upstreams.personal import PersonalAccess

log = structlog.get_logger()

# The parameters with which a client resumes a request after it has answered the server's questions.
RESUMING = ("requestState", "inputResponses")

MAX_BACKOFF = 30.0

OnUpdate = Callable[[Json], None]


@dataclass(slots=True)
class Request:
    """One operation that a caller wants from an upstream.

    A backend that lists only tools receives only ``tools/call``, and needs only ``name``,
    ``arguments`` and ``caller``. The caller travels with each request, so that a backend chooses
    credentials and forwarded headers for that request, and not once for a connection.
    """

    method: str
    params: Json  # These use the upstream's own names, and lack the ``_meta`` keys of the client's hop.
    caller: Caller
    on_progress: Callable[[Json], None]
    marks: Marks = field(default_factory=dict)  # The arguments that the tool also wants as headers.
    # Whether the caller made this very request, and so can take an ``input_required`` result as it is.
    direct: bool = True
    # This runs after the client has answered the server's questions, and raises to withhold the answers.
    after_answer: Callable[[], Awaitable[None]] | None = None
    needs_task: bool = False  # Whether the tool says that it runs only as a task.

    @property
    def name(self) -> str:
        """The upstream's own name for the tool or prompt."""
        return str(self.params["name"])

    @property
    def arguments(self) -> Json:
        return self.params.get("arguments") or {}

    def forwarded_headers(self, settings: UpstreamSettings) -> dict[str, str]:
        """The caller's headers that the config says to pass on."""
        received = self.caller.context.headers or {}
        return {name: received[name] for name in settings.forward_headers if name in received}


@dataclass(frozen=True, slots=True)
class Subscription:
    """One listener's interest in a resource. It outlives reconnections, until it is cancelled."""

    tried: asyncio.Event  # It is set once the upstream has accepted, or has failed to for the first time.
    cancel: Callable[[], None]


class Host(Protocol):
    """What a backend may read of the instance that it serves, and what it may report to it."""

    name: str
    settings: UpstreamSettings  # A reload may replace these, so read them at each use.
    owner: str  # The id of the one caller that the instance serves, or "" if it serves many.
    isolates_callers: bool  # Whether it serves many callers who must not meet each other's state.
    closed: bool
    store: Store
    state_dir: Path
    caller_dir: Path | None  # The value of ``${caller.dir}``, if the settings use it.
    privacy: GatewayPrivacy
    key: tuple[str, ...]  # The route and caller values that tell it from the upstream's other instances.
    vault: Vault

    @property
    def personal(self) -> PersonalAccess | None:
        """The one person whose own credentials the instance uses, if any."""

    def listing_changed(self, owner: str = "") -> None:
        """Have the upstream listed again soon, and also ``owner``'s session if the news came from there."""

    def forget_own_listing(self, owner: str) -> None:
        """Forget what was listed in this caller's process or session alone."""

    def was_reset(self, request: Request, state: str | None) -> bool:
        """See ``ResetTracker.was_reset``."""

    def note_answer(self, request: Request, state: str | None, answer: Json | RpcError, reset: bool) -> None:
        """See ``ResetTracker.note_answer``."""

    def went_down(self, reason: str) -> None:
        """Show the upstream as down until it has been listed again."""


class Backend(ABC):
    """Speaks one protocol to one instance of an upstream. Its constructor does no I/O and cannot fail.

    Its errors are those of ``protocol/errors.py``: ``Unavailable`` if a request cannot have run,
    and ``OutcomeUnknown`` if it may have. The members after ``close`` matter only to a backend
    that holds processes or sessions.
    """

    @abstractmethod
    async def list(self, previous: RawListing | None) -> RawListing:
        """Return what the upstream offers now. The instance retries a failure, with back-off."""

    @abstractmethod
    async def call(self, request: Request) -> Json:
        """Run the request and return its result. Cancelling the task cancels the request."""

    async def watch(self, caller: Caller, uri: str, on_update: OnUpdate) -> Subscription:
        """Report each change of a resource. It is asked only of a backend whose listing offers that."""
        raise RpcError(METHOD_NOT_FOUND, "The server offers no subscriptions.")

    @abstractmethod
    async def close(self) -> None:
        """Release every process, connection and task."""

    async def list_for(self, owner: str, previous: RawListing) -> RawListing | None:
        """Return what one caller's own process or session offers, or None if they have none."""
        return None

    @property
    def version(self) -> str | None:
        """The revision of the protocol that the server speaks, once that is known."""
        return None

    @property
    def open_connections(self) -> int:
        return 0

    @property
    def watching(self) -> bool:
        """Whether any subscription is open."""
        return False

    def has_state_to_lose(self, ready: bool) -> bool:
        """Whether closing could cost a caller their state. ``ready`` says that the server is up."""
        return False

    def stop_idle(self, since: float, *, everything: bool) -> None:  # noqa: B027
        """Stop what has not been used ``since`` then: single callers' connections, or ``everything``."""

    def end_caller(self, owner: str) -> None:  # noqa: B027
        """Stop whatever serves this caller alone, as soon as it has no call running."""

    def drain(self) -> None:  # noqa: B027
        """Stop the connections that have no call running, because the instance has been replaced."""


def until_it_works(upstream: str, work: str, on_failure: Callable[[Exception], None]) -> AsyncRetrying:
    """The one retry policy, for ``work`` that is safe to repeat: capped back-off with jitter, without end."""

    def report(attempt: RetryCallState) -> None:
        error = attempt.outcome.exception() if attempt.outcome else None
        assert isinstance(error, Exception)
        if isinstance(error, RpcError):  # An outage can last for days, so only its start is shown by default.
            write = log.info if attempt.attempt_number == 1 else log.debug
            write("upstream.retrying", upstream=upstream, work=work, reason=redact(error.message)[:200])
        else:
            log.error("upstream.failed", upstream=upstream, work=work, exc_info=error)
        on_failure(error)

    wait = wait_exponential_jitter(multiplier=0.25, max=MAX_BACKOFF, jitter=0.25)
    return AsyncRetrying(wait=wait, before_sleep=report)


def at_capacity(name: str, settings: UpstreamSettings, last_uses: Iterable[float]) -> LimitReached:
    """A place becomes free when the one that has been unused for longest reaches ``idle_timeout``."""
    now = time.monotonic()
    seconds = min(last_uses, default=now) + settings.idle_timeout - now
    what = f"The server [{name}] already serves {settings.capacity} callers or routes (`max_instances`)."
    return LimitReached(what, max(math.ceil(seconds), 1))
