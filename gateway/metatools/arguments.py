"""Checking a call's arguments against its tool's input schema, with an error that teaches the fix.

A schema that cannot be compiled, or a check that could cost too much, is left to the upstream.
"""

import copy
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import jsonschema_rs
from jsonschema_rs import ValidationError, ValidationErrorKind

from gateway.catalog.tools import Tool
from gateway.metatools.schema_cost import MAX_DEPTH, SchemaCost, at
from gateway.metatools.select import parsed
from gateway.protocol import messages
from gateway.protocol.codec import Json, clip, deeper_than, encode, parse
from gateway.protocol.errors import Refused

MAX_SCHEMA_BYTES = 2**19
MAX_STEPS = 5_000_000
_MAX_STEPS_WITH_ERRORS = 50_000  # An error costs a few hundred times as much as a step.
_MAX_UNEVALUATED_WIDTH = 1000
_MAX_ERRORS, _SHOWN_ERRORS = 200, 3
_SHOWN_SCHEMA_BYTES = 600
_ABOUT_TYPE = {"type", "anyOf", "oneOf"}
_LINEAR = jsonschema_rs.RegexOptions()
_BACKTRACKING = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000)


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
