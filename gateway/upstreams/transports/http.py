"""Streamable HTTP, in both eras: one POST a message, answered by JSON or by a stream."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import ClientResponse
from yarl import URL

from gateway.network import read_body
from gateway.protocol import errors, messages
from gateway.protocol import headers as mcp
from gateway.protocol.account import LARGE
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, encode, encode_in_pieces
from gateway.protocol.errors import (
    HeadersRefused,
    OutcomeUnknown,
    Rejected,
    RpcError,
    Unavailable,
    UpstreamError,
)
from gateway.protocol.framing import Events
from gateway.protocol.revisions import MODERN
from gateway.tasks import Tasks
from gateway.upstreams.transports.base import NO_HEADERS, Pending, Receiver, Transport
from gateway.upstreams.transports.client import NETWORK_ERRORS, Cookies, HttpClient, NotAboutTheToken, broken
from gateway.upstreams.transports.refusals import Refusal, says_session_is_lost

EVENT_STREAM = "text/event-stream"
POST_HEADERS = {"Content-Type": "application/json", "Accept": f"application/json, {EVENT_STREAM}"}

MAX_FRUITLESS_RESUMES = 5
PING_TIMEOUT = 5
_EVENT_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")


def _too_large(limit: int) -> OutcomeUnknown:
    return OutcomeUnknown(f"its answer is larger than `max_message_bytes` ({limit})")


def is_stream(response: ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith(EVENT_STREAM)


async def linger(response: ClientResponse) -> None:
    """Wait briefly for the end of a body that is no longer needed, so that its connection can be reused."""
    with suppress(*NETWORK_ERRORS):
        async with response, asyncio.timeout(1):
            await response.content.wait_eof()


class PostingTransport(Transport):
    """Does what both HTTP transports do: posts a message, keeps cookies, and decides what a refusal means."""

    def __init__(self, client: HttpClient, limit: int, receiver: Receiver) -> None:
        self._client, self._limit, self._receiver = client, limit, receiver
        self._endpoint: URL | None = None  # Where messages go, if not to the upstream's own URL.
        self._cookies = Cookies()
        self._tasks = Tasks()
        self._pauses: set[asyncio.Future[None]] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses.add(resumed := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._pauses.remove(resumed)
            resumed.set_result(None)

    def _headers_for(self, message: Json) -> Mapping[str, str]:
        return NO_HEADERS

    async def _post(
        self, message: Json, headers: Mapping[str, str], caller: Caller | None
    ) -> ClientResponse | Refusal:
        sent = {**headers, **POST_HEADERS, **self._headers_for(message)}
        cookies = self._cookies.of(self._client.sender(caller)) if caller else self._cookies
        if caller and caller.context.account.size > LARGE:
            body = await caller.context.account.join(encode_in_pieces(message, depth=3))
        else:
            body = encode(message)
        try:
            response = await self._client.request("POST", sent, body, self._endpoint, cookies)
        except NotAboutTheToken as error:
            return error.refusal
        return response if response.status < 400 else await Refusal.read(response, message.get("id"), headers)

    async def _open_stream(self, headers: Mapping[str, str], *, again: bool = False) -> ClientResponse:
        """Raises ``Rejected`` if there is no such stream, and another error if a later try may work."""
        response = await self._client.request(
            "GET", {"Accept": EVENT_STREAM, **headers}, cookies=self._cookies
        )
        if response.status >= 400:
            refusal = await Refusal.read(response)
            # A server that has not noticed the end of the last stream refuses a second one for a while.
            if refusal.status == 409 or (again and refusal.status == 400 and not refusal.blames_the_session):
                raise Unavailable(refusal.describe())
            raise refusal.of_an_opening()
        if not is_stream(response):
            response.release()
            raise Rejected(f"its answer (HTTP {response.status}) is not a stream; check its `url`")
        return response

    async def _read_events(self, response: ClientResponse, events: Events, pending: Pending | None) -> None:
        """Read until the reply, or the stream's end. Releases the response."""
        try:
            while chunk := await response.content.readany():
                for event in events.feed(chunk):
                    if event.name == "message":
                        self._receiver.receive(event.data, pending)
                    elif event.name == "endpoint":
                        self._on_endpoint(event.data.decode(errors="replace"), response.url)
                if pending and pending.reply.done():
                    break
                if pending and events.skipping:
                    raise _too_large(self._limit)
                if pending and events.size > LARGE:
                    await self._receiver.make_room(pending, self._limit)
                elif not pending and self._pauses:
                    await asyncio.wait(self._pauses)
        except NETWORK_ERRORS:
            response.close()
        except BaseException:
            response.close()
            raise
        else:
            if not response.content.is_eof():
                self._tasks.spawn(linger(response))

    def _on_endpoint(self, reference: str, base: URL) -> None:
        if not self.version:
            raise Rejected("it speaks the old HTTP+SSE transport")

    async def _judge(self, refusal: Refusal, message: Json) -> RpcError:
        """Return the error that a refusal stands for. Only ``Rejected`` lets the request be sent again."""
        if refusal.status == 400 and (error := refusal.error):
            if error.code == errors.UNSUPPORTED_VERSION:
                return errors.version_refused(error)
            if error.code == errors.HEADER_MISMATCH and self.version in (MODERN, None):
                return HeadersRefused(f"it refused the request's headers: {error.message}")
        if not self.version:
            answered = refusal.error and not refusal.blames_the_session
            return refusal.of_the_request() if answered and refusal.has_our_id else refusal.of_an_opening()
        if self.version == MODERN and refusal.has_our_id:
            return refusal.of_the_request()
        if not refusal.proves_session_lost and not (
            refusal.casts_doubt_on_session and await self._refuses_a_ping_too(refusal.status, message)
        ):
            return refusal.of_the_request()
        if refusal.status < 500 or message.get("method") != "tools/call":
            return Rejected(refusal.describe())
        # The next call gets a new session, but this one may have run.
        self._receiver.lost(refusal.describe())
        return OutcomeUnknown(refusal.describe())

    async def _refuses_a_ping_too(self, status: int, refused: Json) -> bool:
        """Ask the server whether it still knows the session, with a request that no filter objects to."""
        method, params = "ping", {}
        if self.version == MODERN:
            meta = messages.object_in(refused.get("params", {}), "_meta")
            terms = (messages.VERSION_KEY, messages.CAPABILITIES_KEY, messages.CLIENT_INFO_KEY)
            method, params = "server/discover", {"_meta": {key: meta[key] for key in terms if key in meta}}
        # The link numbers its requests from 1, so it ignores the answer to this one.
        ping = messages.request(-1 - secrets.randbelow(2**31 - 1), method, params)
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(PING_TIMEOUT):
                answer = await self._post(ping, NO_HEADERS, None)
                if isinstance(answer, Refusal):
                    return answer.status == status and answer.casts_doubt_on_session
                if status < 400 and not is_stream(answer):
                    return (await Refusal.read(answer)).blames_the_session
                answer.release()
        return False

    async def close(self) -> None:
        await self._tasks.cancel()


class HttpTransport(PostingTransport):
    """Reads each reply from the response to its POST, and owns a legacy session's id."""

    has_streams = True

    def __init__(self, client: HttpClient, limit: int, receiver: Receiver) -> None:
        super().__init__(client, limit, receiver)
        self._own_stream = Events(limit)
        self._own_stream_ended: asyncio.Future[None] | None = None  # None until it has first been open.

    def session_cookies(self) -> str:
        """Return the cookies that another replica needs to reach this session's server."""
        return self._cookies.added_to({}, self._client.url).get("Cookie", "")

    def adopt_cookies(self, cookies: str) -> None:
        self._cookies.replace(cookies, self._client.url)

    def _session_headers(self) -> dict[str, str]:
        headers = {mcp.VERSION: self.version} if self.version else {}
        return {**headers, mcp.SESSION: self.session} if self.session else headers

    def _headers_for(self, message: Json) -> Mapping[str, str]:
        method = message.get("method", "")
        if self.version != MODERN and method != "server/discover":
            return self._session_headers()
        headers = {mcp.VERSION: MODERN, mcp.METHOD: method}
        if method in mcp.NAMED_BY:
            headers[mcp.NAME] = mcp.to_header(message["params"][mcp.NAMED_BY[method]])
        return headers

    async def send(self, message: Json, headers: Mapping[str, str], pending: Pending | None) -> None:
        response = await self._post(message, headers, pending.caller if pending else None)
        if isinstance(response, Refusal):
            if response.status == 400 and "id" not in message and "params" not in message:
                # Some servers require `params`, though the protocol does not.
                await self.send({**message, "params": {}}, headers, pending)
                return
            raise await self._judge(response, message)
        if message.get("method") == "initialize":
            self.session = response.headers.get(mcp.SESSION)
        if pending is None:
            response.release()
        elif is_stream(response):
            await self._read_reply(response, pending)
        else:
            await self._read_json(response, pending)
            error = pending.reply.result()
            blames_the_session = (
                self.session and isinstance(error, RpcError) and says_session_is_lost(str(error))
            )
            if blames_the_session and await self._refuses_a_ping_too(response.status, message):
                self._receiver.lost(f"it no longer knows the session: {error}")

    async def _read_json(self, response: ClientResponse, pending: Pending) -> None:
        length = None if "Content-Encoding" in response.headers else response.content_length
        make_room = partial(self._receiver.make_room, pending, min(length or self._limit, self._limit))
        try:
            body = await read_body(response.content, self._limit, make_room)
        except NETWORK_ERRORS as error:
            raise broken(error) from None
        finally:
            response.release()
        if body is None:
            raise _too_large(self._limit)
        if body.startswith(_EVENT_FIELDS):  # A stream that lacks its Content-Type.
            for event in Events(self._limit).feed(body + b"\n\n"):
                self._receiver.receive(event.data, pending)
        elif response.status != 202 or body.startswith((b"{", b"[")):
            self._receiver.receive(body, pending)
        if response.status == 202 and self._own_stream_ended:  # Some servers answer on the session's stream.
            either: list[asyncio.Future[Any]] = [pending.reply, self._own_stream_ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not pending.reply.done():
                raise OutcomeUnknown("its stream ended before the answer")
        if not pending.reply.done():
            raise OutcomeUnknown(f"its answer (HTTP {response.status}) is not an MCP reply; check its `url`")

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
        headers = self._session_headers()
        if events.last_id and events.last_id.isprintable():
            headers["Last-Event-ID"] = events.last_id
        # With an event id, a 400 more likely means that the server has forgotten the id.
        return await self._open_stream(headers, again=bool(self._own_stream_ended) and not events.last_id)

    async def follow(self, on_open: Callable[[], None]) -> bool:
        await asyncio.sleep(self._own_stream.retry_seconds or 0)
        try:
            response = await self._get(self._own_stream)
        except Rejected:
            # A stale event id must not cost the stream; anything else means that there is none.
            stale_id, self._own_stream = self._own_stream.last_id, Events(self._limit)
            return stale_id is not None
        ended = self._own_stream_ended = asyncio.get_running_loop().create_future()
        on_open()
        try:
            await self._read_events(response, self._own_stream, None)
        finally:
            ended.set_result(None)
        return True

    async def end_session(self) -> None:
        if self.session:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(1):
                    headers = self._session_headers()
                    (await self._client.request("DELETE", headers, cookies=self._cookies)).release()
