"""Saved batches, and ``gateway__read_result``, which pages, searches and selects in them.

A batch is one blob: the length of its index in 8 digits, the index, and each call's text. Offsets are in
bytes, so a page is one slice of the blob, whatever the size of the rest.
"""

import asyncio
import secrets
from collections.abc import Sequence

import msgspec

from gateway.catalog.names import READ_RESULT
from gateway.metatools.definitions import Reading
from gateway.metatools.results import Result
from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import Json, clip, decode, decoder, deeper_than, digest, encode
from gateway.protocol.errors import Refused
from gateway.protocol.messages import text_block
from gateway.store import Quota, Store

_DIGITS = 8
_MAX_INDENTED_DEPTH = 32  # Beyond this, the indentation would outgrow the data many times.
_BEFORE_MATCH, _AFTER_MATCH = 120, 200
_FIRST_SEARCHED_BYTES = 2**18
_LONGEST_CHARACTER = 6  # As JSON: \u001f.


class _Part(msgspec.Struct):
    start: int
    data_end: int
    end: int
    is_text: bool


_INDEX = decoder(list[_Part])


def _indented(data: bytes) -> bytes:
    return data if deeper_than(_MAX_INDENTED_DEPTH, data) else msgspec.json.format(data, indent=2)


def _pack(results: Sequence[Result]) -> bytes:
    parts, texts, size = [], [], 0
    for result in results:
        text = result.text()
        data = _indented(result.structured or b"") if text is None else text.encode()
        others = [*result.other_blocks(), *([{"_meta": result.meta}] if result.meta else [])]
        rest = b"".join(b"\n" + _block_text(block) for block in others)
        parts.append(_Part(size, size + len(data), size := size + len(data) + len(rest), text is not None))
        texts += [data, rest]
    index = encode(parts)
    return b"".join([b"%0*d" % (_DIGITS, len(index)), index, *texts])


def _block_text(block: object) -> bytes:
    if isinstance(block, dict) and block.keys() == {"type", "text"} and isinstance(block["text"], str):
        return block["text"].encode()
    return _indented(encode(block))


class SavedResults:
    """Keeps a batch's results in the store, under an id that only the same caller can use."""

    def __init__(self, store: Store, quota: Quota) -> None:
        self._store, self._quota = store, quota

    @staticmethod
    def _key(context: RequestContext, result_id: str) -> str:
        """The owner is part of the key, so another caller's id is simply not there."""
        return digest([*context.owner, result_id])

    async def save(self, context: RequestContext, results: Sequence[Result]) -> str:
        result_id = secrets.token_urlsafe(16)
        blob = await asyncio.to_thread(_pack, results)
        await self._store.save_blob(context.identity.id, self._key(context, result_id), blob, self._quota)
        return result_id

    async def _slice(self, key: str, start: int, end: int) -> bytes:
        if (data := await self._store.read_blob(key, start, end)) is None:
            raise Refused(
                "This resultId has expired, or was never yours. Run the call again if that is safe."
            )
        return data

    async def _locate(self, context: RequestContext, reading: Reading) -> tuple[str, _Part]:
        key = self._key(context, reading.id)
        base = _DIGITS + int(await self._slice(key, 0, _DIGITS))
        parts = decode(await self._slice(key, _DIGITS, base), _INDEX)
        if (reading.call or 0) >= len(parts):
            raise Refused(f"This saved batch has calls 0 to {len(parts) - 1}.")
        part = parts[-1 if reading.call is None else reading.call]
        return key, _Part(base + part.start, base + part.data_end, base + part.end, part.is_text)

    async def data(self, context: RequestContext, reading: Reading) -> Result:
        """All of a saved call's data, to select from."""
        key, part = await self._locate(context, reading)
        data = await self._slice(key, part.start, part.data_end)
        return (
            Result(READ_RESULT, [text_block(data.decode())])
            if part.is_text
            else Result(READ_RESULT, [], data)
        )

    async def page(self, context: RequestContext, reading: Reading, room: int) -> Result:
        """A page of the text or of the matches, as an entry of at most ``room`` bytes."""
        key, part = await self._locate(context, reading)
        size, offset = part.end - part.start, reading.offset
        if offset > size:
            raise Refused(f"The offset is past the end, which is at {size}.")
        longest = {"matches" if reading.find else "text": "", "nextOffset": max(size, 1000)}
        room -= len(encode(Result(READ_RESULT, [], encode(longest)).entry()))
        room = max(room, _LONGEST_CHARACTER)
        start = part.start + offset
        if not reading.find:
            found = _page(await self._slice(key, start, min(start + room + 3, part.end)), offset, size, room)
            return Result(READ_RESULT, [], encode(found))
        length = _FIRST_SEARCHED_BYTES
        while True:  # Ever more is read, so that a page of matches costs what it had to pass over.
            data = await self._slice(key, start, end := min(start + length, part.end))
            found = _matches(data, reading.find.encode(), offset, room)
            if found["nextOffset"] is not None or end == part.end:
                return Result(READ_RESULT, [], encode(found))
            length *= 4


def _boundary(data: bytes, at: int) -> int:
    """The first place from ``at`` on where a character starts."""
    while at < len(data) and data[at] & 0xC0 == 0x80:
        at += 1
    return at


def _page(data: bytes, offset: int, size: int, room: int) -> Json:
    skipped = _boundary(data, 0)
    text = clip(data[skipped:].decode(errors="ignore"), room)
    following = offset + skipped + len(text.encode())
    return {"text": text, "nextOffset": following if following < size else None}


def _matches(data: bytes, wanted: bytes, offset: int, room: int) -> Json:
    matches: list[Json] = []
    position = 0
    while (at := data.find(wanted, position)) >= 0:
        earliest, latest = max(at - _BEFORE_MATCH, position), at + len(wanted) + _AFTER_MATCH
        start = _boundary(data, data.rfind(b"\n", earliest, at) + 1 or earliest)
        line = data[start : at + len(wanted)] + data[at + len(wanted) : latest].partition(b"\n")[0]
        match: Json = {"offset": offset + start, "text": line.decode(errors="ignore")}
        if len(encode(match)) > room:
            if matches:
                return {"matches": matches, "nextOffset": offset + start}
            match = {"offset": offset + at, "text": ""}
            match["text"] = clip(line[at - start :].decode(errors="ignore"), room - len(encode(match)))
        matches.append(match)
        room -= len(encode(match)) + 1
        # A match that the clipping cut in two is shown again, whole.
        shown_to = match["offset"] - offset + len(match["text"].encode())
        position = max(at + len(wanted), shown_to - len(wanted) + 1)
    return {"matches": matches, "nextOffset": None}
