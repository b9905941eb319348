"""The HTTP front: Streamable HTTP for both eras on each endpoint, and the gateway's own paths."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from gateway.access.errors import Forbidden, IssuerUnavailable, Unauthorized
from gateway.access.identity import Gatekeeper
from gateway.alarms import Alarms
from gateway.config import Config
from gateway.config.endpoint import MIN_OUTPUT_BYTES
from gateway.protocol import errors
from gateway.protocol import headers as mcp
from gateway.protocol.caller import RequestContext
from gateway.protocol.messages import IDENTIFICATION, error_response
from gateway.server.challenges import METADATA_PATH, challenge, resource_metadata
from gateway.server.dispatcher import Answer, Dispatcher
from gateway.server.eras import BadRequest, is_modern, read_messages
from gateway.server.guard import Guard, preflight
from gateway.server.paths import Paths
from gateway.server.replies import HttpReply, json_response
from gateway.telemetry.activity import Activity

Page = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

BODY_TIMEOUT = 120


def _problem(status: int, message: str, headers: dict[str, str]) -> web.Response:
    return json_response(
        error_response(None, {"code": errors.INVALID_REQUEST, "message": message}), status, headers
    )


class HttpFront:
    def __init__(
        self, dispatcher: Dispatcher, gatekeeper: Gatekeeper, activity: Activity, pages: Mapping[str, Page]
    ) -> None:
        """``pages`` are served under their first path segment. They may raise the errors of ``access``."""
        self._dispatcher, self._gatekeeper, self._activity = dispatcher, gatekeeper, activity
        self._pages = {"metrics": self._metrics, ".well-known": self._metadata, **pages}
        self._replies: dict[object, HttpReply] = {}
        self._alarms = Alarms()

    def configure(self, config: Config) -> None:
        self._config, self._guard, self._paths = config, Guard(config), Paths(config)

    def connection_lost(self, connection: object) -> None:
        if reply := self._replies.get(connection):
            reply.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, headers = request.rel_url.raw_path, {}
        try:
            if path in ("/healthz", "/readyz"):  # Probes name the machine by its address, so no Host check.
                return self._health(path)
            headers = self._guard.check(request.headers)
            if request.method == "OPTIONS":
                return web.Response(status=204, headers=headers and headers | preflight(request.headers))
            if page := self._pages.get(path[1:].partition("/")[0]):
                response = await page(request)
                response.headers.update(headers)
                return response
            return await self._serve(request, await self._context(request, path), headers)
        except (Unauthorized, Forbidden) as error:
            status = 401 if isinstance(error, Unauthorized) else 403
            return _problem(status, str(error), headers | challenge(self._config, path, error))
        except IssuerUnavailable as error:
            return _problem(503, str(error), {**headers, "Retry-After": "5"})
        except BadRequest as error:
            allowed = {"Allow": "POST"} if error.status == 405 else {}
            return json_response(error_response(None, error.body()), error.status, headers | allowed)

    async def _context(self, request: web.BaseRequest, path: str) -> RequestContext:
        config = self._config
        if (found := self._paths.match(path)) is None:
            known = (
                " or ".join(each.path for each in config.endpoints.values()) if self._gatekeeper.open else ""
            )
            raise BadRequest(
                errors.INVALID_REQUEST,
                f"No endpoint is at this path{known and f'; use {known}'}.",
                status=404,
            )
        identity = await self._gatekeeper.identify(request.headers.get("Authorization"), path)
        self._gatekeeper.admit(identity, config.endpoints[found[0]], found[1])
        context = RequestContext(identity, *found, request.headers)
        if request.rel_url.raw_query_string and (limit := request.query.get("max_output_bytes")) is not None:
            if not (
                limit.isascii() and limit.isdigit() and len(limit) < 19 and int(limit) >= MIN_OUTPUT_BYTES
            ):
                raise BadRequest(
                    errors.INVALID_REQUEST, f"max_output_bytes must be a number from {MIN_OUTPUT_BYTES} up."
                )
            context.max_output_bytes = int(limit)
        return context

    async def _serve(
        self, request: web.BaseRequest, context: RequestContext, headers: dict[str, str]
    ) -> web.StreamResponse:
        config = self._config
        received = read_messages(await self._body(request)) if request.method == "POST" else None
        if config is not self._config and not self._gatekeeper.renew(context):
            raise Unauthorized("Access was withdrawn while the request was arriving.")
        if self._dispatcher.draining:  # A stream sends its headers before the answer is ready.
            headers["Connection"] = "close"
        reply = self._replies[request.protocol] = HttpReply(request, headers, self._alarms)
        reply.closed = request.transport is None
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
            del self._replies[request.protocol]

    async def _body(self, request: web.BaseRequest) -> bytes:
        if not request.headers.get("Content-Type", "").lower().startswith("application/json"):
            raise BadRequest(errors.INVALID_REQUEST, "Send `Content-Type: application/json`.", status=415)
        limit, body, content = self._config.server.max_request_bytes, b"", request.content
        try:
            if content.is_eof():
                body = content.read_nowait()
            elif (request.content_length or 0) <= limit:
                if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                    request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                async with asyncio.timeout(BODY_TIMEOUT):
                    body = await content.readexactly(limit + 1)
        except asyncio.IncompleteReadError as ended:  # It is shorter than the limit.
            body = ended.partial
        except (OSError, web.RequestPayloadError):
            raise BadRequest(errors.PARSE_ERROR, "The body did not arrive whole.") from None
        if max(len(body), request.content_length or 0) > limit:
            message = f"The request is larger than `server.max_request_bytes` ({limit})."
            raise BadRequest(errors.INVALID_REQUEST, message, status=413)
        return body

    async def _serve_session(
        self, request: web.BaseRequest, context: RequestContext, reply: HttpReply
    ) -> Answer:
        """GET opens a legacy session's stream, and DELETE ends the session."""
        if (
            request.method not in ("GET", "DELETE")
            or mcp.SESSION not in request.headers
            or is_modern({}, request.headers)
        ):
            raise BadRequest(
                errors.INVALID_REQUEST, "This is an MCP endpoint; it takes POST requests.", status=405
            )
        if request.method == "DELETE":
            await self._dispatcher.end_session(context, reply)
            return Answer(None, 204)
        await self._dispatcher.stream_session(context, reply, reply.start_stream)
        return Answer(None)

    def _health(self, path: str) -> web.Response:
        ok = path == "/healthz" or not self._dispatcher.draining
        body = {"status": "ok" if ok else "draining", **IDENTIFICATION, "config": self._config.fingerprint}
        return json_response(body, 200 if ok else 503)

    async def _metrics(self, request: web.BaseRequest) -> web.StreamResponse:
        identity = await self._gatekeeper.identify(request.headers.get("Authorization"), "/metrics")
        if not (identity.admin or identity.metrics_only):
            raise Forbidden("The metrics need an admin key, or a key with `metrics: true`.")
        self._activity.open_requests.set(len(self._dispatcher.open))
        return web.Response(
            body=self._activity.exposition(),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    async def _metadata(self, request: web.BaseRequest) -> web.StreamResponse:
        before, found, path = request.rel_url.raw_path.partition(METADATA_PATH)
        if (
            not path.strip("/")
            and len(fixed := [each for each in self._config.endpoints.values() if not each.params]) == 1
        ):
            path = fixed[0].path
        metadata = (
            resource_metadata(self._config, path)
            if found and not before and self._paths.match(path)
            else None
        )
        return json_response(metadata) if metadata else _problem(404, "There is nothing at this path.", {})
