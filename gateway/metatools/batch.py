"""``execute_tools``: runs calls in order, up to the first error or the first entry that does not fit."""

from functools import partial
from typing import Any, NamedTuple

from gateway.catalog.names import READ_RESULT
from gateway.metatools.definitions import Batch, Call, InvalidInput, Reading, Script, read_work
from gateway.metatools.envelope import Envelope, answer, invalid
from gateway.metatools.ledger import Ledger, Record
from gateway.metatools.long_calls import collect, follow, job_reading, outlast
from gateway.metatools.progress import Progress
from gateway.metatools.references import (
    BadReference,
    Source,
    check_references,
    references_in,
    resolve,
    source_of,
)
from gateway.metatools.results import Result
from gateway.metatools.saved import page_of_selection
from gateway.metatools.scripts.workers import Workers
from gateway.metatools.select import SelectError, compile_select, select_from, starts_from
from gateway.protocol.account import LARGE
from gateway.protocol.codec import Json, MalformedJson, encode
from gateway.protocol.errors import Refused
from gateway.protocol.messages import OWN_ID_PREFIX, text_block

MAX_SELECT_CHARACTERS = 65_536  # Of a batch's different selects together.
# A result that has been selected from is needed only if a later call overflows and the batch is saved.
MAX_SPARE_BYTES = 32 * 2**20
_MAX_PASSED_ON_BYTES = 2048  # A larger entry that a later call refers to is saved and outlined.


async def execute_tools(arguments: Any, ledger: Ledger, workers: Workers) -> Json:
    try:
        given = read_work(arguments, ledger.settings)
        items = plan(given.calls) if isinstance(given, Batch) else []
    except InvalidInput as error:
        ledger.audit_refusal()
        return invalid(error, ledger.limit)
    if isinstance(given, Script):
        from gateway.metatools.scripts.run import run_script

        return await outlast(ledger, run_script(given.script, ledger, workers))
    if len(items) == 1 and (reading := job_reading(items[0].name, items[0].arguments)):
        whole = not items[0].select and reading == Reading(id=reading.id, cancel=reading.cancel)
        if collected := await collect(ledger, reading, whole=whole):
            return collected
    return await outlast(ledger, BatchRun(items, ledger).run())


class Item(NamedTuple):
    """One call of a batch, with the references that its arguments hold."""

    name: str
    arguments: Json
    select: str | None
    references: list[Json]


def plan(calls: list[Call]) -> list[Item]:
    """Check a batch's selects and references before any call runs. Raises ``InvalidInput``."""
    items: list[Item] = []
    compiled: set[str] = set()
    for call in calls:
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


class _Entry(NamedTuple):
    """What the answer shows of one call."""

    text: bytes | None  # None if it is so far past the limit that it was not worth encoding.
    is_error: bool


class _MissedReference(Refused):
    """A call was not run because of its reference to the earlier call with this index."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class BatchRun:
    """Runs the ``calls`` of one request, and lays their results out in an answer that fits the limit."""

    def __init__(self, items: list[Item], ledger: Ledger) -> None:
        self._items, self._ledger = items, ledger
        self._envelope = Envelope(ledger.limit)
        self._progress = Progress(ledger.caller, len(items))
        self._referred_to = {source_of(each) for item in items for each in item.references}
        self._saved_as: Json | None = None

    async def run(self) -> Json:
        account = self._ledger.account
        held_before = account.size
        for item in self._items:
            entry = await self._run_item(item)
            self._progress.call_finished()
            if entry.text is None or not self._envelope.add(entry.text, entry.is_error):
                return await self._overflow()
            self._ledger.records[-1].entry = entry.text
            if entry.is_error:
                break
            if account.size > held_before:
                account.give_back(max(account.size - held_before - self._keep_what_is_needed(), 0))
        ok = not entry.is_error
        return answer(self._envelope.finish(ok), ok, self._ledger.attachments.blocks)

    def _keep_what_is_needed(self) -> int:
        """Drop the results that no later call refers to, once they pass the limit. Return the bytes kept."""
        records, spare = self._ledger.records, 0
        needed = {source_of(each) for item in self._items[len(records) :] for each in item.references}
        for index, record in enumerate(records):
            if record.selection and index not in needed and (size := record.result.size()) > LARGE:
                if spare + size > MAX_SPARE_BYTES or record.result.name == READ_RESULT:
                    record.keep_only_selection()
                else:
                    spare += size
        return sum(record.result.size() for record in records)

    async def _run_item(self, item: Item) -> _Entry:
        arguments = partial(self._fill_references, item) if item.references else item.arguments
        if reading := job_reading(item.name, item.arguments):
            arguments = partial(self._when_ended, reading, item.arguments)
        if item.name == READ_RESULT:
            record = await self._ledger.call_builtin(item.name, arguments, partial(self._read_saved, item))
        else:
            record = await self._ledger.call(item.name, arguments, self._progress.update)
            if item.select and record.outcome == "ok":
                await self._select(record, record.result, item.select)
        try:
            return await self._entry(record)
        except (MalformedJson, RecursionError, MemoryError) as error:
            return _Entry(encode(Result.unreadable(item.name, error).entry()), True)

    async def _when_ended(self, reading: Reading, arguments: Json) -> Json:
        """Wait for a job before its results are read, and so before the call counts towards any limit."""
        await follow(self._ledger.caller, reading.id, cancel=reading.cancel, seconds=None)
        return arguments

    async def _fill_references(self, item: Item) -> Json:
        ledger = self._ledger
        results: dict[Source, Result] = {}
        for source in dict.fromkeys(map(source_of, item.references)):
            if isinstance(source, int):
                results[source] = ledger.records[source].result
            else:
                if source[0].startswith(OWN_ID_PREFIX):
                    await follow(ledger.caller, source[0], cancel=False, seconds=None)
                results[source] = await ledger.saved.result(ledger.caller.context, *source)
        try:
            size = sum(result.size() for result in results.values())
            arguments = await ledger.account.run(size, resolve, item.arguments, item.references, results)
        except MemoryError as error:
            raise Refused(f"Tool [{item.name}] was not run: with its references, {error}.") from None
        except BadReference as error:
            message = f"Tool [{item.name}] was not run. {error}"
            raise (
                _MissedReference(message, error.source) if isinstance(error.source, int) else Refused(message)
            ) from None
        if type(arguments) is not dict:
            raise Refused(
                f"Tool [{item.name}] was not run: its arguments refer to something that is no object."
            )
        return arguments

    async def _read_saved(self, item: Item, arguments: Json) -> Result:
        """Read and select inside the call, so that the caller's limits cover both."""
        reading, ledger = Reading.read(arguments), self._ledger
        record, context = ledger.records[-1], ledger.caller.context
        # A page that took all the room would make the next call overflow, so each call left has a share.
        room = (self._envelope.room + 1) // (len(self._items) - len(ledger.records) + 1) - 1
        if not item.select or (reading.find and starts_from(item.select, "matches")):
            result = await ledger.saved.page(context, reading, room)
            if item.select:
                await self._select(record, result, item.select)
            return result
        result = await ledger.saved.result(context, reading.id, reading.call)
        result.is_error = False  # The call that failed was the saved one, and this one only reads it.
        await self._select(record, result, item.select)
        selection = record.selection and record.selection.structured
        if selection and (reading.find or reading.limit or (reading.offset and len(selection) > room)):
            record.selection = await page_of_selection(ledger.account, selection, reading, room)
        return result

    async def _select(self, record: Record, result: Result, expression: str) -> None:
        try:
            record.selection = await self._ledger.account.run(result.size(), select_from, result, expression)
        except SelectError as error:
            record.error = error
        except MemoryError as error:
            record.error = SelectError(f"failed: {error}")

    async def _entry(self, record: Record) -> _Entry:
        result, index = record.result, len(self._ledger.records) - 1
        if isinstance(record.error, SelectError):
            said = text_block(f"The call ran and succeeded, so do not repeat it; its select {record.error}.")
            notes = await self._ledger.account.run(result.size(), Result.notes, result)
            return await self._missed(Result(result.name, [said, *notes], is_error=True), index)
        if isinstance(record.error, _MissedReference):
            return await self._missed(result, record.error.index)
        shown = self._ledger.show(record)
        too_large = self._ledger.account.size > LARGE and shown.size() > max(self._ledger.limit, LARGE)
        text = None if too_large else encode(shown.entry())
        is_only_passed_on = index in self._referred_to and not (record.selection or result.is_error)
        if (
            is_only_passed_on
            and result.name != READ_RESULT
            and (text is None or len(text) > min(_MAX_PASSED_ON_BYTES, self._envelope.room // 2))
        ):
            outlined = await self._outlined(record, shown)
            text = min(text or outlined, outlined, key=len)
        return _Entry(text, result.is_error)

    async def _missed(self, error: Result, index: int) -> _Entry:
        """An error entry, with the means to look at the data that a select missed in."""
        fields = error.entry() | await self._save()
        if index != len(self._ledger.records) - 1:
            fields["call"] = index
        return _Entry(
            await self._with_outline(fields, self._ledger.records[index], self._envelope.room), True
        )

    async def _outlined(self, record: Record, shown: Result) -> bytes:
        """The entry of a large result that a later call takes its data from. The model need not read it."""
        markers = [block for block in shown.blocks if type(block) is dict and "attachment" in block]
        notes = await self._ledger.account.run(shown.size(), Result.notes, shown)
        fields = Result(shown.name, notes + markers).entry() | await self._ledger.save([record])
        return await self._with_outline(
            fields, record, min(_MAX_PASSED_ON_BYTES // 2, self._envelope.room // 2)
        )

    async def _with_outline(self, fields: Json, record: Record, room: int) -> bytes:
        for outline in await self._ledger.outlines(record.to_save[1]):
            if len(fuller := encode({**fields, "outline": outline})) < room:
                return fuller
        return encode(fields)

    async def _save(self) -> Json:
        """Save the results. The batch has stopped by now, so it is done at most once."""
        self._saved_as = self._saved_as or await self._ledger.save()
        return self._saved_as

    async def _overflow(self) -> Json:
        self._ledger.activity.overflows.inc()
        records = self._ledger.records
        shapes, saved = await self._ledger.outlines(records[-1].to_save[1]), await self._save()
        not_run = [item.name for item in self._items[len(records) :]]
        text = self._envelope.finish_overflowed(saved, records[-1].outcome == "ok", shapes, not_run)
        return answer(text, False, self._ledger.attachments.blocks)
