"""Reads an OpenAPI file, in JSON or YAML, and looks up the references inside it."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import yaml
from msgspec import Raw

from gateway.protocol.codec import FIELDS, Json, decode, encode, value_of
from gateway.protocol.messages import MAX_DEPTH

MAX_BYTES = 128 * 2**20
MAX_ALIASED_BYTES = 32 * 2**20

_CHUNK_BYTES = 2**18
_MAX_REFERENCE_CHAIN = 32
_JSON_START = re.compile(rb'\s*\{\s*["}]')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}


class Unusable(ValueError):
    """The file, or one operation in it, cannot be used. The message is a reason that follows a colon."""


def as_object(value: Any) -> Json:
    """Real files put nulls and wrong types in optional fields, which then count as absent."""
    return value if type(value) is dict else {}


def as_list(value: Any) -> list[Any]:
    return value if type(value) is list else []


def as_text(value: Any) -> str:
    return value.strip() if type(value) is str else ""


class Document:
    """One OpenAPI file, decoded only where it is looked at.

    Most of a large file is examples and response schemas, which no tool needs. Decoding in small pieces
    also lets the event loop run, because the decoder holds the interpreter's lock until it returns.
    """

    def __init__(self, data: bytes) -> None:
        try:
            if not (data := _as_utf8(data)) or data.isspace():
                raise Unusable("it is empty")
            if not _JSON_START.match(data):
                data = _yaml_to_json(data)
            if not _JSON_START.match(data):
                raise Unusable("it starts with neither `{` nor `key: value`, so it is not an OpenAPI file")
            self._root: Json = decode(data, FIELDS)
            version = self.get("openapi") or self.get("swagger")
        except UnicodeError:
            raise Unusable("it is not UTF-8 text; save it as UTF-8") from None
        except ValueError as error:
            raise Unusable(str(error)) from None
        if version is None:
            raise Unusable("it has no `openapi` or `swagger` version, so it is not an OpenAPI file")
        if not re.match(r"[23](\.|$)", str(version)):
            raise Unusable(f"its version is {str(version)[:20]}; Swagger 2.0 and OpenAPI 3 are supported")
        self.is_swagger = str(version).startswith("2")
        self.version = f"{'Swagger' if self.is_swagger else 'OpenAPI'} {str(version)[:3]}"
        self._targets: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        return value_of(self._root.get(key))

    def members(self, *path: str) -> Json:
        """The members of the object at this path, still undecoded, or none if there is no such object."""
        node = self._root
        for step in path:
            node = as_object(_opened(node, step)) if step in node else {}
        return node

    def target(self, reference: Any) -> Any:
        """What one ``$ref`` points to. Nothing outside the file is ever read."""
        if type(reference) is not str or not reference.startswith("#/"):
            raise Unusable(
                f"it refers to {str(reference)[:200]}, outside the file; bundle the files into one"
            )
        if reference not in self._targets:
            *path, last = (
                step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")
            )
            try:
                node: Any = self._root
                for step in path[1:]:
                    node = _opened(node, int(step) if type(node) is list else step)
                self._targets[reference] = _decoded(node[int(last) if type(node) is list else last])
            except (LookupError, TypeError, ValueError):
                raise Unusable(f"it refers to {reference[:200]}, which is not in the file") from None
        return self._targets[reference]

    def resolve(self, node: Any) -> Json:
        """The object itself, or the one at the end of its references with the keys beside them added."""
        node = as_object(node)
        for _ in range(_MAX_REFERENCE_CHAIN):
            if "$ref" not in node:
                return as_object(node)
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node = as_object(self.target(node["$ref"])) | beside
        raise Unusable("its references go round in a circle")


def _opened(parent: Any, key: str | int) -> Any:
    """Decode one level of a member, and keep that, so that a large section is scanned only once."""
    if type(member := parent[key]) is Raw:
        parent[key] = decode(member, FIELDS) if memoryview(member)[0] == ord("{") else value_of(member)
    return parent[key]


def _decoded(node: Any) -> Any:
    return {key: _decoded(each) for key, each in node.items()} if type(node) is dict else value_of(node)


def _as_utf8(data: bytes) -> bytes:
    encoding = json.detect_encoding(data)
    chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
    pieces = codecs.iterdecode(chunks, encoding)
    if encoding != "utf-8":
        return b"".join(piece.encode() for piece in pieces)
    for _ in pieces:  # This only checks the text: decoded whole, it could take four times the memory.
        pass
    return data


def _yaml_to_json(data: bytes) -> bytes:
    events = yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        return _YamlReader(events).document()
    except yaml.MarkedYAMLError as error:
        line, column = (mark.line, mark.column) if (mark := error.problem_mark) else (0, 0)
        character = b"".join(data.splitlines()[line : line + 1]).decode()[column : column + 1]
        raise Unusable(
            f"it is neither JSON nor YAML: line {line + 1}, at {character!r}: {error.problem}"
        ) from None
    except yaml.YAMLError:
        raise Unusable("it is neither JSON nor YAML: it holds a control character") from None


class _YamlReader:
    """Turns YAML into JSON by the rules that OpenAPI prescribes, which are those of YAML 1.2.

    PyYAML's own loader follows YAML 1.1, where ``NO`` and ``on`` are booleans, and dates are not text.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Raw] = {}
        self._aliased_bytes = 0

    def document(self) -> bytes:
        for event in self._events:
            if type(event) is yaml.DocumentStartEvent:
                return encode(self._value(next(self._events), 0))
        return b"null"

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        value: Any
        if kind is yaml.ScalarEvent:
            value = _scalar(event)
        elif kind is yaml.AliasEvent:
            return self._alias(event)
        elif depth > MAX_DEPTH:
            raise Unusable(f"{_line(event)}: it is nested more than {MAX_DEPTH} deep")
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := next(self._events)) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value = Raw(encode(value))
        # Encoding the upper levels as they end keeps few objects alive, and each step short.
        return Raw(encode(value)) if depth <= 2 else value

    def _mapping(self, depth: int) -> Json:
        own: Json = {}
        merged: Json = {}
        while type(key := next(self._events)) is not yaml.MappingEndEvent:
            if type(key) is not yaml.ScalarEvent:
                raise Unusable(f"{_line(key)}: a key must be text")
            value = self._value(next(self._events), depth)
            if key.value == "<<" and not key.style:
                parents = value_of(Raw(encode(value)))
                for parent in as_list(parents) or [parents]:
                    merged = as_object(parent) | merged
            else:
                own[key.value] = value
        own = merged | own if merged else own
        if own.get("type") == "string" and type(own.get("enum")) is list:  # An unquoted 1.10 is not 1.1.
            own["enum"] = [_as_typed(each) for each in own["enum"]]
        return own

    def _alias(self, event: Any) -> Raw:
        if event.anchor not in self._anchors:
            raise Unusable(f"{_line(event)}: the anchor {event.anchor} is not defined, or contains itself")
        self._aliased_bytes += len(self._anchors[event.anchor])
        if self._aliased_bytes > MAX_ALIASED_BYTES:
            raise Unusable(f"its anchors expand to more than {MAX_ALIASED_BYTES} bytes")
        return self._anchors[event.anchor]


def _scalar(event: Any) -> Any:
    if event.style or (event.tag or "").endswith(":str"):
        return event.value
    if event.value in _CONSTANTS:
        return _CONSTANTS[event.value]
    return Raw(event.value) if _NUMBER.fullmatch(event.value) else event.value


def _as_typed(value: Any) -> Any:
    return text if type(value) is Raw and _NUMBER.fullmatch(text := bytes(value).decode()) else value


def _line(event: Any) -> str:
    return f"line {event.start_mark.line + 1}"
