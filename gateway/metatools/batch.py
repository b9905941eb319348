"""``execute_tools``: runs calls in order, up to the first error or the first entry that does not fit."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from gateway.catalog.names import READ_RESULT
from gateway.config.endpoint import ToolSearchSettings
from gateway.metatools.definitions import Batch, InvalidInput, Reading
from gateway.metatools.envelope import Attachments, Envelope, answer, invalid, outlines
from gateway.metatools.results import Result
from gateway.metatools.saved import SavedResults
from gateway.metatools.select import (
    BadReference,
    SelectError,
    Selector,
    check_references,
    compile_select,
    parsed,
    references_in,
    resolve,
)
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, MalformedJson, encode, parse
from gateway.protocol.errors import Refused, RpcError
from gateway.protocol.messages import text_block
from gateway.store import StoreError
from gateway.tasks import in_callers_thread
from gateway.telemetry.activity import Activity

MAX_SELECT_CHARACTERS = 65_536  # Of a batch's different selects together.

T = TypeVar("T")
# A call's arguments, or a function that works them out from earlier results once the tool has been found.
Arguments = Json | Callable[[], Awaitable[Json]]


class Item(NamedTuple):
    """One call of a batch, with the references that its arguments hold."""

    name: str
    arguments: Json
    select: str | None
    references: list[Json]


def plan(arguments: Any, max_calls: int) -> list[Item]:
    """Check a batch's shape, selects and references before any call runs. Raises ``InvalidInput``."""
    items: list[Item] = []
    compiled: set[str] = set()
    for call in Batch.read(arguments, max_calls=max_calls).calls:
        item = Item(call.name, call.arguments or {}, call.select, references_in(call.arguments or {}))
        try:
            if item.select or item.references:
                check_references(item.references, len(items))
                _compile_selects(item, compiled)
        except SelectError as error:
            raise InvalidInput(f"calls.{len(items)}: the select {error}", Batch.shape) from None
        except ValueError as error:
            raise InvalidInput(f"calls.{len(items)}: {error}", Batch.shape) from None
        items.append(item)
    return items


def _compile_selects(item: Item, compiled: set[str]) -> None:
    expressions = filter(None, [item.select, *(each.get("select") for each in item.references)])
    new = [each for each in dict.fromkeys(expressions) if each not in compiled]
    compiled.update(new)
    if sum(map(len, compiled)) > MAX_SELECT_CHARACTERS:
        raise ValueError(f"the batch's selects pass {MAX_SELECT_CHARACTERS} characters")
    for expression in new:
        compile_select(expression)


class BatchProgress:
    """Reports one rising scale for a whole batch, from calls that each count in their own way."""

    def __init__(self, caller: Caller, calls: int) -> None:
        self._caller, self._calls = caller, calls
        self._finished = self._updates = 0
        self._last = -1.0

    def update(self, params: Json) -> None:
        if self._calls == 1:
            self._caller.report_progress(params)
            return
        self._updates += 1
        done, total = params.get("progress"), params.get("total")
        share = self._updates / (self._updates + 1)
        if isinstance(done, int | float) and isinstance(total, int | float) and total > 0:
            share = min(max(done, 0), total) / total * 0.99
        self._send(self._finished + share, params)

    def call_finished(self) -> None:
        self._finished, self._updates = self._finished + 1, 0
        if self._calls > 1 and self._caller.progress_token is not None:
            self._send(self._finished, {})

    def _send(self, progress: float, params: Json) -> None:
        # An update that does not rise is nudged rather than dropped, since its message may be new.
        self._last = max(progress, math.nextafter(self._last, math.inf))
        self._caller.report_progress({**params, "progress": self._last, "total": self._calls})


class Toolbox(Protocol):
    """Sends a batch's calls down the gateway's call path. It raises ``RpcError`` with words for the model."""

    def call(
        self, name: str, arguments: Arguments, on_progress: Callable[[Json], None]
    ) -> Awaitable[Json]: ...

    def call_builtin(
        self, name: str, arguments: Arguments, run: Callable[[Json], Awaitable[T]]
    ) -> Awaitable[T]:
        """Make a call under the same limits and audit, but have ``run`` do it in place of an upstream."""


@dataclass(slots=True)
class _Outcome:
    """One call's result, in the form that each of its readers needs."""

    whole: Result  # For later calls to refer to.
    to_save: Result  # Without what has left as attachments.
    entry: bytes
    is_error: bool
    missed_in: int | None = None  # The call in whose data a select failed.

    @staticmethod
    def failed(name: str, message: str, missed_in: int | None = None) -> "_Outcome":
        error = Result(name, [text_block(message)], is_error=True)
        return _Outcome(error, error, encode(error.entry()), True, missed_in)


class BatchRun:
    """One ``execute_tools`` request. It owns the results so far, and saves them if the batch stops early."""

    _items: list[Item]
    _progress: BatchProgress

    def __init__(
        self,
        caller: Caller,
        toolbox: Toolbox,
        settings: ToolSearchSettings,
        saved: SavedResults,
        activity: Activity,
    ) -> None:
        self._caller, self._toolbox, self._settings = caller, toolbox, settings
        self._saved, self._activity = saved, activity
        self._limit = caller.context.byte_limit(settings.max_output_bytes)
        self._envelope = Envelope(self._limit)
        self._attachments = Attachments(settings.max_attachment_bytes)
        self._outcomes: list[_Outcome] = []
        self._saved_as: Json | None = None

    async def run(self, arguments: Any) -> Json:
        try:
            self._items = plan(arguments, self._settings.max_tool_calls)
        except InvalidInput as error:
            return invalid(error, self._limit)
        self._progress = BatchProgress(self._caller, len(self._items))
        for item in self._items:
            self._outcomes.append(outcome := await self._run_item(item))
            self._progress.call_finished()
            if outcome.missed_in is not None:
                outcome.entry = await self._with_outline(outcome.missed_in, outcome.entry)
            if not self._envelope.add(outcome.entry, outcome.is_error):
                return await self._overflow(outcome)
            if outcome.is_error:
                break
        ok = not outcome.is_error
        return answer(self._envelope.finish(ok), ok, self._attachments.blocks)

    async def _run_item(self, item: Item) -> _Outcome:
        try:
            return await self._call(item)
        except BadReference as error:
            return _Outcome.failed(item.name, f"Tool [{item.name}] was not run. {error}", error.index)
        except (RpcError, StoreError, InvalidInput) as error:
            return _Outcome.failed(item.name, str(error))
        except (MalformedJson, RecursionError) as error:
            return _Outcome.failed(
                item.name, f"Tool [{item.name}] ran, but its answer cannot be read: {error}."
            )

    async def _call(self, item: Item) -> _Outcome:
        arguments = partial(self._fill_references, item) if item.references else item.arguments
        if item.name == READ_RESULT:
            return await self._toolbox.call_builtin(item.name, arguments, partial(self._read_saved, item))
        result = Result.of(item.name, await self._toolbox.call(item.name, arguments, self._progress.update))
        if result.mirror_size:
            self._activity.mirror_bytes.inc(result.mirror_size)
        return await self._present(item, result)

    async def _fill_references(self, item: Item) -> Json:
        earlier = [outcome.whole for outcome in self._outcomes]
        arguments = await in_callers_thread(lambda: parsed(resolve(item.arguments, item.references, earlier)))
        if type(arguments) is not dict:
            raise Refused(
                f"Tool [{item.name}] was not run: its arguments refer to something that is no object."
            )
        return arguments

    async def _read_saved(self, item: Item, arguments: Json) -> _Outcome:
        """Read and select inside the call, so that the caller's limits cover both."""
        reading = Reading.read(arguments)
        if item.select:
            return await self._present(item, await self._saved.data(self._caller.context, reading))
        # A page that took all the room would make the next call overflow, so each call left has a share.
        calls_left = len(self._items) - len(self._outcomes)
        room = (self._envelope.room + 1) // calls_left - 1
        return await self._present(item, await self._saved.page(self._caller.context, reading, room))

    async def _present(self, item: Item, result: Result) -> _Outcome:
        if not item.select or result.is_error:
            shown = self._attachments.extract(result, result)
            return _Outcome(result, shown, encode(shown.entry()), result.is_error)
        try:
            selection = await in_callers_thread(_selection, item.select, result)
        except SelectError as error:
            said = text_block(f"The call ran and succeeded, so do not repeat it; its select {error}.")
            failed = Result(item.name, [said, *result.notices()], is_error=True)
            return _Outcome(result, result, encode(failed.entry()), True, missed_in=len(self._outcomes))
        shown = self._attachments.extract(Result(item.name, result.notices(), selection), result)
        # Saved data is already safe, so its selection is saved instead, which lets the model page that.
        return _Outcome(result, shown if item.name == READ_RESULT else result, encode(shown.entry()), False)

    async def _save(self) -> Json:
        """Save the results. The batch has stopped by now, so it is done at most once."""
        if self._saved_as is None:
            results = [outcome.to_save for outcome in self._outcomes]
            try:
                self._saved_as = {"resultId": await self._saved.save(self._caller.context, results)}
            except StoreError as error:
                self._saved_as = {"notSaved": str(error)}
        return self._saved_as

    async def _with_outline(self, index: int, entry: bytes) -> bytes:
        """An error entry, with the means to look at the data that a select missed in."""
        fields = parse(entry) | await self._save()
        if index != len(self._outcomes) - 1:
            fields["call"] = index
        for outline in await in_callers_thread(outlines, self._outcomes[index].to_save):
            if len(fuller := encode({**fields, "outline": outline})) < self._envelope.room:
                return fuller
        return encode(fields)

    async def _overflow(self, last: _Outcome) -> Json:
        self._activity.overflows.inc()
        saved, shapes = await self._save(), await in_callers_thread(outlines, last.to_save)
        text = self._envelope.finish_overflowed(saved, not last.whole.is_error, shapes)
        return answer(text, False, self._attachments.blocks)


def _selection(expression: str, result: Result) -> bytes:
    try:
        data = result.data()
    except MalformedJson as error:
        raise SelectError(f"cannot read the data: {error}") from None
    return encode(Selector([data]).select(expression, data))
