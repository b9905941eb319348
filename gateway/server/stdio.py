"""The stdio front, for a client that can only launch a command."""

import asyncio
import os
import threading
from contextlib import suppress
from dataclasses import replace

from gateway.capacity.budget import Budget, BudgetAccount
from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import Json, one_line
from gateway.protocol.errors import BadRequest, Refused
from gateway.protocol.framing import Lines, Oversized
from gateway.protocol.messages import CANCELLED, Message, error_response, notification, read_messages
from gateway.protocol.revisions import WITH_ARRAYS
from gateway.routing.runtime import Current
from gateway.server.caller import MAX_UNSENT_BYTES, Sink
from gateway.server.dispatcher import Dispatcher
from gateway.server.methods import LISTEN
from gateway.server.sessions import new_session
from gateway.tasks import Tasks
from gateway.telemetry.logs import ThreadedWriter


class StdioFront(Sink):
    """Reads one client's messages from standard input, and writes all of its answers to standard output."""

    def __init__(
        self, current: Current, dispatcher: Dispatcher, budget: Budget, context: RequestContext
    ) -> None:
        super().__init__()
        self.session = new_session(WITH_ARRAYS, {})  # Until ``initialize``; a cancellation needs one.
        self._tasks, self._budget = Tasks(), budget
        self._current, self._dispatcher, self._context = current, dispatcher, context
        self._limit, self._new_session = current.runtime.config.server.max_request_bytes, False
        self._stdout = ThreadedWriter(1)

    def send(self, message: Json | list[Json]) -> None:
        if self._stdout.unsent < MAX_UNSENT_BYTES or "id" in message or isinstance(message, list):
            self._stdout.write(one_line(message) + b"\n")

    async def finish(self, seconds: float) -> None:
        """Give the client this long, and at least a second, to read the last answers."""
        await self._tasks.finish()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(seconds, 1)):
                while self._stdout.unsent:  # noqa: ASYNC110 (a wait in a thread would outlast a second signal)
                    await asyncio.sleep(0.01)

    def begin_session(self, session: str) -> None:
        self.session, self._new_session = session, True

    async def read_to_end(self) -> None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def read() -> None:
            lines = Lines(self._limit)
            with suppress(RuntimeError):  # The loop closed first.
                while chunk := os.read(0, 2**18):
                    loop.call_soon_threadsafe(self._receive, lines.feed(chunk))
                loop.call_soon_threadsafe(self._receive, lines.feed(b"\n"))
                loop.call_soon_threadsafe(ended.set)

        # A thread, since the event loop cannot watch a file; a daemon, since a read cannot be cancelled.
        threading.Thread(target=read, daemon=True).start()
        await ended.wait()

    def _receive(self, lines: list[bytes]) -> None:
        for line in lines:
            if line.strip():
                self._tasks.spawn(self._serve(line))

    async def _serve(self, line: bytes) -> None:
        account = BudgetAccount(self._budget, self._context.identity.id)
        try:
            if type(line) is Oversized:
                message = f"The request is larger than `server.max_request_bytes` ({self._limit})."
                raise BadRequest(message)
            received = read_messages(line)
            if not self._current.runtime.gatekeeper.renew(self._context):
                return self._turn_away(received if isinstance(received, list) else [received])
            context = replace(self._context, account=account)
            if isinstance(received, list):
                answer = await self._dispatcher.serve_array(received, context, self)
            else:
                answer = await self._dispatcher.serve(received, context, self)
        except BadRequest as error:
            return self.send(error_response(None, error.body()))
        finally:
            if not account.kept:
                account.clear()
        if answer.message is not None:
            self.send(answer.message)
        if isinstance(received, Message) and received.method == LISTEN and "result" in (answer.message or ()):
            self.send(notification(CANCELLED, {"requestId": received.id}))  # Stdio has no stream to close.
        if self._new_session:
            self._new_session = False
            await self._dispatcher.stream_session(self._context, self, lambda: None)
        return None

    def _turn_away(self, received: list[Message]) -> None:
        error = Refused("This key, or this endpoint, is no longer in the config.")
        for message in received:
            if message.method and message.id is not None:
                self.send(error_response(message.id, error.body()))
