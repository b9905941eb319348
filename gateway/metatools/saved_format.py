"""The stored form of saved results. Workers load this module, so it imports little.

They are one blob: the length of its index in 8 digits, the index, and each call's text. Offsets are in bytes,
so a page is one slice of the blob, whatever the size of the rest. Fields that were added to the index later
have defaults, so a blob of an earlier release still opens.
"""

import msgspec

from gateway.catalog.names import READ_RESULT
from gateway.metatools.results import Data, Result
from gateway.protocol.codec import FIELDS, decode, decoder, deeper_than, encode, parse
from gateway.protocol.messages import text_block
from gateway.protocol.mirror import is_text

DIGITS = 8
_MAX_INDENTED_DEPTH = 32  # Beyond this, the indentation would outgrow the data many times.


class Part(msgspec.Struct, omit_defaults=True):
    """Where one call lies in the blob. Its text, which is what pages show, runs from ``start`` to ``end``."""

    start: int
    data_end: int
    end: int
    is_text: bool
    key: str | None = None  # The text stood alone under this key of the structured content.
    entry_size: int = 0  # The whole entry follows the text, if the text is not enough to rebuild it.
    is_error: bool = False


INDEX = decoder(list[Part])


def _indented(data: bytes) -> bytes:
    return data if deeper_than(_MAX_INDENTED_DEPTH, data) else msgspec.json.format(data, indent=2)


def pack(results: list[tuple[Result, Result]]) -> bytes:
    """It empties ``results``, so that a worker does not hold them beside two copies of their text."""
    pieces = _pieces(results)
    results.clear()
    return b"".join(pieces)


def _pieces(results: list[tuple[Result, Result]]) -> list[bytes]:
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
            Part(start, start + len(text), end, isinstance(source, str), key, len(entry), whole.is_error)
        )
        pieces += [text, rest, entry]
        start = end + len(entry)
    index = encode(parts)
    return [b"%0*d" % (DIGITS, len(index)), index, *pieces]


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


def unpack(part: Part, data: bytes) -> Result:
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


def selection_text(selection: bytes) -> bytes:
    return parse(selection).encode() if selection.startswith(b'"') else _indented(selection)
