"""The calls that one batch or one script has made so far, and how each of them ended."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from gateway.catalog.names import READ_RESULT
from gateway.config.endpoint import ToolSearchSettings
from gateway.metatools.definitions import InvalidInput
from gateway.metatools.envelope import Attachments
from gateway.metatools.outlines import outlines
from gateway.metatools.results import Result, large_result
from gateway.metatools.saved import SavedResults
from gateway.protocol.account import LARGE, Given
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, MalformedJson, encoded_size
from gateway.protocol.errors import Refused, RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import NOTICE_KEY, text_block
from gateway.store import StoreError
from gateway.telemetry.activity import Activity

T = TypeVar("T")
# A call's arguments, or a function that works them out from earlier results once the tool has been found.
Arguments = Json | Callable[[], Awaitable[Json]]
# "error" means that the tool answered with one. A call whose outcome is "unknown" may have run.
Outcome = Literal["running", "ok", "error", "not run", "unknown"]

_ONLY_SELECTION = "This is only the selection. The whole result was too large to keep with the others."


class ToolTerms(NamedTuple):
    """What a script has to know of a tool in order to queue its calls."""

    name: str  # As it is published, which may have hyphens where the script has underscores.
    upstream: str
    concurrent_calls: int | None  # The upstream's limit.
    asks: bool  # Whether the user may be asked to confirm a call, or to connect their account for it.


class Toolbox(Protocol):
    """Sends calls down the gateway's call path. It raises ``RpcError`` with words for the model."""

    def call(
        self, name: str, arguments: Arguments, on_progress: Callable[[Json], None]
    ) -> Awaitable[Json]: ...

    def call_builtin(
        self, name: str, arguments: Arguments, run: Callable[[Json], Awaitable[T]]
    ) -> Awaitable[T]:
        """Make a call under the same limits and audit, but have ``run`` do it in place of an upstream."""

    async def look_up(self, name: str) -> ToolTerms:
        """Find a tool without calling it, and raise what a call would if the caller may not use it."""

    def audit_refusal(self) -> None:
        """Record that the whole request was refused before it made any call."""


@dataclass(slots=True, eq=False)
class Record:
    """One call. If it gave no result, ``result`` is an error that says why."""

    result: Result
    outcome: Outcome = "running"
    error: Exception | None = None  # Why there is no result, or no selection.
    selection: Result | None = None
    shown: Result | None = None  # The selection or the result, with markers for its attachments.
    entry: bytes | None = None  # What a batch's answer shows of it.

    def keep_only_selection(self) -> None:
        """Let go of the whole result. Whoever reads the saved call is told that it is only the selection."""
        assert self.selection
        notice = {**text_block(_ONLY_SELECTION), "_meta": {NOTICE_KEY: True}}
        self.result = replace(self.selection, blocks=[*self.selection.blocks, notice])

    @property
    def to_save(self) -> tuple[Result, Result]:
        """The result that is saved, and the form in which pages show it."""
        if self.selection and self.result.name == READ_RESULT:  # Its data is saved already.
            return self.selection, self.shown or self.selection
        return self.result, self.shown if self.shown and not self.selection else self.result


class Ledger:
    """Makes the calls of one request, and keeps a record of each from the moment that it starts.

    Nothing is rolled back, so whatever stops a request must be able to say what already ran, and to save
    the results so that no call has to be repeated. Batches and scripts both make every call through here.
    """

    def __init__(
        self,
        caller: Caller,
        toolbox: Toolbox,
        settings: ToolSearchSettings,
        saved: SavedResults,
        activity: Activity,
    ) -> None:
        self.caller, self.settings, self.saved, self.activity = caller, settings, saved, activity
        self.limit = caller.context.byte_limit(settings.max_output_bytes)  # Of the answer, in bytes.
        self.account = caller.context.account
        self.records: list[Record] = []
        self.attachments = Attachments(settings.max_attachment_bytes)
        self._toolbox = toolbox

    async def call(self, name: str, arguments: Arguments, on_progress: Callable[[Json], None]) -> Record:
        async def run() -> Result:
            fields = await self._toolbox.call(name, arguments, on_progress)
            if (size := encoded_size(fields)) <= LARGE:
                result = Result.of(name, fields)
            else:
                given = Given(dict(fields), size)
                fields.clear()
                result = await self.account.run(size, large_result, name, given)
                self.account.give_back(max(size - result.size(), 0))
            if result.mirror_size:
                self.activity.mirror_bytes.inc(result.mirror_size)
            return result

        return await self._record(name, run)

    async def call_builtin(
        self, name: str, arguments: Arguments, run: Callable[[Json], Awaitable[Result]]
    ) -> Record:
        return await self._record(name, lambda: self._toolbox.call_builtin(name, arguments, run))

    def audit_refusal(self) -> None:
        self._toolbox.audit_refusal()

    async def look_up(self, name: str) -> ToolTerms:
        return await self._toolbox.look_up(name)

    def show(self, record: Record) -> Result:
        """A call's selection or result as the model sees it. Its media become attachments of the answer."""
        record.shown = record.shown or self.attachments.extract(
            record.selection or record.result, record.result
        )
        return record.shown

    async def save(self, records: list[Record] | None = None, result_id: str | None = None) -> Json:
        """Save these calls, or all. The answer holds their ``resultId``, or ``notSaved`` with the reason."""
        results = [each.to_save for each in records or self.records]
        try:
            return {"resultId": await self.saved.save(self.caller.context, results, result_id)}
        except StoreError as error:
            return {"notSaved": str(error)}
        except MemoryError as error:
            return {"notSaved": f"It cannot be saved: {error}."}

    async def outlines(self, result: Result) -> list[Any]:
        try:
            return await self.account.run(result.size(), outlines, result)
        except MemoryError:
            return []

    async def _record(self, name: str, run: Callable[[], Awaitable[Result]]) -> Record:
        self.records.append(record := Record(Result(name, [])))
        try:
            record.result = await run()
            record.outcome = "error" if record.result.is_error else "ok"
        except (RpcError, StoreError, InvalidInput) as error:
            record.result, record.selection = Result.error(name, str(error)), None
            record.outcome, record.error = _outcome_of(error), error
        except (MalformedJson, RecursionError, MemoryError) as error:
            record.result, record.outcome = Result.unreadable(name, error), "unknown"
        except asyncio.CancelledError:
            message = f"Tool [{name}] was cancelled before it answered. It may have run."
            record.result, record.outcome = Result.error(name, message), "unknown"
            raise
        return record


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, Refused | Unavailable) or not isinstance(error, RpcError):
        return "not run"
    return "unknown" if isinstance(error, UpstreamError) else "error"
