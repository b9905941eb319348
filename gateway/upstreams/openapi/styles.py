"""Writes one value in the style that its parameter asks for, so that it stays one value."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from gateway.protocol.codec import encode

# Servers take far less. Writing more would hold up other callers, since each item repeats its name.
MAX_ITEMS = 10_000
MAX_NAME_LENGTH = 500

_PRINTABLE_ASCII = re.compile(r"[ -~]*")
# Of the reserved characters, those that no server takes for the end of a query's value, or for a space.
_HARMLESS_RESERVED = ":/?@!$'()*,"


class BadValue(ValueError):
    """An argument cannot be sent as it is. The message follows the argument's name."""


@dataclass(frozen=True, slots=True)
class Parameter:
    """How a parameter, or one field of a form, is written."""

    name: str
    location: str  # "path", "query", "header", "cookie" or "form".
    style: str = "form"  # Or "simple", "label", "matrix", "deepObject", or "json" for JSON text.
    explode: bool = True
    delimiter: str = ","
    required: bool = False
    allow_reserved: bool = False
    takes_slashes: bool = False
    keys: frozenset[str] | None = None  # The keys that an exploded object may have; None allows any.


def check_size(value: Any) -> None:
    """Refuse a value that has too many items, or too long a name for one, to be a parameter or a form."""
    queue = [(value, 0)]
    for each, name_length in queue:
        if name_length > MAX_NAME_LENGTH:
            raise BadValue(f"its keys come to more than {MAX_NAME_LENGTH} characters")
        if type(each) not in (list, dict):
            continue
        if len(queue) + len(each) > MAX_ITEMS:
            raise BadValue(f"it has more than {MAX_ITEMS} items")
        if type(each) is list:
            queue += [(item, name_length + 1) for item in each]
        else:
            queue += [(item, name_length + len(key)) for key, item in each.items()]


def text_of(value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # JSON does not tell 5.0 from 5, but a server's integer parser does.
    return encode(value).decode()


def in_path(parameter: Parameter, value: Any) -> str:
    """The percent-encoded text that replaces the parameter's placeholder."""
    if value in ("", [], {}):
        raise BadValue("it is part of the path, so it cannot be empty")
    safe = "/" if parameter.allow_reserved else ""
    name = quote(parameter.name, safe="")
    start = {"label": ".", "matrix": f";{name}="}.get(parameter.style, "")
    if parameter.style == "matrix" and parameter.explode and type(value) is dict:
        start = ";"
    text = _joined(parameter, value, start if parameter.explode and start else parameter.delimiter, safe)
    # Many servers decode a slash before they route, and would then run something that the file does not list.
    if not parameter.takes_slashes and ("%2F" in text or "%5C" in text):
        raise BadValue("it cannot contain a slash, unless the OpenAPI file marks it with `x-multi-segment`")
    return start + text


def in_header(parameter: Parameter, value: Any) -> str:
    text = _joined(parameter, value, parameter.delimiter, None)
    if not _PRINTABLE_ASCII.fullmatch(text) or text != text.strip():
        raise BadValue("it is sent as a header, which takes printable ASCII with no space at either end")
    return text


def as_pairs(parameter: Parameter, value: Any) -> list[tuple[str, str]]:
    """The names and values for a query, a cookie or a form, not yet percent-encoded."""
    if parameter.style == "deepObject":
        return _bracketed(parameter.name, value)
    if parameter.style == "json" or not parameter.explode or type(value) not in (list, dict):
        if value in ([], {}) and parameter.style != "json":
            return []
        return [(parameter.name, _joined(parameter, value, parameter.delimiter, None))]
    if type(value) is list:
        return [(parameter.name, text_of(item)) for item in value if item is not None]
    if parameter.keys is not None and (unknown := value.keys() - parameter.keys):
        raise BadValue(f"it has no key {min(unknown)[:80]!r}")
    return [
        (key, text_of(item))
        for key, held in value.items()
        for item in (held if type(held) is list else [held])
        if item is not None
    ]


def percent_encoded(parameter: Parameter, pairs: list[tuple[str, str]]) -> list[str]:
    safe = _HARMLESS_RESERVED if parameter.allow_reserved else "" if parameter.explode else ","
    return [f"{quote(name, safe='')}={quote(text, safe=safe)}" for name, text in pairs]


def _joined(parameter: Parameter, value: Any, delimiter: str, safe: str | None) -> str:
    """A value as one text. Its parts are percent-encoded, except for ``safe``, unless that is None."""

    def escaped(text: str) -> str:
        return text if safe is None else quote(text, safe=safe)

    def part(item: Any, forbidden: str = "") -> str:
        text = text_of(item)
        # Escaping would not help, since most servers decode a value before they split it.
        if found := next((mark for mark in delimiter[0] + forbidden if mark in text), None):
            raise BadValue(f"its parts are separated by {found!r}, so no part can contain that")
        return escaped(text)

    if parameter.style == "json":
        return escaped(encode(value).decode())
    if type(value) is list:
        parts = [part(item) for item in value if item is not None]
    elif type(value) is not dict:
        return escaped(text_of(value))
    elif parameter.explode:
        parts = [f"{part(key, '=')}={part(item, '=')}" for key, item in value.items() if item is not None]
    else:
        parts = [part(each) for pair in value.items() if pair[1] is not None for each in pair]
    return (escaped(delimiter) if delimiter in " \t|" else delimiter).join(parts)


def _bracketed(name: str, value: Any) -> list[tuple[str, str]]:
    """OpenAPI defines one level. Deeper ones follow Rails, PHP and Stripe: ``a[b][0]=c``."""
    if type(value) is list:
        return [pair for index, item in enumerate(value) for pair in _bracketed(f"{name}[{index}]", item)]
    if type(value) is not dict:
        return [] if value is None else [(name, text_of(value))]
    if any(not key or "[" in key or "]" in key for key in value):
        raise BadValue("its keys are sent in brackets, so none can be empty or contain a bracket")
    return [pair for key, item in value.items() for pair in _bracketed(f"{name}[{key}]", item)]
