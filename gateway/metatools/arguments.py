"""Compares a call's arguments with its tool's input schema, without ever being stricter than the server.

Real schemas often promise more strictness than their servers have. So before a call, ``checked`` refuses only
a certain mistake, and converts a value that has an exact reading. Everything else is the upstream's to judge;
if it fails the call, ``schema_hint`` says what the schema had against it.

Both walk the arguments once and look at one subschema at a time, so their cost follows the size of the
arguments, whatever the schema's references and choices would multiply out to.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import jsonschema_rs
from msgspec import Raw

from gateway.catalog.tools import Tool
from gateway.metatools.definitions import near_miss
from gateway.protocol.codec import Json, MalformedJson, clip, deeper_than, encode, parse
from gateway.protocol.errors import Refused
from gateway.protocol.messages import MAX_DEPTH

_MAX_VALUES = 100_000  # Later values are sent as they are.
_MAX_HINTED_VALUES = 2000
_MAX_ALTERNATIVES = 64
_MAX_PROBLEMS = 3
_MAX_SHOWN_BYTES = 600
_KINDS: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ALL_KINDS = frozenset(_KINDS.values())
_COMBINING = {"allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "patternProperties"}
# The keywords that look at one value alone, in time that follows its size.
_CONSTRAINTS = {"enum", "const", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_CONSTRAINTS |= {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_LINEAR_PATTERNS = jsonschema_rs.RegexOptions()

Path = tuple[str | int, ...]


@dataclass(slots=True)
class _Expected:
    """What one subschema allows, with its references and choices resolved into plain alternatives."""

    alternatives: list[Json]
    by_kind: dict[str, list[Json]]

    @property
    def may_be_left_out(self) -> bool:
        """Servers fill in a default, and most read an absent value as null where they allow null."""
        return any(
            "default" in each or each.get("nullable") is True or ("type" in each and "null" in _kinds(each))
            for each in self.alternatives
        )


class Schema:
    """A tool's input or output schema. Each subschema is resolved when it is first reached."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._expected: dict[int, _Expected] = {}  # By identity, which is safe while ``root`` holds them.

    def expected(self, node: Any) -> _Expected:
        if (known := self._expected.get(id(node))) is None:
            alternatives = self._alternatives(node)
            by_kind = {kind: [each for each in alternatives if kind in _kinds(each)] for kind in _ALL_KINDS}
            known = self._expected[id(node)] = _Expected(alternatives, by_kind)
        return known

    def _alternatives(self, node: Any) -> list[Json]:
        """A subschema that cannot be resolved, or has too many alternatives, allows anything."""
        found, waiting = [], [node]
        for _ in range(_MAX_ALTERNATIVES):
            if type(each := waiting.pop()) is not dict:
                break
            keyword, branches = self._branches(each)
            if keyword:
                own = {key: value for key, value in each.items() if key != keyword}
                waiting += [branch | own if type(branch) is dict else branch for branch in branches]
            else:
                found.append(each)
            if not waiting:
                return found[::-1]
        return [{}]

    def _branches(self, node: Json) -> tuple[str, list[Any]]:
        """The keyword through which a subschema hands its value on to others, and those others."""
        if "properties" not in node:
            if "$ref" in node:
                return "$ref", [self._follow(node["$ref"])]
            for keyword in ("anyOf", "oneOf", "allOf"):
                branches = node.get(keyword)
                if type(branches) is list and branches and (keyword != "allOf" or len(branches) == 1):
                    return keyword, branches
        return "", []

    def _follow(self, reference: Any) -> Any:
        """Only a pointer within the schema is followed, so nothing is ever fetched."""
        start, *steps = unquote(str(reference)).split("/")
        node: Any = self.root if start == "#" else None
        try:
            for step in steps:
                node = node[int(step) if type(node) is list else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return node


class _Walk:
    """One pass over some arguments, which converts what it can and collects the certain mistakes."""

    def __init__(self, schema: Schema, max_values: int) -> None:
        self.problems: list[str] = []
        self._shapes_shown: set[str] = set()
        self._schema, self._values_left = schema, max_values

    def visit(self, value: Any, node: Any, path: Path) -> Any:
        """The value to send. The given one is never changed."""
        if type(node) is not dict or type(value) is Raw or self._is_done() or len(path) > MAX_DEPTH:
            return value
        self._values_left -= 1
        expected = self._schema.expected(node)
        if value is not None and not expected.by_kind[_kind_of(value)]:
            readings = [each for each in _exact_readings(value) if expected.by_kind[_kind_of(each)]]
            if not readings:
                self._report_kind(value, expected, path)
                return value
            value = readings[0]
        fitting = expected.by_kind[_kind_of(value)]
        self._look_closer(value, expected, fitting, path)
        if len(fitting) == 1 and type(value) is dict:
            return self._object(value, fitting[0], path)
        if len(fitting) == 1 and type(value) is list and "prefixItems" not in fitting[0]:
            items, count = fitting[0].get("items"), self._values_left
            visited = [self.visit(item, items, (*path, at)) for at, item in enumerate(value[:count])]
            return visited + value[count:]
        return value

    def _look_closer(self, value: Any, expected: _Expected, fitting: list[Json], path: Path) -> None:
        """Before a call, anything finer than a value's kind is left to the upstream."""

    def _object(self, value: Json, schema: Json, path: Path) -> Json:
        properties = schema["properties"] if type(schema.get("properties")) is dict else {}
        is_complete = schema.keys().isdisjoint(_COMBINING) and "$ref" not in schema
        meant = self._misspelt(value, schema, properties, path) if is_complete else []
        required = schema["required"] if type(schema.get("required")) is list else []
        self._values_left -= len(required) // 8
        for name in required:
            absent = type(name) is str and name not in value and name not in meant
            if absent and not self._schema.expected(properties.get(name)).may_be_left_out:
                self._report(path, f"{_quoted(name)} is a required property", schema)
        others = schema.get("additionalProperties") if is_complete else None
        return {
            key: self.visit(each, properties.get(key, others), (*path, key)) for key, each in value.items()
        }

    def _misspelt(self, value: Json, schema: Json, properties: Json, path: Path) -> list[str]:
        """The absent properties that unknown keys were meant for. A server would ignore those in silence."""
        meant: list[str] = []
        takes_any_key = schema.get("additionalProperties", False) is not False
        for key in value:
            if key not in properties and not self._is_done():
                self._values_left -= 1 + len(properties)
                absent = [name for name in properties if name not in value]
                if name := near_miss(key, absent, typos=not takes_any_key):
                    meant.append(name)
                    self._report(path, f"{_quoted(key)} is not known; write {_quoted(name)}", None)
        return meant

    def _is_done(self) -> bool:
        return self._values_left <= 0 or len(self.problems) >= _MAX_PROBLEMS

    def _report_kind(self, value: Any, expected: _Expected, path: Path) -> None:
        kinds = [kind for kind in sorted(_ALL_KINDS) if expected.by_kind[kind]]
        wanted = " or ".join(f'"{kind}"' for kind in kinds if kind != "integer" or "number" not in kinds)
        arrived = "null" if value is None else f"the {_kind_of(value)} {_shown(value, 40)}"
        self._report(
            path, f"the value is not of type {wanted}, but {arrived}", _as_one(expected.alternatives)
        )

    def _report(self, path: Path, problem: str, schema: Any) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            field = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in path)
            shape = "" if schema is None else f" Expected {_shape(schema)}."
            if shape in self._shapes_shown:  # Each missing property would repeat its object's whole schema.
                shape = ""
            self._shapes_shown.add(shape)
            self.problems.append(f"{field[1:100] or 'arguments'}: {problem}.{shape}")


class _StrictWalk(_Walk):
    """A pass after a failed call, which also collects what was left to the upstream."""

    def _look_closer(self, value: Any, expected: _Expected, fitting: list[Json], path: Path) -> None:
        if not fitting:
            self._report_kind(value, expected, path)
        elif type(value) is dict and len(fitting) == 1 and (unknown := _unknown_keys(value, fitting[0])):
            self._report(path, f"{_quoted(unknown[0])} is not one of its properties", fitting[0])
        elif all(broken := [self._broken_constraint(value, each) for each in fitting]):
            self._report(path, str(broken[0]), _as_one(fitting))

    def _broken_constraint(self, value: Any, schema: Json) -> str | None:
        constraints = {key: schema[key] for key in schema.keys() & _CONSTRAINTS}
        # The validator would write a number such as 1e-999999 out in full.
        if not constraints or type(value) is Decimal or self._is_done():
            return None
        self._values_left -= 20 + len(encode(constraints)) // 100
        if type(value) in (list, dict):  # Only their size is compared.
            value = [None] * len(value) if type(value) is list else dict.fromkeys(value)
            constraints = {key: each for key, each in constraints.items() if key.startswith(("min", "max"))}
        with suppress(ValueError):  # The constraints are malformed, or a pattern needs backtracking.
            validator = jsonschema_rs.Draft202012Validator(
                constraints, mask="the value", pattern_options=_LINEAR_PATTERNS
            )
            return next((error.message[:200] for error in validator.iter_errors(value)), None)
        return None


_schemas: WeakKeyDictionary[Tool, Schema] = WeakKeyDictionary()


def checked(tool: Tool, arguments: Json) -> Json:
    """The arguments to send. Raises ``Refused`` for a certain mistake."""
    if not tool.checked:
        return arguments
    walk = _Walk(schema := _schema_of(tool), _MAX_VALUES)
    converted: Json = walk.visit(arguments, schema.root, ())
    if walk.problems:
        raise Refused(f"Invalid arguments for [{tool.name}]; it was not run. {' '.join(walk.problems)}")
    return converted


def schema_hint(tool: Tool, arguments: Json) -> str:
    """What the schema has against the arguments of a call that failed. It is empty if they fit."""
    if not tool.checked:
        return ""
    walk = _StrictWalk(schema := _schema_of(tool), _MAX_HINTED_VALUES)
    walk.visit(arguments, schema.root, ())
    return f"The arguments do not fit the tool's schema. {' '.join(walk.problems)}" if walk.problems else ""


def _schema_of(tool: Tool) -> Schema:
    if (schema := _schemas.get(tool)) is None:
        try:
            root = parse(tool.definition["inputSchema"])
        except MalformedJson:  # It holds a number that cannot be represented.
            root = {}
        schema = _schemas[tool] = Schema(root)
    return schema


def _kinds(schema: Json) -> frozenset[str]:
    """The kinds of value that a subschema allows. A ``type`` that JSON Schema does not know allows all."""
    declared = schema.get("type")
    kinds = {str(each) for each in (declared if type(declared) is list else [declared])}
    if not kinds or not kinds <= _ALL_KINDS:
        return _ALL_KINDS
    if "number" in kinds:
        kinds.add("integer")
    return frozenset({*kinds, "null"} if schema.get("nullable") is True else kinds)


def _kind_of(value: Any) -> str:
    if type(value) is float and value.is_integer():
        return "integer"
    if type(value) is Decimal and value == value.to_integral_value():
        return "integer"
    return _KINDS[type(value)]


def _exact_readings(value: Any) -> list[Any]:
    """The values of other kinds that say exactly the same. ``"007"`` and ``1.10`` have none."""
    if type(value) is bool:
        return [encode(value).decode()]
    if type(value) is int:
        return [str(value), *([bool(value)] if value in (0, 1) else [])]
    if type(value) is not str or deeper_than(MAX_DEPTH, value.encode()):
        return []
    try:
        reading = parse(value.lower() if re.fullmatch("True|False", value) else value.lstrip("\ufeff"))
    except MalformedJson:
        return []
    return [] if type(reading) is str else [reading]


def _unknown_keys(value: Json, schema: Json) -> list[str]:
    if schema.get("additionalProperties") is not False or "patternProperties" in schema:
        return []
    return [key for key in value if key not in (schema.get("properties") or {})]


def _as_one(alternatives: list[Json]) -> Json:
    return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}


def _quoted(name: str) -> str:
    return encode(name[:100]).decode()


def _shown(value: Any, room: int) -> str:
    text = encode(value).decode()
    return text if len(text) <= room else f"{text[:room]}..."


def _shape(schema: Any) -> str:
    text = encode(schema).decode()
    if len(text) <= _MAX_SHOWN_BYTES:
        return text
    return clip(encode(_without_prose(schema)).decode(), _MAX_SHOWN_BYTES)


def _without_prose(schema: Any) -> Any:
    if type(schema) is list:
        return [_without_prose(item) for item in schema]
    if type(schema) is not dict:
        return schema
    prose = [key for key in ("description", "title", "$schema") if type(schema.get(key)) is str]
    return {key: _without_prose(each) for key, each in schema.items() if key not in prose}
