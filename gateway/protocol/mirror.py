"""Finds a result's mirror: the text blocks that only repeat its ``structuredContent``."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NoReturn

import msgspec
from msgspec import Raw

from gateway.protocol.codec import FIELDS, decode, parse

_NOT_JSON = object()


def without_mirror(blocks: list[Any], structured: bytes) -> list[Any]:
    """The blocks that say more than ``structured``, which is compact JSON and not null."""
    texts = {index: block["text"] for index, block in enumerate(blocks) if _is_plain_text(block)}
    left = _differing(texts, structured, by_item=True)
    return [block for index, block in enumerate(blocks) if index in left or index not in texts]


def has_mirror(blocks: list[Any], structured: bytes) -> bool:
    """Whether one of the text blocks holds all of ``structured``."""
    texts = {index: block["text"] for index, block in enumerate(blocks) if is_text(block)}
    return len(_differing(texts, structured, by_item=False)) < len(texts)


def _differing(texts: dict[int, str], structured: bytes, by_item: bool) -> dict[int, str]:
    """With ``by_item``, texts that repeat a list's items one for one count as a mirror too."""
    # Most mirrors are the same bytes once spaces are gone, which is far cheaper to see than equal values.
    spellings: list[bytes | Raw] = [structured]
    left = {index: text for index, text in texts.items() if not _same_text(text, structured)}
    if left and structured.startswith(b"{") and len(fields := decode(structured, FIELDS)) == 1:
        spellings += fields.values()
        left = {index: text for index, text in left.items() if not _same_text(text, bytes(spellings[1]))}
    return left and _not_repeating(left, structured, len(spellings) > 1, by_item)


def is_text(block: Any) -> bool:
    return type(block) is dict and block.get("type") == "text" and type(block.get("text")) is str


def _is_plain_text(block: Any) -> bool:
    return is_text(block) and all(
        value is None for key, value in block.items() if key not in ("type", "text")
    )


def _same_text(text: str, value: bytes) -> bool:
    if value.startswith(b'"') and parse(value) == text:
        return True
    try:
        return (data := text.encode()) == value or msgspec.json.format(data, indent=-1) == value
    except (msgspec.DecodeError, RecursionError):
        return False


def _not_repeating(texts: dict[int, str], structured: bytes, wrapped: bool, by_item: bool) -> dict[int, str]:
    read = {index: _comparable(text) for index, text in texts.items()}
    if all(value is _NOT_JSON for value in read.values()) and b"[" not in structured:
        return texts
    if (whole := _comparable(structured)) is _NOT_JSON:
        return texts
    values = [whole, *whole.values()] if wrapped else [whole]
    left = {index: text for index, text in texts.items() if read[index] not in values}
    for value in values:
        items = list(_flattened(value)) if by_item and type(value) is list else []
        if len(items) == len(left) and all(
            item in (left[i], read[i]) for item, i in zip(items, left, strict=True)
        ):
            return {}
    return left


def _flattened(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if type(item) is list:
            yield from _flattened(item)
        elif item is not None:
            yield item


def _comparable(text: str | bytes) -> Any:
    """A value whose ``==`` is strict. A number becomes a tuple, which ``True`` does not equal."""
    try:
        return json.loads(
            text, object_pairs_hook=_distinct, parse_int=_number, parse_float=_number, parse_constant=_reject
        )
    except (ValueError, ArithmeticError, RecursionError, MemoryError):
        return _NOT_JSON


def _number(text: str) -> tuple[Decimal]:
    return (Decimal(text),)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return fields if len(fields := dict(pairs)) == len(pairs) else _reject("a repeated key")


def _reject(what: str) -> NoReturn:
    raise ValueError(what)
