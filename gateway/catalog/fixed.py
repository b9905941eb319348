"""Divides a tool's input schema between the model's arguments and those that the config fixes."""

from collections.abc import Collection

from gateway.protocol.codec import Json
from gateway.protocol.messages import list_in, object_in

_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")


def divide_schema(schema: Json, fixed: Collection[str]) -> tuple[Json, Json]:
    """Return the schema to publish, and a schema of the fixed arguments alone.

    Raises ``ValueError`` for a name that the tool does not take. It is most likely misspelt, and the model
    would then be free to set the real argument.
    """
    properties = object_in(schema, "properties")
    free_form = schema.get("additionalProperties", not properties) and schema.keys().isdisjoint(_COMBINING)
    if not free_form and (unknown := [name for name in fixed if name not in properties]):
        raise ValueError(f"`arguments` fixes `{unknown[0]}`, but it takes only: {', '.join(properties)}")
    published = {
        **schema,
        "properties": {name: each for name, each in properties.items() if name not in fixed},
    }
    if "required" in schema:
        published["required"] = [name for name in list_in(schema, "required") if name not in list(fixed)]
    definitions: Json = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    own = {name: properties[name] for name in fixed if name in properties}
    return published, {"type": "object", "properties": own, **definitions}
