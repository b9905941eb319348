"""One call's result, without its mirror: its data, and its entry in the envelope."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from gateway.protocol.codec import FIELDS, Json, MalformedJson, compact, decode, parse, value_of
from gateway.protocol.messages import NOTICE_KEY, RESERVED, is_error, object_in
from gateway.protocol.mirror import is_text, without_mirror


@dataclass(slots=True)
class Result:
    """What one call answered. It decides which part is the data, and how the model is shown it."""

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
            if made.blocks and not made.is_error:
                blocks, made.blocks = made.blocks, without_mirror(made.blocks, structured)
                made.mirror_size = _text_size(blocks) - _text_size(made.blocks)
        if "_meta" in result:
            meta = object_in(result, "_meta")
            made.meta = {key: value for key, value in meta.items() if not key.startswith(RESERVED)}
        return made

    def text(self) -> str | None:
        """The data, if it is a string; otherwise the data is ``structured``."""
        if self.structured is None:
            return "\n".join(block["text"] for block in self.blocks if _is_data(block))
        value: bytes | Raw = self.structured
        if self.structured.startswith(b"{") and len(fields := decode(self.structured, FIELDS)) == 1:
            (value,) = fields.values()
        return parse(value) if memoryview(value)[0] == ord('"') else None

    def data(self) -> Any:
        text = self.text()
        return parse(self.structured or b"") if text is None else text

    def other_blocks(self) -> list[Any]:
        """Those that are not part of the data."""
        return self.blocks if self.structured else [block for block in self.blocks if not _is_data(block)]

    def notices(self) -> list[Any]:
        return [block for block in self.blocks if _is_notice(block)]

    def entry(self) -> Json:
        entry: Json = {"name": self.name, "content": self.blocks, "isError": self.is_error}
        if self.structured is not None:
            entry["structuredContent"] = Raw(self.structured)
        if self.meta:
            entry["_meta"] = self.meta
        return entry


def _is_notice(block: Any) -> bool:
    return type(block) is dict and NOTICE_KEY in object_in(block, "_meta")


def _is_data(block: Any) -> bool:
    return is_text(block) and not _is_notice(block)


def _text_size(blocks: list[Any]) -> int:
    texts = (block["text"] for block in blocks if _is_data(block))
    return sum(len(text) if text.isascii() else len(text.encode()) for text in texts)
