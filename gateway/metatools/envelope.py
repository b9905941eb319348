"""A meta-tool's answer: one text block of compact JSON that never passes the byte limit."""

from collections.abc import Sequence

from msgspec import Raw

from gateway.catalog.names import READ_RESULT
from gateway.metatools.inputs import InvalidInput
from gateway.protocol.codec import Json, clip, encode
from gateway.protocol.messages import text_block

_EMPTY = len(encode({"ok": True, "results": []}))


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

    def add(self, entry: Json) -> bool:
        """False, and nothing is added, if it does not fit."""
        text = encode(entry)
        if len(text) + entry["isError"] > self.room:  # "false" is a byte longer than "true".
            return False
        self._entries.append(Raw(text))
        self.room -= len(text) + 1
        return True

    def closed(self, ok: bool) -> bytes:
        return encode({"ok": ok, "results": self._entries})

    def overflowed(self, saved: Json, succeeded: bool, outlines: Sequence[object]) -> bytes:
        """``saved`` names the saved batch, or says why there is none. The rest is added if it fits."""
        calls = len(self._entries) + 1
        error = {"kind": "OutputLimitExceeded", "message": over_limit(self._limit)}
        body: Json = {"ok": False, "error": error, "completedToolCalls": calls, "attemptedToolCalls": calls}

        def add_first_that_fits(key: str, choices: Sequence[object]) -> None:
            room = self._limit - len(encode({**body, key: 0})) + 1
            body.update(next(({key: each} for each in choices if len(encode(each)) <= room), {}))

        for key, value in saved.items():
            add_first_that_fits(key, [value, value[:40]])
        add_first_that_fits("lastCallSucceeded", [succeeded])
        room, earlier = self._limit - len(encode({**body, "results": []})) + 1, []
        for entry in self._entries:
            if (room := room - len(entry) - 1) >= 0:
                earlier.append(entry)
        if earlier:
            body["results"] = earlier
        add_first_that_fits("outline", outlines)
        if "resultId" in saved:
            how = f"Do not repeat these calls. Read on with {READ_RESULT} {{id: resultId}}"
            add_first_that_fits("next", [f"{how}, plus offset, find or call, or with a select.", READ_RESULT])
        return encode(body)
