"""``execute_tools``: calls in order, up to the first error or the first entry that does not fit."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from gateway.catalog.names import READ_RESULT
from gateway.catalog.tools import Tool
from gateway.config.endpoint import ToolSearchSettings
from gateway.metatools.arguments import checked
from gateway.metatools.attachments import Attachments, is_media
from gateway.metatools.envelope import Envelope, answer, invalid
from gateway.metatools.inputs import Batch, Call, InvalidInput, Reading
from gateway.metatools.outline import outlines
from gateway.metatools.progress import BatchProgress
from gateway.metatools.references import BadReference, check_references, references_in, resolve
from gateway.metatools.results import Result
from gateway.metatools.saved import SavedResults
from gateway.metatools.select import SelectError, compile_select, parsed, select
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, MalformedJson, encode
from gateway.protocol.errors import Refused, RpcError
from gateway.protocol.messages import text_block
from gateway.store import StoreError
from gateway.telemetry.activity import Activity

_OUTLINE_BYTES = 2000


class Toolbox(Protocol):
    """The caller's tools. Both methods raise ``RpcError`` with a message for the model."""

    async def resolve(self, name: str) -> Tool: ...

    async def call(self, tool: Tool, arguments: Json, on_progress: Callable[[Json], None]) -> Json: ...


class BatchRun:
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
        self._limit = caller.scope.byte_limit(settings.max_output_bytes)
        self._envelope = Envelope(self._limit)
        self._attachments = Attachments(settings.max_attachment_bytes)
        self._results: list[Result] = []  # Whole, for later calls to refer to.
        self._kept: list[Result] = []  # The same, less what already left as attachments.

    async def run(self, arguments: Any) -> Json:
        try:
            calls = self._plan(arguments)
        except InvalidInput as error:
            return invalid(error, self._limit)
        progress = BatchProgress(self._caller, len(calls))
        for call, references in calls:
            entry = await self._turn(call, references, progress)
            progress.call_finished()
            if not self._envelope.add(entry):
                return await self._overflow()
            if entry["isError"]:
                break
        ok = not entry["isError"]
        return answer(self._envelope.closed(ok), ok, self._attachments.blocks)

    def _plan(self, arguments: Any) -> list[tuple[Call, list[Json]]]:
        """Each call, with the references in its arguments."""
        calls = Batch.read(arguments).calls
        if len(calls) > (most := self._settings.max_tool_calls):
            raise InvalidInput(f"calls: at most {most} in one batch, and this has {len(calls)}", Batch.shape)
        planned = [(call, list(references_in(call.arguments))) for call in calls]
        for index, (call, references) in enumerate(planned):
            try:
                if references:
                    check_references(references, index)
                if call.select:
                    compile_select(call.select)
            except SelectError as error:
                raise InvalidInput(f"calls.{index}: the select {error}", Batch.shape) from None
            except ValueError as error:
                raise InvalidInput(f"calls.{index}: {error}", Batch.shape) from None
        return planned

    async def _turn(self, call: Call, references: list[Json], progress: BatchProgress) -> Json:
        """Run one call, keep its result, and return its entry."""
        try:
            result = await self._call(call, references, progress)
        except BadReference as error:
            self._keep(Result.error(call.name, f"Tool [{call.name}] was not run. {error}"))
            return await self._pointing_at(error.index, self._results[-1].entry())
        except (RpcError, StoreError, InvalidInput) as error:
            result = Result.error(call.name, str(error))
        except (MalformedJson, RecursionError) as error:
            result = Result.error(
                call.name, f"Tool [{call.name}] ran, but its answer cannot be read: {error}."
            )
        self._keep(result)
        shown = result
        if call.select and not result.is_error:
            try:
                shown = Result(call.name, result.notices(), encode(await select(call.select, result.data())))
            except SelectError as error:
                said = text_block(f"The call ran and succeeded, so do not repeat it; its select {error}.")
                failed = Result(call.name, [said, *result.notices()], is_error=True)
                return await self._pointing_at(len(self._results) - 1, failed.entry())
        if media := [block for block in result.blocks if is_media(block)]:
            if shown is result:
                shown = self._kept[-1] = Result(
                    result.name, result.blocks, result.structured, result.is_error, result.meta
                )
            self._attachments.lift(shown, media)
        return shown.entry()

    def _keep(self, result: Result) -> None:
        self._results.append(result)
        self._kept.append(result)
        if result.mirror_size:
            self._activity.mirror_bytes.inc(result.mirror_size)

    async def _call(self, call: Call, references: list[Json], progress: BatchProgress) -> Result:
        if self._caller.stopped:
            raise Refused(f"Tool [{call.name}] was not run: the client left, or lost its access.")
        tool = None if call.name == READ_RESULT else await self._toolbox.resolve(call.name)
        arguments = call.arguments or {}
        if (
            references
            and type(arguments := parsed(await resolve(arguments, references, self._results))) is not dict
        ):
            raise Refused(
                f"Tool [{call.name}] was not run: its arguments refer to something that is no object."
            )
        if tool is None:
            scope, room = self._caller.scope, self._envelope.room
            return await self._saved.read(scope, Reading.read(arguments), room, whole=bool(call.select))
        return Result.of(call.name, await self._toolbox.call(tool, checked(tool, arguments), progress.update))

    async def _save(self) -> Json:
        try:
            return {"resultId": await self._saved.save(self._caller.scope, self._kept)}
        except StoreError as error:
            return {"notSaved": str(error)}

    async def _outlines(self, index: int) -> list[Any]:
        every = await asyncio.to_thread(lambda: outlines(self._kept[index].data()))
        return [outline for outline in every if len(encode(outline)) <= _OUTLINE_BYTES]

    async def _pointing_at(self, index: int, entry: Json) -> Json:
        """An error entry, with the means to look at the data that a selection missed in."""
        entry |= await self._save()
        for outline in await self._outlines(index):
            if len(encode(fuller := {**entry, "outline": outline})) < self._envelope.room:
                return fuller
        return entry

    async def _overflow(self) -> Json:
        self._activity.overflows.inc()
        text = self._envelope.overflowed(
            await self._save(), not self._results[-1].is_error, await self._outlines(-1)
        )
        return answer(text, False, self._attachments.blocks)
