"""Images and audio leave the envelope and follow it as native blocks, with a marker in their place."""

from typing import Any

from gateway.metatools.results import Result
from gateway.protocol.codec import Json, encode, parse

# A shorter string could equal some bytes by chance, and its marker would be no smaller.
_SHORTEST_COPY = 32


def is_media(block: Any) -> bool:
    return type(block) is dict and block.get("type") in ("image", "audio") and type(block.get("data")) is str


class Attachments:
    def __init__(self, limit: int) -> None:
        self.blocks: list[Json] = []
        self._room = limit

    def lift(self, result: Result, media: list[Json]) -> None:
        """Take those of ``media`` that ``result`` shows. One past the limit stays where it is."""
        markers: dict[str, Json] = {}
        for block in media:
            data = block["data"]
            shown = any(block is each for each in result.blocks) or data.encode() in (
                result.structured or b""
            )
            if shown and data not in markers and len(data) <= self._room:
                self._room -= len(data)
                self.blocks.append(block)
                markers[data] = {
                    "type": block["type"],
                    "mimeType": block.get("mimeType"),
                    "attachment": len(self.blocks),
                }
        result.blocks = [
            markers.get(each["data"], each) if is_media(each) else each for each in result.blocks
        ]
        if markers and result.structured:
            result.structured = encode(_with_markers(parse(result.structured), markers))


def _with_markers(value: Any, markers: dict[str, Json]) -> Any:
    if type(value) is list:
        return [_with_markers(item, markers) for item in value]
    if type(value) is not dict:
        return markers.get(value, value) if type(value) is str and len(value) >= _SHORTEST_COPY else value
    if is_media(value) and value["data"] in markers:
        return {key: each for key, each in (markers[value["data"]] | value).items() if key != "data"}
    return {key: _with_markers(each, markers) for key, each in value.items()}
