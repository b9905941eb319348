"""The HTTP headers that repeat parts of a modern request's body."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gateway.protocol.codec import Json
from gateway.protocol.errors import HEADER_MISMATCH, RpcError

VERSION = "MCP-Protocol-Version"
SESSION = "Mcp-Session-Id"
METHOD = "Mcp-Method"
NAME = "Mcp-Name"
PARAM = "Mcp-Param-"

NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
NAMED_BY |= dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId")

# Each header's name, and the path of the argument that it repeats.
Marks = Mapping[str, tuple[str, ...]]

_MARK = "x-mcp-header"
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_DATA_KEYWORDS = {"default", "const", "enum", "examples"}


def to_header(value: str) -> str:
    if value.isascii() and value.isprintable() and value == value.strip() and not _is_wrapped(value):
        return value
    return f"=?base64?{base64.b64encode(value.encode()).decode()}?="


def from_header(value: str) -> str:
    if not _is_wrapped(value := value.strip(" \t")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        raise RpcError(HEADER_MISMATCH, "A header holds malformed base64.") from None


def _is_wrapped(value: str) -> bool:
    return value.startswith("=?base64?") and value.endswith("?=") and len(value) >= 11


def check_request_headers(headers: Mapping[str, str], version: Any, method: str, params: Json) -> None:
    if headers.get(VERSION, "").strip() != version:
        raise _mismatch(VERSION)
    if headers.get(METHOD, "").strip() != method:
        raise _mismatch(METHOD)
    name = params.get(NAMED_BY[method]) if method in NAMED_BY else None
    if name is not None and (NAME not in headers or from_header(headers[NAME]) != name):
        raise _mismatch(NAME)


def _mismatch(header: str) -> RpcError:
    return RpcError(HEADER_MISMATCH, f"The {header} header is missing or does not match the body.")


def marks_of(schema: Json) -> Marks:
    """A schema's ``x-mcp-header`` marks. Raises ``ValueError`` for one that the protocol forbids."""
    marks: dict[str, tuple[str, ...]] = {}
    for node, path in _marked(schema, ()):
        name = node[_MARK]
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            raise ValueError(f"its {_MARK} is not a header name")
        kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
        if not path or [kind for kind in kinds if kind != "null"] not in (
            ["string"],
            ["integer"],
            ["boolean"],
        ):
            raise ValueError(f"its {_MARK} is not on a plain string, integer or boolean property")
        if (PARAM + name).lower() in map(str.lower, marks):
            raise ValueError(f"its {_MARK} {name} appears twice")
        marks[PARAM + name] = path
    return marks


def _marked(node: Any, path: tuple[str, ...] | None) -> Iterator[tuple[Json, tuple[str, ...] | None]]:
    """Marked subschemas. The path is None once the way there is anything but ``properties``."""
    if isinstance(node, list):
        for item in node:
            yield from _marked(item, None)
    elif isinstance(node, dict):
        if _MARK in node:
            yield node, path
        for keyword, value in node.items():
            if keyword == "properties" and isinstance(value, dict):
                for name, child in value.items():
                    yield from _marked(child, None if path is None else (*path, name))
            elif keyword not in _DATA_KEYWORDS:
                yield from _marked(value, None)


def param_headers(marks: Marks, arguments: Any) -> dict[str, str]:
    headers = {}
    for header, path in marks.items():
        value = arguments
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        if isinstance(value, bool):
            headers[header] = "true" if value else "false"
        elif isinstance(value, str):
            headers[header] = to_header(value)
        elif isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            headers[header] = str(int(value))
    return headers


def check_param_headers(headers: Mapping[str, str], marks: Marks, arguments: Any) -> None:
    expected = param_headers(marks, arguments)
    for header in marks:
        if header not in expected and header not in headers:
            continue
        if header not in expected or header not in headers:
            raise _mismatch(header)
        got, wanted = from_header(headers[header]), from_header(expected[header])
        if got != wanted and not (wanted.lstrip("-").isdigit() and re.fullmatch(rf"{wanted}\.0+", got)):
            raise _mismatch(header)
