"""The HTTP front: Streamable HTTP for both eras on each endpoint, and the gateway's own paths."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import partial

from aiohttp import web

from gateway.access.admission import METADATA_PATH, preflight_headers
from gateway.capacity.budget import Budget, BudgetAccount
from gateway.config.endpoint import MIN_OUTPUT_BYTES
from gateway.network import read_body
from gateway.protocol import errors
from gateway.protocol import headers as mcp
from gateway.protocol.account import COUNTED, DECODED_GROWTH, LARGE, Account, Given
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.codec import encode
from gateway.protocol.errors import BadRequest, Forbidden, IssuerUnavailable, LimitReached, Unauthorized
from gateway.protocol.messages import IDENTIFICATION, Message, error_response, read_messages
from gateway.protocol.revisions import is_modern
from gateway.routing.runtime import Current, Runtime
from gateway.server.dispatcher import Answer, Dispatcher
from gateway.server.http_reply import HttpReply, retry_after
from gateway.server.large_requests import read_large_messages

Page = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

SIGN_IN = "/sign-in"  # The key of the page that serves every sign-in path. No path segment can spell it.
BODY_TIMEOUT = 120


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


def _problem(status: int, message: str, headers: dict[str, str]) -> web.Response:
    return json_response(
        error_response(None, {"code": errors.INVALID_REQUEST, "message": message}), status, headers
    )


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
            return json_response(error_response(None, error.body()), 503, headers | retry_after(error.data))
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
