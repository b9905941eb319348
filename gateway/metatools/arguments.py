"""Checking a call's arguments against its tool's input schema, with an error that teaches the fix.

A schema that cannot be compiled, or could be ruinous to apply, is left to its upstream to enforce.
"""

import copy
import math
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import jsonschema_rs
from jsonschema_rs import ValidationError

from gateway.catalog.tools import Tool
from gateway.metatools.select import parsed
from gateway.protocol.codec import Json, clip, deeper_than, encode, parse
from gateway.protocol.errors import Refused
from gateway.protocol.messages import MAX_DEPTH

MAX_EXPANDED_NODES = 200_000
_MAX_ERRORS, _SHOWN_ERRORS = 200, 3
_SHOWN_SCHEMA_BYTES = 600
_ABOUT_TYPE = {"type", "anyOf", "oneOf"}
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)


@dataclass(frozen=True, slots=True)
class _Checker:
    validator: jsonschema_rs.Validator
    # Each level of a value can multiply the work by the number of ways that the schema recurses.
    max_depth: int


_checkers: WeakKeyDictionary[Tool, _Checker | None] = WeakKeyDictionary()


def checked(tool: Tool, arguments: Json) -> Json:
    """The arguments to send. Raises ``Refused`` if the schema forbids them."""
    try:
        checker = _checkers[tool]
    except KeyError:
        checker = _checkers[tool] = _compile(tool) if tool.checked else None
    if checker is None or (checker.max_depth and deeper_than(checker.max_depth, encode(arguments))):
        return arguments
    try:
        if checker.validator.is_valid(arguments):
            return arguments
        arguments = _with_json_text_decoded(arguments, _errors(checker, arguments))
        if checker.max_depth and deeper_than(checker.max_depth, encode(arguments)):
            return arguments
        errors = _errors(checker, arguments)
    except ValueError:  # A value that the validator cannot take, such as a very deep one.
        return arguments
    if errors:
        schema = parse(tool.definition["inputSchema"])
        problems = " ".join(_explain(error, schema) for error in errors[:_SHOWN_ERRORS])
        raise Refused(f"Invalid arguments for [{tool.name}]; it was not run. {problems}")
    return arguments


def _compile(tool: Tool) -> _Checker | None:
    try:
        schema = parse(tool.definition["inputSchema"])
        nodes, recursions = _expanded(schema, schema, {})
        if nodes > MAX_EXPANDED_NODES:
            return None
        validator = jsonschema_rs.validator_for(
            schema, offline=True, validate_formats=False, mask="the value", pattern_options=_PATTERNS
        )
    except (ValueError, LookupError, TypeError, RecursionError, jsonschema_rs.ReferencingError):
        return None
    depth = math.log(MAX_EXPANDED_NODES / nodes, recursions) if recursions > 1 else 0
    return _Checker(validator, max(int(depth), 1) if recursions > 1 else 0)


def _expanded(node: Any, root: Json, known: dict[str, tuple[int, int]]) -> tuple[int, int]:
    """How many nodes it would have with each ``$ref`` written out, and how many of them recurse."""
    if type(node) is list:
        sizes = [_expanded(item, root, known) for item in node]
    elif type(node) is dict:
        sizes = [
            _expanded(each, root, known) for key, each in node.items() if key not in ("$defs", "definitions")
        ]
        for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
            if type(reference := node.get(keyword)) is str:
                if reference not in known:
                    known[reference] = (1, 1)
                    known[reference] = _expanded(_follow(reference, root), root, known)
                sizes.append(known[reference])
    else:
        return 0, 0
    return 1 + sum(size for size, _ in sizes), sum(recursions for _, recursions in sizes)


def _follow(reference: str, root: Json) -> Any:
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise LookupError(reference)
    return _at(root, [step.replace("~1", "/").replace("~0", "~") for step in steps])


def _at(node: Any, path: list[Any]) -> Any:
    for step in path:
        node = node[int(step) if type(node) is list else str(step)]
    return node


def _errors(checker: _Checker, arguments: Json) -> list[ValidationError]:
    errors = islice(checker.validator.iter_errors(arguments), _MAX_ERRORS)
    return [
        error
        for error in errors
        if not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded)
    ]


def _with_json_text_decoded(arguments: Json, errors: list[ValidationError]) -> Json:
    """Only a string that the schema refuses for its type is decoded, so text meant as text never is."""
    mended = arguments
    for error in errors:
        if error.instance_path and error.schema_path and error.schema_path[-1] in _ABOUT_TYPE:
            *path, last = error.instance_path
            text = _at(mended, error.instance_path)
            if (
                type(text) is str
                and not deeper_than(MAX_DEPTH, text.encode())
                and (value := parsed(text)) is not text
            ):
                mended = copy.deepcopy(arguments) if mended is arguments else mended
                parent = _at(mended, path)
                parent[last if type(parent) is list else str(last)] = value
    return mended


def _explain(error: ValidationError, schema: Json) -> str:
    field = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in error.instance_path)
    try:
        expected = _at(schema, error.schema_path[:-1])
    except (LookupError, TypeError, ValueError):
        expected = schema
    shape = encode(expected).decode()
    if len(shape) > _SHOWN_SCHEMA_BYTES:
        shape = clip(encode(_skeleton(expected)).decode(), _SHOWN_SCHEMA_BYTES)
    return f"{field[1:100] or 'arguments'}: {error.message[:200]}. Expected {shape}."


def _skeleton(schema: Any) -> Any:
    """A schema without its prose."""
    if type(schema) is list:
        return [_skeleton(item) for item in schema]
    if type(schema) is not dict:
        return schema
    prose = [key for key in ("description", "title", "$schema") if type(schema.get(key)) is str]
    return {key: _skeleton(each) for key, each in schema.items() if key not in prose}
