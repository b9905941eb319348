"""What the model sees of work that outlives its request: the ``StillRunning`` answer, and collecting it."""

import time
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any

from gateway.catalog.names import READ_RESULT
from gateway.metatools.definitions import InvalidInput, Reading
from gateway.metatools.envelope import Envelope, answer, failure
from gateway.metatools.ledger import Ledger
from gateway.protocol.caller import Caller
from gateway.protocol.codec import FIELDS, Json, decode, encode
from gateway.protocol.errors import InvalidParams, RpcError, StoreError
from gateway.protocol.messages import OWN_ID_PREFIX
from gateway.tasks import all_of

_LONGEST_POLL = 20.0
_RUNNING = ("working", "input_required")
_COLLECT = (
    f"Do not repeat it. To wait for the rest, run {READ_RESULT} {{id: resultId}} as the only call of "
    "execute_tools; add cancel: true to stop it."
)


class LongRun:
    """Describes and saves the calls in a ledger, if the batch, script or direct call is detached."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.wait = None if ledger.settings.wait == "never" else ledger.settings.wait

    def running(self) -> list[str]:
        records = self._ledger.records
        return list(dict.fromkeys(record.result.name for record in records if record.outcome == "running"))

    def unfinished(self, job_id: str, *, cancelled: bool) -> Json:
        records, envelope = self._ledger.records, Envelope(self._ledger.limit)
        if cancelled:
            error = {"kind": "Cancelled", "message": "It was stopped. A call that was running may have run."}
        else:
            error = {"kind": "StillRunning", "message": " ".join([*self._ledger.caller.waits, _COLLECT])}
        unfinished = [record for record in records if record.outcome in ("running", "unknown")]
        names = list(dict.fromkeys(record.result.name for record in unfinished))
        for record in records:
            if record.entry:
                envelope.add(record.entry, False)
        return answer(envelope.finish_unfinished(error, job_id, len(records) - len(unfinished), names), False)

    async def save(self, job_id: str) -> None:
        if self._ledger.records:
            await self._ledger.save(result_id=job_id)


def outlast(ledger: Ledger, work: Coroutine[Any, Any, Json]) -> Awaitable[Json]:
    """Run the work, which answers `StillRunning`, or becomes a task, if it outlasts `tool_search.wait`."""
    if ledger.settings.wait == "never" and not ledger.caller.takes_tasks:
        return work
    return ledger.caller.outlast(work, LongRun(ledger))


def job_reading(name: str, arguments: Json) -> Reading | None:
    """Return a call's arguments if it reads the id of a job, and None for any other call."""
    if name == READ_RESULT and str(arguments.get("id")).startswith(OWN_ID_PREFIX):
        with suppress(InvalidInput):  # The call itself will say what is wrong.
            return Reading.read(arguments)
    return None


async def collect(ledger: Ledger, reading: Reading, *, whole: bool) -> Json | None:
    """Wait for a job, as the only call of a batch. Return None if it has ended and its results can be read.

    With ``whole``, return the answer that the job's own request would have had.
    """
    try:
        status = await follow(ledger.caller, reading.id, cancel=reading.cancel, seconds=LongRun(ledger).wait)
    except (RpcError, StoreError) as error:
        kind = "OutcomeUnknown" if isinstance(error, InvalidParams) else "NotCollected"
        return failure(kind, str(error), ledger.limit)
    if status["status"] not in _RUNNING and not whole:
        return None
    if status["status"] == "failed":
        return failure("Failed", str(status["error"]["message"]), ledger.limit)
    return decode(encode(status.get("result") or status["unfinished"]), FIELDS)


async def follow(caller: Caller, job_id: str, *, cancel: bool, seconds: float | None) -> Json:
    """Wait for a job to end, passing on its questions and progress. Return its status.

    The wait ends after ``seconds``, not counting the time that the user takes to answer.
    """
    order: Json = {"changes": None, "cancel": cancel, "wait": _LONGEST_POLL if cancel else 0}
    waited, progress = 0.0, None
    while True:
        began = time.monotonic()
        status = await caller.reach_job(job_id, order)
        waited += time.monotonic() - began
        left = _LONGEST_POLL if seconds is None else min(seconds - waited, _LONGEST_POLL)
        if status["status"] not in _RUNNING or left <= 0:
            return status
        if status["progress"] not in (None, progress):
            caller.report_progress(progress := status["progress"])
        order = {"changes": status["changes"], "wait": left}
        if questions := status.get("inputRequests"):
            answers = await all_of(caller.ask(each["method"], each["params"]) for each in questions.values())
            order["answers"] = dict(zip(questions, answers, strict=True))
