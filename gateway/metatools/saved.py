"""Keeps the results of a batch or a script for a while, so that no call has to run again to be read.

They are one blob: the length of its index in 8 digits, the index, and each call's text. Offsets are in bytes,
so a page is one slice of the blob, whatever the size of the rest. Fields that were added to the index later
have defaults, so a blob of an earlier release still opens.
"""

import secrets
from collections.abc import Sequence

import msgspec

from gateway.catalog.names import READ_RESULT
from gateway.metatools.definitions import Reading
from gateway.metatools.paging import ReadRange, read_page
from gateway.metatools.results import Data, Result
from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import FIELDS, decode, decoder, deeper_than, digest, encode, parse
from gateway.protocol.errors import Refused
from gateway.protocol.messages import text_block
from gateway.protocol.mirror import is_text
from gateway.store import Quota, Store
from gateway.tasks import in_callers_thread

_DIGITS = 8
_MAX_INDENTED_DEPTH = 32  # Beyond this, the indentation would outgrow the data many times.


class _Part(msgspec.Struct, omit_defaults=True):
    """Where one call lies in the blob. Its text, which is what pages show, runs from ``start`` to ``end``."""

    start: int
    data_end: int
    end: int
    is_text: bool
    key: str | None = None  # The text stood alone under this key of the structured content.
    entry_size: int = 0  # The whole entry follows the text, if the text is not enough to rebuild it.
    is_error: bool = False


_INDEX = decoder(list[_Part])


def _indented(data: bytes) -> bytes:
    return data if deeper_than(_MAX_INDENTED_DEPTH, data) else msgspec.json.format(data, indent=2)


def _pack(results: Sequence[tuple[Result, Result]]) -> bytes:
    parts, pieces, start = [], [], 0
    for whole, shown in results:
        data = shown.data()
        key, source = _paged_data(shown, data)
        text = source.encode() if isinstance(source, str) else _indented(source)
        others = [*data.others, *([{"_meta": shown.meta}] if shown.meta else [])]
        rest = b"".join(b"\n" + _block_text(block) for block in others)
        entry = b"" if whole is shown and _is_only_data(whole) else encode(whole.entry())
        end = start + len(text) + len(rest)
        parts.append(
            _Part(start, start + len(text), end, isinstance(source, str), key, len(entry), whole.is_error)
        )
        pieces += [text, rest, entry]
        start = end + len(entry)
    index = encode(parts)
    return b"".join([b"%0*d" % (_DIGITS, len(index)), index, *pieces])


def _paged_data(result: Result, data: Data) -> tuple[str | None, str | bytes]:
    """What pages show of the data, and the key that this leaves out. A lone string is shown unescaped."""
    key, value = result.only_field() or (None, b"")
    if value.startswith(b'"'):
        return key, data.source if isinstance(data.source, str) else parse(value)
    return None, result.structured if key is not None and result.structured else data.source


def _is_only_data(result: Result) -> bool:
    if result.structured is not None:
        return not result.blocks and not result.structured.startswith(b'"')
    return len(result.blocks) == 1 and is_text(result.blocks[0])


def _unpack(part: _Part, data: bytes) -> Result:
    if part.entry_size:
        return Result.of(READ_RESULT, decode(data, FIELDS))
    if part.is_text and part.key is None:
        return Result(READ_RESULT, [text_block(data.decode())], is_error=part.is_error)
    structured = data if part.key is None else encode({part.key: data.decode()})
    return Result(READ_RESULT, [], structured, part.is_error)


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

    async def save(
        self, context: RequestContext, results: Sequence[tuple[Result, Result]], result_id: str | None = None
    ) -> str:
        """Each result comes whole, and as pages are to show it, with markers in place of its media."""
        result_id = result_id or secrets.token_urlsafe(16)
        blob = await in_callers_thread(_pack, results)
        await self._store.save_blob(context.identity.id, self._key(context, result_id), blob, self._quota)
        return result_id

    async def save_outcome(self, context: RequestContext, job_id: str, outcome: bytes) -> None:
        """Keep how a detached job ended, within its caller's share."""
        key = self._key(context, f"outcome of {job_id}")
        await self._store.save_blob(context.identity.id, key, outcome, self._quota)

    async def outcome(self, context: RequestContext, job_id: str) -> bytes | None:
        return await self._store.read_blob(
            self._key(context, f"outcome of {job_id}"), 0, self._quota.owner_bytes
        )

    async def result(self, context: RequestContext, result_id: str, call: int | None) -> Result:
        """A saved call's result, which has the same data as it had when it was new."""
        read, part = await self._locate(context, result_id, call)
        span = (part.end, part.end + part.entry_size) if part.entry_size else (part.start, part.data_end)
        return await in_callers_thread(_unpack, part, await read(*span))

    async def page(self, context: RequestContext, reading: Reading, room: int) -> Result:
        """A page of a saved call's text or of the matches in it, as an entry of at most ``room`` bytes."""
        read, part = await self._locate(context, reading.id, reading.call)
        return await read_page(
            lambda start, end: read(part.start + start, part.start + end),
            part.end - part.start,
            reading,
            room,
        )

    async def _locate(
        self, context: RequestContext, result_id: str, call: int | None
    ) -> tuple[ReadRange, _Part]:
        """A call's place, and a function that reads the blob at the offsets of that place."""
        key = self._key(context, result_id)
        base = _DIGITS + int(await self._slice(key, 0, _DIGITS))
        parts = decode(await self._slice(key, _DIGITS, base), _INDEX)
        if not 0 <= (call or 0) < len(parts):
            raise Refused(f"This saved batch has calls 0 to {len(parts) - 1}.")
        return lambda start, end: self._slice(key, base + start, base + end), parts[
            -1 if call is None else call
        ]

    async def _slice(self, key: str, start: int, end: int) -> bytes:
        if (data := await self._store.read_blob(key, start, end)) is None:
            raise Refused(
                "This resultId has expired, or was never yours. Run the call again if that is safe."
            )
        return data


async def page_of_selection(selection: bytes, reading: Reading, room: int) -> Result:
    """A page of a selection, which is laid out as it would be if it were saved."""
    text = (
        parse(selection).encode()
        if selection.startswith(b'"')
        else await in_callers_thread(_indented, selection)
    )

    async def read(start: int, end: int) -> bytes:
        return bytes(text[start:end])

    return await read_page(read, len(text), reading, room)
