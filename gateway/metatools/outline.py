"""An outline: the shape of some data, small enough to show, and enough to write a ``select`` from."""

from itertools import islice
from typing import Any

from gateway.metatools.results import Result
from gateway.metatools.select import parsed
from gateway.protocol.codec import MalformedJson, encode

_MAX_KEYS = 24
_MAX_BYTES = 2000


def outlines(result: Result) -> list[Any]:
    """From the most detailed to the least."""
    try:
        every = _of_data(result.data())
    except MalformedJson:
        return []
    if others := result.other_blocks():  # They may be what did not fit.
        rest = {"otherBlocks": len(others), "otherBytes": len(encode(others))}
        every = [{"data": outline, **rest} for outline in every]
    return [outline for outline in every if len(encode(outline)) <= _MAX_BYTES]


def _of_data(data: Any) -> list[Any]:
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
        shape = {key[:80]: _shape(each, depth - 1) for key, each in islice(value.items(), _MAX_KEYS)}
        return {**shape, "...": f"{len(value)} keys"} if len(value) > _MAX_KEYS else shape
    return f"{value[:40]}... ({len(value)} characters)" if type(value) is str and len(value) > 60 else value
