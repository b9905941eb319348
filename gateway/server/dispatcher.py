"""From a client's message to its response, in the same way for every front."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from gateway.capacity.budget import Budget
from gateway.capacity.shares import is_fair
from gateway.protocol import errors, messages
from gateway.protocol import headers as mcp
from gateway.protocol.account import LARGE
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.codec import Json
from gateway.protocol.errors import BadRequest, RpcError
from gateway.protocol.messages import Message, RequestId, meta_of, without_client_meta
from gateway.protocol.questions import CAPABILITY_OF
from gateway.protocol.revisions import (
    LEGACY,
    MAY_ASK,
    MODERN,
    WITH_ARRAYS,
    adapt_error,
    adapt_large_result,
    adapt_result,
    is_modern,
    modern_terms,
    needs_rewriting,
)
from gateway.routing.router import Router
from gateway.routing.runtime import Current
from gateway.routing.subscriptions import Listeners
from gateway.server.caller import ClientCaller, Sink, as_rpc_error
from gateway.server.jobs import Jobs, Retry, signature_of
from gateway.server.methods import LISTEN, EraMethods
from gateway.server.sessions import Sessions
from gateway.store import Store
from gateway.store.bus import EVERYONE

MAX_RETRY_SECONDS = 60

_ASKABLE = frozenset(CAPABILITY_OF.values())
_MODERN_STATUS = {errors.HEADER_MISMATCH: 400, errors.MISSING_CAPABILITY: 400, errors.METHOD_NOT_FOUND: 404}


class Answer(NamedTuple):
    """What a front writes back. A notification and a cancelled request have no message."""

    message: Json | list[Json] | None
    status: int = 200


ACCEPTED = Answer(None, 202)


class Dispatcher:
    """Serves each message that a front has read, and keeps track of the requests that are open.

    It hides the eras from the router: it tells which one a message speaks, makes a caller that can be asked
    in that era's way, and fits the result to the client's revision. Since it knows what is open, it is also
    what cancels a request, stops a revoked caller and drains.
    """

    def __init__(
        self, current: Current, router: Router, listeners: Listeners, store: Store, budget: Budget
    ) -> None:
        self._current, self._router, self._budget = current, router, budget
        self._bus = bus = store.bus
        self.jobs = Jobs(current, bus)
        self._sessions = Sessions(listeners, store)
        self._methods = EraMethods(router, listeners, self._sessions)
        self.open: dict[ClientCaller, bool] = {}  # True for a stream, which has no end of its own.
        self._open_by_caller: dict[str, int] = {}
        self.draining = self._closed = False
        self._by_request_id: dict[tuple[object, ...], list[ClientCaller]] = {}
        self._cancellations = bus.topic("cancel", lambda body: self._cancel(tuple(body["key"])))

    def stop_revoked_callers(self) -> None:
        """Apply a new config to what is in flight, so that a revoked caller starts no further call."""
        for caller in [*self.open, *self.jobs.callers()]:
            if not self._current.runtime.gatekeeper.renew(caller.context):
                caller.stop()

    async def serve_array(self, array: list[Message], context: RequestContext, sink: Sink) -> Answer:
        try:
            version = (await self._legacy_caller(context, sink, sink.session)).version
            if version != WITH_ARRAYS or any(is_modern(meta_of(each), context.headers) for each in array):
                raise BadRequest(f"Only revision {WITH_ARRAYS} has arrays of messages.")
        except BadRequest as error:
            return Answer(messages.error_response(None, error.body()), error.status)
        answers = await asyncio.gather(*(self.serve(message, context, sink) for message in array))
        responses = [answer.message for answer in answers if isinstance(answer.message, dict)]
        return Answer(responses) if responses else ACCEPTED

    async def serve(self, message: Message, context: RequestContext, sink: Sink) -> Answer:
        method, params, version = message.method, message.params or {}, MODERN
        try:
            meta = meta_of(message)
            token = meta["progressToken"] if type(meta.get("progressToken")) in (str, int) else None
            if not is_modern(meta, context.headers):
                version, session = LEGACY[0], None if method == "initialize" else sink.session
                caller = await self._legacy_caller(context, sink, session, token, message.id)
            elif method and message.id is not None:
                capabilities, level = modern_terms(method, params, meta, context.headers)
                session = sink.session if context.headers is None else None  # Only stdio has one.
                caller = ClientCaller(
                    context, sink, self.jobs, MODERN, capabilities, session, level, token, message.id
                )
            if method is None or message.id is None:
                await self._receive(message, context, sink.session)
                return ACCEPTED
            result = await self._run(caller, method, without_client_meta(params, meta))
            if result is None:
                return Answer(None)
            if (size := context.account.size) > LARGE and needs_rewriting(result, caller.version):
                result = await context.account.run(size, adapt_large_result, method, result, caller.version)
            else:
                result = adapt_result(method, result, caller.version)
            return Answer(messages.response(message.id, result))
        except Exception as error:  # noqa: BLE001 (an unexpected one is logged)
            failure = as_rpc_error(error, method)
        status = _MODERN_STATUS.get(failure.code, 200) if version == MODERN else 200
        status = failure.status if isinstance(failure, BadRequest) else status
        return Answer(
            messages.error_response(message.id if method else None, adapt_error(failure, version)), status
        )

    async def _legacy_caller(
        self,
        context: RequestContext,
        sink: Sink,
        session: str | None,
        token: RequestId | None = None,
        request_id: RequestId | None = None,
    ) -> ClientCaller:
        if session is None:  # It is served too, as a client that can be asked nothing.
            version, level = (context.headers or {}).get(mcp.VERSION, WITH_ARRAYS).strip(), None
            capabilities: Json = {}
        else:
            version, capabilities, level = await self._sessions.terms(context, session)
        return ClientCaller(
            context, sink, self.jobs, version, capabilities, session, level, token, request_id
        )

    async def _run(self, caller: ClientCaller, method: str, params: Json) -> Json | None:
        """Run a request in the front's own task. Return None if the client cancelled it."""
        # Without a session, nothing tells one client's request id from another's.
        key = (*caller.context.owner, caller.session, caller.request_id) if caller.session else None
        sink = caller.sink
        self._open(caller, is_stream=method == LISTEN)
        if key:
            self._by_request_id.setdefault(key, []).append(caller)
        try:
            if own := (self._methods.modern if caller.modern else self._methods.legacy).get(method):
                return await own(caller, params)
            if caller.modern and method in MAY_ASK:
                if "requestState" in params and (owner := self._bus.owner_of(params["requestState"])):
                    retry = Retry(
                        caller.context.owner, method, params, caller.progress_token, caller.log_level
                    )
                    return await self.jobs.resume(owner, retry, sink)
                if not _ASKABLE.isdisjoint(caller.capabilities):
                    work = self._router.handle(caller, method, params)
                    return await self.jobs.run(caller, work, signature_of(method, params))
            return await self._router.handle(caller, method, params)
        except asyncio.CancelledError:
            if not caller.cancelled or (caller.task and caller.task.uncancel()):
                raise
            if self._closed:
                message = "The gateway stopped before the call ended, so its outcome is unknown."
                raise RpcError(errors.UPSTREAM_FAILED, message) from None
            return None
        finally:
            self._end(caller, sink)
            if key:
                self._by_request_id[key].remove(caller)
                if not self._by_request_id[key]:
                    del self._by_request_id[key]

    def _open(self, caller: ClientCaller, *, is_stream: bool) -> None:
        owner, limit = caller.context.identity.id, self._current.runtime.config.server.max_requests
        if 2 * len(self.open) >= limit:  # Until half are taken, everyone is within their share.
            self._check_share(caller, limit)
        self._open_by_caller[owner] = self._open_by_caller.get(owner, 0) + 1
        self.open[caller] = is_stream
        caller.sink.add(caller)
        if self.draining and is_stream:
            caller.stop()

    def _check_share(self, caller: ClientCaller, limit: int) -> None:
        """Without auth all clients are one caller, who has nobody to leave room for."""
        owner = caller.context.identity.id
        held = 0 if owner == ANYONE.id else self._open_by_caller.get(owner, 0)
        if is_fair(held, 1, limit - len(self.open)):
            return
        self._budget.activity.shortage("requests", "refused", owner)
        # If even the newest request has been open for long, they are streams, and none is about to end.
        seconds = min(int(caller.started - next(reversed(self.open)).started) + 1, MAX_RETRY_SECONDS)
        who = (
            f"You have {held} requests open, your share"
            if held
            else f"The gateway has {limit} requests open, all"
        )
        message = f"{who} of `server.max_requests`. Retry in {seconds} s."
        raise BadRequest(message, errors.LIMIT_REACHED, {"retryAfter": seconds}, status=503)

    def _end(self, caller: ClientCaller, sink: Sink) -> None:
        del self.open[caller]
        self._open_by_caller[owner := caller.context.identity.id] -= 1
        if not self._open_by_caller[owner]:
            del self._open_by_caller[owner]
        sink.remove(caller)
        caller.request_ended()

    async def _receive(self, message: Message, context: RequestContext, session: str | None) -> None:
        """Take a notification, or the answer to a question."""
        method = message.method
        if method is None:
            await self.jobs.legacy_questions.answer(context.identity.id, session, message)
        elif method == messages.CANCELLED:
            key = (*context.owner, session, request_id := (message.params or {}).get("requestId"))
            if session and type(request_id) in (str, int) and not self._cancel(key):
                self._cancellations.post(EVERYONE, {"key": key})
        elif method in MAY_ASK or method in self._methods.legacy or method.endswith("/list"):
            raise BadRequest("A request needs an id, a string or an integer.")

    def _cancel(self, key: tuple[object, ...]) -> bool:
        callers = self._by_request_id.get(key, ())
        if len(callers) == 1:  # Some clients use one id for several calls; then none is cancelled.
            callers[0].cancel()
        return bool(callers)

    async def stream_session(self, context: RequestContext, sink: Sink, on_open: Callable[[], None]) -> None:
        """Serve a legacy session's own stream, until the client or the gateway ends it."""
        caller = await self._legacy_caller(context, sink, sink.session)
        self._open(caller, is_stream=True)
        try:
            async with self._sessions.stream(caller):
                on_open()
                await caller.stay_open()
        finally:
            self._end(caller, sink)

    async def end_session(self, context: RequestContext, sink: Sink) -> None:
        await self._sessions.end(await self._legacy_caller(context, sink, sink.session))

    def begin_drain(self) -> None:
        """End the streams, and have the HTTP front close each connection after its next answer."""
        self.draining = True
        for caller, is_stream in self.open.items():
            if is_stream:
                caller.stop()

    async def drain(self) -> None:
        """Wait for the open requests, and for the jobs that can still finish."""
        while self.open or self.jobs.hold_up_a_drain():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await self.jobs.drain()
        await self._bus.flush()

    async def close(self) -> None:
        self._closed = True
        for caller in self.open:
            caller.cancel()
        await self._sessions.tasks.cancel()
        await self.jobs.close()
