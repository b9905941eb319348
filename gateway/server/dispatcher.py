"""From a client's message to its response, the same for every front."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import structlog

from gateway.access.identity import Gatekeeper
from gateway.config import Config
from gateway.protocol import errors, messages
from gateway.protocol import headers as mcp
from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import Json, MalformedJson
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import (
    Message,
)
from gateway.protocol.questions import CAPABILITY_OF
from gateway.protocol.revisions import (
    LEGACY,
    MAY_ASK,
    MODERN,
    WITH_ARRAYS,
    adapt_error,
    adapt_result,
)
from gateway.protocol.sessions import read_session
from gateway.routing.router import Router
from gateway.server.asking import LegacyQuestions
from gateway.server.caller import ClientCaller, Sink
from gateway.server.eras import BadRequest, is_modern, meta_of, modern_terms, onward
from gateway.server.forwarding import Forwarding
from gateway.server.methods import LISTEN, EraMethods
from gateway.server.parking import Parking, Retry
from gateway.server.replicas import EVERYONE, Replicas
from gateway.server.sessions import Sessions
from gateway.store import Store, StoreError

log = structlog.get_logger()

_ASKABLE = frozenset(CAPABILITY_OF.values())
_MODERN_STATUS = {errors.HEADER_MISMATCH: 400, errors.MISSING_CAPABILITY: 400, errors.METHOD_NOT_FOUND: 404}


class Answer(NamedTuple):
    message: Json | list[Json] | None  # None for a notification, and for a cancelled request.
    status: int = 200


ACCEPTED = Answer(None, 202)


class Dispatcher:
    def __init__(self, router: Router, gatekeeper: Gatekeeper, store: Store) -> None:
        self._router, self._gatekeeper = router, gatekeeper
        self.replicas = replicas = Replicas(store)
        self._parking, self._questions = Parking(replicas), LegacyQuestions(replicas)
        self._forwarding = Forwarding(replicas, self._parking)
        self._sessions = sessions = Sessions(router, store, replicas)
        self.open: set[ClientCaller] = set()
        self.draining = self._closed = False
        self._by_session: dict[tuple[object, ...], list[ClientCaller]] = {}
        replicas.handlers["cancel"] = lambda body: self._cancel(tuple(body["key"]))
        self._methods = EraMethods(router, sessions)

    def configure(self, config: Config) -> None:
        """What is in flight follows the new settings too: a revoked caller starts no further call."""
        self._parking.settings, self._questions.timeout = config.questions, config.questions.timeout
        self.max_requests = config.server.max_requests
        for exchange in [*self.open, *self._parking.exchanges()]:
            if not self._gatekeeper.renew(exchange.context):
                exchange.stop()

    async def serve_array(self, array: list[Message], context: RequestContext, sink: Sink) -> Answer:
        try:
            version = (await self._legacy_exchange(context, sink)).version
            if version != WITH_ARRAYS or any(is_modern(meta_of(each), context.headers) for each in array):
                raise BadRequest(
                    errors.INVALID_REQUEST, f"Only revision {WITH_ARRAYS} has arrays of messages."
                )
        except BadRequest as error:
            return Answer(messages.error_response(None, error.body()), error.status)
        answers = await asyncio.gather(*(self.serve(message, context, sink) for message in array))
        responses = [answer.message for answer in answers if isinstance(answer.message, dict)]
        return Answer(responses) if responses else ACCEPTED

    async def serve(self, message: Message, context: RequestContext, sink: Sink) -> Answer:
        method, params, version = message.method, message.params or {}, MODERN
        try:
            meta = meta_of(message)
            if not is_modern(meta, context.headers):
                version = LEGACY[0]
                exchange = await self._legacy_exchange(context, sink, fresh=method == "initialize")
            elif method and message.id is not None:
                capabilities, level = modern_terms(method, params, meta, context.headers)
                exchange = ClientCaller(context, sink, MODERN, capabilities, self._parking.ask)
                exchange.log_level = level
                exchange.session = None if context.headers is not None else sink.session
            if method is None or message.id is None:
                await self._receive(message, context, sink.session)
                return ACCEPTED
            if type(token := meta.get("progressToken")) in (str, int):
                exchange.progress_token = token
            result = await self._run(exchange, message.id, method, onward(params, meta))
            if result is None:
                return Answer(None)
            return Answer(messages.response(message.id, adapt_result(method, result, exchange.version)))
        except RpcError as error:
            failure = error
        except StoreError as error:
            failure = RpcError(errors.INTERNAL_ERROR, str(error))
        except MalformedJson as error:  # An upstream's values are decoded only when they are needed.
            failure = errors.OutcomeUnknown(f"The server answered, but its answer cannot be read: {error}.")
        except Exception:
            log.exception("request.failed", method=str(method)[:100])
            failure = RpcError(errors.INTERNAL_ERROR, "The gateway failed; its log has the details.")
        status = _MODERN_STATUS.get(failure.code, 200) if version == MODERN else 200
        status = failure.status if isinstance(failure, BadRequest) else status
        return Answer(
            messages.error_response(message.id if method else None, adapt_error(failure, version)), status
        )

    async def _legacy_exchange(
        self, context: RequestContext, sink: Sink, *, fresh: bool = False
    ) -> ClientCaller:
        """A request without a session is served too, as one from a client that can be asked nothing."""
        if fresh or sink.session is None:
            version = (context.headers or {}).get(mcp.VERSION, WITH_ARRAYS).strip()
            return ClientCaller(context, sink, version, {}, self._questions.ask)
        terms, record = read_session(sink.session), await self._sessions.record(context, sink.session)
        if terms is None or record.ended:
            raise BadRequest(
                errors.INVALID_REQUEST, "This session is not known; send `initialize` again.", status=404
            )
        exchange = ClientCaller(context, sink, *terms, self._questions.ask)
        exchange.session, exchange.log_level = sink.session, record.log_level
        return exchange

    async def _run(
        self, exchange: ClientCaller, request_id: messages.RequestId, method: str, params: Json
    ) -> Json | None:
        """Inline, in the front's own task. None if the client cancelled it."""
        # Without a session, nothing tells one client's id from another's.
        key = (*exchange.context.owner, exchange.session, request_id) if exchange.session else None
        exchange.request_id, exchange.is_stream = request_id, method == LISTEN
        self._admit(exchange)
        if key:
            self._by_session.setdefault(key, []).append(exchange)
        try:
            if own := (self._methods.modern if exchange.modern else self._methods.legacy).get(method):
                return await own(exchange, params)
            if exchange.modern and method in MAY_ASK:
                if "requestState" in params and (owner := self.replicas.owner_of(params["requestState"])):
                    retry = Retry(
                        exchange.context.owner, method, params, exchange.progress_token, exchange.log_level
                    )
                    return await self._forwarding.resume(owner, retry, exchange.sink)
                if not _ASKABLE.isdisjoint(exchange.capabilities):
                    return await self._parking.run(
                        exchange, method, params, self._router.handle(exchange, method, params)
                    )
            return await self._router.handle(exchange, method, params)
        except asyncio.CancelledError:
            if not exchange.cancelled or (exchange.task and exchange.task.uncancel()):
                raise
            if self._closed:
                message = "The gateway stopped before the call ended, so its outcome is unknown."
                raise RpcError(errors.UPSTREAM_FAILED, message) from None
            return None
        finally:
            self.open.remove(exchange)
            exchange.detach()
            if key:
                self._by_session[key].remove(exchange)
                if not self._by_session[key]:
                    del self._by_session[key]

    def _admit(self, exchange: ClientCaller) -> None:
        if len(self.open) >= self.max_requests:
            message = (
                f"The gateway has {self.max_requests} requests open (`server.max_requests`). Retry in 1 s."
            )
            raise BadRequest(errors.LIMIT_REACHED, message, {"retryAfter": 1}, status=503)
        self.open.add(exchange)
        exchange.attach()
        if self.draining and exchange.is_stream:
            exchange.stop()

    async def _receive(self, message: Message, context: RequestContext, session: str | None) -> None:
        """A notification, or the answer to a question."""
        if message.method is None:
            await self._questions.answer(context.identity.id, session, message)
        elif message.method == messages.CANCELLED:
            key = (*context.owner, session, request_id := (message.params or {}).get("requestId"))
            if session and type(request_id) in (str, int) and not self._cancel(key):
                self.replicas.post(EVERYONE, "cancel", {"key": key})
        elif (
            message.method in MAY_ASK
            or message.method in self._methods.legacy
            or message.method.endswith("/list")
        ):
            raise BadRequest(errors.INVALID_REQUEST, "A request needs an id, a string or an integer.")

    def _cancel(self, key: tuple[object, ...]) -> bool:
        exchanges = self._by_session.get(key, ())
        if len(exchanges) == 1:  # Some clients use one id for several calls; then none is cancelled.
            exchanges[0].cancel()
        return bool(exchanges)

    async def stream_session(self, context: RequestContext, sink: Sink, on_open: Callable[[], None]) -> None:
        """A legacy session's own stream, until the client or the gateway ends it."""
        exchange = await self._legacy_exchange(context, sink)
        exchange.is_stream = True
        self._admit(exchange)
        try:
            async with self._sessions.stream(exchange):
                on_open()
                await exchange.stay_open()
        finally:
            self.open.remove(exchange)
            exchange.detach()

    async def end_session(self, context: RequestContext, sink: Sink) -> None:
        await self._sessions.end(await self._legacy_exchange(context, sink))

    async def drain(self) -> None:
        """End the streams, and wait for the requests. A parked one can only go on through another replica."""
        self.draining = True
        for exchange in self.open:
            if exchange.is_stream:
                exchange.stop()
        while self.open or (self.replicas.several and self._parking.exchanges()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await self._forwarding.tasks.finish()
        await self.replicas.flush()

    async def close(self) -> None:
        self._closed = True
        for exchange in self.open:
            exchange.cancel()
        await self._forwarding.tasks.cancel()
        await self._sessions.tasks.cancel()
        await self._parking.close()
