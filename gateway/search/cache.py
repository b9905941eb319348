"""The cache of search indexes, which are built in a worker thread and shared by all who can use them.

An endpoint has one index, of the listings that all its callers share. A listing that belongs to one caller or
one route has a small index of its own, which is searched together with the shared one. A policy has no
index: it is a mask over these.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple, get_args
from weakref import WeakKeyDictionary, WeakValueDictionary

from gateway.catalog.catalog import Catalog
from gateway.catalog.listing import Listing
from gateway.catalog.tools import Tool
from gateway.config.endpoint import ToolSearchSettings
from gateway.search.interface import Index, Part, Ranker, Segment, ToolText
from gateway.search.keyword import KeywordRanker
from gateway.search.model import SentenceModel

Ranking = Literal["hybrid", "keyword"]


def ranker(name: Ranking) -> Ranker:
    """The ranker that `tool_search.ranking` names. `hybrid` imports numpy, so first call this in a thread."""
    if name == "keyword":
        return KeywordRanker()
    from gateway.search.hybrid import HybridRanker

    return HybridRanker()


class Found(NamedTuple):
    """The tools that a search found, best first, and whether even the best is a weak match."""

    tools: list[Tool]
    weak: bool


class _SharedIndex:
    """An index, with the listings that it was built from."""

    def __init__(self, listings: Sequence[Listing], index: Index) -> None:
        self.listings, self.index = dict.fromkeys(listings), index


class IndexCache:
    """Builds the segments and indexes of one ranking, and keeps each for as long as it is in use."""

    def __init__(self, ranking: Ranking) -> None:
        self.ranking: Ranking = ranking
        self._segments: WeakKeyDictionary[Listing, Segment] = WeakKeyDictionary()
        self._shared: WeakValueDictionary[tuple[int, ...], _SharedIndex] = WeakValueDictionary()
        self._private: WeakKeyDictionary[Listing, Index] = WeakKeyDictionary()
        self._building = asyncio.Lock()

    async def shared(self, listings: Sequence[Listing]) -> _SharedIndex:
        key = tuple(map(id, listings))  # An index holds its listings, so no id is reused.
        if index := self._shared.get(key):
            return index
        async with self._building:
            if (index := self._shared.get(key)) is None:
                index = _SharedIndex(listings, await asyncio.to_thread(self._build, listings))
                self._shared[key] = index
        return index

    async def private(self, listing: Listing) -> Index:
        if listing not in self._private:
            await asyncio.shield(self._add_private(listing))
        return self._private[listing]

    async def _add_private(self, listing: Listing) -> None:
        async with self._building:
            if listing not in self._private:
                self._private[listing] = await asyncio.to_thread(self._build, [listing])

    def _build(self, listings: Sequence[Listing]) -> Index:
        chosen = ranker(self.ranking)
        for listing in listings:
            if listing not in self._segments:
                texts = [ToolText.of(listing, tool) for tool in listing.searchable]
                self._segments[listing] = chosen.prepare(texts)
        return chosen.combine([self._segments[listing] for listing in listings])


class EndpointSearch:
    """Answers the searches of one endpoint, for every policy. It holds the endpoint's latest shared index."""

    def __init__(self, indexes: IndexCache, model: SentenceModel | None) -> None:
        self._indexes, self.model = indexes, model
        self._latest: _SharedIndex | None = None

    async def prepare(self, shared: Sequence[Listing]) -> None:
        """Do the work for these listings before a search needs it."""
        if any(listing.searchable for listing in shared):
            index = await self._refresh(shared)
            if self.model:
                self.model.add(list(index.listings))

    async def find(
        self, catalog: Catalog, shared: Sequence[Listing], query: str, upstream: str, count: int
    ) -> Found:
        """Search the catalog, or one upstream of it. `shared` holds all the endpoint's shared listings."""
        masks = catalog.masks()
        masks = {each: mask for each, mask in masks.items() if upstream in ("", each.upstream) and 1 in mask}
        if not masks:
            return Found([], weak=True)
        parts, listings, common = [], list[Listing](), masks.keys() & shared
        if common:
            # An index that is out of date only in what this search cannot see is as good as a new one.
            if (index := self._latest) is None or not common <= index.listings.keys():
                index = await self._refresh(shared)
            listings += index.listings
            flags = [masks[each] if each in common else bytes(len(each.searchable)) for each in listings]
            parts.append(Part(index.index, b"".join(flags)))
        private = [each for each in masks if each not in common]
        parts += [Part(await self._indexes.private(each), masks[each]) for each in private]
        similarities = None
        if self.model:
            await self.model.wait(list(masks))
            groups = [each if each in common else len(each.searchable) for each in listings]
            similarities = self.model.similarities(query, [*groups, *private])
        positions, weak = ranker(self._indexes.ranking).rank(query, parts, count, similarities)
        return Found(_tools_at(positions, [*listings, *private]), weak)

    async def _refresh(self, shared: Sequence[Listing]) -> _SharedIndex:
        async def build() -> _SharedIndex:
            self._latest = await self._indexes.shared([each for each in shared if each.searchable])
            return self._latest

        # A thread cannot be cancelled, so a build keeps its lock and its result even if the search is.
        return await asyncio.shield(build())


def _tools_at(positions: list[int], listings: list[Listing]) -> list[Tool]:
    starts = list(accumulate((len(each.searchable) for each in listings), initial=0))
    numbers = [bisect_right(starts, position) - 1 for position in positions]
    return [
        listings[at].searchable[position - starts[at]]
        for position, at in zip(positions, numbers, strict=True)
    ]


class SearchCaches:
    """Owns all that search keeps across reloads: the indexes of each ranking, and the sentence models."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._indexes = {name: IndexCache(name) for name in get_args(Ranking)}
        self._models: dict[str, SentenceModel] = {}
        self._searches: dict[tuple[str, Ranking, str], EndpointSearch] = {}

    def of(self, endpoint: str, settings: ToolSearchSettings) -> EndpointSearch:
        source = settings.model if settings.ranking == "hybrid" else "none"
        if source != "none" and source not in self._models:
            self._models[source] = SentenceModel(source, self._state_dir)
        if (key := (endpoint, settings.ranking, source)) not in self._searches:
            self._searches[key] = EndpointSearch(self._indexes[settings.ranking], self._models.get(source))
        return self._searches[key]

    async def keep_only(self, searches: Collection[EndpointSearch]) -> None:
        self._searches = {key: each for key, each in self._searches.items() if each in searches}
        used = {each.model for each in searches}
        for model in [
            self._models.pop(source) for source, each in list(self._models.items()) if each not in used
        ]:
            await model.close()
