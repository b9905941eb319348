"""Jobs: work that may outlive the request that began it.

A request has to end early in two cases: a modern client can answer a question only in a new request, and
most clients give up on a request after a minute. The work then goes on in a task of its own. Nothing is
serialised and nothing restarts, so a call that has finished never runs again. A job is in one of four states:

    ATTENDED  A request waits for the task, and receives its notifications.
              The task finishes       -> ENDED, and the request returns the result.
              It asks a modern client -> PARKED, and the request returns `input_required` with the
                                         questions and a new random handle as its `requestState`.
              Its time to wait is up  -> DETACHED, and the request returns the job's id: as a task if the
                                         client declared that extension, and otherwise as `StillRunning`.
              The client cancels      -> ENDED, and the task is cancelled.
    PARKED    No request waits. The task runs on, and its notifications are dropped.
              A retry has the handle, the same owner and the same arguments
                                      -> ATTENDED. The handle is used up, and the answers go to the task.
              Any other retry         -> PARKED. It is refused, so nobody can spoil another caller's handle.
              `questions.timeout`     -> ENDED, and the task is cancelled.
    DETACHED  The task runs on, whatever becomes of the client. Its owner can poll it, answer its questions
              and cancel it, by its id. When it finishes, its outcome goes to the store  -> ENDED.
    ENDED     A handle is unknown from here on. An id gives the stored outcome, on any replica.

Handles and ids name the replica that holds the task, and the other replicas forward to that one.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gateway.protocol.caller import LongWork, RequestContext
from gateway.protocol.codec import Json, encode, parse
from gateway.protocol.errors import INVALID_PARAMS, InvalidParams, LimitReached, Refused, RpcError, StoreError
from gateway.protocol.messages import PROGRESS, RequestId
from gateway.protocol.questions import is_answer
from gateway.protocol.revisions import MODERN, adapt_error
from gateway.routing.runtime import Current
from gateway.server.caller import ClientCaller, LegacyQuestions, Sink, as_rpc_error
from gateway.server.forwarding import UNKNOWN_STATE, Forwarding
from gateway.store.bus import Bus
from gateway.tasks import Tasks

POLL_INTERVAL_MS = 1000
UNKNOWN_JOB = (
    "This id is not known: it has expired, it was never yours, or the gateway that ran its work has stopped. "
    "Nothing was run again, and the outcome of what had started is unknown."
)


class Retry(NamedTuple):
    """A request that brings a handle back, as plain data that can be sent to another replica."""

    owner: Sequence[str]
    method: str
    params: Json
    progress_token: RequestId | None
    log_level: str | None


def signature_of(method: str, params: Json) -> tuple[Any, ...]:
    """Return the parts of a request that its retry must repeat."""
    return method, params.get("name"), params.get("uri"), params.get("arguments") or {}


class Job(Sink):
    """One task, with its open questions and the time at which to detach it.

    Once detached, it is its own caller's sink, and keeps the latest progress for whoever polls it.
    """

    id = ""  # It is given when the job is detached.
    outcome: Json | None = None  # How a detached job ended, in the fields of a task.
    progress: Json | None = None
    _long: LongWork | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, caller: ClientCaller, work: Coroutine[Any, Any, Json], signature: object) -> None:
        super().__init__()
        self.caller, self.signature = caller, signature
        self.task = asyncio.create_task(work)
        self.questions: dict[str, tuple[str, Json, asyncio.Future[Json]]] = {}
        self.changes, self.created = 0, time.time()
        self._updated, self._numbers = self.created, itertools.count(1)
        self._asking, self._time_is_up = 0, False
        self._waiters: list[asyncio.Future[None]] = []

    def changed(self) -> None:
        self.changes, self._updated = self.changes + 1, time.time()
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    async def next_change(self) -> None:
        self._waiters.append(waiter := self.task.get_loop().create_future())
        try:
            await waiter
        finally:
            if waiter in self._waiters:
                self._waiters.remove(waiter)

    def outlive_request(self) -> None:
        """Take over the request's account, since the work still holds the arguments and the results."""
        self.caller.context.account.keep()

    def allow_detaching(self, long: LongWork) -> None:
        self._long = long
        self._restart_timer()

    def _restart_timer(self) -> None:
        """``caller.started`` moves forward by the time that the user takes to answer."""
        self.stop_timer()
        if self._long and self._long.wait is not None and not (self._asking or self.id):
            self._timer = self.task.get_loop().call_at(self.caller.started + self._long.wait, self.time_is_up)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def time_is_up(self) -> None:
        self._time_is_up = True
        self.changed()

    @property
    def should_detach(self) -> bool:
        allowed = self._long is not None and (self._long.wait is not None or self.caller.takes_tasks)
        return self._time_is_up and allowed and not (self._asking or self.caller.stopped)

    def detach(self, job_id: str) -> Json:
        """Return the answer to the request that has waited until now."""
        assert self._long
        self.id = job_id
        self.outlive_request()
        self.stop_timer()
        self.caller.redirect(self, job_id, None)
        return self._long.unfinished(job_id, cancelled=False)

    def send(self, message: Json) -> None:
        if message.get("method") == PROGRESS:
            self.progress = message["params"]
            self.changed()

    async def ask(self, legacy: LegacyQuestions, method: str, params: Json, timeout: float) -> Json:
        """Put a question on a legacy client's open stream, or else hold it for the client's next request."""
        key, answer = f"question-{next(self._numbers)}", self.task.get_loop().create_future()
        self._asking += 1
        self.stop_timer()
        try:
            if not (self.caller.modern or self.id):
                return await legacy.ask(self.caller, method, params)
            self.questions[key] = (method, params, answer)
            self.changed()
            async with asyncio.timeout(timeout if self.id else None):  # A parked job has its own expiry.
                return dict(await answer)
        except TimeoutError:
            raise Refused(f"The client did not answer within {timeout:g} s.") from None
        finally:
            self.questions.pop(key, None)
            self._asking -= 1
            self.task.get_loop().call_soon(self._restart_timer)  # By then, `caller.started` has moved.
            self.changed()

    def input_requests(self) -> Json:
        return {
            key: {"method": method, "params": params} for key, (method, params, _) in self.questions.items()
        }

    def take_answers(self, answers: object) -> None:
        """Hand over all of the answers, or none if one is malformed. Unknown keys are ignored."""
        if type(answers) is not dict or not all(
            is_answer(method, answers[key])
            for key, (method, _, _) in self.questions.items()
            if key in answers
        ):
            message = "`inputResponses` must hold a well-formed answer under each question's key."
            raise RpcError(INVALID_PARAMS, message)
        for key in self.questions.keys() & answers.keys():
            if not (waiting := self.questions.pop(key)[2]).done():
                waiting.set_result(answers[key])

    async def conclude(self) -> None:
        """Work out how a detached job ended, and save the results of its calls under its id."""
        assert self._long
        if self.task.cancelled():
            outcome = {"status": "cancelled", "unfinished": self._long.unfinished(self.id, cancelled=True)}
        elif error := self.task.exception():
            outcome = {"status": "failed", "error": adapt_error(as_rpc_error(error, "tools/call"), MODERN)}
        else:
            outcome = {"status": "completed", "result": {**self.task.result(), "resultType": "complete"}}
        try:
            await self._long.save(self.id)
        finally:
            self.outcome = outcome
            self.changed()

    def status(self, kept_seconds: float) -> Json:
        """Describe a detached job as the tasks extension does, with what `gateway__read_result` needs."""
        assert self._long
        status = {
            "taskId": self.id,
            "createdAt": datetime.fromtimestamp(self.created, UTC).isoformat(timespec="milliseconds"),
            "lastUpdatedAt": datetime.fromtimestamp(self._updated, UTC).isoformat(timespec="milliseconds"),
            "ttlMs": int((time.time() - self.created + kept_seconds) * 1000),
            "pollIntervalMs": POLL_INTERVAL_MS,
        }
        if self.outcome:
            return status | self.outcome
        status |= {"status": "working", "changes": self.changes, "progress": self.progress}
        if self.caller.waits:
            status["statusMessage"] = " ".join(self.caller.waits)
        elif self.progress and isinstance(self.progress.get("message"), str):
            status["statusMessage"] = self.progress["message"]
        if self.questions:
            status |= {"status": "input_required", "inputRequests": self.input_requests()}
        return status

    def summary(self) -> Json:
        """Describe a detached job for the console."""
        assert self._long
        context = self.caller.context
        message = (
            "It waits for the user's answer." if self.questions else self.status(0).get("statusMessage", "")
        )
        return {
            "at": self.created,
            "caller": context.identity.name,
            "endpoint": context.endpoint,
            "name": ", ".join(self._long.running())[:200] or "Between calls",
            "message": message[:300],
        }

    def unfinished(self) -> Json:
        assert self._long
        return self._long.unfinished(self.id, cancelled=False)


class Jobs:
    """Owns this replica's jobs, from their start until they have ended.

    A parked or detached job counts towards its caller's ``questions.max_parked``. At that limit a question
    is refused, and a long call stays attended.
    """

    def __init__(self, current: Current, bus: Bus) -> None:
        self._current, self._bus = current, bus
        self.legacy_questions = LegacyQuestions(current, bus)
        self._forwarding = Forwarding(bus, self._serve)
        self._running: dict[ClientCaller, Job] = {}
        self._parked: dict[str, tuple[Job, asyncio.TimerHandle]] = {}
        self.detached: dict[str, Job] = {}
        self._counted: set[Job] = set()
        self._held: Counter[str] = Counter()
        self._tasks = Tasks()

    def callers(self) -> list[ClientCaller]:
        """Return the callers whose work is still running."""
        return list(self._running)

    def run(
        self, caller: ClientCaller, work: Coroutine[Any, Any, Json], signature: object = None
    ) -> Coroutine[Any, Any, Json]:
        job = self._running[caller] = Job(caller, work, signature)
        job.task.add_done_callback(lambda _: self._finished(job))
        return self._attend(job)

    def outlast(
        self, caller: ClientCaller, work: Coroutine[Any, Any, Json], long: LongWork
    ) -> Coroutine[Any, Any, Json]:
        """Let the work be detached. It becomes a job, unless it is already part of one."""
        if caller not in self._running:
            work = self.run(caller, work)
        self._running[caller].allow_detaching(long)
        return work

    def detach_soon(self, caller: ClientCaller) -> None:
        if job := self._running.get(caller):
            job.time_is_up()

    async def ask(self, caller: ClientCaller, method: str, params: Json) -> Json:
        job, settings = self._running.get(caller), self._current.runtime.config.questions
        if job is None and not caller.modern:
            return await self.legacy_questions.ask(caller, method, params)
        if job is None:
            raise InvalidParams("This kind of request cannot carry a question to the client.")
        if caller.modern and not self._count(job):
            raise LimitReached(f"{settings.max_parked} of your requests already wait for answers.", 10)
        return await job.ask(self.legacy_questions, method, params, settings.timeout)

    def _count(self, job: Job) -> bool:
        """Count a job towards its caller's share, and say whether there was room."""
        owner = job.caller.context.identity.id
        if job not in self._counted and self._held[owner] < self._current.runtime.config.questions.max_parked:
            self._counted.add(job)
            self._held[owner] += 1
        return job in self._counted

    async def _attend(self, job: Job) -> Json:
        """Wait for the job's result, its next questions, or the time to detach it."""
        try:
            while not job.task.done():
                if job.questions:
                    return self._park(job)
                if job.should_detach and self._count(job):
                    return self._detach(job)
                await job.next_change()
        except asyncio.CancelledError:
            self._end(job)
            raise
        self._end(job)
        return job.task.result()

    def _park(self, job: Job) -> Json:
        handle, timeout = self._bus.new_id(), self._current.runtime.config.questions.timeout
        self._parked[handle] = job, asyncio.get_running_loop().call_later(timeout, self._expire, handle)
        job.outlive_request()
        job.caller.redirect(Sink(), job.caller.progress_token, job.caller.log_level)
        return {"resultType": "input_required", "inputRequests": job.input_requests(), "requestState": handle}

    def _expire(self, handle: str) -> None:
        job, timer = self._parked.pop(handle)
        timer.cancel()
        self._end(job)

    def _detach(self, job: Job) -> Json:
        self.detached[job_id := self._bus.new_id()] = job
        unfinished = job.detach(job_id)
        return {**as_task(self._status(job)), "resultType": "task"} if job.caller.takes_tasks else unfinished

    def _status(self, job: Job) -> Json:
        return job.status(self._current.runtime.config.saved_results.ttl)

    def _finished(self, job: Job) -> None:
        del self._running[job.caller]
        if not job.task.cancelled():
            job.task.exception()  # The client may never come back for it.
        job.stop_timer()
        if job.id:
            self._tasks.spawn(self._store_outcome(job))
        else:
            job.changed()

    async def _store_outcome(self, job: Job) -> None:
        keep_here_for = 0.0
        try:
            await job.conclude()
            saved = self._current.runtime.saved
            await saved.save_outcome(job.caller.context, job.id, encode(self._status(job)))
        except StoreError:  # The store is down, or the outcome is too large for it.
            keep_here_for = self._current.runtime.config.saved_results.ttl
        finally:
            asyncio.get_running_loop().call_later(keep_here_for, self._end, job)

    def _end(self, job: Job) -> None:
        job.task.cancel()
        self.detached.pop(job.id, None)
        if (account := job.caller.context.account).kept:
            account.clear()
        if job in self._counted:
            self._counted.remove(job)
            self._held -= Counter([job.caller.context.identity.id])

    async def resume(self, replica: str, retry: Retry, sink: Sink) -> Json:
        """Take up a parked job, wherever it is."""
        return await self._forwarding.request(replica, {"retry": retry}, sink)

    async def reach(self, context: RequestContext, job_id: str, order: Json) -> Json:
        """Carry out an order on a detached job, wherever it is, and return the job's status.

        The order may hold ``answers``, ``cancel``, and ``wait``: the most seconds to wait until the job has
        changed more than ``changes`` times.
        """
        if (replica := self._bus.owner_of(job_id)) is None:
            raise InvalidParams(UNKNOWN_JOB)
        status = None if job_id in self.detached else await self._stored_outcome(context, job_id)
        if not status:
            with suppress(InvalidParams):  # Its replica is gone.
                request = {"job": job_id, "owner": context.owner, "order": order}
                status = await self._forwarding.request(replica, request, Sink(), repeatable=True)
        # The job may have ended between the two looks.
        if status := status or await self._stored_outcome(context, job_id):
            return status
        raise InvalidParams(UNKNOWN_JOB)

    async def _stored_outcome(self, context: RequestContext, job_id: str) -> Json | None:
        stored = await self._current.runtime.saved.outcome(context, job_id)
        return parse(stored) if stored else None

    async def _serve(self, request: Json, sink: Sink) -> Json:
        """Serve a request for a job of this replica, whichever replica the client reached."""
        if "retry" in request:
            return await self._resume(Retry(*request["retry"]), sink)
        job, order = self.detached.get(request["job"]), request["order"]
        if job is None or job.caller.context.owner != tuple(request["owner"]):
            return {}
        job.take_answers(order.get("answers", {}))
        if order.get("cancel"):
            job.task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(order.get("wait", 0)):
                while not job.outcome and (order.get("cancel") or job.changes == order.get("changes")):
                    await job.next_change()
        if job.outcome or "changes" not in order:
            return self._status(job)
        return {**self._status(job), "unfinished": job.unfinished()}

    async def _resume(self, retry: Retry, sink: Sink) -> Json:
        job, timer = self._parked.get(handle := retry.params["requestState"], (None, None))
        if (
            not (job and timer)
            or job.caller.context.owner != tuple(retry.owner)
            or job.signature != signature_of(retry.method, retry.params)
        ):
            raise InvalidParams(UNKNOWN_STATE)
        job.take_answers(retry.params.get("inputResponses") or {})
        del self._parked[handle]
        timer.cancel()
        job.caller.redirect(sink, retry.progress_token, retry.log_level)
        return await self._attend(job)

    def hold_up_a_drain(self) -> bool:
        """Whether a job can finish soon. One that has asked needs another replica to bring the answer."""
        jobs = (job for job in self._running.values() if not job.caller.waits)
        return any(self._bus.has_peers or (job.id and not job.questions) for job in jobs)

    async def drain(self) -> None:
        await self._forwarding.tasks.finish()
        await self._tasks.finish()

    async def close(self) -> None:
        await self._forwarding.tasks.cancel()
        for handle in list(self._parked):
            self._expire(handle)
        for job in self.detached.values():
            job.task.cancel()
        await asyncio.gather(*(job.task for job in self._running.values()), return_exceptions=True)
        await self._tasks.finish()


def as_task(status: Json) -> Json:
    """Leave out what the tasks extension does not define."""
    return {key: value for key, value in status.items() if key not in ("changes", "progress", "unfinished")}
