"""MCP Apps: the tools that a client which can show pages sees, beside those that every client sees.

A host shows a page only for a tool that is listed and that it called itself. The page then calls its
server's tools by their original names, and some hosts pass on only names that are listed.
"""

from collections.abc import Callable, Sequence

from gateway.catalog.listing import Listing
from gateway.catalog.names import RESERVED
from gateway.catalog.tools import Tool
from gateway.protocol.codec import Json
from gateway.protocol.messages import object_in


class Apps:
    """Holds the tools of one catalog that have a page, and the names under which pages call tools."""

    def __init__(
        self, tools: Sequence[Tool], listings: Sequence[Listing], may_read_page: Callable[[Tool], bool]
    ) -> None:
        """``tools`` are those that the policy keeps, of the upstreams that have any page."""
        self.with_pages = {
            tool.name: tool for tool in tools if tool.app_uri and tool.for_model and may_read_page(tool)
        }
        self.upstreams = {tool.upstream for tool in self.with_pages.values()}
        claims: dict[str, list[Tool]] = {}
        for tool in tools:
            if tool.for_app and tool.upstream in self.upstreams:
                claims.setdefault(tool.original, []).append(tool)
        # A name that could mean two tools means neither, or one server's page would call another server.
        self.for_pages = {
            name: first
            for name, (first, *others) in claims.items()
            if not others
            and name not in RESERVED
            and all(each is first for listing in listings for each in listing.by_name.get(name, ()))
        }
        self.clashes = sorted(claims.keys() - self.for_pages.keys())

    def get(self, name: str) -> Tool | None:
        return self.with_pages.get(name) or self.for_pages.get(name)


def visible_only_to(audience: str, definition: Json) -> Json:
    """Mark a tool's definition, so that a host offers it only to the ``model`` or only to an ``app``."""
    meta = object_in(definition, "_meta")
    return {**definition, "_meta": {**meta, "ui": {**object_in(meta, "ui"), "visibility": [audience]}}}
