"""What it may cost to check a value against a JSON schema.

The validator holds the event loop and cannot be interrupted, so the cost has to be known beforehand.
"""

import math
import re
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from gateway.protocol.codec import Json, encode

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


class SchemaCost:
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
