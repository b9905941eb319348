"""A meta-tool's answer: one text block of compact JSON that never passes the byte limit."""

from collections.abc import Sequence

from msgspec import Raw

from gateway.catalog.names import READ_RESULT
from gateway.metatools.inputs import InvalidInput
from gateway.protocol.codec import Json, clip, encode
from gateway.protocol.messages import text_block

_EMPTY = len(encode({"ok": True, "results": []}))
_HOW_TO_READ_ON = (
    f"Do not repeat these calls. Read on with {READ_RESULT} {{id: resultId}}, "
    "plus offset, find or call, or with a select.",
    READ_RESULT,
)


def answer(text: bytes, ok: bool, attachments: Sequence[Json] = ()) -> Json:
    return {"content": [text_block(text.decode()), *attachments], "isError": not ok}


def failure(kind: str, message: str, limit: int, ending: str = "") -> Json:
    """``message`` is cut to fit; ``ending`` is kept."""
    error = {"kind": kind, "message": ending}
    body = {"ok": False, "error": error}
    error["message"] = clip(message, limit - len(encode(body))) + ending
    return answer(encode(body), False)


def invalid(error: InvalidInput, limit: int) -> Json:
    return failure("InvalidInput", error.problem, limit, f". Expected {error.shape}")


def over_limit(limit: int) -> str:
    return f"The tool output exceeded {limit} bytes."


class Envelope:
    """A batch's entries, each measured as it is added."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: list[Raw] = []
        self.room = limit - _EMPTY  # For the next entry.

    def add(self, entry: bytes, is_error: bool) -> bool:
        """False, and nothing is added, if it does not fit."""
        if len(entry) + is_error > self.room:  # "false" is a byte longer than "true".
            return False
        self._entries.append(Raw(entry))
        self.room -= len(entry) + 1
        return True

    def closed(self, ok: bool) -> bytes:
        return encode({"ok": ok, "results": self._entries})

    def overflowed(self, saved: Json, succeeded: bool, outlines: Sequence[object]) -> bytes:
        """``saved`` names the saved batch, or says why there is none. The rest is added if it fits."""
        calls = len(self._entries) + 1
        error = {"kind": "OutputLimitExceeded", "message": over_limit(self._limit)}
        body: Json = {"ok": False, "error": error, "completedToolCalls": calls, "attemptedToolCalls": calls}
        body |= {**dict.fromkeys(saved, ""), "lastCallSucceeded": succeeded}  # These fit at any limit.
        body |= {key: clip(text, self._room_after(body)) for key, text in saved.items()}
        body |= self._earlier(body)
        body |= self._first_that_fits(body, "outline", outlines)
        if "resultId" in saved:
            body |= self._first_that_fits(body, "next", _HOW_TO_READ_ON)
        return encode(body)

    def _room_after(self, body: Json) -> int:
        return self._limit - len(encode(body))

    def _first_that_fits(self, body: Json, key: str, choices: Sequence[object]) -> Json:
        room = self._room_after({**body, key: 0}) + 1
        return next(({key: each} for each in choices if len(encode(each)) <= room), {})

    def _earlier(self, body: Json) -> Json:
        """As many of the entries as fit, in order, and the indexes of the others, which are the largest."""
        entries = self._entries
        room = self._room_after({**body, "results": []}) + 1 - sum(len(entry) + 1 for entry in entries)
        if room >= 0:
            return {"results": entries} if entries else {}
        room -= len('"omittedCalls":[]')
        kept, omitted = sorted(range(len(entries)), key=lambda index: len(entries[index])), []
        while kept and room < 0:
            omitted.append(index := kept.pop())
            room += len(entries[index]) - len(str(index))
        results = [entries[index] for index in sorted(kept)]
        return {"results": results, "omittedCalls": sorted(omitted)} if results else {}
