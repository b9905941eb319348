"""Streamable HTTP, in both eras: one POST a message, answered by JSON or by a stream."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from aiohttp import ClientResponse

from gateway.network import read_body
from gateway.protocol import errors
from gateway.protocol import headers as mcp
from gateway.protocol.codec import Json, MalformedJson, decode, encode
from gateway.protocol.errors import (
    HeadersRefused,
    OutcomeUnknown,
    Rejected,
    RpcError,
    Unavailable,
    UpstreamError,
)
from gateway.protocol.framing import Events
from gateway.protocol.messages import MESSAGE, Message
from gateway.protocol.revisions import MODERN
from gateway.tasks import Tasks
from gateway.upstreams.transports.base import Pending, Receiver, Transport
from gateway.upstreams.transports.client import NETWORK_ERRORS, HttpClient, broken

EVENT_STREAM = "text/event-stream"
POST_HEADERS = {"Content-Type": "application/json", "Accept": f"application/json, {EVENT_STREAM}"}

MAX_FRUITLESS_RESUMES = 5
_MAX_ERROR_BYTES = 2**20
STALE = re.compile(r"session|not initiali[sz]ed", re.IGNORECASE)
_ADVICE = {401: "; check its credentials", 403: "; check its credentials", 404: "; check its `url`"}


def _too_large(limit: int) -> OutcomeUnknown:
    return OutcomeUnknown(f"its answer is larger than `max_message_bytes` ({limit})")


def is_stream(response: ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith(EVENT_STREAM)


def status_error(status: int) -> UpstreamError:
    reason = f"it answered HTTP {status}{_ADVICE.get(status, '')}"
    if status in (400, 404, 405):
        return Rejected(reason)
    return Unavailable(reason) if status < 500 else OutcomeUnknown(reason)


async def error_body(response: ClientResponse) -> bytes:
    """The status has said what happened, so a body that cannot be had is no further failure."""
    try:
        return await read_body(response.content, _MAX_ERROR_BYTES) or b""
    except NETWORK_ERRORS:
        return b""


async def linger(response: ClientResponse) -> None:
    """A body's end follows what was needed of it shortly. Waiting for it keeps the connection in the pool."""
    with suppress(*NETWORK_ERRORS):
        async with response, asyncio.timeout(1):
            await response.content.wait_eof()


class HttpTransport(Transport):
    """Sends each message as a POST, and reads the reply from its response. It owns a legacy session's id."""

    has_streams = True

    def __init__(self, client: HttpClient, limit: int, receiver: Receiver) -> None:
        self._client, self._limit, self._receiver = client, limit, receiver
        self._own_stream = Events(limit)
        self._tasks = Tasks()

    def _session_headers(self) -> dict[str, str]:
        headers = {mcp.VERSION: self.version} if self.version else {}
        return {**headers, mcp.SESSION: self.session} if self.session else headers

    async def send(self, message: Json, headers: Mapping[str, str], pending: Pending | None) -> None:
        method = message.get("method", "")
        if self.version == MODERN or method == "server/discover":
            sent = {**headers, **POST_HEADERS, mcp.VERSION: MODERN, mcp.METHOD: method}
            if method in mcp.NAMED_BY:
                sent[mcp.NAME] = mcp.to_header(message["params"][mcp.NAMED_BY[method]])
        else:
            sent = {**headers, **POST_HEADERS, **self._session_headers()}
        response = await self._client.request("POST", sent, encode(message))
        try:
            if response.status >= 400:
                raise self._refusal(response.status, await error_body(response), pending)
            if method == "initialize":
                self.session = response.headers.get(mcp.SESSION)
            if pending is None:
                return
            if is_stream(response):
                streaming, response = response, None  # type: ignore[assignment]
                await self._read_reply(streaming, pending)
            else:
                if (body := await read_body(response.content, self._limit)) is None:
                    raise _too_large(self._limit)
                self._receiver.receive(body, pending)
                if not pending.reply.done():
                    raise OutcomeUnknown(
                        f"its answer (HTTP {response.status}) is not an MCP reply; check its `url`"
                    )
        except NETWORK_ERRORS as error:
            raise broken(error) from None
        finally:
            if response is not None:
                response.release()

    def _refusal(self, status: int, body: bytes, pending: Pending | None) -> RpcError:
        try:
            message = decode(body, MESSAGE)
        except MalformedJson:
            message = Message()
        if message.error is None or status in (401, 403):
            return status_error(status)
        error = RpcError.of(message.error)
        answers_us = pending is not None and message.id == pending.id
        if status == 400 and error.code == errors.UNSUPPORTED_VERSION:
            return errors.version_refused(error)
        # Servers say that a session is gone with either status, and with almost any code.
        if status in (400, 404) and not (answers_us and self.version == MODERN):
            about_the_request = error.code in errors.ABOUT_THE_REQUEST
            says_so = STALE.search(error.message) and not (answers_us and about_the_request)
            if says_so or (status == 404 and self.session and not about_the_request):
                return Rejected(f"it answered HTTP {status}: {error.message}")
        if status == 400 and error.code == errors.HEADER_MISMATCH and self.version in (MODERN, None):
            return HeadersRefused(f"it refused the request's headers: {error.message}")
        return error if answers_us or status == 400 else status_error(status)

    async def _read_reply(self, response: ClientResponse, pending: Pending) -> None:
        """Follow a request's stream to its reply. A legacy server may end it early, to be resumed."""
        events, fruitless = Events(self._limit), 0
        while True:
            seen = events.last_id
            await self._read_events(response, events, pending)
            if pending.reply.done():
                return
            fruitless = fruitless + 1 if events.last_id == seen else 0
            # A server that gave a retry time asked to be polled; the call's timeout ends that.
            given_up = fruitless > MAX_FRUITLESS_RESUMES and events.retry_seconds is None
            if self.version == MODERN or events.last_id is None or given_up:
                raise OutcomeUnknown("its stream ended before the answer")
            await asyncio.sleep(max(events.retry_seconds or 0, 0.1))
            try:
                response = await self._get(events)
            except UpstreamError as error:
                raise OutcomeUnknown(f"its stream ended, and could not be resumed: {error}") from None

    async def _get(self, events: Events) -> ClientResponse:
        events.reconnect()
        headers = {"Accept": EVENT_STREAM, **self._session_headers()}
        if events.last_id and events.last_id.isprintable():
            headers["Last-Event-ID"] = events.last_id
        response = await self._client.request("GET", headers)
        if response.status == 200 and is_stream(response):
            return response
        response.release()
        raise status_error(response.status if response.status >= 400 else 405)

    async def _read_events(self, response: ClientResponse, events: Events, pending: Pending | None) -> None:
        """Read until the reply, or the stream's end. Releases the response."""
        try:
            while chunk := await response.content.readany():
                for event in events.feed(chunk):
                    if event.name == "message":
                        self._receiver.receive(event.data, pending)
                    elif event.name == "endpoint" and not self.version:
                        raise Rejected("it speaks the old HTTP+SSE transport")
                if pending and pending.reply.done():
                    break
                if pending and events.skipping:
                    raise _too_large(self._limit)
        except NETWORK_ERRORS:
            response.close()
        except BaseException:
            response.close()
            raise
        else:
            if not response.content.is_eof():
                self._tasks.spawn(linger(response))

    async def follow(self, on_open: Callable[[], None]) -> bool:
        await asyncio.sleep(self._own_stream.retry_seconds or 0)
        try:
            response = await self._get(self._own_stream)
        except Rejected:
            # A stale event id must not cost the stream; anything else means that there is none.
            stale_id, self._own_stream = self._own_stream.last_id, Events(self._limit)
            return stale_id is not None
        on_open()
        await self._read_events(response, self._own_stream, None)
        return True

    async def close(self) -> None:
        await self._tasks.cancel()

    async def end_session(self) -> None:
        if self.session:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(1):
                    (await self._client.request("DELETE", self._session_headers())).release()
