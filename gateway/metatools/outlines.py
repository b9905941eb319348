"""The shape of a result that did not fit an answer. Workers load this module, so it imports little."""

from itertools import islice
from typing import Any

from msgspec import Raw

from gateway.metatools.results import Result, parsed
from gateway.protocol.codec import FIELDS, MalformedJson, decode, decoder, encode, parse

_ITEMS = decoder(list[Raw])
_MAX_OUTLINE_KEYS = 24
_MAX_OUTLINE_BYTES = 2000


def outlines(result: Result) -> list[Any]:
    """The shape of a result's data, to write a select from, from the most detailed form to the least."""
    try:
        data = result.data()
        every = _data_outlines(data.source if isinstance(data.source, str) else _sampled(Raw(data.source), 4))
    except MalformedJson:
        return []
    if others := data.others:  # They may be what did not fit.
        rest = {"otherBlocks": len(others), "otherBytes": len(encode(others))}
        every = [{"data": outline, **rest} for outline in every]
    return [outline for outline in every if len(encode(outline)) <= _MAX_OUTLINE_BYTES]


def _sampled(value: Raw, depth: int) -> Any:
    """Decode only what an outline shows: a list's first item, and an object's first keys."""
    first = chr(memoryview(value)[0])
    if first == "[":
        items = decode(value, _ITEMS)
        return [_sampled(items[0], depth - 1), *items[1:]] if items and depth else items
    if first == "{":
        fields = decode(value, FIELDS)
        shown = islice(fields.items(), _MAX_OUTLINE_KEYS if depth else 0)
        return fields | {key: _sampled(each, depth - 1) for key, each in shown}
    return parse(value)


def _data_outlines(data: Any) -> list[Any]:
    value = parsed(data)
    if type(value) is not str:
        return [_shape(value, depth) for depth in (4, 3, 2, 1, 0)]
    size = {"bytes": len(value.encode()), "lines": value.count("\n") + (value[-1:] not in ("", "\n"))}
    return [{**size, "start": value[:300]}, {**size, "start": value[:60]}, size]


def _shape(value: Any, depth: int) -> Any:
    if type(value) is list and value:
        count = f"array of {len(value)}"
        return [_shape(value[0], depth - 1), count] if depth else count
    if type(value) is dict and value:
        if not depth:
            return f"object of {len(value)} keys"
        shape = {key[:80]: _shape(each, depth - 1) for key, each in islice(value.items(), _MAX_OUTLINE_KEYS)}
        return {**shape, "...": f"{len(value)} keys"} if len(value) > _MAX_OUTLINE_KEYS else shape
    return f"{value[:40]}... ({len(value)} characters)" if type(value) is str and len(value) > 60 else value
