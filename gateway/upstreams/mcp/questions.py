"""Who answers an upstream's question: the config, the caller, or nobody."""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from gateway.config.upstream import UpstreamSettings
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import REFUSED, OutcomeUnknown, Refused, RpcError
from gateway.protocol.messages import (
    APPS,
    APPS_EXTENSION,
    SKILLS,
    TASKS,
    RequestId,
    error_response,
    notification,
    object_in,
    response,
)
from gateway.protocol.questions import LIST_ROOTS
from gateway.tasks import Tasks, all_of
from gateway.upstreams.backend import Host, Request
from gateway.upstreams.transports.base import Pending

MAX_QUESTIONS = 100  # Open at once for one call, and for no call.


def declared_capabilities(settings: UpstreamSettings, of_caller: Json | None = None) -> Json:
    """A modern upstream is told what each caller can do. A legacy one is told once, for all of them."""
    if of_caller is None:
        capabilities: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
    else:
        capabilities = {name: of_caller[name] for name in ("elicitation", "sampling") if name in of_caller}
    if settings.roots == "client" and of_caller is None:
        capabilities["roots"] = {"listChanged": True}
    elif settings.roots and (settings.roots != "client" or "roots" in (of_caller or ())):
        capabilities["roots"] = {}
    if of_caller is None:
        capabilities["extensions"] = {**APPS_EXTENSION, SKILLS: {}}
    elif "extensions" in of_caller:
        declared = object_in(of_caller, "extensions")
        capabilities["extensions"] = {
            name: declared[name] for name in (APPS, SKILLS, TASKS) if name in declared
        }
    return capabilities


def answers_itself(settings: UpstreamSettings, method: object) -> bool:
    return method == LIST_ROOTS and settings.roots != "client"


async def answer_question(
    settings: UpstreamSettings, method: str, params: Json, caller: Caller | None
) -> Json:
    if method == "ping":
        return {}
    if answers_itself(settings, method):
        return {"roots": [_root(settings.cwd, root) for root in settings.roots]}
    if caller is None:
        raise RpcError(
            REFUSED, "The gateway cannot tell whose call this question belongs to, so it asks nobody."
        )
    return await caller.ask(method, params)


def questions_in(result: Json) -> dict[str, Json]:
    """Return the questions of a modern server's `input_required` result or task, by key."""
    asked = object_in(result, "inputRequests")
    if len(asked) > MAX_QUESTIONS:
        raise OutcomeUnknown("it asked too many questions at once")
    return {key: object_in(asked, key) for key in asked}


async def answer_all(settings: UpstreamSettings, questions: dict[str, Json], request: Request) -> Json:
    """Ask all of the questions at once, so that they cost a modern client one round."""
    try:
        answers = await all_of(
            answer_question(settings, str(each.get("method")), object_in(each, "params"), request.caller)
            for each in questions.values()
        )
        if request.after_answer:
            await request.after_answer()
    except Refused as refusal:  # A refusal says that nothing ran, but the upstream has had the call.
        reason = refusal.message.rstrip(".")
        raise OutcomeUnknown(f"it asked a question, and got no answer ({reason})") from None
    return dict(zip(questions, answers, strict=True))


def _root(folder: Path, root: str) -> Json:
    return {"uri": root if "://" in root else (folder / Path(root).expanduser()).resolve().as_uri()}


class OpenQuestions:
    """Holds the requests that a legacy server has sent on one link, until each is answered."""

    def __init__(
        self,
        host: Host,
        tasks: Tasks,
        post: Callable[[Json], Coroutine[Any, Any, None]],
        on_count: Callable[[Pending, int], None],
    ) -> None:
        self.wants_roots = False  # It asked for the client's roots when no client was calling.
        self._host, self._tasks, self._post, self._on_count = host, tasks, post, on_count
        self._open: dict[RequestId, tuple[Pending | None, asyncio.Task[None]]] = {}
        self._of_no_call = 0

    def __bool__(self) -> bool:
        return bool(self._open)

    def take(self, question_id: RequestId, method: str, params: Json, call: Pending | None) -> bool:
        """Begin to answer a question. False means that its call has asked too much, and must fail."""
        # What the gateway answers by itself is no sign that the call is getting on.
        if call and (call.caller is None or method == "ping" or answers_itself(self._host.settings, method)):
            call = None
        if question_id in self._open or (call.questions if call else self._of_no_call) >= MAX_QUESTIONS:
            return call is None
        if method == LIST_ROOTS and call is None:
            self.wants_roots = True

        def finished(_: object) -> None:
            del self._open[question_id]
            self._count(call, -1)

        task = self._tasks.spawn(self._answer(question_id, method, params, call))
        task.add_done_callback(finished)
        self._open[question_id] = (call, task)
        self._count(call, 1)
        return True

    def _count(self, call: Pending | None, change: int) -> None:
        if call:
            self._on_count(call, change)
        else:
            self._of_no_call += change

    async def _answer(self, question_id: RequestId, method: str, params: Json, call: Pending | None) -> None:
        try:
            answer = await answer_question(self._host.settings, method, params, call.caller if call else None)
            if call and call.after_answer:
                await call.after_answer()
            reply = response(question_id, answer)
        except RpcError as error:
            reply = error_response(question_id, error.body())
        await self._post(reply)

    async def offer_roots(self, caller: Caller) -> None:
        """Prompt a server that asked for roots between calls to ask again, now that a client can answer."""
        if self._host.settings.roots == "client" and "roots" in caller.capabilities:
            self.wants_roots = False
            await self._post(notification("notifications/roots/list_changed", {}))

    def withdraw(self, question_id: RequestId) -> None:
        if question_id in self._open:
            self._open[question_id][1].cancel()

    def drop(self, ended: Pending) -> None:
        for question_id, (call, task) in self._open.items():
            if call is ended and task.cancel():
                refusal = RpcError(REFUSED, "The call that this question belongs to has ended.")
                self._tasks.spawn(self._post(error_response(question_id, refusal.body())))
