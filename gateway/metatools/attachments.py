"""Images and audio leave the envelope and follow it as native blocks, with a marker in their place."""

from dataclasses import replace
from typing import Any

from gateway.metatools.results import Result
from gateway.protocol.codec import Json, encode, parse

# A shorter string could equal some bytes by chance, and its marker would be no smaller.
_SHORTEST_COPY = 32


def _is_media(block: Any) -> bool:
    return type(block) is dict and block.get("type") in ("image", "audio") and type(block.get("data")) is str


class Attachments:
    def __init__(self, limit: int) -> None:
        self.blocks: list[Json] = []
        self._room = limit

    def lifted(self, shown: Result, whole: Result) -> Result:
        """``shown``, which is ``whole`` or a selection from it, with markers for the media of ``whole``."""
        media = {block["data"]: block for block in whole.blocks if _is_media(block)}
        if not media:
            return shown
        markers: dict[str, Json] = {}

        def marker(data: str) -> Json | None:
            """None for bytes that stay where they are."""
            if data in media and data not in markers and len(data) <= self._room:
                self._room -= len(data)
                self.blocks.append(block := media[data])
                kind = {"type": block["type"], "mimeType": block.get("mimeType")}
                markers[data] = {**kind, "attachment": len(self.blocks)}
            return markers.get(data)

        def marked(value: Any) -> Any:
            if type(value) is list:
                return [marked(item) for item in value]
            if type(value) is str and len(value) >= _SHORTEST_COPY:
                return marker(value) or value
            if _is_media(value) and (found := marker(value["data"])):
                return {key: each for key, each in (found | value).items() if key != "data"}
            return {key: marked(each) for key, each in value.items()} if type(value) is dict else value

        blocks = [(_is_media(block) and marker(block["data"])) or block for block in shown.blocks]
        structured = shown.structured and encode(marked(parse(shown.structured)))
        return replace(shown, blocks=blocks, structured=structured)
