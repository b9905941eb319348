"""What the model is told when a script has ended: its value, or its failure and the calls that had run."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from msgspec import Raw
from pydantic_monty import MontyCrashedError, MontyError

from gateway.catalog.names import READ_RESULT
from gateway.metatools.envelope import answer, first_that_fits, over_limit
from gateway.metatools.ledger import Ledger, Record
from gateway.metatools.results import Result, is_media
from gateway.metatools.scripts.source import InvalidScript
from gateway.metatools.scripts.workers import MAX_CPU_SECONDS, MAX_MEMORY_BYTES
from gateway.protocol.codec import Json, clip, compact, decode_leniently, decoder, encode
from gateway.protocol.messages import text_block

_RAW = decoder(Raw)
_MAX_MESSAGE_BYTES = 2000
_MAX_NOTES_BYTES = 1500
_MAX_LISTED_BYTES = 16_000  # A longer list of calls is shown in ranges.
_MAX_PRINTED_ON_FAILURE = 2000
_AFTER_FAILURE = (
    "The calls under ran are not undone, so do not repeat their writes. "
    "In the next script, saved(resultId, n) gives the data of call n.",
    "Do not repeat writes; use saved(resultId, n).",
)
_AFTER_OVERFLOW = (
    f"The script finished, so do not run it again. Read on with {READ_RESULT} {{id: resultId}}, "
    "or with saved(resultId) in a script.",
    READ_RESULT,
)
_OUT_OF_CPU = f"The script used its {MAX_CPU_SECONDS} s of CPU. Look for an endless loop, or do less in one."
_IS_DATA = "A call gives the result's data itself, with JSON text already parsed."
# What to write instead, by what Monty says. The first that matches counts.
_ADVICE = {
    r"'coroutine'|of 'coroutine|not coroutine": "Write await before the call, as in (await f())[0].",
    r"JSON object must be str": f"Leave json.loads out. {_IS_DATA}",
    r"KeyError: '?(structuredContent|content|result|text)\b": _IS_DATA,
    r"'(dict|list)' object has no attribute '(split|splitlines|replace|strip)'": (
        f"{_IS_DATA} For the exact text, use call_raw(name, arguments)."
    ),
    r"'dict' object has no attribute": 'Write d["key"] for a key, and a lambda to pass a method on.',
    r"string indices must be|'str' object has no attribute '(get|items|keys|values)'": (
        "This value is a string, since it is not JSON. Use splitlines(), re, or ast.literal_eval for a repr."
    ),
    r"^MemoryError": f"A script has {MAX_MEMORY_BYTES >> 20} MiB. Keep only the fields that you need.",
    r"suspension": "The script waited too many times. Sleep for longer, and less often.",
    r"not yet support|not support|^NotImplementedError|^ImportError|^AttributeError: module": (
        "Scripts have only part of Python. Write it with plain loops, functions, lists and dicts."
    ),
}


class ScriptFailed(Exception):
    """A script ended before its end, and may have made calls."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def explained(error: MontyError) -> str:
    """One of Monty's errors, with what to write instead where that is known."""
    message = str(error)[:_MAX_MESSAGE_BYTES]
    if isinstance(error, MontyCrashedError):
        return _OUT_OF_CPU if error.timed_out else f"The script's interpreter stopped: {message}"
    if message.startswith("TimeoutError: feed time limit"):
        return _OUT_OF_CPU
    if message.startswith("RuntimeError: Tool ["):
        return message
    advice = next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, message)), None)
    return f"{message}. {advice}" if advice else message


@dataclass(slots=True)
class Started:
    """Where a call came from, and enough of its arguments to tell it from the others of a loop."""

    line: int
    arguments: Any = None

    def describe(self, arguments: Json) -> None:
        self.arguments = _abridged(arguments, 3)


class Answers:
    """Collects what one script did besides its calls, and writes its answer within the byte limit."""

    def __init__(self, text: str, ledger: Ledger) -> None:
        self._text, self._ledger, self._limit = text, ledger, ledger.limit
        self._printed: list[str] = []
        self._started: list[Started] = []  # One for each of the ledger's records.
        self._never_started = 0

    def print(self, stream: str, text: str) -> None:
        self._printed.append(text)

    def starting(self, line: int) -> Started:
        """Note the call that is about to be given to the ledger."""
        self._started.append(started := Started(line))
        return started

    def never_started(self, calls: int) -> None:
        self._never_started = calls

    def invalid(self, error: InvalidScript) -> Json:
        body = self._with_error({"calls": 0}, "InvalidInput", f"{error} Nothing ran.", error.line)
        return answer(encode(body), False)

    async def returned(self, text: str) -> Json:
        """The answer of a script that ended with this JSON as its value."""
        records, printed = self._ledger.records, "".join(self._printed)
        is_small = len(text) < self._limit and not records
        value, notes = (
            self._shown(text) if is_small else await self._ledger.account.in_thread(self._shown, text)
        )
        counts = {"calls": len(records)}
        if failed := sum(each.outcome != "ok" for each in records):
            counts["failedCalls"] = failed
        body: Json = {"ok": True, "value": Raw(value), **({"printed": printed} if printed else {}), **counts}
        ok = len(value) + len(printed) < self._limit and len(encode(body)) <= self._limit
        if not ok:
            body = await self._overflowed(value, printed, counts)
        body |= first_that_fits(
            body, "notes", [notes[:count] for count in range(len(notes), 0, -1)], self._limit
        )
        return answer(encode(body), body["ok"], self._ledger.attachments.blocks)

    async def failed(self, error: ScriptFailed) -> Json:
        records = self._ledger.records
        saved = await self._ledger.save() if records else {}
        body: Json = {
            "calls": len(records),
            **{key: clip(text, self._limit // 4) for key, text in saved.items()},
        }
        body = self._with_error(body, "ScriptError", str(error), error.line)
        _, notes = await self._ledger.account.in_thread(self._shown, "null")
        last = next((each for each in reversed(records) if each.outcome == "ok"), None)
        printed = "".join(self._printed)
        choices: dict[str, Any] = {
            "ran": self._lists_of_calls() if records else [],
            "notRun": [self._never_started] * bool(self._never_started),
            "outline": await self._ledger.outlines(last.result) if last else [],
            "next": _AFTER_FAILURE if "resultId" in saved else [],
            "notes": [notes] * bool(notes),
            "printed": [printed[-length:] for length in (_MAX_PRINTED_ON_FAILURE, 200) if printed],
        }
        for key, each in choices.items():
            body |= first_that_fits(body, key, each, self._limit)
        return answer(encode(body), False, self._ledger.attachments.blocks)

    def _with_error(self, fields: Json, kind: str, message: str, line: int | None) -> Json:
        """The message leaves half of the room for the list of calls, if there are any."""
        error: Json = {"kind": kind, "message": "", **({"line": line} if line else {})}
        body = {"ok": False, "error": error, **fields}
        room = (self._limit - len(encode(body))) // (2 if fields["calls"] else 1)
        error["message"] = clip(message, min(room, _MAX_MESSAGE_BYTES))
        source = "".join(re.split(r"\r\n?|\n", self._text)[line - 1 : line]).strip()[:200] if line else ""
        if source and len(encode([error["message"], "source", source])) < room:
            error["source"] = source
        return body

    def _shown(self, text: str) -> tuple[bytes, list[Json]]:
        """Attach the calls' media. Return the value with markers for those, and the notes beside the data."""
        results = [each.result for each in self._ledger.records]
        value = bytes(decode_leniently(text.encode(), _RAW, nan_as_null=True))
        media = Result("", [block for result in results for block in result.blocks if is_media(block)], value)
        shown = self._ledger.attachments.extract(media, media)
        notes = [
            (index, block)
            for index, result in enumerate(results)
            if not result.is_error
            for block in result.notes()
        ]
        if left_out := sum(map(is_media, shown.blocks)):
            notes.insert(
                0, (len(results) - 1, text_block(f"{left_out} images or sounds are too large to attach."))
            )
        return compact(Raw(shown.structured or value)), _distinct_notes(notes)

    async def _overflowed(self, value: bytes, printed: str, counts: Json) -> Json:
        """Save the value as the last call of a saved result, after the printed text if there is any."""
        self._ledger.activity.overflows.inc()
        results = [Result("printed", [text_block(printed)])] * bool(printed)
        body: Json = {"ok": True, "value": Raw(value), **counts}
        value_fits = bool(printed) and len(value) < self._limit // 2
        if not value_fits:
            results.append(Result("value", [], value))
            error = {"kind": "OutputLimitExceeded", "message": over_limit(self._limit)}
            body = {"ok": False, "error": error, **counts}
        saved = await self._ledger.save([Record(each) for each in results])
        body |= {key: clip(text, self._limit // 4) for key, text in saved.items()}
        if not value_fits:
            body |= first_that_fits(body, "outline", await self._ledger.outlines(results[-1]), self._limit)
        body |= first_that_fits(body, "next", _AFTER_OVERFLOW if "resultId" in saved else [], self._limit)
        starts = [
            f"{printed[:length]}..." if printed[length:] else printed
            for length in (_MAX_PRINTED_ON_FAILURE, 100)
            if printed
        ]
        return body | first_that_fits(body, "printed", starts, self._limit)

    def _lists_of_calls(self) -> list[Any]:
        """Every call with its outcome, from the most detailed form to the least."""
        records = self._ledger.records
        each_call = [
            {"call": index, "name": record.result.name, "line": started.line}
            | ({"arguments": started.arguments} if started.arguments else {})
            | {"outcome": record.outcome}
            for index, (record, started) in enumerate(zip(records, self._started, strict=True))
        ]
        ranges = []
        for (name, outcome), group in groupby(each_call, lambda call: (call["name"], call["outcome"])):
            indexes = [call["call"] for call in group]
            ranges.append({"call": indexes[0], "through": indexes[-1], "name": name, "outcome": outcome})
        forms = [each_call] if len(encode(each_call)) <= _MAX_LISTED_BYTES else []
        return [*forms, ranges, Counter(each.outcome for each in records)]


def _distinct_notes(notes: list[tuple[int, Json]]) -> list[Json]:
    """Each text once, within a budget. The gateway's own notices, which carry ``_meta``, come first."""
    kept: dict[str, Json] = {}
    room = _MAX_NOTES_BYTES
    for index, block in sorted(notes, key=lambda note: "_meta" not in note[1]):
        if (text := block["text"]) not in kept and len(text) <= room:
            kept[text] = {"call": index, "text": text}
            room -= len(encode(kept[text]))
    return list(kept.values())


def _abridged(value: Any, depth: int) -> Any:
    """A long string keeps its end, which is where the paths and URLs of one loop differ."""
    if type(value) is str:
        return value if len(value) <= 70 else f"{value[:20]}...{value[-40:]}"
    if type(value) not in (dict, list):
        return value
    if not depth:
        return "..."
    if type(value) is list:
        return [_abridged(each, depth - 1) for each in value[:2]] + ["..."] * (len(value) > 2)
    return {key[:40]: _abridged(each, depth - 1) for key, each in islice(value.items(), 6)}
