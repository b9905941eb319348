"""Drives a task that a server has made for a call, in either era, so that the caller gets a plain result."""

import asyncio
import itertools
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Raw

from gateway.protocol.codec import FIELDS, Json, decode, encode, value_of
from gateway.protocol.errors import OutcomeUnknown, RpcError, UpstreamError
from gateway.protocol.messages import RESERVED, object_in
from gateway.upstreams.backend import Request
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.questions import answer_all, questions_in

# Polling starts fast, since many tasks are short, and slows to the interval that the server suggests.
FIRST_PAUSE, DEFAULT_PAUSE, LONGEST_PAUSE = 0.05, 1.0, 30.0
MAX_FAILED_POLLS = 3


class UpstreamTask:
    """Polls one task until it ends, passes on its questions, and cancels it if the call ends first.

    The task has been started, so no failure here ever means that the call did not run.
    """

    def __init__(
        self, link: Link, request: Request, meta: Json, headers: Mapping[str, str], task: Json
    ) -> None:
        """``meta`` is the ``_meta`` of each request, and ``task`` is the task as the server first gave it."""
        self._link, self._request, self._meta, self._headers = link, request, meta, headers
        self._id, self._task = value_of(task.get("taskId")), task
        self._answered: set[str] = set()
        self._said: object = None
        self._updates = itertools.count(1)

    async def result(self) -> Json:
        if type(self._id) is not str:
            raise OutcomeUnknown("it made a task with no id")
        if self._request.caller.takes_tasks:
            self._request.caller.detach()
        try:
            return await self._follow()
        except BaseException as error:
            if value_of(self._task.get("status")) in ("working", "input_required"):
                self._link.finish_before_closing(self._cancel())
            if isinstance(error, UpstreamError):
                raise OutcomeUnknown(error.message) from None
            raise

    async def _follow(self) -> Json:
        pause, is_seed = FIRST_PAUSE, True
        while True:
            status = value_of(self._task.get("status"))
            self._report(value_of(self._task.get("statusMessage")))
            if status == "cancelled":
                raise OutcomeUnknown("the server cancelled its task")
            if status != "working" and not self._link.modern:
                return await self._legacy_result()
            if status == "completed" and "result" in self._task:
                return decode(self._task["result"], FIELDS)
            if status == "failed" and "error" in self._task:
                raise RpcError.of(object_in(self._task, "error"))
            if status not in ("working", "input_required") and not is_seed:
                raise OutcomeUnknown("its task ended with neither a result nor an error")
            asked = questions_in(self._task)
            if questions := {key: each for key, each in asked.items() if key not in self._answered}:
                answers = await answer_all(self._link.host.settings, questions, self._request)
                await self._send("tasks/update", inputResponses=answers)
                self._answered.update(questions)
                pause = FIRST_PAUSE
            await asyncio.sleep(pause)
            self._task, is_seed = await self._poll(), False
            pause = min(pause * 2, self._suggested_pause())

    async def _legacy_result(self) -> Json:
        """This request waits for the task's end, and the task's questions come while it is open."""
        result = await self._send("tasks/result")
        self._task = {}
        if meta := object_in(result, "_meta"):
            meta.pop(RESERVED + "related-task", None)
            result["_meta"] = Raw(encode(meta))
        return result

    async def _poll(self) -> Json:
        """A poll changes nothing, so one that gets no answer is repeated."""
        for _ in range(MAX_FAILED_POLLS - 1):
            with suppress(UpstreamError):
                return await self._get()
            await asyncio.sleep(0 if self._link.failure else self._suggested_pause())
        return await self._get()

    async def _get(self) -> Json:
        if (overdue := self._link.overdue(self._request.caller)) is not None:
            raise OutcomeUnknown(overdue)
        return await self._send("tasks/get")

    def _suggested_pause(self) -> float:
        milliseconds = value_of(self._task.get("pollIntervalMs", self._task.get("pollInterval")))
        seconds = milliseconds / 1000 if type(milliseconds) in (int, float) else DEFAULT_PAUSE
        return min(max(seconds, FIRST_PAUSE), LONGEST_PAUSE)

    def _report(self, message: object) -> None:
        """A task has no progress of its own, so each new status message counts as one step."""
        if isinstance(message, str) and message != self._said:
            self._said = message
            self._request.on_progress({"progress": next(self._updates), "message": message})

    async def _send(self, method: str, **params: object) -> Json:
        params |= {"taskId": self._id, "_meta": self._meta}
        request = self._request
        try:
            return await self._link.request(
                method, params, request.caller, None, self._headers, after_answer=request.after_answer
            )
        except RpcError as error:
            if (
                isinstance(error, UpstreamError) or method == "tasks/result"
            ):  # That one is the call's own error.
                raise
            raise OutcomeUnknown(f"it no longer knows its task: {error.message}") from None

    async def _cancel(self) -> None:
        with suppress(RpcError, TimeoutError):
            async with asyncio.timeout(10):
                params = {"taskId": self._id, "_meta": self._meta}
                await self._link.request("tasks/cancel", params, None, None, self._headers)
