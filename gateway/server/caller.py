"""One request from a client, on any front and in either era."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from gateway.protocol.caller import Caller, RequestContext
from gateway.protocol.codec import Json
from gateway.protocol.messages import RequestId, notification
from gateway.protocol.questions import adapt_question, check_askable
from gateway.protocol.revisions import MODERN

# A client that falls this far behind loses notifications, never a question or its response.
MAX_UNSENT_BYTES = 4 * 2**20


class Sink:
    """Where a request's messages go before its response. This one, for a parked request, drops them."""

    session: str | None = None  # The legacy session that the client named.
    closed = False

    def __init__(self) -> None:
        self.exchanges: list[ClientCaller] = []

    def close(self) -> None:
        self.closed = True
        for exchange in self.exchanges:
            exchange.client_left()

    def send(self, message: Json) -> None:
        """Never waits."""

    def begin_session(self, session: str) -> None:
        """Tell the client its new session."""


Asker = Callable[["ClientCaller", str, Json], Awaitable[Json]]


class ClientCaller(Caller):
    request_id: RequestId | None = None  # None for a legacy session's own stream.
    is_stream = False  # It only listens, and has no end of its own.

    def __init__(
        self, context: RequestContext, sink: Sink, version: str, capabilities: Json, asker: Asker
    ) -> None:
        self.context, self.sink, self.version, self.capabilities = context, sink, version, capabilities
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

    async def stay_open(self) -> None:
        """Until it is stopped, or its token expires."""
        self._ended, expires_at = asyncio.Event(), self.context.identity.expires_at
        timer = None if expires_at is None else self._loop.call_later(expires_at - time.time(), self.stop)
        try:
            if not self.stopped:
                await self._ended.wait()
        finally:
            if timer:
                timer.cancel()
