"""Runs one script: drives its interpreter from pause to pause, and makes the calls that it asks for."""

import asyncio
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_monty import (
    AsyncFunctionSnapshot,
    AsyncFutureSnapshot,
    AsyncSnapshot,
    ExternalSettledResult,
    MontyComplete,
    MontyError,
    MontyRuntimeError,
    MontySyntaxError,
)

from gateway.catalog.names import READ_RESULT
from gateway.metatools.definitions import Reading, from_json_text
from gateway.metatools.ledger import Ledger, Record, ToolTerms
from gateway.metatools.long_calls import follow, job_reading
from gateway.metatools.progress import Progress
from gateway.metatools.results import Result
from gateway.metatools.scripts.answers import Answers, ScriptFailed, Started, explained
from gateway.metatools.scripts.prelude import HOST_CALL, HOST_SAVED, MAX_JSON_CHARACTERS
from gateway.metatools.scripts.source import NO_OUTSIDE, InvalidScript, Script, plain_text, prepare
from gateway.metatools.scripts.workers import Workers
from gateway.protocol.account import Account
from gateway.protocol.codec import Json, MalformedJson, encode
from gateway.protocol.errors import LimitReached, Refused, RpcError, StoreError

MAX_PARALLEL_CALLS = 8
_MAX_QUEUED_CHARACTERS = 4 * MAX_JSON_CHARACTERS  # Of the arguments of all calls that have not ended.
_MAX_DATA_BYTES = 32 * 2**20  # Of one result, on its way into the sandbox.
# Up to these many characters, a thread would cost more than it saves.
_SMALL, _SHORT_SCRIPT, _SMALL_RESULT = 4096, 1024, 2**16
_SPARE_PAUSES = 2000  # For sleeps; each call takes two more.


@dataclass(slots=True, eq=False)
class _Request:
    """A call that the script has asked for."""

    future: int  # Monty's number for the awaitable that stands for it.
    name: str
    arguments: str  # As JSON.
    line: int
    raw: bool
    terms: ToolTerms | None  # None for a name that the pipeline is going to refuse.


async def run_script(text: str, ledger: Ledger, workers: Workers) -> Json:
    text = plain_text(text)
    answers = Answers(text, ledger)
    try:
        script = prepare(text) if len(text) < _SHORT_SCRIPT else await ledger.account.in_thread(prepare, text)
        run = ScriptRun(script, ledger, answers)
        await run.check_tools()
        return await answers.returned(await run.run(workers))
    except InvalidScript as error:
        ledger.audit_refusal()
        return answers.invalid(error)
    except ScriptFailed as error:
        return await answers.failed(error)
    except (MalformedJson, RecursionError, MemoryError) as error:
        return await answers.failed(ScriptFailed(f"The returned value cannot be read: {error}."))


class ScriptRun:
    """One script, from its start until the last of its calls has ended.

    It owns the calls' tasks, because Monty would let them run on unseen after a failure. Calls wait in a
    queue and start only while the script itself waits, so a failure is raised in the script before another
    call starts. When the script fails, the running calls end and are recorded, and the others never start.
    """

    def __init__(self, script: Script, ledger: Ledger, answers: Answers) -> None:
        self._script, self._ledger, self._answers = script, ledger, answers
        self._progress = Progress(ledger.caller, None)
        self._max_calls = ledger.settings.max_script_calls or 8 * ledger.settings.max_tool_calls
        self._max_parallel = min(
            MAX_PARALLEL_CALLS, ledger.caller.context.identity.concurrent_calls or MAX_PARALLEL_CALLS
        )
        self._terms: dict[str, ToolTerms | None] = {READ_RESULT: None}
        self._requested = 0
        self._queue: list[_Request] = []
        self._running: dict[asyncio.Task[ExternalSettledResult], _Request] = {}
        self._sleeping: dict[int, float] = {}  # When each `asyncio.sleep` ends, by its future.
        self._line_of_error: dict[str, int] = {}

    async def check_tools(self) -> None:
        """Raise ``InvalidScript`` unless every tool that the script names can be called."""
        for name, line in self._script.tools.items():
            try:
                if name not in self._terms:
                    self._terms[name] = await self._ledger.look_up(name)
            except RpcError as error:
                raise InvalidScript(self._script.about_name(name, error.message), line) from None

    async def run(self, workers: Workers) -> str:
        """The JSON of the value that the script returns. Raises ``ScriptFailed``."""
        try:
            try:
                value = await self._interpret(workers)
                while self._queue:  # The script started these and did not wait for them.
                    await self._next_results()
                return value
            finally:
                self._answers.never_started(len(self._queue))
                if self._running and not _is_being_cancelled():
                    await asyncio.wait(self._running)
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def _interpret(self, workers: Workers) -> str:
        context, max_pauses = self._ledger.caller.context, 2 * self._max_calls + _SPARE_PAUSES
        try:
            async with workers.session(context, max_pauses) as session:
                pause = await session.feed_start(self._script.code, print_callback=self._answers.print)
                while not isinstance(pause, MontyComplete):
                    pause = await self._resume(pause)
                return str(pause.output)
        except LimitReached as error:
            raise ScriptFailed(error.message) from None
        except MontyError as error:
            raise ScriptFailed(
                explained(error), await self._ledger.account.in_thread(self._line_of, error)
            ) from None

    def _line_of(self, error: MontyError) -> int | None:
        frames = error.traceback() if isinstance(error, MontyRuntimeError | MontySyntaxError) else []
        lines = (self._script.line_of(frame.line, frame.column) for frame in frames[:-9:-1])
        return self._line_of_error.get(str(error.exception())) or next(filter(None, lines), None)

    async def _resume(self, pause: AsyncSnapshot) -> AsyncSnapshot:
        """Give the interpreter what it has paused for."""
        if isinstance(pause, AsyncFutureSnapshot):
            return await pause.resume(await self._next_results())
        if not isinstance(pause, AsyncFunctionSnapshot):
            return await pause.resume()  # type: ignore[union-attr]  # A name is not defined, so it raises.
        name, loop = str(pause.function_name), asyncio.get_running_loop()
        if name == HOST_CALL:
            await self._enqueue(pause.call_id, *pause.args)
        elif name == HOST_SAVED:
            return await pause.resume(await self._read_saved(*pause.args))
        elif name == "asyncio.sleep":
            self._check_time(pause.args[0])
            self._sleeping[pause.call_id] = loop.time() + pause.args[0]
        elif name == "time.sleep":
            self._check_time(pause.args[0])
            await asyncio.sleep(pause.args[0])
            return await pause.resume({"return_value": None})
        else:  # This cannot be caught, since each such pause brings its arguments out of the sandbox.
            problem = (
                f"{name} is not available. {NO_OUTSIDE}"
                if pause.is_os_function
                else f"NameError: name '{name}' is not defined"
            )
            raise ScriptFailed(problem, self._script.line_at(pause.position.start))
        return await pause.resume({"future": ...})

    async def _enqueue(self, future: int, name: str, arguments: str, line: int, raw: bool) -> None:
        self._count_call(line)
        waiting = sum(len(each.arguments) for each in (*self._queue, *self._running.values()))
        if waiting + len(arguments) > _MAX_QUEUED_CHARACTERS:
            raise ScriptFailed(
                "The waiting calls' arguments are too large together. Gather fewer at a time.", line
            )
        if name not in self._terms:
            with suppress(RpcError):  # The call itself will be refused, and audited.
                self._terms[name] = await self._ledger.look_up(name)
        self._queue.append(_Request(future, name, arguments, line, raw, self._terms.get(name)))

    def _count_call(self, line: int) -> None:
        self._requested += 1
        if self._requested > self._max_calls:
            raise ScriptFailed(
                f"A script may make {self._max_calls} calls. Do the rest in another one.", line
            )

    def _check_time(self, more: float = 0) -> None:
        """A caller's ``started`` moves on while a person is being asked, so their time does not count."""
        limit = self._ledger.settings.script_timeout
        if asyncio.get_running_loop().time() + more > self._ledger.caller.started + limit:
            raise ScriptFailed(f"A script may take {limit:g} s. Do the rest in another one.")

    async def _next_results(self) -> dict[int, ExternalSettledResult]:
        """Start the calls that there is room for, and wait until a call or a sleep has ended."""
        now = asyncio.get_running_loop().time
        results: dict[int, ExternalSettledResult] = {}
        while not results:
            self._check_time()
            if self._ledger.caller.stopped:
                raise ScriptFailed("The script was stopped: the client left, or lost its access.")
            self._start_calls()
            timeout = max(min(self._sleeping.values()) - now(), 0) if self._sleeping else None
            if self._running:
                await asyncio.wait(self._running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(1 if timeout is None else timeout)
            for task in [task for task in self._running if task.done()]:
                results[self._running.pop(task).future] = task.result()
            for future in [future for future, end in self._sleeping.items() if end <= now()]:
                del self._sleeping[future]
                results[future] = {"return_value": None}
        return results

    def _start_calls(self) -> None:
        """The gateway's limits refuse a call that is one too many, so calls are held back to fit them."""
        running = [each.terms for each in self._running.values() if each.terms]
        by_upstream, is_asking = (
            Counter(each.upstream for each in running),
            any(each.asks for each in running),
        )
        for request in list(self._queue):
            if len(self._running) >= self._max_parallel:
                return
            if terms := request.terms:
                if (terms.asks and is_asking) or by_upstream[terms.upstream] == terms.concurrent_calls:
                    continue
                by_upstream[terms.upstream] += 1
                is_asking = is_asking or terms.asks
            self._queue.remove(request)
            self._running[asyncio.create_task(self._call(request))] = request

    async def _call(self, request: _Request) -> ExternalSettledResult:
        ledger, name = self._ledger, request.terms.name if request.terms else request.name
        started = self._answers.starting(request.line)
        arguments = partial(_read_arguments, ledger.account, name, request.arguments, started)
        if name == READ_RESULT:
            page = partial(ledger.saved.page, ledger.caller.context, room=ledger.limit)
            record = await ledger.call_builtin(name, arguments, lambda given: page(Reading.read(given)))
        else:
            record = await ledger.call(name, arguments, self._progress.update)
        return await self._handed_in(record, request.line, request.raw)

    async def _read_saved(self, arguments: str, line: int) -> ExternalSettledResult:
        async def read(given: Json) -> Result:
            reading = Reading.read(given)
            return await self._ledger.saved.result(self._ledger.caller.context, reading.id, reading.call)

        self._count_call(line)
        self._check_time()
        if len(arguments) < _SMALL and (job := job_reading(READ_RESULT, json.loads(arguments))):
            with suppress(RpcError, StoreError):  # The read will say that there is nothing under this id.
                await follow(self._ledger.caller, job.id, cancel=False, seconds=None)
        while len(running := [task for task in self._running if not task.done()]) >= self._max_parallel:
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        given = partial(
            _read_arguments, self._ledger.account, READ_RESULT, arguments, self._answers.starting(line)
        )
        return await self._handed_in(await self._ledger.call_builtin(READ_RESULT, given, read), line, False)

    async def _handed_in(self, record: Record, line: int, raw: bool) -> ExternalSettledResult:
        """What the script gets for a call: its data as text, or an exception."""
        self._progress.call_finished()
        result = record.result
        try:
            if result.size() < _SMALL_RESULT:
                is_json, text = _as_text(result, raw)
            else:
                is_json, text = await self._ledger.account.run(result.size(), _as_text, result, raw)
        except (MalformedJson, RecursionError) as error:
            result, text = Result.unreadable(result.name, error), ""
        if not result.is_error and len(text) <= _MAX_DATA_BYTES:
            return {"return_value": (is_json, text)}
        message = (
            _error_message(result)
            if result.is_error
            else (f"Tool [{result.name}] ran, but its result is too large for a script. Use a select.")
        )
        self._line_of_error.setdefault(message, line)
        return {"exception": RuntimeError(message)}


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def _read_arguments(account: Account, name: str, text: str, started: Started) -> Json:
    try:
        arguments = (
            from_json_text(text) if len(text) < _SMALL else await account.run(len(text), from_json_text, text)
        )
    except ValueError as error:
        raise Refused(f"Tool [{name}] was not run: the JSON of its arguments {error}.") from None
    except MemoryError as error:
        raise Refused(f"Tool [{name}] was not run: to read its arguments, {error}.") from None
    started.describe(arguments)
    return dict(arguments)


def _as_text(result: Result, raw: bool) -> tuple[bool, str]:
    """Whether the text is JSON, and the text. A result that has only images or links gives those blocks."""
    data = result.data()
    if raw or not (data.source or data.certain):
        value: Any = result.entry() if raw else data.others or None
        return True, encode(value).decode()
    as_json = data.as_json()
    return (False, str(data.source)) if as_json is None else (True, as_json.decode())


def _error_message(result: Result) -> str:
    text = result.all_text() or (result.structured or b"").decode()
    named = f"[{result.name}]" in text[:200]
    return (text if named else f"Tool [{result.name}] failed: {text}")[:10_000]
