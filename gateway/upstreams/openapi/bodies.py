"""Request bodies: which media types an operation is offered with, and how a value is written in each."""

import base64
import mimetypes
import re
import secrets
from dataclasses import dataclass, field
from typing import Any

from gateway.protocol.codec import Json, encode
from gateway.upstreams.openapi.schemas import FILE
from gateway.upstreams.openapi.styles import (
    BadValue,
    Parameter,
    as_pairs,
    check_size,
    percent_encoded,
    text_of,
)

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
BINARY = "application/octet-stream"

MEDIA_TYPE = re.compile(r"[\w.+*-]+/[\w.+*-]+( *;[ -~]*)?", re.ASCII)
# In a part's name, these are escaped as browsers do it.
_PART_NAME_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "\\\\"})


@dataclass(frozen=True, slots=True)
class Body:
    """One way to send an operation's body."""

    media_type: str
    kind: str  # "json", "yaml", "form", "multipart" or "file".
    styles: dict[str, Parameter] = field(default_factory=dict)  # The fields that name a style.
    part_types: dict[str, str] = field(default_factory=dict)  # The fields that name a media type.
    files: frozenset[str] = frozenset()  # The fields that take files.


def essence(media_type: str) -> str:
    """A media type without its parameters."""
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return essence(media_type).endswith(("/json", "+json"))


def kind_of(media_type: str) -> str:
    if is_json(media_type):
        return "json"
    if essence(media_type).endswith("yaml"):
        return "yaml"
    return {FORM: "form", MULTIPART: "multipart"}.get(essence(media_type), "file")


def preference(media_type: str) -> int:
    """Lower is better. Of the kinds of patch, a merge patch is the one that looks like the resource."""
    order = [JSON, "application/merge-patch+json", "json", "form", "multipart", "*/*", "yaml", "file"]
    return order.index(essence(media_type) if essence(media_type) in order else kind_of(media_type))


def written(body: Body, value: Any) -> tuple[str, bytes]:
    """The Content-Type and the bytes to send."""
    if body.kind == "yaml" and type(value) is str:
        return body.media_type, value.encode()
    if body.kind in ("json", "yaml"):  # JSON is valid YAML.
        return body.media_type, encode(value)
    if body.kind == "file":
        return _file(value, body.media_type)[1:]
    if type(value) is not dict:
        raise BadValue("it is sent as a form, so it must be an object")
    check_size(value)
    fields = {name: each for name, each in value.items() if each is not None}
    return _form(body, fields) if body.kind == "form" else _multipart(body, fields)


def _form(body: Body, fields: Json) -> tuple[str, bytes]:
    pieces = []
    for name, value in fields.items():
        # With no style named, an object is JSON text, and an array repeats the field.
        as_json = type(value) is dict or is_json(body.part_types.get(name, ""))
        parameter = body.styles.get(name) or Parameter(name, "form", "json" if as_json else "form")
        pieces += percent_encoded(parameter, as_pairs(parameter, value))
    return body.media_type, "&".join(pieces).encode()


def _multipart(body: Body, fields: Json) -> tuple[str, bytes]:
    parts: list[bytes] = []
    for name, value in fields.items():
        media_type = body.part_types.get(name, "")
        items = value if type(value) is list else [value]
        if name in body.files:
            for filename, its_type, data in (_file(item, media_type) for item in items):
                parts.append(_part(name, data, its_type, filename or name))
        elif name in body.styles:
            parts += [_part(key, text.encode()) for key, text in as_pairs(body.styles[name], value)]
        elif is_json(media_type):
            parts.append(_part(name, encode(value), media_type))
        else:
            for item in items:
                its_type = JSON if type(item) in (dict, list) else media_type
                parts.append(_part(name, text_of(item).encode(), its_type))
    boundary = secrets.token_hex(16)  # It is random, so that no value can end its own part.
    marker = f"--{boundary}".encode()
    data = b"".join(b"%b\r\n%b\r\n" % (marker, part) for part in parts) + marker + b"--\r\n"
    return f"{MULTIPART}; boundary={boundary}", data


def _part(name: str, data: bytes, media_type: str = "", filename: str = "") -> bytes:
    head = f'Content-Disposition: form-data; name="{name.translate(_PART_NAME_ESCAPES)}"'
    if filename:
        head += f'; filename="{filename.translate(_PART_NAME_ESCAPES)}"'
    if media_type:
        head += f"\r\nContent-Type: {media_type}"
    return f"{head}\r\n\r\n".encode() + data


def _file(value: Any, declared_type: str) -> tuple[str, str, bytes]:
    """The name, media type and content of a value that has the shape of ``FILE``."""
    file = {"text": value} if type(value) is str else value
    if (
        type(file) is not dict
        or file.keys() - FILE["properties"].keys()
        or any(type(each) is not str for each in file.values())
        or ("text" in file) == ("base64" in file)
    ):
        raise BadValue("a file is text, or an object with `text` or `base64`, `filename` and `contentType`")
    filename = file.get("filename", "")
    if not declared_type or "*" in declared_type:
        declared_type = mimetypes.guess_type(filename)[0] or BINARY
    if not MEDIA_TYPE.fullmatch(media_type := file.get("contentType", declared_type)):
        raise BadValue("its `contentType` is not a media type")
    if "text" in file:
        return filename, media_type, file["text"].encode()
    try:
        return filename, media_type, base64.b64decode("".join(file["base64"].split()), validate=True)
    except ValueError:
        raise BadValue("its `base64` is not valid base64") from None
