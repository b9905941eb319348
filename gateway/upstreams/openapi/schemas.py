"""Converts the schemas of every OpenAPI version to JSON Schema 2020-12, for a request's values."""

import hashlib
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from msgspec import Raw

from gateway.protocol.codec import Json, encode
from gateway.upstreams.openapi.document import Document, as_list, as_object

# What a caller gives where the service takes a file.
FILE: Json = {
    "type": ["string", "object"],
    "description": "The file's text, or an object with `text` or `base64`.",
    "properties": {key: {"type": "string"} for key in ("filename", "contentType", "text", "base64")},
    "additionalProperties": False,
}

_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
_NUMBERS = (int, float, Decimal)
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# The keywords that are copied, if their value has one of these types.
_COPIED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("description", "format", "pattern", "contentEncoding", "contentMediaType"), (str,)),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly"), (bool,)),
    **dict.fromkeys(("multipleOf", *_BOUNDS, *_BOUNDS.values()), _NUMBERS),
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(("default", "const"), (str, bool, list, dict, *_NUMBERS)),
    "enum": (list,),
}
_ONE_SCHEMA = {"items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COMPONENT = re.compile(r"#/(?:definitions|components/schemas)/([A-Za-z0-9_.-]+)")
_MAX_EXAMPLE_LENGTH = 80
_LEFT_OUT = Raw(b'{"description":"Not described here, because the schema is too large."}')

# The references that a schema makes, in order. Only the keys matter.
References = dict[str, None]


class Schemas:
    """Converts each named schema of one document once, however many operations use it.

    A reference stays a reference, into the tool's ``$defs``. Cycles therefore need no care, and a tool's
    schema is never larger than the file.
    """

    def __init__(self, document: Document) -> None:
        self._document = document
        self._named: dict[str, tuple[str, Raw, References]] = {}

    def convert(self, node: Any, references: References) -> Json:
        """The converted schema. The references that it makes are added to ``references``."""
        node = as_object(node)
        schema: Json = {}
        for key, value in node.items():
            if key in _COPIED:
                if type(value) in _COPIED[key]:
                    schema[key] = value
            elif key == "type":
                if types := [each for each in as_list(value) or [value] if each in _TYPES]:
                    schema[key] = types if len(types) > 1 else types[0]
            elif key == "$ref":
                self._document.resolve(node)  # It raises for a reference that leads nowhere.
                references[value] = None
                schema[key] = f"#/$defs/{_name_of(value)}"
            elif key in _SCHEMA_MAPS:
                schema[key] = {
                    name: self.convert(each, references) for name, each in as_object(value).items()
                }
            elif key in _ONE_SCHEMA:
                schema[key] = value if type(value) is bool else self.convert(value, references)
            elif key in _SCHEMA_LISTS and as_list(value):
                # The branches of real files overlap, so a strict `oneOf` would refuse valid values.
                keyword = "anyOf" if key == "oneOf" and "anyOf" not in node else key
                schema[keyword] = [self.convert(each, references) for each in value]
            elif key == "required" and (required := self._required(node)):
                schema[key] = required
            elif key == "example" and type(value) is str and len(value) <= _MAX_EXAMPLE_LENGTH:
                schema["examples"] = [value]
        return _with_openapi_keywords(schema, node)

    def _required(self, node: Json) -> list[str]:
        """A read-only property is required only in responses."""
        properties = as_object(node.get("properties"))
        names = dict.fromkeys(name for name in as_list(node["required"]) if type(name) is str)
        return [name for name in names if not self._document.resolve(properties.get(name)).get("readOnly")]

    def definitions(self, references: Iterable[str], room: int) -> dict[str, Raw]:
        """The ``$defs`` that these references need, nearest first. Those past ``room`` accept anything."""
        found: dict[str, Raw] = {}
        queue = list(references)
        for reference in queue:
            name, text, further = self._named.get(reference) or self._convert_named(reference)
            if name in found:
                continue
            if len(text) > room:
                found[name] = _LEFT_OUT
            else:
                found[name] = text
                queue += further
            room -= len(name) + len(found[name])
        return found

    def _convert_named(self, reference: str) -> tuple[str, Raw, References]:
        further: References = {}
        text = Raw(encode(self.convert(self._document.target(reference), further)))
        self._named[reference] = _name_of(reference), text, further
        return self._named[reference]

    def properties(self, node: Any) -> Json:
        """An object's unconverted properties, with those of the schemas that it combines."""
        found: Json = {}
        queue, seen = [node], set()
        for each in queue:
            if type(each) is dict and id(each) not in seen:
                seen.add(id(each))
                found = as_object(each.get("properties")) | found
                queue += [self._document.target(each["$ref"])] if "$ref" in each else []
                queue += [part for key in ("allOf", "anyOf", "oneOf") for part in as_list(each.get(key))]
        return found

    def choices(self, node: Any) -> list[Json]:
        """A schema and its branches, since OpenAPI 3.1 writes an optional value as a choice with null."""
        schema = self._document.resolve(node)
        return [schema, *map(self._document.resolve, as_list(schema.get("anyOf") or schema.get("oneOf")))]

    def is_file(self, node: Any) -> bool:
        return any(map(_is_binary, self.choices(node)))


def _is_binary(schema: Json) -> bool:
    unencoded = "contentMediaType" in schema and "contentEncoding" not in schema
    return unencoded or schema.get("type") == "file" or schema.get("format") == "binary"


def _name_of(reference: str) -> str:
    if match := _COMPONENT.fullmatch(reference):
        return match[1]
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", reference.rpartition("/")[2])
    return f"{readable}-{hashlib.sha256(reference.encode()).hexdigest()[:8]}"


def _with_openapi_keywords(schema: Json, node: Json) -> Json:
    """Say in JSON Schema what OpenAPI's own keywords in ``node`` mean."""
    for exclusive, inclusive in _BOUNDS.items():
        if node.get(exclusive) is True and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if schema.get("format") == "int-or-string":  # Kubernetes calls it a string in its Swagger file.
        schema["type"] = ["integer", "string"]
    if schema.get("type", "array") not in ("array", ["array", "null"]):  # Kubernetes says it of strings too.
        schema.pop("uniqueItems", None)
    if "enum" in schema and schema.get("type") == "string":  # YAML authors leave the quotes off.
        schema["enum"] = [
            each if each is None or type(each) is str else _text(each) for each in schema["enum"]
        ]
    if node.get("nullable") is not True and node.get("x-nullable") is not True:
        return schema
    if not schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")):
        return {"anyOf": [schema, {"type": "null"}]}
    if "type" in schema:
        schema["type"] = list(dict.fromkeys([*(as_list(schema["type"]) or [schema["type"]]), "null"]))
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema


def _text(value: Any) -> str:
    return encode(value).decode()
