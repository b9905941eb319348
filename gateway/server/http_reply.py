"""The reply to one HTTP request: plain JSON or a stream of events, written at the client's pace."""

import asyncio
import time
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache

from aiohttp import HttpVersion11, web

from gateway.capacity.budget import STALLED_SECONDS
from gateway.protocol import headers as mcp
from gateway.protocol.account import COUNTED, LARGE, Account
from gateway.protocol.codec import Json, encode, encode_in_pieces, one_line
from gateway.protocol.framing import EVENT_END, EVENT_START, KEEP_ALIVE, sse_event
from gateway.server.caller import MAX_UNSENT_BYTES, Sink
from gateway.server.dispatcher import Answer

STREAM_AFTER = 4.9
KEEP_ALIVE_INTERVAL = 15.0
# The kernel takes this much of an answer at once. A longer one is written as its client reads it.
SLICE_BYTES = 2**17

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def retry_after(data: Json | None) -> dict[str, str]:
    return {"Retry-After": str((data or {}).get("retryAfter", 1))}


@lru_cache(maxsize=1)
def _usual_head(second: int) -> bytes:
    lines = ["HTTP/1.1 200 OK", f"Date: {formatdate(second, usegmt=True)}", "Content-Type: application/json"]
    return "\r\n".join([*lines, "Content-Length: %d", "", "%b"]).encode()


class _AlreadyWritten(web.StreamResponse):
    """Tells aiohttp that the answer is on its way, and that the connection stays open."""

    keep_alive = True

    async def prepare(self, request: web.BaseRequest) -> None: ...

    async def write_eof(self, data: bytes = b"") -> None: ...


_ALREADY_WRITTEN = _AlreadyWritten()


class HttpReply(Sink):
    """The reply to one HTTP request. It turns into a stream at its first message, or after a few seconds."""

    def __init__(self, request: web.BaseRequest, headers: dict[str, str], account: Account) -> None:
        super().__init__()
        self._account = account
        self.session = request.headers.get(mcp.SESSION)
        self._request, self._headers, self.closed = request, headers, request.transport is None
        self._writer: asyncio.Task[web.StreamResponse] | None = None
        self._timer = asyncio.get_running_loop().call_later(STREAM_AFTER, self.start_stream)

    def begin_session(self, session: str) -> None:
        self._headers[mcp.SESSION] = session

    def send(self, message: Json) -> None:
        self.start_stream()
        if self.closed or (len(self._unsent) >= MAX_UNSENT_BYTES and "id" not in message):
            return
        event = sse_event(one_line(message))
        if len(self._unsent) + len(event) > COUNTED and "id" not in message:
            if not self._account.try_take(len(event)):
                return
            self._counted += len(event)
        self._unsent += event
        self._has_data.set()

    def start_stream(self) -> None:
        if self._writer is None and not self.closed:
            self._unsent, self._has_data, self._last = bytearray(), asyncio.Event(), False
            self._counted = 0  # How much of what is unsent the account holds.
            self._large_answer: list[memoryview] = []
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> web.StreamResponse:
        response = web.StreamResponse(headers=self._headers | _STREAM_HEADERS)
        try:
            await response.prepare(self._request)
            if not self._unsent:  # Some proxies hold the headers back until there is a body.
                await response.write(KEEP_ALIVE)
            while not self._last:
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEP_ALIVE_INTERVAL):
                        await self._has_data.wait()
                if not self._last:
                    self._has_data.clear()
                    data, counted, self._unsent, self._counted = self._unsent, self._counted, bytearray(), 0
                    if counted:
                        await self._write_slices(response, [memoryview(data)])
                        self._account.give_back(counted)
                    else:
                        await response.write(data or KEEP_ALIVE)
            if self._large_answer:
                await self._write_slices(response, [memoryview(self._unsent + EVENT_START)])
                await self._write_slices(response, self._large_answer, as_one_line=True)
                self._unsent = bytearray(EVENT_END)
            await response.write_eof(bytes(self._unsent))
        except ConnectionError:
            self.close()
        return response

    async def _write_slices(
        self, response: web.StreamResponse, pieces: list[memoryview], *, as_one_line: bool = False
    ) -> None:
        """Write at the client's pace, and let the event loop serve others between the slices."""
        try:
            for piece in pieces:
                for start in range(0, len(piece), SLICE_BYTES):
                    self._watch_for_stall()
                    data = bytes(piece[start : start + SLICE_BYTES])
                    await response.write(data.translate(None, b"\r\n") if as_one_line else data)
                    await self._account.pace()
        finally:
            self._timer.cancel()

    def _watch_for_stall(self) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(STALLED_SECONDS, self._stalled)

    def _stalled(self) -> None:
        if (transport := self._request.transport) and self._account.gives_way():
            transport.abort()
        else:
            self._watch_for_stall()

    def _encode(self, message: Json | list[Json]) -> bytes | list[memoryview]:
        """A large answer comes in pieces, and counts towards the budget until its client has read it."""
        if self._account.size > LARGE:
            pieces = list(encode_in_pieces(message))
        elif len(body := encode(message)) <= SLICE_BYTES:
            return body
        else:
            pieces = [memoryview(body)]
        self._account.add(max(sum(map(len, pieces)) - self._account.size, 0))
        return pieces

    async def _write_large(self, pieces: list[memoryview], status: int) -> web.StreamResponse:
        response = web.StreamResponse(status=status, headers=self._headers)
        response.content_type, response.content_length = "application/json", sum(map(len, pieces))
        with suppress(ConnectionError):
            await response.prepare(self._request)
            await self._write_slices(response, pieces)
        return response

    def _write_at_once(self, body: bytes) -> bool:
        """Write the usual answer behind a ready-made head, since building a response is a tenth of a call.

        Anything else goes through aiohttp: other headers, a last request, or a client that reads slowly.
        """
        request = self._request
        transport = request.transport
        if self._headers or not (transport and request.keep_alive and request.version == HttpVersion11):
            return False
        if transport.is_closing() or transport.get_write_buffer_size():
            return False
        transport.write(_usual_head(int(time.time())) % (len(body), body))
        return True

    async def finish(self, answer: Answer) -> web.StreamResponse:
        self._timer.cancel()
        if answer.message is None and answer.status == 200:
            self.start_stream()  # A cancelled request gets a stream that ends with no response.
        self.closed = True
        if self._writer is None:
            if answer.message is None:
                return web.Response(status=answer.status, headers=self._headers)
            if answer.status == 503 and isinstance(answer.message, dict):
                self._headers |= retry_after(answer.message["error"].get("data"))
            if isinstance(body := self._encode(answer.message), list):
                return await self._write_large(body, answer.status)
            if answer.status == 200 and self._write_at_once(body):
                return _ALREADY_WRITTEN
            return web.Response(
                body=body, status=answer.status, headers=self._headers, content_type="application/json"
            )
        if isinstance(answer.message, dict) and isinstance(body := self._encode(answer.message), list):
            self._large_answer = body
        else:
            for message in (
                answer.message if isinstance(answer.message, list) else filter(None, [answer.message])
            ):
                self._unsent += sse_event(one_line(message))
        self._last = True
        self._has_data.set()
        return await self._writer

    def abandon(self) -> None:
        self._timer.cancel()
        self.closed = True
        if self._writer:
            self._writer.cancel()
