"""``search_tools``: as many of the best tools as the limits allow, each with its whole schema."""

from typing import Any, Protocol

from msgspec import Raw

from gateway.catalog.tools import Tool
from gateway.metatools.definitions import InvalidInput, Search
from gateway.metatools.envelope import answer, failure, invalid, over_limit
from gateway.protocol.codec import Json, compact, encode

_FIELDS = {
    "brief": ("annotations",),
    "full": ("inputSchema", "annotations"),
    "all": ("inputSchema", "outputSchema", "annotations"),
}


class Searchable(Protocol):
    async def find(self, query: str, server: str, count: int) -> list[Tool]:
        """Raises ``InvalidInput`` for a server that is not there."""

    def unavailable(self) -> dict[str, str]: ...


async def search_tools(arguments: Any, catalog: Searchable, limit: int) -> Json:
    try:
        search = Search.read(arguments)
        found = await catalog.find(search.query, search.server, search.offset + search.limit + 1)
    except InvalidInput as error:
        return invalid(error, limit)
    found = found[search.offset :]
    shown: list[Raw] = []
    body: Json = {"ok": True, "tools": shown, "hasMore": False}
    if down := list(catalog.unavailable()):
        while len(encode(down)) > limit // 2:
            down.pop()
        body["unavailable"] = down
    room = limit - len(encode(body)) + 1
    for tool in found[: search.limit]:
        text = describe(tool, search.detail)
        more_follow = len(shown) + 1 < len(found)  # "true" is a byte shorter than "false".
        if (room := room - len(text) - 1) + more_follow < 0:
            break
        shown.append(Raw(text))
    if found and not shown:
        advice = ' Try detail "brief".' if search.detail != "brief" else " Use offset to pass it."
        return failure(
            "OutputLimitExceeded", f"{over_limit(limit)} Tool [{found[0].name}] does not fit.{advice}", limit
        )
    body["hasMore"] = len(shown) < len(found)
    return answer(encode(body), True)


def describe(tool: Tool, detail: str) -> bytes:
    entry: Json = {"name": tool.name, "description": tool.text("description") or tool.text("title")}
    for field in _FIELDS[detail]:
        if field in tool.definition and (text := compact(tool.definition[field])) != b"{}":
            entry[field] = Raw(text)
    return encode(entry)
