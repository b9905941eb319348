"""The HTTP front: Streamable HTTP for both eras on each endpoint, and the gateway's own paths."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from email.utils import formatdate
from functools import lru_cache, partial

from aiohttp import HttpVersion11, web

from gateway.access.admission import METADATA_PATH, preflight_headers
from gateway.capacity.budget import STALLED_SECONDS, Budget, BudgetAccount
from gateway.config.endpoint import MIN_OUTPUT_BYTES
from gateway.network import read_body
from gateway.protocol import errors
from gateway.protocol import headers as mcp
from gateway.protocol.account import COUNTED, DECODED_GROWTH, LARGE, Account, Given
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.codec import Json, encode, encode_in_pieces, one_line
from gateway.protocol.errors import BadRequest, Forbidden, IssuerUnavailable, LimitReached, Unauthorized
from gateway.protocol.framing import EVENT_END, EVENT_START, KEEP_ALIVE, sse_event
from gateway.protocol.messages import IDENTIFICATION, Message, error_response, read_messages
from gateway.protocol.revisions import is_modern
from gateway.routing.runtime import Current, Runtime
from gateway.server.caller import MAX_UNSENT_BYTES, Sink
from gateway.server.dispatcher import Answer, Dispatcher
from gateway.server.large_requests import read_large_messages

Page = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

SIGN_IN = "/sign-in"  # The key of the page that serves every sign-in path. No path segment can spell it.
BODY_TIMEOUT = 120
STREAM_AFTER = 4.9
KEEP_ALIVE_INTERVAL = 15.0
# The kernel takes this much of an answer at once. A longer one is written as its client reads it.
SLICE_BYTES = 2**17

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


def _problem(status: int, message: str, headers: dict[str, str]) -> web.Response:
    return json_response(
        error_response(None, {"code": errors.INVALID_REQUEST, "message": message}), status, headers
    )


def _retry_after(data: Json | None) -> dict[str, str]:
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
                self._headers |= _retry_after(answer.message["error"].get("data"))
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


class HttpFront:
    """Turns each HTTP request into messages for the dispatcher, or hands it to one of the gateway's pages.

    A page is served under its first path segment, and may raise ``Unauthorized`` or ``Forbidden``.
    """

    def __init__(
        self, current: Current, dispatcher: Dispatcher, budget: Budget, pages: Mapping[str, Page]
    ) -> None:
        self._current, self._dispatcher, self._budget = current, dispatcher, budget
        self._activity = budget.activity
        self._pages = {"metrics": self._metrics, ".well-known": self._metadata, **pages}
        self.replies: dict[object, HttpReply] = {}  # By connection, until each has been written.
        self.last_caller: dict[object, str] = {}  # By connection, once a caller is known on it.

    def connection_lost(self, connection: object) -> None:
        self.last_caller.pop(connection, None)
        if reply := self.replies.get(connection):
            reply.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        runtime, path, headers = self._current.runtime, request.rel_url.raw_path, {}
        try:
            if path in ("/healthz", "/readyz"):  # Probes name the machine by its address, so no Host check.
                return self._health(path)
            headers = runtime.admission.check_origin(request.headers)
            if request.method == "OPTIONS":
                return web.Response(
                    status=204, headers=headers and headers | preflight_headers(request.headers)
                )
            section = SIGN_IN if runtime.admission.is_sign_in_path(path) else path[1:].partition("/")[0]
            if page := self._pages.get(section):
                response = await page(request)
                response.headers.update(headers)
                return response
            context = await _context(request, runtime, path)
            if request.transport:
                self.last_caller[request.protocol] = context.identity.id
            account = context.account = BudgetAccount(self._budget, context.identity.id)
            try:
                return await self._serve(request, runtime, context, headers)
            finally:
                if account.size and not account.kept:
                    account.clear()
        except (Unauthorized, Forbidden) as error:
            status = 401 if isinstance(error, Unauthorized) else 403
            challenge = runtime.admission.challenge(path, request.rel_url.raw_query_string, error)
            return _problem(status, str(error), headers | challenge)
        except IssuerUnavailable as error:
            return _problem(503, str(error), {**headers, "Retry-After": "5"})
        except LimitReached as error:
            return json_response(error_response(None, error.body()), 503, headers | _retry_after(error.data))
        except BadRequest as error:
            allowed = {"Allow": "POST"} if error.status == 405 else {}
            return json_response(error_response(None, error.body()), error.status, headers | allowed)

    async def _serve(
        self, request: web.BaseRequest, runtime: Runtime, context: RequestContext, headers: dict[str, str]
    ) -> web.StreamResponse:
        received = None
        if request.method == "POST":
            if not request.headers.get("Content-Type", "").lower().startswith("application/json"):
                raise BadRequest("Send `Content-Type: application/json`.", status=415)
            limit, content = runtime.config.server.max_request_bytes, request.content
            if content.is_eof() and content.total_bytes <= min(limit, COUNTED):  # It came with the headers.
                received = read_messages(content.read_nowait())
            else:
                received = await _messages(request, limit, context.account)
        if runtime is not self._current.runtime and not self._current.runtime.gatekeeper.renew(context):
            raise Unauthorized("Access was withdrawn while the request was arriving.")
        if self._dispatcher.draining:  # A stream sends its headers before the answer is ready.
            headers["Connection"] = "close"
        reply = self.replies[request.protocol] = HttpReply(request, headers, context.account)
        try:
            if received is None:
                answer = await self._serve_session(request, context, reply)
            elif isinstance(received, list):
                answer = await self._dispatcher.serve_array(received, context, reply)
            else:
                answer = await self._dispatcher.serve(received, context, reply)
            if self._dispatcher.draining:
                headers["Connection"] = "close"
            return await reply.finish(answer)
        except BaseException:
            reply.abandon()
            raise
        finally:
            del self.replies[request.protocol]

    async def _serve_session(
        self, request: web.BaseRequest, context: RequestContext, reply: HttpReply
    ) -> Answer:
        """GET opens a legacy session's stream, and DELETE ends the session."""
        if (
            request.method not in ("GET", "DELETE")
            or mcp.SESSION not in request.headers
            or is_modern({}, request.headers)
        ):
            raise BadRequest("This is an MCP endpoint; it takes POST requests.", status=405)
        if request.method == "DELETE":
            await self._dispatcher.end_session(context, reply)
            return Answer(None, 204)
        await self._dispatcher.stream_session(context, reply, reply.start_stream)
        return Answer(None)

    def _health(self, path: str) -> web.Response:
        ok = path == "/healthz" or not self._dispatcher.draining
        fingerprint = self._current.runtime.config.fingerprint
        body = {"status": "ok" if ok else "draining", **IDENTIFICATION, "config": fingerprint}
        return json_response(body, 200 if ok else 503)

    async def _metrics(self, request: web.BaseRequest) -> web.StreamResponse:
        gatekeeper = self._current.runtime.gatekeeper
        identity = await gatekeeper.identify(request.headers.get("Authorization"), "/metrics", request.remote)
        if not (identity.admin or identity.metrics_only):
            raise Forbidden("The metrics need an admin key, or a key with `metrics: true`.")
        self._activity.open_requests.set(len(self._dispatcher.open))
        self._activity.held_bytes.labels("data").set(self._budget.data.used)
        self._activity.held_bytes.labels("workers").set(self._budget.work.used)
        return web.Response(
            body=self._activity.exposition(),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    async def _metadata(self, request: web.BaseRequest) -> web.StreamResponse:
        before, found, path = request.rel_url.raw_path.partition(METADATA_PATH)
        admission, endpoints = self._current.runtime.admission, self._current.runtime.config.endpoints
        fixed_paths = [each.path for each in endpoints.values() if not each.params]
        if not path.strip("/") and len(fixed_paths) == 1:
            path = fixed_paths[0]
        if (
            found
            and not before
            and admission.endpoint_at(path)
            and (body := admission.resource_metadata(path, request.rel_url.raw_query_string))
        ):
            return json_response(body)
        return _problem(404, "There is nothing at this path.", {})


async def _context(request: web.BaseRequest, runtime: Runtime, path: str) -> RequestContext:
    """Find the endpoint, identify the caller, and check that the caller may use the route's values."""
    endpoints, gatekeeper = runtime.config.endpoints, runtime.gatekeeper
    if (found := runtime.admission.endpoint_at(path)) is None:
        hint = f"; use {' or '.join(each.path for each in endpoints.values())}" if gatekeeper.open else ""
        raise BadRequest(f"No endpoint is at this path{hint}.", status=404)
    context = RequestContext(ANYONE, *found, request.headers)
    if not gatekeeper.open:
        context.identity = await gatekeeper.identify(
            request.headers.get("Authorization"), path, request.remote
        )
        gatekeeper.admit(context.identity, endpoints[context.endpoint], context.route)
    if request.rel_url.raw_query_string and (limit := request.query.get("max_output_bytes")) is not None:
        if not (limit.isascii() and limit.isdigit() and len(limit) < 19 and int(limit) >= MIN_OUTPUT_BYTES):
            raise BadRequest(f"max_output_bytes must be a number from {MIN_OUTPUT_BYTES} up.")
        context.max_output_bytes = int(limit)
    return context


async def _messages(request: web.BaseRequest, limit: int, account: Account) -> Message | list[Message]:
    body = await _body(request, limit, account)
    if (size := len(body)) <= LARGE:
        return read_messages(body)
    given = Given(body, size)
    del body
    try:
        received, decoded_bytes = await account.run(size, read_large_messages, given)
    except MemoryError as error:
        raise BadRequest(f"The request cannot be read: {error}.", status=413) from None
    account.give_back(max(account.size - _memory_for(size), 0))
    account.add(decoded_bytes)
    return received


def _memory_for(length: int) -> int:
    """A request's bytes, its values and the message that takes them upstream are in memory together."""
    return length * (DECODED_GROWTH if length <= LARGE else 3)


async def _make_room(account: Account, limit: int) -> None:
    if not account.size:  # The body has turned out to be large, and no header gave its length.
        await account.take(_memory_for(limit))
    await account.pace()


async def _body(request: web.BaseRequest, limit: int, account: Account) -> bytes:
    body = None
    if (length := request.content_length or 0) <= limit:
        if length > COUNTED:
            await account.take(_memory_for(length))
        arrived = request.content.is_eof()
        if not arrived and request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with nullcontext() if arrived else asyncio.timeout(BODY_TIMEOUT):
                body = await read_body(request.content, limit, partial(_make_room, account, limit))
        except (OSError, web.RequestPayloadError):
            raise BadRequest("The body did not arrive whole.", errors.PARSE_ERROR) from None
    if body is None:
        raise BadRequest(f"The request is larger than `server.max_request_bytes` ({limit}).", status=413)
    return body
