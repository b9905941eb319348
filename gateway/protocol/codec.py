"""The one JSON codec. Numbers stay exact, and a result's values stay ``Raw`` until they are needed."""

import hashlib
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

Json = dict[str, Any]
T = TypeVar("T")

# All that comes before the next constant outside a string, and that constant.
_UP_TO_CONSTANT = re.compile(rb'((?:"(?:[^"\\]++|\\.)*+"?|[^"NI-]++|-(?!I))*+)(-?Infinity|NaN)?', re.DOTALL)
_ESCAPE = re.compile(rb"\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)|\\\\", re.IGNORECASE)
_MENDABLE = re.compile(rb"NaN|Infinity|\\u[dD][89a-fA-F]")
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'[{]}"')


class MalformedJson(ValueError):
    """The text is not JSON that can be read; the message says why."""


class WrongShape(MalformedJson):
    """It is JSON, but not of the type that was asked for."""


def _exact_number(text: str) -> float | Decimal:
    """A float if it writes back as the same number, and otherwise a Decimal."""
    number = float(text)
    if repr(number) == text:
        return number
    try:
        return number if Decimal(repr(number)) == Decimal(text) else Decimal(text)
    except ArithmeticError:
        raise ValueError("a number is out of range") from None


def decoder(kind: type[T]) -> msgspec.json.Decoder[T]:
    return msgspec.json.Decoder(kind, float_hook=_exact_number)


FIELDS = decoder(dict[str, Raw])  # Reads an object, and leaves its values undecoded.
encode = msgspec.json.Encoder(decimal_format="number").encode
_ANY: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float_hook=_exact_number)


def decode(data: bytes | str | Raw, using: msgspec.json.Decoder[T] = _ANY) -> T:
    try:
        return using.decode(data)
    except msgspec.ValidationError as error:
        raise WrongShape(str(error)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise MalformedJson(str(error)) from None
    except RecursionError:
        raise MalformedJson("JSON is nested too deeply") from None


def digest(value: Any) -> str:
    """Hash a value, to name it in the store. Include the owner, and no one else can find it."""
    return hashlib.sha256(encode(value)).hexdigest()


def parse(data: bytes | str | Raw) -> Any:
    return decode(data, _ANY)


def value_of(value: Any) -> Any:
    """One of a result's values, decoded if it is still ``Raw``."""
    return parse(value) if type(value) is Raw else value


def decode_leniently(data: bytes, using: msgspec.json.Decoder[T], *, nan_as_null: bool) -> T:
    """Decode what real programs send and JSON forbids: broken UTF-8, lone surrogates and NaN."""
    if not data.isascii():  # ``Raw`` values are not checked for UTF-8.
        data = data.decode(errors="replace").encode()
    try:
        return decode(data, using)
    except WrongShape:
        raise
    except MalformedJson:
        if not _MENDABLE.search(data):
            raise
        return decode(_repair(data, nan_as_null), using)


def _repair(data: bytes, nan_as_null: bool) -> bytes:
    if b"\\ud" in data or b"\\uD" in data:
        data = _ESCAPE.sub(lambda escape: "\ufffd".encode() if escape[1] else escape[0], data)
    if nan_as_null:
        data = _UP_TO_CONSTANT.sub(lambda found: found[1] + b"null" if found[2] else found[0], data)
    return data


def compact(value: Any) -> bytes:
    """JSON with no spaces and nothing escaped needlessly."""
    if type(value) is not Raw:
        return encode(value)
    text = msgspec.json.format(value, indent=-1)
    return encode(parse(text)) if b"\\" in text and (b"\\u" in text or b"\\/" in text) else text


def clip(text: str, room: int) -> str:
    """The longest start of ``text`` that takes at most ``room`` bytes inside a JSON string."""
    cut = encode(text[: max(room, 0)])[1:-1][: max(room, 0)]
    while True:
        try:
            return str(parse(b'"' + cut + b'"'))
        except MalformedJson:  # The cut split a character or an escape.
            cut = cut[:-1]


def deeper_than(limit: int, data: bytes) -> bool:
    """Whether JSON text is nested more deeply than ``limit``, found without building its value."""
    if data.count(b"[") + data.count(b"{") <= limit:
        return False
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_STEPS, _NOT_STRUCTURE)
    steps = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(memoryview(steps).cast("b")), default=0) > limit


def decoded(fields: Json) -> Json:
    return {key: value_of(value) for key, value in fields.items()}


def encoded_size(fields: Json) -> int:
    """The bytes of an object's undecoded values, which is nearly all of an upstream's result."""
    size = 0
    for value in fields.values():
        if type(value) is Raw:
            size += len(value)
    return size


def encode_in_pieces(value: Any, depth: int = 2) -> Iterator[memoryview]:
    """A message's JSON, without a copy of the undecoded values that are at most ``depth`` objects deep."""
    if type(value) is dict and value and depth:
        for index, (key, each) in enumerate(value.items()):
            yield memoryview(b"%b%b:" % (b"," if index else b"{", encode(key)))
            yield from encode_in_pieces(each, depth - 1)
        yield memoryview(b"}")
    else:
        yield memoryview(value if type(value) is Raw else encode(value))


def one_line(message: Json | list[Json]) -> bytes:
    """A message for a line-based transport. A ``Raw`` value may still hold its sender's line breaks."""
    data = encode(message)
    return data.translate(None, b"\r\n") if b"\n" in data or b"\r" in data else data
