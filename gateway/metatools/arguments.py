"""Checks a call's arguments against its tool's input schema, with an error that shows the fix."""

import copy
import math
import re
from decimal import Decimal
from itertools import islice
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import jsonschema_rs
from jsonschema_rs import ValidationError, ValidationErrorKind

from gateway.catalog.tools import Tool
from gateway.metatools.select import parsed
from gateway.protocol import messages
from gateway.protocol.codec import Json, clip, deeper_than, encode, parse
from gateway.protocol.errors import Refused

MAX_DEPTH = 64
MAX_QUADRATIC_BYTES = 4096

_CHARACTERS_A_STEP = 64
# Keywords, look-arounds and back-references whose time can grow with the square of the value.
_QUADRATIC = re.compile(rb'"uniqueItems"\s*:\s*true|"multipleOf"|\(\?<?[=!]|\\\\[1-9k]')
_ON_THE_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
_ON_ONE_MEMBER = ("properties", "additionalProperties", "items", "prefixItems", "additionalItems")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_ON_ANY_MEMBER = ("patternProperties", "propertyNames", "contains", *_UNEVALUATED)
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")

MAX_SCHEMA_BYTES = 2**19
MAX_STEPS = 5_000_000
_MAX_STEPS_WITH_ERRORS = 50_000  # An error costs a few hundred times as much as a step.
_MAX_UNEVALUATED_WIDTH = 1000
_MAX_ERRORS, _SHOWN_ERRORS = 200, 3
_SHOWN_SCHEMA_BYTES = 600
_ABOUT_TYPE = {"type", "anyOf", "oneOf"}
_LINEAR = jsonschema_rs.RegexOptions()
_BACKTRACKING = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000)


class SchemaCost:
    """Bounds the cost of a check beforehand, because the validator holds the event loop."""

    def __init__(self, schema: Json, text: bytes) -> None:
        self._schema = schema
        self._widths: dict[int, float] = {}
        self.quadratic = bool(_QUADRATIC.search(text))

    def steps(self, arguments: Json) -> float:
        """At most about this many steps, each of which may give an error."""
        if self.quadratic and len(encode(arguments)) > MAX_QUADRATIC_BYTES:
            return math.inf
        size, depth = _measure(arguments)
        return size * self.width(depth) if depth <= MAX_DEPTH else math.inf

    def width(self, depth: int) -> float:
        """The most rules that can apply to one value, down to ``depth`` levels inside the arguments."""
        if depth not in self._widths:
            try:
                self._widths[depth] = self._width(self._schema, depth, {})
            except (LookupError, TypeError, ValueError, RecursionError):  # A `$ref` to nowhere, or to itself.
                self._widths[depth] = math.inf
        return self._widths[depth]

    def _width(self, node: Any, depth: int, known: dict[tuple[int, int], float]) -> float:
        if type(node) is not dict or depth < 0:
            return 0
        if (id(node), depth) in known:
            return known[id(node), depth]
        if "$dynamicRef" in node or "$recursiveRef" in node:
            return math.inf
        width = 1.0 + len(node.get("required", ())) + len(node.get("enum", ()))
        same_value = _subschemas(node, _ON_THE_VALUE)
        if "$ref" in node:
            same_value.append(_follow(node["$ref"], self._schema))
        width += sum(self._width(each, depth, known) for each in same_value)
        width += sum(self._width(each, depth - 1, known) for each in _subschemas(node, _ON_ANY_MEMBER))
        members = _subschemas(node, _ON_ONE_MEMBER)
        width += max((self._width(each, depth - 1, known) for each in members), default=0)
        if not node.keys().isdisjoint(_UNEVALUATED):  # It goes through its neighbours again.
            width *= 2
        known[id(node), depth] = width
        return width


def _subschemas(node: Json, keywords: tuple[str, ...]) -> list[Any]:
    found: list[Any] = []
    for keyword in node.keys() & keywords:
        held = node[keyword]
        if type(held) is dict:
            found += held.values() if keyword in _BY_NAME else [held]
        elif type(held) is list:
            found += held
    return found


def _follow(reference: str, root: Json) -> Any:
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise LookupError(reference)
    return at(root, [step.replace("~1", "/").replace("~0", "~") for step in steps])


def at(node: Any, path: list[Any]) -> Any:
    for step in path:
        node = node[int(step) if type(node) is list else str(step)]
    return node


def _measure(arguments: Json) -> tuple[int, int]:
    """The number of values, in which a long text counts as many, and how deep they lie."""
    level: list[Any] = [arguments]
    size, depth = 0, -1
    while level:
        size, depth, below = size + len(level), depth + 1, []
        for value in level:
            if type(value) is str:
                size += len(value) // _CHARACTERS_A_STEP
            elif type(value) is Decimal:  # The validator writes out 1e-999999 in full.
                size += 10 * (len(str(value)) + abs(value.adjusted()))
            elif type(value) is list:
                below += value
            elif type(value) is dict:
                size += sum(map(len, value)) // _CHARACTERS_A_STEP
                below += value.values()
        level = below
    return size, depth


class _Checker:
    def __init__(self, text: bytes) -> None:
        self.schema = parse(text)
        self._cost = SchemaCost(self.schema, text)
        self._has_choices = b'"anyOf"' in text or b'"oneOf"' in text
        if len(text) > MAX_SCHEMA_BYTES or (
            b'"unevaluated' in text and self._cost.width(MAX_DEPTH) > _MAX_UNEVALUATED_WIDTH
        ):
            raise ValueError("even compiling it could take too long")
        self._validator = jsonschema_rs.validator_for(
            self.schema,
            offline=True,
            validate_formats=False,
            mask="the value",
            pattern_options=_BACKTRACKING if self._cost.quadratic else _LINEAR,
        )

    def errors(self, arguments: Json) -> list[ValidationError] | None:
        """None if the arguments may be sent. Empty if they may not, but finding why would cost too much."""
        steps = self._cost.steps(arguments)
        if steps > MAX_STEPS or self._validator.is_valid(arguments):
            return None
        if steps <= _MAX_STEPS_WITH_ERRORS:
            errors = islice(self._validator.iter_errors(arguments), _MAX_ERRORS)
            return [cause for error in errors if not _undecided(error) for cause in _causes(error)] or None
        try:
            if not self._has_choices:  # The error of a choice holds every error of every branch.
                self._validator.validate(arguments)
        except ValidationError as first:
            return [first]
        return []


_checkers: WeakKeyDictionary[Tool, _Checker | None] = WeakKeyDictionary()


def checked(tool: Tool, arguments: Json) -> Json:
    """The arguments to send. Raises ``Refused`` if the schema forbids them."""
    try:
        checker = _checkers[tool]
    except KeyError:
        checker = _checkers[tool] = _compile(tool) if tool.checked else None
    if checker is None:
        return arguments
    errors = checker.errors(arguments)
    if errors and (decoded := _with_json_text_decoded(arguments, errors)) is not arguments:
        arguments, errors = decoded, checker.errors(decoded)
    if errors is None:
        return arguments
    problems = " ".join(_explain(error, checker.schema) for error in errors[:_SHOWN_ERRORS])
    problems = problems or f"Expected {_shape(checker.schema)}."
    raise Refused(f"Invalid arguments for [{tool.name}]; it was not run. {problems}")


def _compile(tool: Tool) -> _Checker | None:
    try:
        return _Checker(bytes(tool.definition["inputSchema"]))
    except (ValueError, jsonschema_rs.ReferencingError):
        return None


def _branches(error: ValidationError) -> list[list[ValidationError]]:
    """Why each branch of a choice failed."""
    kind = error.kind
    return (
        kind.context
        if isinstance(kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid)
        else []
    )


def _undecided(error: ValidationError) -> bool:
    """A pattern gave up, so the value may be right after all."""
    gave_up = isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded)
    return gave_up or any(_undecided(each) for branch in _branches(error) for each in branch)


def _causes(error: ValidationError) -> list[ValidationError]:
    """For an optional object or array, what is wrong inside it says more than "no branch fits"."""
    path = error.instance_path
    meant = [
        branch
        for branch in _branches(error)
        if all(each.instance_path != path or each.schema_path[-1:] != ["type"] for each in branch)
    ]
    if len(meant) != 1 or type(error.instance) is str:
        return [error]
    return [cause for each in meant[0] for cause in _causes(each)]


def _with_json_text_decoded(arguments: Json, errors: list[ValidationError]) -> Json:
    """Only a string that the schema refuses for its type is decoded, so text meant as text never is."""
    mended = arguments
    for error in errors:
        if not (error.instance_path and error.schema_path and error.schema_path[-1] in _ABOUT_TYPE):
            continue
        text = at(mended, error.instance_path)
        if type(text) is not str or deeper_than(messages.MAX_DEPTH, text.encode()):
            continue
        if (value := parsed(text)) is not text:
            mended = copy.deepcopy(arguments) if mended is arguments else mended
            *path, last = error.instance_path
            parent = at(mended, path)
            parent[last if type(parent) is list else str(last)] = value
    return mended


def _explain(error: ValidationError, schema: Json) -> str:
    field = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in error.instance_path)
    try:
        expected = at(schema, error.schema_path[:-1])
    except (LookupError, TypeError, ValueError):  # The path starts at a subschema with an `$id`.
        expected = schema
    return f"{field[1:100] or 'arguments'}: {error.message[:200]}. Expected {_shape(expected)}."


def _shape(schema: Any) -> str:
    text = encode(schema).decode()
    if len(text) <= _SHOWN_SCHEMA_BYTES:
        return text
    return clip(encode(_without_prose(schema)).decode(), _SHOWN_SCHEMA_BYTES)


def _without_prose(schema: Any) -> Any:
    if type(schema) is list:
        return [_without_prose(item) for item in schema]
    if type(schema) is not dict:
        return schema
    prose = [key for key in ("description", "title", "$schema") if type(schema.get(key)) is str]
    return {key: _without_prose(each) for key, each in schema.items() if key not in prose}
