"""Parked requests: how the gateway asks a modern client, whose request has to end before it can answer.

The work runs in a task that outlives the request. Nothing is serialised and nothing restarts, so a call that
has finished never runs again. The work is always in one of three states:

    ATTENDED  A request waits for the task, and receives its notifications.
              The task finishes    -> ENDED, and the request returns the result.
              The task asks        -> PARKED, and the request returns `input_required` with the questions
                                      and a new random handle as its `requestState`.
              The client cancels   -> ENDED, and the task is cancelled.
    PARKED    No request waits. The task runs on, and its notifications are dropped.
              A retry has the handle, the same owner and the same arguments
                                   -> ATTENDED. The handle is used up, and the answers go to the task.
              Any other retry      -> PARKED. It is refused, so nobody can spoil another caller's handle.
              `questions.timeout`  -> ENDED, and the task is cancelled.
    ENDED     The handle is unknown from here on.

A handle names the replica that holds the work. Any other replica forwards the retry to that one, and relays
the notifications and the outcome to the client.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.protocol.codec import Json
from gateway.protocol.errors import INTERNAL_ERROR, InvalidParams, LimitReached, RpcError
from gateway.protocol.messages import RequestId
from gateway.protocol.questions import is_answer
from gateway.routing.runtime import Current
from gateway.server.caller import ClientCaller, Sink
from gateway.store import StoreError
from gateway.store.bus import Bus, Topic
from gateway.tasks import Tasks

CHECK_INTERVAL = 2.0
# Redis counts a replica whose machine has vanished as listening for minutes, so silence must end the wait.
MAX_UNANSWERED_CHECKS = 5

OWNER_GONE = (
    "The replica that held this request has stopped or cannot be reached. Nothing was run again; "
    "the outcome of what the request had already started is unknown."
)
UNKNOWN_STATE = (
    "This requestState is unknown, used or expired. Nothing was run again; "
    "the outcome of what the request had already started is unknown."
)


class Retry(NamedTuple):
    """A request that brings a handle back, as plain data that can be sent to another replica."""

    owner: Sequence[str]
    method: str
    params: Json
    progress_token: RequestId | None
    log_level: str | None


def _signature(method: str, params: Json) -> tuple[Any, ...]:
    """Return the parts of a request that its retry must repeat."""
    return method, params.get("name"), params.get("uri"), params.get("arguments") or {}


@dataclass(slots=True)
class _Work:
    """A request's task and its open questions, by key. ``changed`` is set when it asks or finishes."""

    caller: ClientCaller
    signature: tuple[Any, ...]
    task: asyncio.Task[Json]
    questions: dict[str, tuple[str, Json, asyncio.Future[Json]]] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    counted: bool = False  # Whether it counts towards its caller's `questions.max_parked`.
    expiry: asyncio.TimerHandle | None = None


class Parking:
    """Owns the work of this replica's modern requests that may ask, from its start until it has ended."""

    def __init__(self, current: Current, bus: Bus) -> None:
        self._current, self._bus = current, bus
        self._working: dict[ClientCaller, _Work] = {}
        self._parked: dict[str, _Work] = {}
        self._asking: Counter[str] = Counter()

    def callers(self) -> list[ClientCaller]:
        """Return the callers whose work is still running."""
        return list(self._working)

    async def run(
        self, caller: ClientCaller, method: str, params: Json, job: Coroutine[Any, Any, Json]
    ) -> Json:
        work = self._working[caller] = _Work(caller, _signature(method, params), asyncio.create_task(job))
        work.task.add_done_callback(lambda _: self._finished(work))
        return await self._attend(work)

    def _finished(self, work: _Work) -> None:
        del self._working[work.caller]
        if not work.task.cancelled():
            work.task.exception()  # The client may never come back for it.
        work.changed.set()

    async def ask(self, caller: ClientCaller, method: str, params: Json) -> Json:
        if (work := self._working.get(caller)) is None:
            raise InvalidParams("This kind of request cannot carry a question to the client.")
        if not work.counted:
            limit = self._current.runtime.config.questions.max_parked
            if self._asking[caller.context.identity.id] >= limit:
                raise LimitReached(f"{limit} of your requests already wait for answers.", 10)
            self._asking[caller.context.identity.id] += 1
            work.counted = True
        key, answer = f"question-{next(work.numbers)}", asyncio.get_running_loop().create_future()
        work.questions[key] = (method, params, answer)
        work.changed.set()
        try:
            return dict(await answer)
        finally:
            work.questions.pop(key, None)

    async def _attend(self, work: _Work) -> Json:
        """Wait for the work's result, or its next questions."""
        try:
            while not (work.task.done() or work.questions):
                work.changed.clear()
                await work.changed.wait()
        except asyncio.CancelledError:
            self._end(work)
            raise
        if work.task.done():
            self._end(work)
            return work.task.result()
        handle = self._bus.new_id()
        self._parked[handle] = work
        work.caller.redirect(Sink(), work.caller.progress_token, work.caller.log_level)
        timeout = self._current.runtime.config.questions.timeout
        work.expiry = asyncio.get_running_loop().call_later(timeout, self._expire, handle)
        asked = {
            key: {"method": method, "params": params} for key, (method, params, _) in work.questions.items()
        }
        return {"resultType": "input_required", "inputRequests": asked, "requestState": handle}

    async def resume(self, retry: Retry, sink: Sink) -> Json:
        params = retry.params
        work, answers = self._parked.get(params["requestState"]), params.get("inputResponses") or {}
        if (
            work is None
            or work.caller.context.owner != tuple(retry.owner)
            or work.signature != _signature(retry.method, params)
        ):
            raise InvalidParams(UNKNOWN_STATE)
        answered = [key for key in work.questions if key in answers] if type(answers) is dict else None
        if answered is None or not all(is_answer(work.questions[key][0], answers[key]) for key in answered):
            raise InvalidParams("`inputResponses` must hold a well-formed answer under each question's key.")
        self._unpark(params["requestState"])
        work.caller.redirect(sink, retry.progress_token, retry.log_level)
        for key in answered:
            if not (waiting := work.questions.pop(key)[2]).done():
                waiting.set_result(answers[key])
        return await self._attend(work)

    def _unpark(self, handle: str) -> _Work:
        work = self._parked.pop(handle)
        if work.expiry:
            work.expiry.cancel()
        return work

    def _expire(self, handle: str) -> None:
        self._end(self._unpark(handle))

    def _end(self, work: _Work) -> None:
        work.task.cancel()
        if work.counted:
            self._asking -= Counter([work.caller.context.identity.id])

    async def close(self) -> None:
        for handle in list(self._parked):
            self._expire(handle)
        await asyncio.gather(*(work.task for work in self._working.values()), return_exceptions=True)


@dataclass
class _Forwarded:
    """A retry that this replica has sent on, and whose outcome it waits for."""

    sink: Sink
    outcome: asyncio.Future[Json] = field(default_factory=asyncio.Future)
    unanswered_checks: int = 0


@dataclass
class _RemoteSink(Sink):
    """Sends a resumed request's messages to the replica that its client is connected to."""

    messages: Topic
    replica: str
    ticket: str

    def send(self, message: Json) -> None:
        self.messages.post(self.replica, {"ticket": self.ticket, "message": message})


class Forwarding:
    """Brings a retry to the replica that holds its work, and serves the retries that others bring here."""

    def __init__(self, bus: Bus, parking: Parking) -> None:
        self._bus, self._parking = bus, parking
        self._forwarded: dict[str, _Forwarded] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self.tasks = Tasks()
        self._retries = bus.topic("retry", self._on_retry)
        self._checks = bus.topic("retry.check", self._on_check)
        self._alive = bus.topic("retry.alive", self._on_alive)
        self._cancellations = bus.topic("retry.cancel", self._on_cancel)
        self._messages = bus.topic("retry.message", self._on_message)
        self._outcomes = bus.topic("retry.outcome", self._on_outcome)

    async def resume(self, owner: str, retry: Retry, sink: Sink) -> Json:
        if owner == self._bus.name:
            return await self._parking.resume(retry, sink)
        if not self._bus.has_peers:
            raise InvalidParams(UNKNOWN_STATE)
        ticket = self._bus.new_id()
        forwarded = self._forwarded[ticket] = _Forwarded(sink)
        try:
            if await self._retries.send(owner, {"ticket": ticket, "retry": retry}):
                await self._wait(owner, ticket, forwarded)
        finally:
            del self._forwarded[ticket]
            if not forwarded.outcome.done():
                self._cancellations.post(owner, {"ticket": ticket})
        if not forwarded.outcome.done():
            raise InvalidParams(OWNER_GONE)
        if "error" in (outcome := forwarded.outcome.result()):
            raise RpcError.of(outcome["error"])
        return dict(outcome["result"])

    async def _wait(self, owner: str, ticket: str, forwarded: _Forwarded) -> None:
        """Wait until the outcome has come, or the replica that holds the work is gone."""
        while not (await asyncio.wait([forwarded.outcome], timeout=CHECK_INTERVAL))[0]:
            forwarded.unanswered_checks += 1
            if forwarded.unanswered_checks > MAX_UNANSWERED_CHECKS:
                return
            with suppress(StoreError):  # The call runs on, and Redis may be back before it ends.
                if not await self._checks.send(owner, {"ticket": ticket}):
                    return

    def _on_alive(self, body: Json) -> None:
        if forwarded := self._forwarded.get(body["ticket"]):
            forwarded.unanswered_checks = 0

    def _on_message(self, body: Json) -> None:
        if forwarded := self._forwarded.get(body["ticket"]):
            forwarded.unanswered_checks = 0
            forwarded.sink.send(body["message"])

    def _on_outcome(self, body: Json) -> None:
        if (forwarded := self._forwarded.get(body["ticket"])) and not forwarded.outcome.done():
            forwarded.outcome.set_result(body)

    def _on_retry(self, body: Json) -> None:
        if body["ticket"] not in self._serving:  # A publication is repeated if its connection breaks.
            task = self._serving[body["ticket"]] = self.tasks.spawn(self._serve(body))
            task.add_done_callback(lambda _: self._serving.pop(body["ticket"]))

    async def _serve(self, body: Json) -> None:
        sink = _RemoteSink(self._messages, body["sender"], body["ticket"])
        try:
            self._finish(body, {"result": await self._parking.resume(Retry(*body["retry"]), sink)})
        except RpcError as error:
            self._finish(body, {"error": error.body()})
        except StoreError as error:
            self._finish(body, {"error": RpcError(INTERNAL_ERROR, str(error)).body()})

    def _on_check(self, body: Json) -> None:
        if body["ticket"] in self._serving:
            self._alive.post(body["sender"], {"ticket": body["ticket"]})
        else:  # The retry, or its outcome, was lost on the way.
            self._finish(body, {"error": InvalidParams(UNKNOWN_STATE).body()})

    def _finish(self, request: Json, outcome: Json) -> None:
        self._outcomes.post(request["sender"], {"ticket": request["ticket"], **outcome}, vital=True)

    def _on_cancel(self, body: Json) -> None:
        if body["ticket"] in self._serving:
            self._serving[body["ticket"]].cancel()
