"""A meta-tool's answer: one text block of compact JSON within the byte limit, and any images and audio."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import Raw

from gateway.catalog.names import READ_RESULT
from gateway.metatools.definitions import InvalidInput
from gateway.metatools.results import Result, is_media
from gateway.protocol.codec import Json, clip, encode, parse
from gateway.protocol.messages import text_block

_EMPTY = len(encode({"ok": True, "results": []}))
_HOW_TO_READ_ON = (
    f"Do not repeat these calls. Read on with {READ_RESULT} {{id: resultId}}, "
    "plus offset, find or call, or with a select.",
    READ_RESULT,
)

# A shorter string could equal some bytes by chance, and its marker would be no smaller.
_SHORTEST_COPY = 32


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


def first_that_fits(body: Json, key: str, choices: Sequence[object], limit: int) -> Json:
    """The field to add to an answer: the first of the choices that keeps it within the limit, if any does."""
    room = limit - len(encode({**body, key: 0})) + 1
    return next(({key: each} for each in choices if len(encode(each)) <= room), {})


class Envelope:
    """Collects a batch's entries, and measures each as it is added so that the limit is never passed."""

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

    def finish(self, ok: bool) -> bytes:
        return encode({"ok": ok, "results": self._entries})

    def finish_overflowed(
        self, saved: Json, succeeded: bool, outlines: Sequence[object], not_run: list[str]
    ) -> bytes:
        """``saved`` names the saved batch, or says why there is none. The rest is added if it fits."""
        calls = len(self._entries) + 1
        error = {"kind": "OutputLimitExceeded", "message": over_limit(self._limit)}
        body: Json = {"ok": False, "error": error, "completedToolCalls": calls, "attemptedToolCalls": calls}
        body |= {**dict.fromkeys(saved, ""), "lastCallSucceeded": succeeded}  # These fit at any limit.
        body |= {key: clip(text, self._room_after(body)) for key, text in saved.items()}
        if not_run:
            named = [{"call": calls + n, "name": name} for n, name in enumerate(not_run)]
            body |= first_that_fits(body, "notRun", [named, len(not_run)], self._limit)
        body |= self._earlier(body)
        body |= first_that_fits(body, "outline", outlines, self._limit)
        if "resultId" in saved:
            body |= first_that_fits(body, "next", _HOW_TO_READ_ON, self._limit)
        return encode(body)

    def finish_unfinished(self, error: Json, result_id: str, completed: int, running: list[str]) -> bytes:
        """Say how far the work has come. The kind and the id fit at any limit, and the rest if it can."""
        body: Json = {"ok": False, "error": {**error, "message": ""}, "resultId": result_id}
        body["completedToolCalls"] = completed
        body["error"]["message"] = clip(error["message"], self._room_after(body))
        body |= first_that_fits(body, "unfinished", [running] if running else [], self._limit)
        return encode(body | self._earlier(body))

    def _room_after(self, body: Json) -> int:
        return self._limit - len(encode(body))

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


class Attachments:
    """The images and audio that follow the JSON as native blocks. Each leaves a marker in its place."""

    def __init__(self, limit: int) -> None:
        self.blocks: list[Json] = []
        self._room = limit

    def extract(self, shown: Result, whole: Result) -> Result:
        """``shown``, which is ``whole`` or a selection from it, with markers for the media of ``whole``."""
        media = {block["data"]: block for block in whole.blocks if is_media(block)}
        if not media:
            return shown
        markers: dict[str, Json] = {}

        def marker(data: str) -> Json | None:
            """None for bytes that stay where they are."""
            if data in media and data not in markers and len(data) <= self._room:
                self._room -= len(data)
                self.blocks.append(block := media[data])
                kind = {"type": block["type"], "mimeType": block.get("mimeType")}
                markers[data] = {**kind, "attachment": len(self.blocks)}
            return markers.get(data)

        def marked(value: Any) -> Any:
            if type(value) is list:
                return [marked(item) for item in value]
            if type(value) is str and len(value) >= _SHORTEST_COPY:
                return marker(value) or value
            if is_media(value) and (found := marker(value["data"])):
                return {key: each for key, each in (found | value).items() if key != "data"}
            return {key: marked(each) for key, each in value.items()} if type(value) is dict else value

        blocks = [(is_media(block) and marker(block["data"])) or block for block in shown.blocks]
        structured = shown.structured and encode(marked(parse(shown.structured)))
        return replace(shown, blocks=blocks, structured=structured)
