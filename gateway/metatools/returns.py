"""A short outline of the data that a tool returns, since a model that writes a script guesses it wrongly."""

from typing import Any

from gateway.catalog.tools import Tool
from gateway.metatools.arguments import Schema
from gateway.metatools.results import is_wrapper
from gateway.protocol.codec import MalformedJson, value_of

_MAX_CHARACTERS = 200
_MAX_KEYS = 12
_NAMES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
}


def returns_of(tool: Tool) -> str | None:
    """Such as ``{rows: [{id, name}], total: int}``, or None if the output schema says nothing."""
    try:
        schema = Schema(root := value_of(tool.definition.get("outputSchema", {})))
    except MalformedJson:
        return None
    properties = root.get("properties")
    if type(properties) is dict and len(properties) == 1:
        ((key, inner),) = properties.items()
        root = inner if is_wrapper(key, _outline(schema, inner, 0) == "str") else root
    outlines = (_outline(schema, root, depth) for depth in (4, 3, 2, 1))
    outline = next((each for each in outlines if len(each) <= _MAX_CHARACTERS), "")
    if outline == "str":
        return "text, parsed if it is JSON"
    return None if outline in ("", "dict") else outline


def _outline(schema: Schema, node: Any, depth: int, is_top: bool = True) -> str:
    """Below the top, a key that holds a single value is shown by its name alone."""
    choices = [each for each in schema.expected(node).alternatives if each.get("type") != "null"]
    if len(choices) != 1:
        return ""
    declared, properties = choices[0].get("type"), choices[0].get("properties")
    kinds = [each for each in (declared if type(declared) is list else [declared]) if each != "null"]
    kind = _NAMES.get(str(kinds[0]), "") if len(kinds) == 1 else ""
    if depth and type(properties) is dict and properties:
        fields = []
        for key, inner in list(properties.items())[:_MAX_KEYS]:
            holds = _outline(schema, inner, depth - 1, is_top=False)
            is_shown = holds and (is_top or holds not in ("str", "int", "float", "bool"))
            fields.append(f"{key}: {holds}" if is_shown else key)
        return f"{{{', '.join(fields + ['...'] * (len(properties) > _MAX_KEYS))}}}"
    if kind == "list" and depth and (items := _outline(schema, choices[0].get("items"), depth - 1, False)):
        return f"[{items}]"
    return kind
