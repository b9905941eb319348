"""The cache of search indexes, which are built in a worker thread and shared by all who can use them."""

import asyncio
import os
from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

from gateway.catalog.catalog import Catalog
from gateway.catalog.listing import Listing
from gateway.catalog.tools import Tool
from gateway.protocol.codec import compact
from gateway.search.interface import Index, Mask, Ranker, Segment, ToolText
from gateway.search.keyword import KeywordRanker

Ranking = Literal["hybrid", "keyword"]


def ranker(name: Ranking) -> Ranker:
    """The ranker that `tool_search.ranking` names. `hybrid` imports numpy, so call this in a thread."""
    if name == "keyword":
        return KeywordRanker()
    # Our products are too small to share out, and OpenBLAS's threads spin after each one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from gateway.search.hybrid import HybridRanker

    return HybridRanker()


class SharedIndex:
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
            masks[upstream] = self._index.mask(
                [shown.get(tool.name) is tool and upstream in ("", tool.upstream) for tool in self._tools]
            )
        return [self._tools[position] for position in self._index.rank(query, masks[upstream], count)]


class IndexCache:
    """Keeps a segment for each listing and an index for each catalog, for as long as those are in use."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking: Ranking = ranking
        self._segments: WeakKeyDictionary[Listing, Segment] = WeakKeyDictionary()
        self._by_listings: WeakValueDictionary[tuple[int, ...], SharedIndex] = WeakValueDictionary()
        self._by_catalog: WeakKeyDictionary[Catalog, SharedIndex] = WeakKeyDictionary()
        self._building = asyncio.Lock()

    async def index_of(self, catalog: Catalog) -> SharedIndex:
        if catalog not in self._by_catalog:
            # A thread cannot be cancelled, so the build keeps the lock and its result if the search is.
            await asyncio.shield(self._add(catalog))
        return self._by_catalog[catalog]

    async def _add(self, catalog: Catalog) -> None:
        async with self._building:
            key = tuple(map(id, catalog.listings))  # An index holds its listings, so no id is reused.
            index = self._by_listings.get(key) or await asyncio.to_thread(self._build, catalog.listings)
            self._by_catalog[catalog] = self._by_listings[key] = index

    def _build(self, listings: Sequence[Listing]) -> SharedIndex:
        chosen = ranker(self._ranking)
        for listing in listings:
            if listing not in self._segments:
                texts = [_text_of(listing, tool) for tool in listing.tools if tool.searchable]
                self._segments[listing] = chosen.prepare(texts)
        return SharedIndex(listings, chosen.combine([self._segments[listing] for listing in listings]))


def _text_of(listing: Listing, tool: Tool) -> ToolText:
    texts = listing.upstream, listing.description, tool.text("title"), tool.text("description")
    return ToolText(tool.name, tool.short_name, *texts, compact(tool.definition["inputSchema"]))
