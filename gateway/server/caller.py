"""One request from a client, on any front and in either era, and how a legacy client is asked a question."""

import asyncio
import time
from collections.abc import Awaitable, Coroutine
from typing import TYPE_CHECKING, Any

import structlog

from gateway.protocol import errors, messages
from gateway.protocol.caller import Caller, LongWork, RequestContext
from gateway.protocol.codec import Json, MalformedJson, decoded
from gateway.protocol.errors import BadRequest, Refused, RpcError
from gateway.protocol.messages import TASKS, Message, RequestId, declares, notification
from gateway.protocol.questions import adapt_question, check_askable, is_answer
from gateway.protocol.revisions import MODERN
from gateway.routing.runtime import Current
from gateway.store import StoreError
from gateway.store.bus import Bus

if TYPE_CHECKING:
    from gateway.server.jobs import Jobs

# A client that falls this far behind loses notifications, but never a question or a response.
MAX_UNSENT_BYTES = 4 * 2**20

log = structlog.get_logger()


def as_rpc_error(error: BaseException, method: object) -> RpcError:
    """Return what a client is told of an error, and log it if it is the gateway's own fault."""
    if isinstance(error, RpcError):
        return error
    if isinstance(error, StoreError):
        return RpcError(errors.INTERNAL_ERROR, str(error))
    if isinstance(error, MemoryError):
        return errors.OutcomeUnknown(f"The request may have run, but it could not be finished: {error}.")
    if isinstance(error, MalformedJson):  # An upstream's values are decoded only when they are needed.
        return errors.OutcomeUnknown(f"The server answered, but its answer cannot be read: {error}.")
    log.error("request.failed", method=str(method)[:100], exc_info=error)
    return RpcError(errors.INTERNAL_ERROR, "The gateway failed; its log has the details.")


class Sink:
    """Takes the messages that a request sends before its response, such as progress and questions.

    Each front has a subclass that writes them. This class drops them, which suits a parked job.
    """

    session: str | None = None  # The legacy session that the client named.
    closed = False

    def __init__(self) -> None:
        self._callers: list[ClientCaller] = []

    def add(self, caller: "ClientCaller") -> None:
        """Tell this caller if the client leaves, until the caller is removed."""
        self._callers.append(caller)
        if self.closed:
            caller.client_left()

    def remove(self, caller: "ClientCaller") -> None:
        self._callers.remove(caller)

    def close(self) -> None:
        self.closed = True
        for caller in self._callers:
            caller.client_left()

    def send(self, message: Json) -> None:
        """Queue a message. This never waits."""

    def begin_session(self, session: str) -> None:
        """Tell the client its new session."""


class ClientCaller(Caller):
    """The caller of one client request. It is made in the task that serves the request, and can cancel it."""

    cancelled = False
    _stopping: asyncio.Event | None = None

    def __init__(
        self,
        context: RequestContext,
        sink: Sink,
        jobs: "Jobs",
        version: str,
        capabilities: Json,
        session: str | None = None,
        log_level: str | None = None,
        progress_token: RequestId | None = None,
        request_id: RequestId | None = None,
    ) -> None:
        self.context, self.sink, self._jobs = context, sink, jobs
        self.version, self.modern, self.capabilities = version, version == MODERN, capabilities
        self.takes_tasks = self.modern and "extensions" in capabilities and declares(capabilities, TASKS)
        self.session, self.log_level = session, log_level
        self.progress_token, self.request_id = progress_token, request_id
        self.task = task = asyncio.current_task()
        assert task
        self._loop = task.get_loop()
        self.started = self._loop.time()

    def notify(self, method: str, params: Json) -> None:
        self.sink.send(notification(method, params))

    async def ask(self, method: str, params: Json) -> Json:
        check_askable(self.capabilities, method, params)
        asked_at = self._loop.time()
        try:
            return await self._jobs.ask(self, method, adapt_question(params, self.modern))
        finally:
            self.started += self._loop.time() - asked_at  # The user's time does not count towards timeouts.

    def outlast(self, work: Coroutine[Any, Any, Json], long: LongWork) -> Awaitable[Json]:
        return self._jobs.outlast(self, work, long)

    def detach(self) -> None:
        self._jobs.detach_soon(self)

    def reach_job(self, job_id: str, order: Json) -> Awaitable[Json]:
        return self._jobs.reach(self.context, job_id, order)

    def redirect(self, sink: Sink, progress_token: RequestId | None, log_level: str | None) -> None:
        """Send later messages elsewhere, since the work has left its request or another has taken it up."""
        self.sink, self.progress_token, self.log_level = sink, progress_token, log_level

    def request_ended(self) -> None:
        """Let go of the request's task, which the front goes on using. Parked work may still run."""
        self.task = None

    def cancel(self) -> None:
        if self.task and not self.cancelled:
            self.cancelled = True
            self.task.cancel()

    def client_left(self) -> None:
        """In the modern era a disconnection cancels the request. In the legacy era a running call ends."""
        self.stop()
        if self.modern:
            self.cancel()

    def stop(self) -> None:
        """Start no further call, and end the request if it is a stream."""
        self.stopped = True
        if self._stopping:
            self._stopping.set()

    async def stay_open(self) -> None:
        """Wait until this caller is stopped, or its token expires."""
        self._stopping, expires_at = asyncio.Event(), self.context.identity.expires_at
        timer = None if expires_at is None else self._loop.call_later(expires_at - time.time(), self.stop)
        try:
            if not self.stopped:
                await self._stopping.wait()
        finally:
            if timer:
                timer.cancel()


class LegacyQuestions:
    """Asks a legacy client: the question goes on the call's own stream, and the answer is a new message.

    The answer may reach another replica. The question's id names this one, so the answer is sent on here.
    """

    def __init__(self, current: Current, bus: Bus) -> None:
        self._current, self._bus = current, bus
        self._waiting: dict[tuple[str, str | None, str], asyncio.Future[Json]] = {}
        self._answers = bus.topic("answer", self._deliver)

    async def ask(self, caller: ClientCaller, method: str, params: Json) -> Json:
        if caller.sink.closed:
            raise Refused("The client has left, so it cannot be asked.")
        question_id, timeout = self._bus.new_id(), self._current.runtime.config.questions.timeout
        key = (caller.context.identity.id, caller.session, question_id)
        waiting = self._waiting[key] = asyncio.get_running_loop().create_future()
        caller.sink.send(messages.request(question_id, method, params))
        try:
            async with asyncio.timeout(timeout):
                reply = await waiting
        except TimeoutError:
            raise Refused(f"The client did not answer within {timeout:g} s.") from None
        finally:
            del self._waiting[key]
            if waiting.cancelled():
                caller.notify(messages.CANCELLED, {"requestId": question_id})
        if reply["error"] is not None:
            raise RpcError.of(reply["error"])
        if not is_answer(method, answer := reply["result"]):
            raise RpcError(errors.INVALID_PARAMS, f"The client's answer to {method} is malformed.")
        return dict(answer)

    async def answer(self, identity: str, session: str | None, message: Message) -> None:
        result = decoded(message.result or {})
        reply = {"key": [identity, session, message.id], "result": result, "error": message.error}
        if (owner := self._bus.owner_of(message.id)) == self._bus.name:
            self._deliver(reply)
        elif owner:
            try:
                if not await self._answers.send(owner, reply) and self._bus.has_peers:
                    raise StoreError("The replica that asked this question cannot be reached.")
            except StoreError as error:  # Only the status can tell the client that its answer did not arrive.
                raise BadRequest(str(error), errors.INTERNAL_ERROR, status=503) from None

    def _deliver(self, reply: Json) -> None:
        if (waiting := self._waiting.get(tuple(reply["key"]))) and not waiting.done():
            waiting.set_result(reply)
