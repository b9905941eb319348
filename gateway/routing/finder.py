"""Search indexes: built away from the event loop, one segment a listing, and shared by all who can."""

import asyncio
from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

from gateway.catalog.catalog import Catalog
from gateway.catalog.listing import Listing
from gateway.catalog.tools import Tool
from gateway.protocol.codec import compact
from gateway.search import Document, Index, Mask, Segment, ranker


class Shelf:
    """The index of some listings. Catalogs that show different parts of them differ only by a mask."""

    def __init__(self, listings: Sequence[Listing], index: Index) -> None:
        self.listings = listings
        self._tools = [tool for listing in listings for tool in listing.tools if tool.searchable]
        self._index = index
        self._masks: WeakKeyDictionary[Catalog, dict[str, Mask]] = WeakKeyDictionary()

    def rank(self, catalog: Catalog, query: str, upstream: str, count: int) -> list[Tool]:
        masks = self._masks.setdefault(catalog, {})
        if upstream not in masks:
            shown = catalog.tools
            visible = [
                shown.get(tool.name) is tool and upstream in ("", tool.upstream) for tool in self._tools
            ]
            masks[upstream] = self._index.mask(visible)
        return [self._tools[position] for position in self._index.rank(query, masks[upstream], count)]


class Finder:
    def __init__(self, ranking: Literal["hybrid", "keyword"]) -> None:
        self._ranker = ranker(ranking)
        self._segments: WeakKeyDictionary[Listing, Segment] = WeakKeyDictionary()
        self._shelves: WeakValueDictionary[tuple[int, ...], Shelf] = WeakValueDictionary()
        self._in_use: WeakKeyDictionary[Catalog, Shelf] = WeakKeyDictionary()
        self._building = asyncio.Lock()

    async def shelf(self, catalog: Catalog) -> Shelf:
        if catalog not in self._in_use:
            async with self._building:
                key = tuple(map(id, catalog.listings))  # A shelf holds its listings, so no id is reused.
                shelf = self._shelves.get(key) or await asyncio.to_thread(self._build, catalog.listings)
                self._in_use[catalog] = self._shelves[key] = shelf
        return self._in_use[catalog]

    def _build(self, listings: Sequence[Listing]) -> Shelf:
        for listing in listings:
            if listing not in self._segments:
                documents = [_document(listing, tool) for tool in listing.tools if tool.searchable]
                self._segments[listing] = self._ranker.prepare(documents)
        return Shelf(listings, self._ranker.combine([self._segments[listing] for listing in listings]))


def _document(listing: Listing, tool: Tool) -> Document:
    return Document(
        name=tool.name,
        short_name=tool.short_name,
        server=listing.upstream,
        server_description=listing.description,
        title=tool.text("title"),
        description=tool.text("description"),
        schema=compact(tool.definition["inputSchema"]),
    )
