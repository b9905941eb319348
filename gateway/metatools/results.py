"""One call's result, and the one definition of its data, which ``select``, ``$result`` and scripts share.

Servers put their payload in many places: structured content, a wrapper around one value, a text block for
each item of a list, JSON beside a remark, an embedded resource. ``Result.data`` finds it, and says when it
cannot be sure that it has found all of it.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from gateway.protocol.codec import (
    FIELDS,
    Json,
    MalformedJson,
    compact,
    decode,
    decoder,
    encode,
    parse,
    value_of,
)
from gateway.protocol.messages import NOTICE_KEY, RESERVED, is_error, object_in, text_block
from gateway.protocol.mirror import has_mirror, is_text, without_mirror

_MAX_REMARK_LENGTH = 200  # Longer text beside the data may be a payload in its own right.
_MAX_NOTE_CHARACTERS = 1000  # Of the text that stays beside a selection.
_RAW = decoder(Raw)
_PROTOCOL_FIELDS = {"content", "structuredContent", "isError", "_meta", "resultType", "ttlMs", "cacheScope"}


@dataclass(slots=True)
class Data:
    """A result's payload. It stays encoded until a reader needs its value."""

    source: str | bytes  # A string, or the JSON of any other value.
    others: list[Any]  # The blocks that are not part of it.
    certain: bool  # Whether it is the whole payload, with only remarks beside it.

    def value(self) -> Any:
        """Raises ``MalformedJson``."""
        return self.source if isinstance(self.source, str) else parse(self.source)

    def as_json(self) -> bytes | None:
        """Its JSON. A string that holds an object or an array counts as that, and other text has none."""
        return _as_json(self.source) if isinstance(self.source, str) else self.source


@dataclass(slots=True)
class Result:
    """What one call answered, without its mirror. It decides which part is the data, and how it is shown."""

    name: str
    blocks: list[Any]
    structured: bytes | None = None  # Compact JSON.
    is_error: bool = False
    meta: Json = field(default_factory=dict)
    mirror_size: int = 0

    @staticmethod
    def of(name: str, result: Json) -> "Result":
        """Raises ``MalformedJson``."""
        if type(content := value_of(result.get("content")) or []) is not list:
            raise MalformedJson("its content is not a list")
        made = Result(name, content, is_error=is_error(result))
        if "structuredContent" in result and (structured := compact(result["structuredContent"])) != b"null":
            made.structured = structured
            if content and not made.is_error:
                made.blocks = without_mirror(content, structured)
                made.mirror_size = _text_size(content) - _text_size(made.blocks)
        elif not result.keys() <= _PROTOCOL_FIELDS:
            return Result.of(name, _in_standard_form(result, content))
        if "_meta" in result:
            meta = object_in(result, "_meta")
            made.meta = {key: value for key, value in meta.items() if not key.startswith(RESERVED)}
        return made

    @staticmethod
    def error(name: str, message: str) -> "Result":
        return Result(name, [text_block(message)], is_error=True)

    @staticmethod
    def unreadable(name: str, cause: Exception) -> "Result":
        return Result.error(name, f"Tool [{name}] ran, but its answer cannot be read: {cause}.")

    def size(self) -> int:
        """No more than the bytes of its entry, and close to them if it is large."""
        return len(self.structured or b"") + sum(map(_payload_size, self.blocks))

    def data(self) -> Data:
        if self.structured is None:
            return _data_in(self.blocks)
        key, value = self.only_field() or ("", b"")
        source = value if is_wrapper(key, value.startswith(b'"')) else self.structured
        certain = all(map(self._adds_nothing, self.blocks))
        return Data(parse(source) if source.startswith(b'"') else source, self.blocks, certain)

    def only_field(self) -> tuple[str, bytes] | None:
        """The key and the JSON value of a ``structuredContent`` that has exactly one key."""
        if not (self.structured and self.structured.startswith(b"{")):
            return None
        fields = decode(self.structured, FIELDS)
        return next((key, bytes(value)) for key, value in fields.items()) if len(fields) == 1 else None

    def only_string(self) -> str | None:
        """The string of a ``structuredContent`` that has one key, if that is what it holds."""
        _, value = self.only_field() or ("", b"")
        return str(parse(value)) if value.startswith(b'"') else None

    def joined_text(self) -> str:
        return "\n".join(block["text"] for block in self.blocks if _is_own_text(block))

    def all_text(self) -> str:
        """The text blocks with the gateway's notices, which is how an error is read."""
        return "\n".join(block["text"] for block in self.blocks if is_text(block))

    def notes(self) -> list[Any]:
        """What stays beside a selection: the gateway's notices, and short text that is not the data."""
        notes, room, left_out = [], _MAX_NOTE_CHARACTERS, 0
        for block in self.blocks if self.structured else self.data().others:
            if _is_notice(block):
                notes.append(block)
            elif is_text(block) and len(block["text"]) > room:
                left_out += len(block["text"])
            elif is_text(block) and block["text"].strip() and not self._is_repeated_in(block):
                notes.append(block)
                room -= len(block["text"])
        if left_out:
            notes.append(text_block(f"({left_out} characters of text beside the data are not shown.)"))
        return notes

    def choices(self) -> list[str]:
        """The selects that name each part of the result, for when its data is not certain."""
        choices = [] if self.structured is None else ["structuredContent"]
        for index, block in enumerate(self.blocks[:8]):
            if type(block) is dict and not _is_notice(block):
                path, holds = _part_of(block)
                choices.append(f"content[{index}]{path} ({holds})")
        return choices

    def entry(self) -> Json:
        entry: Json = {"name": self.name, "content": self.blocks, "isError": self.is_error}
        if self.structured is not None:
            entry["structuredContent"] = Raw(self.structured)
        if self.meta:
            entry["_meta"] = self.meta
        return entry

    def _adds_nothing(self, block: Any) -> bool:
        if is_media(block):
            return encode(block["data"]) in (self.structured or b"")
        return _is_remark(block) or self._is_repeated_in(block)

    def _is_repeated_in(self, block: Any) -> bool:
        """A mirror with annotations stays in the entry, though it says nothing new."""
        return bool(
            self.structured and is_text(block) and len(block) > 2 and has_mirror([block], self.structured)
        )


def large_result(name: str, fields: Json) -> Result:
    """``Result.of`` for a worker, which owns the fields and so can free the content's bytes early."""
    fields["content"] = value_of(fields.get("content"))
    return Result.of(name, fields)


def is_wrapper(key: str, holds_string: bool) -> bool:
    """Whether a result's only key is one that SDKs add because the protocol wants an object."""
    return key == "result" or (holds_string and key in ("content", "text"))


def is_media(block: Any) -> bool:
    return type(block) is dict and block.get("type") in ("image", "audio") and type(block.get("data")) is str


def parsed(data: Any) -> Any:
    """The object or array that a string holds, if it holds one."""
    if type(data) is str and (text := _json_start(data)):
        with suppress(MalformedJson):
            return parse(text)
    return data


def _json_start(text: str) -> str | None:
    text = text.lstrip("\ufeff \t\r\n")
    return text if text[:1] in ("{", "[") else None


def _as_json(text: str) -> bytes | None:
    """The object or array that a text holds, checked without building its value."""
    try:
        return bytes(decode(start, _RAW)) if (start := _json_start(text)) else None
    except MalformedJson:
        return None


def _in_standard_form(result: Json, content: list[Any]) -> Json:
    """The protocol's first draft answered under ``toolResult``, and some servers answer with bare fields."""
    standard = {key: each for key, each in result.items() if key in _PROTOCOL_FIELDS}
    has_content = not all(map(_is_notice, content))
    if "toolResult" not in result:
        others = {key: each for key, each in result.items() if key not in standard}
        return standard if has_content else {**standard, "structuredContent": Raw(encode(others))}
    value = value_of(result["toolResult"])
    if type(value) is dict and value.keys() <= _PROTOCOL_FIELDS and type(value.get("content")) is list:
        return standard if has_content else {**standard, **value, "content": [*value["content"], *content]}
    return {**standard, "structuredContent": value}


def _data_in(blocks: list[Any]) -> Data:
    """The data of a result that has no structured content."""
    source: str | bytes
    texts = [block for block in blocks if _is_own_text(block)]
    chosen = [block for block in blocks if _resource_text(block) is not None]
    if chosen and all(map(_is_remark, texts)):
        files = [_resource_text(block) for block in chosen]
        source = str(files[0]) if len(files) == 1 else encode(files)
    elif len(texts) > 1 and (items := [(b, item) for b in texts if (item := _as_json(b["text"]))]):
        chosen = [block for block, _ in items]
        source = chosen[0]["text"] if len(items) == 1 else b"[%b]" % b",".join(item for _, item in items)
    else:
        chosen, source = texts, "\n".join(block["text"] for block in texts)
    taken = set(map(id, chosen))
    others = [block for block in blocks if id(block) not in taken]
    several_files = len(chosen) > 1 and not is_text(chosen[0])
    return Data(source, others, bool(chosen) and not several_files and all(map(_is_remark, others)))


def _resource_text(block: Any) -> str | None:
    if type(block) is not dict or block.get("type") != "resource":
        return None
    text = object_in(block, "resource").get("text")
    return text if type(text) is str else None


def _part_of(block: Json) -> tuple[str, str]:
    """The path to a block's payload, and what that is."""
    if is_text(block):
        return ".text", f"{len(block['text'])} characters"
    if is_media(block):
        return ".data", f"{block['type']}, as base64"
    if block.get("type") == "resource":
        return (".resource.blob", "base64") if _resource_text(block) is None else (".resource.text", "a file")
    return (".uri", "a link") if block.get("type") == "resource_link" else ("", "the whole block")


def _is_notice(block: Any) -> bool:
    return type(block) is dict and NOTICE_KEY in object_in(block, "_meta")


def _is_own_text(block: Any) -> bool:
    """Whether it is text that the upstream wrote, as opposed to a notice of the gateway's."""
    return is_text(block) and not _is_notice(block)


def _is_remark(block: Any) -> bool:
    """Whether it is one short line of prose, such as "Downloaded" or "Found 2 results"."""
    if not is_text(block) or _is_notice(block):
        return _is_notice(block)
    text = block["text"].strip()
    return len(text) <= _MAX_REMARK_LENGTH and "\n" not in text and not _as_json(text)


def _payload_size(block: Any) -> int:
    if type(block) is dict:
        holder = block["resource"] if type(block.get("resource")) is dict else block
        for key in ("text", "data", "blob"):
            if type(payload := holder.get(key)) is str:
                return len(payload) + len('{"text":""}')
    return len(encode(block))


def _text_size(blocks: list[Any]) -> int:
    texts = (block["text"] for block in blocks if is_text(block))
    return sum(len(text) if text.isascii() else len(text.encode()) for text in texts)
