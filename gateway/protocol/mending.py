"""Mends what servers commonly get wrong, because a strict client rejects a whole answer over one field.

A value whose meaning is plain is rewritten, an optional field of the wrong type is left out, and a block
that cannot be mended becomes text. Whatever is well formed passes byte for byte.
"""

import re
import string
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.json import Decoder

from gateway.protocol.codec import (
    FIELDS,
    Json,
    MalformedJson,
    decode,
    decode_leniently,
    deeper_than,
    encode,
    value_of,
)
from gateway.protocol.messages import MAX_DEPTH, MESSAGE, Message, text_block


class _Annotations(Struct, rename="camel"):
    """The annotations of a block or a resource."""

    audience: list[Literal["user", "assistant"]] | UnsetType = UNSET
    priority: Annotated[float, Meta(ge=0, le=1)] | UnsetType = UNSET
    last_modified: Annotated[datetime, Meta(tz=True)] | UnsetType = UNSET


class _Icon(Struct, rename="camel"):
    """One of the icons of a tool, prompt or resource."""

    src: str
    mime_type: str | UnsetType = UNSET
    sizes: list[str] | UnsetType = UNSET
    theme: Literal["light", "dark"] | UnsetType = UNSET


class _Execution(Struct, rename="camel"):
    """How a tool may be run."""

    task_support: Literal["required", "optional", "forbidden"] | UnsetType = UNSET


Types = dict[str, Decoder[Any]]

_TEXT, _BOOLEAN, _LIST = Decoder(str), Decoder(bool), Decoder(list[Raw])
_COMMON: Types = {"title": _TEXT, "description": _TEXT, "icons": Decoder(list[_Icon]), "_meta": FIELDS}
_ITEM: Types = {**_COMMON, "mimeType": _TEXT, "size": Decoder(float), "annotations": Decoder(_Annotations)}
_TOOL: Types = {**_COMMON, "execution": Decoder(_Execution)}
_HINTS = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")
_TOOL_ANNOTATIONS: Types = {"title": _TEXT, **dict.fromkeys(_HINTS, _BOOLEAN)}

_DATA_URL = re.compile(r"data:([\w.+/-]*)[^,]{0,200};base64,")
_BASE64_DIGITS = (string.ascii_letters + string.digits + "+/").encode()


def _read(value: Raw | None, kind: Decoder[Any]) -> Any:
    """Return the decoded value, or None if it is absent or of another type."""
    try:
        return None if value is None else decode(value, kind)
    except MalformedJson:
        return None


def _without_mistyped(fields: Json, types: Types) -> Json:
    return {key: raw for key, raw in fields.items() if key not in types or _read(raw, types[key]) is not None}


def _replace(fields: Json, key: str, before: object, after: object) -> None:
    if after != before:
        fields[key] = Raw(encode(after))


def mend_tool(definition: Json) -> Json:
    """Mend a tool whose values are ``Raw``, and whose schemas and annotations are known to be objects."""
    mended = _without_mistyped(definition, _TOOL)
    if hints := _read(mended.get("annotations"), FIELDS):
        _replace(mended, "annotations", hints, _without_mistyped(hints, _TOOL_ANNOTATIONS))
    for key in ("inputSchema", "outputSchema"):
        if schema := _read(mended.get(key), FIELDS):
            _replace(mended, key, schema, _mend_schema(schema))
    return mended


def _mend_schema(schema: Json) -> Json:
    mended = dict(schema)
    if "properties" in schema:
        properties = _read(schema["properties"], FIELDS)  # PHP and Lua write an empty object as [].
        objects = {name: _as_object(each) for name, each in (properties or {}).items()}
        _replace(mended, "properties", properties, objects)
    if "required" in schema:
        required = value_of(schema["required"])
        names = [each for each in (required if type(required) is list else [required]) if type(each) is str]
        _replace(mended, "required", required, names)
    return mended


def _as_object(schema: Raw) -> Raw | Json:
    """JSON Schema allows ``true`` and ``false`` as schemas, but clients do not."""
    first = chr(memoryview(schema)[0])
    return schema if first == "{" else {"not": {}} if first == "f" else {}


def mend_item(fields: Json) -> Json:
    """Mend a listed prompt, resource or template whose values are ``Raw``."""
    mended = _without_mistyped(fields, {**_ITEM, "arguments": _LIST})
    if "arguments" in mended:
        arguments = [_read(each, FIELDS) or {} for each in decode(mended["arguments"], _LIST)]
        named = (each for each in arguments if _read(each.get("name"), _TEXT) is not None)
        typed = [_without_mistyped(each, {**_COMMON, "required": _BOOLEAN}) for each in named]
        _replace(mended, "arguments", arguments, typed)
    return mended


class MendedResult(dict[str, Raw]):
    """A result that was mended when it was read."""


def read_reply(method: str, data: bytes) -> Message:
    """Read and mend an upstream's reply in one step, which suits a worker. Raises ``MalformedJson``."""
    reply = decode_leniently(data, MESSAGE, nan_as_null=True)
    if reply.result is None and deeper_than(MAX_DEPTH, data):
        raise MalformedJson("JSON is nested too deeply")
    if reply.result is not None and method in _PARTS:
        mend_result(method, reply.result)
        reply.result = MendedResult(reply.result)
    return reply


def mend_result(method: str, result: Json) -> None:
    """Mend, in place, a complete result whose values are ``Raw``."""
    if type(result.get("_meta")) is Raw and chr(memoryview(result["_meta"])[0]) != "{":
        del result["_meta"]
    if "isError" in result and _read(result["isError"], _BOOLEAN) is None:
        result["isError"] = Raw(encode(value_of(result["isError"]) not in (None, 0, "", "false")))
    key, mend = _PARTS.get(method, ("", _mend_block))
    if key in result:
        parts = _read(result[key], _LIST)
        lone = [] if parts is not None or result[key] == Raw(b"null") else [result[key]]
        _replace(result, key, parts, [mend(each) for each in parts or lone])


def _mend_block(block: Raw) -> Raw | Json:
    fields = _read(block, FIELDS) or {}
    mended, kind = _without_mistyped(fields, _ITEM), _read(fields.get("type"), _TEXT)
    if kind == "text" or (kind is None and "text" in fields):
        mended |= {"type": Raw(b'"text"'), "text": _as_text(fields.get("text"))}
    elif kind in ("image", "audio"):
        if not _mend_base64(mended, "data"):
            return text_block(f"The server's {kind} was withheld: its data is not base64.")
        mended.setdefault("mimeType", "application/octet-stream")
    elif kind == "resource" and "resource" in fields:
        mended["resource"] = _mend_contents(fields["resource"])
    elif kind == "resource_link" and _read(fields.get("uri"), _TEXT) is not None:
        mended["name"] = _as_text(fields.get("name", fields["uri"]))
    else:
        return {"type": "text", "text": _as_text(block)}
    return block if mended == fields else mended


def _mend_contents(contents: Raw) -> Raw | Json:
    fields = _read(contents, FIELDS)
    if fields is None:
        return {"uri": "", "text": _as_text(contents)}
    mended = _without_mistyped(fields, {**_ITEM, "blob": _TEXT}) | {"uri": _as_text(fields.get("uri"))}
    if "blob" not in mended:
        mended["text"] = _as_text(fields.get("text"))
    elif not _mend_base64(mended, "blob"):
        return {"uri": mended["uri"], "text": "The server's data was withheld: it is not base64."}
    return contents if mended == fields else mended


def _mend_message(message: Raw) -> Raw | Json:
    fields = _read(message, FIELDS) or {}
    mended = {**fields, "content": _mend_block(fields.get("content", message))}
    if _read(fields.get("role"), _TEXT) not in ("user", "assistant"):
        mended["role"] = "user"
    return message if mended == fields else mended


_PARTS = {
    "tools/call": ("content", _mend_block),
    "resources/read": ("contents", _mend_contents),
    "prompts/get": ("messages", _mend_message),
}


def _as_text(value: Raw | None) -> Raw | str:
    if value is None or value == Raw(b"null"):
        return ""
    return value if chr(memoryview(value)[0]) == '"' else bytes(value).decode()


def _mend_base64(fields: Json, key: str) -> bool:
    """Strip a data URL's prefix and undo the URL-safe alphabet. Return whether base64 is left."""
    if (original := _read(fields.get(key), _TEXT)) is None:
        return False
    text = original
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
        if prefix[1]:
            fields.setdefault("mimeType", prefix[1])
    text = text.replace("-", "+").replace("_", "/")
    padded = "".join(text.split()).encode()
    digits = padded.rstrip(b"=")
    if digits.translate(None, _BASE64_DIGITS) or len(digits) % 4 == 1:
        return False
    if len(padded) - len(digits) not in (0, -len(digits) % 4):
        text = digits.decode() + "=" * (-len(digits) % 4)
    _replace(fields, key, original, text)
    return True
