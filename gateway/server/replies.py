"""An HTTP reply: plain JSON if it is ready soon with nothing to stream, and otherwise SSE."""

import asyncio
from contextlib import suppress

from aiohttp import web

from gateway.protocol import headers as mcp
from gateway.protocol.codec import Json, encode, one_line
from gateway.protocol.framing import KEEP_ALIVE, sse_event
from gateway.server.caller import MAX_UNSENT_BYTES, Sink
from gateway.server.dispatcher import Answer

STREAM_AFTER = 4.9
KEEP_ALIVE_INTERVAL = 15.0

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


class HttpReply(Sink):
    """The reply to one HTTP request. It turns into a stream at its first message, or after a few seconds."""

    def __init__(self, request: web.BaseRequest, headers: dict[str, str]) -> None:
        super().__init__()
        self.session = request.headers.get(mcp.SESSION)
        self._request, self._headers, self.closed = request, headers, request.transport is None
        self._writer: asyncio.Task[web.StreamResponse] | None = None
        self._timer = asyncio.get_running_loop().call_later(STREAM_AFTER, self.start_stream)

    def begin_session(self, session: str) -> None:
        self._headers[mcp.SESSION] = session

    def send(self, message: Json) -> None:
        self.start_stream()
        if not self.closed and (len(self._unsent) < MAX_UNSENT_BYTES or "id" in message):
            self._unsent += sse_event(one_line(message))
            self._has_data.set()

    def start_stream(self) -> None:
        if self._writer is None and not self.closed:
            self._unsent, self._has_data, self._last = bytearray(), asyncio.Event(), False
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
                    data, self._unsent = self._unsent, bytearray()
                    await response.write(data or KEEP_ALIVE)
            await response.write_eof(bytes(self._unsent))
        except ConnectionError:
            self.close()
        return response

    async def finish(self, answer: Answer) -> web.StreamResponse:
        self._timer.cancel()
        if answer.message is None and answer.status == 200:
            self.start_stream()  # A cancelled request gets a stream that ends with no response.
        self.closed = True
        if self._writer is None:
            if answer.message is None:
                return web.Response(status=answer.status, headers=self._headers)
            if answer.status == 503:
                self._headers["Retry-After"] = "1"
            return json_response(answer.message, answer.status, self._headers)
        for message in answer.message if isinstance(answer.message, list) else filter(None, [answer.message]):
            self._unsent += sse_event(one_line(message))
        self._last = True
        self._has_data.set()
        return await self._writer

    def abandon(self) -> None:
        self._timer.cancel()
        self.closed = True
        if self._writer:
            self._writer.cancel()
