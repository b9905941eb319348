"""What a link needs of a transport. No error of a library or of the system gets past one."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.protocol.account import Given
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import RpcError

OnProgress = Callable[[Json], None]

NO_HEADERS: Mapping[str, str] = {}


@dataclass(slots=True, eq=False)
class Pending:
    """A request that waits for its reply. Only its link changes it; a transport only reads it."""

    id: int
    reply: asyncio.Future[Json | RpcError | Given]  # A large reply is given as its unread bytes.
    task: asyncio.Task[Any]
    caller: Caller | None = None
    on_progress: OnProgress | None = None
    on_acknowledged: Callable[[], None] | None = None
    after_answer: Callable[[], Awaitable[None]] | None = None
    questions: int = 0  # Those that are waiting for the user.
    room: int = 0  # The bytes that the caller's account holds for the reply.
    timed_out: bool = False
    timer: asyncio.TimerHandle | None = None


class Receiver(Protocol):
    """Takes what arrives on a transport."""

    def receive(self, data: bytes, during: Pending | None = None) -> None:
        """Take one message. ``during`` is the request on whose own stream it came."""

    async def make_room(self, pending: Pending, size: int) -> None:
        """Wait until more of a large reply of at most this size may be read. Raises ``OutcomeUnknown``."""

    def lost(self, reason: str) -> None:
        """Nothing more will arrive."""


class Transport(ABC):
    """Carries one connection's messages, and hands those that arrive to the receiver in its constructor."""

    # Set by the handshake, for transports that repeat them in headers.
    version: str | None = None
    session: str | None = None
    # Whether each request has a stream of its own.
    has_streams = False

    async def open(self) -> None:  # noqa: B027
        """Start the process, or the stream that carries everything."""

    @abstractmethod
    async def send(self, message: Json, headers: Mapping[str, str], pending: Pending | None) -> None:
        """Raises ``Unavailable`` only if the message cannot have run."""

    async def follow(self, on_open: Callable[[], None]) -> bool:
        """Read a legacy session's own stream until it ends. False if there is no such stream."""
        return False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop reading the stream that all requests share, if there is one."""
        yield

    def explain_failure(self, since: float) -> str:
        """A sentence on what the gateway kept from the server since this ``time.monotonic``, or nothing."""
        return ""

    @abstractmethod
    async def close(self) -> None: ...

    async def end_session(self) -> None:  # noqa: B027
        """Tell the upstream to drop a session that outlives its connections."""


MakeTransport = Callable[[Receiver], Transport]
