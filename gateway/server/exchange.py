"""One request from a client, on any front and in either era."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.protocol.caller import Caller, Scope
from gateway.protocol.codec import Json
from gateway.protocol.messages import notification
from gateway.protocol.questions import adapt_question, check_askable
from gateway.protocol.revisions import MODERN


class Sink:
    """Where a request's messages go before its response. This one, for a parked request, drops them."""

    session: str | None = None  # The legacy session that the client named.
    closed = False

    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []

    def close(self) -> None:
        self.closed = True
        for exchange in self.exchanges:
            exchange.client_left()

    def send(self, message: Json) -> None:
        """Never waits."""

    def begin_session(self, session: str) -> None:
        """Tell the client its new session."""


Asker = Callable[["Exchange", str, Json], Awaitable[Json]]


class Exchange(Caller):
    def __init__(self, scope: Scope, sink: Sink, version: str, capabilities: Json, asker: Asker) -> None:
        self.scope, self.sink, self.version, self.capabilities = scope, sink, version, capabilities
        self.modern = version == MODERN
        self.asker = asker
        self.cancelled = False
        self.task = task = asyncio.current_task()
        assert task
        self._loop = task.get_loop()
        self.started = self._loop.time()
        self._ended: asyncio.Event | None = None

    def notify(self, method: str, params: Json) -> None:
        self.sink.send(notification(method, params))

    async def ask(self, method: str, params: Json) -> Json:
        check_askable(self.capabilities, method, params)
        asked_at = self._loop.time()
        try:
            return await self.asker(self, method, adapt_question(params, self.modern))
        finally:
            self.started += self._loop.time() - asked_at  # The user's time is not the request's.

    def cancel(self) -> None:
        if self.task and not self.cancelled:
            self.cancelled = True
            self.task.cancel()

    def attach(self) -> None:
        """Hear when the client leaves."""
        self._attached = self.sink
        self.sink.exchanges.append(self)
        if self.sink.closed:
            self.client_left()

    def detach(self) -> None:
        """The request has ended, though its work may be parked; what its client does now is no matter."""
        self._attached.exchanges.remove(self)
        self.task = None

    def client_left(self) -> None:
        """For a modern client that is a cancellation. A legacy one's running call finishes."""
        self.stop()
        if self.modern:
            self.cancel()

    def stop(self) -> None:
        """Start no further call, and end a stream."""
        self.stopped = True
        if self._ended:
            self._ended.set()

    @property
    def is_stream(self) -> bool:
        return self._ended is not None

    async def stay_open(self, seconds: float | None) -> None:
        self._ended = asyncio.Event()
        timer = None if seconds is None else self._loop.call_later(seconds, self.stop)
        try:
            if not self.stopped:
                await self._ended.wait()
        finally:
            if timer:
                timer.cancel()
