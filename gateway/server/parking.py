"""Asking a modern client, whose request has to end for it to answer.

The work runs in a task that outlives the request. When it asks, it is parked under a random handle, which
the client gets as ``requestState``. The retry claims the handle, once, and waits for the same task. Nothing
is serialised and nothing restarts, so no finished call can run again.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

from gateway.config.models import QuestionSettings
from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams, LimitReached
from gateway.protocol.messages import RequestId
from gateway.protocol.questions import is_answer
from gateway.server.caller import ClientCaller, Sink
from gateway.server.replicas import Replicas

UNKNOWN_STATE = (
    "This requestState is unknown, used or expired. Nothing was run again; "
    "the outcome of what the request had already started is unknown."
)


def _essence(method: str, params: Json) -> tuple[Any, ...]:
    return method, params.get("name"), params.get("uri"), params.get("arguments") or {}


class Retry(NamedTuple):
    """A request that brings a handle back, as plain data that can go to another replica."""

    owner: Sequence[str]
    method: str
    params: Json
    progress_token: RequestId | None
    log_level: str | None


class _Work:
    def __init__(
        self, exchange: ClientCaller, essence: tuple[Any, ...], work: Coroutine[Any, Any, Json]
    ) -> None:
        self.exchange, self.essence = exchange, essence
        self.questions: dict[str, tuple[str, Json, asyncio.Future[Json]]] = {}
        self.numbers = itertools.count(1)
        self.news = asyncio.Event()
        self.counted = False
        self.task = asyncio.create_task(work)
        self.expiry: asyncio.TimerHandle | None = None


class Parking:
    settings: QuestionSettings

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._working: dict[ClientCaller, _Work] = {}
        self._parked: dict[str, _Work] = {}
        self._asking: Counter[str] = Counter()

    def exchanges(self) -> list[ClientCaller]:
        """Those whose work is still running."""
        return list(self._working)

    async def run(
        self, exchange: ClientCaller, method: str, params: Json, task: Coroutine[Any, Any, Json]
    ) -> Json:
        work = self._working[exchange] = _Work(exchange, _essence(method, params), task)
        work.task.add_done_callback(lambda _: self._finished(work))
        return await self._attend(work)

    def _finished(self, work: _Work) -> None:
        del self._working[work.exchange]
        if not work.task.cancelled():
            work.task.exception()  # The client may never come back for it.
        work.news.set()

    async def ask(self, exchange: ClientCaller, method: str, params: Json) -> Json:
        if (work := self._working.get(exchange)) is None:
            raise InvalidParams("This kind of request cannot carry a question to the client.")
        if not work.counted:
            if self._asking[exchange.context.identity.id] >= self.settings.max_parked:
                raise LimitReached(
                    f"{self.settings.max_parked} of your requests already wait for answers.", 10
                )
            self._asking[exchange.context.identity.id] += 1
            work.counted = True
        key, answer = f"question-{next(work.numbers)}", asyncio.get_running_loop().create_future()
        work.questions[key] = (method, params, answer)
        work.news.set()
        try:
            return dict(await answer)
        finally:
            work.questions.pop(key, None)

    async def _attend(self, work: _Work) -> Json:
        """Wait for the work's result, or its next questions."""
        try:
            while not (work.task.done() or work.questions):
                work.news.clear()
                await work.news.wait()
        except asyncio.CancelledError:
            self._let_go(work)
            raise
        if work.task.done():
            self._let_go(work)
            return work.task.result()
        handle = self._replicas.new_id()
        self._parked[handle] = work
        work.exchange.sink = Sink()
        work.expiry = asyncio.get_running_loop().call_later(self.settings.timeout, self._expire, handle)
        asked = {
            key: {"method": method, "params": params} for key, (method, params, _) in work.questions.items()
        }
        return {"resultType": "input_required", "inputRequests": asked, "requestState": handle}

    async def resume(self, retry: Retry, sink: Sink) -> Json:
        """A retry that is refused leaves the handle as it was, so nobody can spoil another's."""
        params = retry.params
        work, answers = self._parked.get(params["requestState"]), params.get("inputResponses") or {}
        if (
            work is None
            or work.exchange.context.owner != tuple(retry.owner)
            or work.essence != _essence(retry.method, params)
        ):
            raise InvalidParams(UNKNOWN_STATE)
        answered = [key for key in work.questions if key in answers] if type(answers) is dict else None
        if answered is None or not all(is_answer(work.questions[key][0], answers[key]) for key in answered):
            raise InvalidParams("`inputResponses` must hold a well-formed answer under each question's key.")
        self._unpark(params["requestState"])
        exchange = work.exchange
        exchange.sink, exchange.progress_token, exchange.log_level = (
            sink,
            retry.progress_token,
            retry.log_level,
        )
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
        self._let_go(self._unpark(handle))

    def _let_go(self, work: _Work) -> None:
        work.task.cancel()
        if work.counted:
            self._asking -= Counter([work.exchange.context.identity.id])

    async def close(self) -> None:
        for handle in list(self._parked):
            self._expire(handle)
        await asyncio.gather(*(work.task for work in self._working.values()), return_exceptions=True)
