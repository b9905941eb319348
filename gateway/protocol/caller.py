"""The one form of a request's sender, between the edge that received it and the edge that serves it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from gateway.protocol.account import Account
from gateway.protocol.codec import Json
from gateway.protocol.messages import APPS, LOG, LOG_LEVELS, PROGRESS, RequestId, declares


@dataclass(frozen=True, slots=True)
class Identity:
    """Who a key or a token stands for, and what the config grants them."""

    id: str  # Unique across keys and tokens; state is kept under it.
    name: str
    claims: Mapping[str, Any] = field(default_factory=dict)
    allow: tuple[str, ...] = ("*",)
    deny: tuple[str, ...] = ()
    read_only: bool = False
    admin: bool = False
    metrics_only: bool = False
    calls_per_minute: int | None = None
    concurrent_calls: int | None = None
    key_digest: bytes = b""  # Empty for a token.
    expires_at: float | None = None  # Unix time.
    signed_in: bool = False  # Whether the claims came through `auth.login`, and so follow its rules.
    provider_token: str = field(default="", repr=False)  # The issuer's own access token, for an exchange.

    @property
    def person(self) -> str:
        """Name the owner of sign-ins and secrets. A key's name can pass to another, so the key counts too."""
        return f"{self.id} {self.key_digest[:8].hex()}" if self.key_digest else self.id

    @property
    def display_name(self) -> str:
        """Return a name that people know, since a provider's subject is often just a number.

        Its owner may be able to choose it, so it is only ever shown, and decides nothing.
        """
        names = ("email", "preferred_username", "name") if self.signed_in else ()
        values = (value for name in names for value in self.claim(name))
        return next((value[:100] for value in values if value and value.isprintable()), self.name)

    def claim(self, name: str) -> list[str]:
        """A claim's values as text, whether it holds one or a list."""
        value = self.claims.get(name)
        values = value if isinstance(value, list | tuple) else [value]
        return [str(each) for each in values if type(each) in (str, int)]


# Without auth, everyone is this one caller.
ANYONE = Identity(id="", name="anonymous", admin=True)


@dataclass(slots=True)
class RequestContext:
    """Who connected, and to what. It is known before any message is read."""

    identity: Identity
    endpoint: str
    route: Mapping[str, str]
    headers: Mapping[str, str] | None = None  # None on a transport that has none.
    max_output_bytes: int | None = None
    account: Account = Account()  # noqa: RUF009 (it has no state)

    def as_json(self) -> Json:
        """The caller as guards and the hook see them."""
        who = self.identity
        person = {"name": who.name, "id": who.id, "admin": who.admin, "claims": dict(who.claims)}
        return {**person, "endpoint": self.endpoint, "route": dict(self.route)}

    def byte_limit(self, configured: int) -> int:
        """A client may lower the limit, never raise it."""
        return min(self.max_output_bytes or configured, configured)

    @property
    def owner(self) -> tuple[str, ...]:
        """What a handle or a saved result is bound to."""
        return (self.identity.id, self.endpoint, *self.route.values())


class LongWork(Protocol):
    """Work that goes on as a job, under an id, if it is still running after ``wait`` seconds."""

    wait: float | None

    def running(self) -> list[str]:
        """Return the names of the tools that the work is calling now."""

    def unfinished(self, job_id: str, *, cancelled: bool) -> Json:
        """Return the tool result that says how far the work has come."""

    async def save(self, job_id: str) -> None:
        """Save what the work has to keep, now that it has ended."""


class Caller(ABC):
    """A request's sender, and the way back to it."""

    context: RequestContext
    version: str
    modern: bool
    capabilities: Json
    started: float  # By the event loop's clock.
    session: str | None = None
    log_level: str | None = None
    progress_token: RequestId | None = None
    # Set when nobody is waiting for the answer, or the caller lost access: start no further call.
    stopped: bool = False
    waits: tuple[str, ...] = ()
    takes_tasks: bool = False  # Whether the client declared the tasks extension.

    @abstractmethod
    def notify(self, method: str, params: Json) -> None:
        """Send a notification. Never waits, so one slow client cannot hold up a shared link."""

    @abstractmethod
    def ask(self, method: str, params: Json) -> Awaitable[Json]:
        """Put a question to the client, in whichever way its era needs."""

    @abstractmethod
    def outlast(self, work: Coroutine[Any, Any, Json], long: LongWork) -> Awaitable[Json]:
        """Return the work's result, or an answer with a job's id if the work takes too long."""

    @abstractmethod
    def detach(self) -> None:
        """Have work that is inside ``outlast`` answer with its id now, since it is known to be long."""

    @abstractmethod
    def reach_job(self, job_id: str, order: Json) -> Awaitable[Json]:
        """Poll, answer or cancel one of this caller's jobs. ``server/jobs.py`` describes the order."""

    @property
    def shows_apps(self) -> bool:
        return declares(self.capabilities, APPS)

    @contextmanager
    def waiting_for(self, sentence: str) -> Iterator[None]:
        """Mark a wait for a person outside the client. The work's status says why, and it delays no drain."""
        self.waits += (sentence,)
        began = time.monotonic()
        try:
            yield
        finally:
            self.started += time.monotonic() - began  # A person's time does not count towards timeouts.
            index = self.waits.index(sentence)
            self.waits = self.waits[:index] + self.waits[index + 1 :]

    def report_progress(self, params: Json) -> None:
        if self.progress_token is not None:
            self.notify(PROGRESS, {**params, "progressToken": self.progress_token})

    def relay(self, method: str, params: Json) -> None:
        """Pass on an upstream's notification, leaving out logs that the client did not ask for."""
        if method == LOG:
            wanted = LOG_LEVELS[LOG_LEVELS.index(self.log_level) :] if self.log_level else ()
            if params.get("level") not in wanted:
                return
        self.notify(method, params)
