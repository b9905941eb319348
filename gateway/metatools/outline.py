"""An outline: the shape of some data, small enough to show, and enough to write a ``select`` from."""

from itertools import islice
from typing import Any

from gateway.metatools.select import parsed

_MAX_KEYS = 24


def outlines(data: Any) -> list[Any]:
    """From the most detailed to the least."""
    value = parsed(data)
    if type(value) is not str:
        return [_shape(value, depth) for depth in (4, 3, 2, 1, 0)]
    size = {"characters": len(value), "lines": value.count("\n") + 1}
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
