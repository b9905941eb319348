"""Lets a select walk a long array without holding all of its items as Python objects at once.

Parsed JSON takes five times its bytes and more. Most selects on large data go down some keys to an array,
and then filter, project, index or count it, which needs only one item at a time.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from gateway.protocol.codec import FIELDS, MalformedJson, decode, decoder, parse

_ITEMS = decoder(list[Raw])


class Rows(list[Any]):
    """An array whose items are parsed each time that they are read. It supports nothing else."""

    def __iter__(self) -> Iterator[Any]:
        return map(parse, super().__iter__())

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return [parse(each) for each in found] if isinstance(index, slice) else parse(found)


def with_lazy_rows(tree: Any, source: bytes | str) -> Any:
    """The part of the data that the expression reads, with ``Rows`` in it, or None if it may need more."""
    keys, walks = _path(tree) or ([], False)
    if not walks:
        return None
    value: Any = source
    try:
        for key in keys:
            value = decode(value, FIELDS)[key]
        value = Rows(decode(value, _ITEMS))
    except (MalformedJson, KeyError):
        return None
    for key in reversed(keys):
        value = {key: value}
    return value


def _path(node: Any) -> tuple[list[str], bool] | None:
    """The keys that an expression goes down first, and whether it then only walks or counts what it finds."""
    kind, children = node["type"], node["children"]
    if kind in ("field", "identity", "current", "index", "slice"):
        return [node["value"]] if kind == "field" else [], kind in ("index", "slice")
    is_length = kind == "function_expression" and node["value"] == "length" and len(children) == 1
    if is_length or kind in ("projection", "filter_projection"):
        base = _path(children[0])
        return base and (base[0], True)
    if kind not in ("subexpression", "index_expression", "pipe"):
        return None
    keys: list[str] = []
    for step in map(_path, children):
        if step is None:
            return None
        keys += step[0]
        if step[1]:
            return keys, True
    return keys, False
