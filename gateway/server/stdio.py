"""The stdio front, for a client that can only launch a command."""

import asyncio
import os
import sys
import threading
from contextlib import suppress

from gateway.access.identity import Gatekeeper
from gateway.protocol import errors
from gateway.protocol.caller import Scope
from gateway.protocol.codec import Json, one_line
from gateway.protocol.framing import Lines, Oversized
from gateway.protocol.revisions import WITH_ARRAYS
from gateway.protocol.sessions import new_session
from gateway.server.dispatcher import Dispatcher, refusal
from gateway.server.eras import BadRequest, read_messages
from gateway.server.exchange import Sink
from gateway.tasks import Tasks


class StdioFront(Sink):
    def __init__(
        self, dispatcher: Dispatcher, gatekeeper: Gatekeeper, scope: Scope, max_request_bytes: int
    ) -> None:
        super().__init__()
        self.session = new_session(WITH_ARRAYS, {})  # Until ``initialize``; a cancellation needs one.
        self.tasks = Tasks()
        self._dispatcher, self._scope, self._limit = dispatcher, scope, max_request_bytes
        self._gatekeeper, self._new_session = gatekeeper, False

    def send(self, message: Json | list[Json]) -> None:
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(one_line(message) + b"\n")
            sys.stdout.buffer.flush()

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
                self.tasks.spawn(self._serve(line))

    async def _serve(self, line: bytes) -> None:
        try:
            if type(line) is Oversized:
                message = f"The request is larger than `server.max_request_bytes` ({self._limit})."
                raise BadRequest(errors.INVALID_REQUEST, message)
            if not self._gatekeeper.renew(self._scope):
                raise BadRequest(errors.REFUSED, "This key, or this endpoint, is no longer in the config.")
            if isinstance(received := read_messages(line), list):
                answer = await self._dispatcher.serve_array(received, self._scope, self)
            else:
                answer = await self._dispatcher.serve(received, self._scope, self)
        except BadRequest as error:
            answer = refusal(error)
        if answer.message is not None:
            self.send(answer.message)
        if self._new_session:
            self._new_session = False
            await self._dispatcher.stream_session(
                await self._dispatcher.legacy_exchange(self._scope, self), lambda: None
            )
