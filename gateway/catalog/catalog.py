"""Several listings merged into what one endpoint shows under one policy."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import structlog

from gateway.catalog.listing import Item, Listing
from gateway.catalog.names import RESERVED
from gateway.catalog.resources import Permits, Resources
from gateway.catalog.tools import Tool

T = TypeVar("T")
log = structlog.get_logger()

_MAX_LOGGED = 20


class Catalog:
    """Holds the tools, prompts and resources that one policy permits on one endpoint.

    What a caller may not use is absent, so listing, search and calls all treat it as unknown.
    """

    def __init__(self, listings: Sequence[Listing], keeps: Callable[[Tool], bool], permits: Permits) -> None:
        self.listings = listings
        self._permits = permits
        kept = ((tool.name, tool) for listing in listings for tool in listing.tools if keeps(tool))
        self.tools, self.duplicates = _unique(kept)
        for name in RESERVED & self.tools.keys():
            self.duplicates[name] = [self.tools.pop(name)]
        for name, tools in list(self.duplicates.items())[:_MAX_LOGGED]:
            claimed_by = [f"{tool.upstream}/{tool.original[:100]}" for tool in tools[:_MAX_LOGGED]]
            log.warning("tool.duplicate", tool=name, claimed_by=claimed_by)

    @cached_property
    def exposed(self) -> list[Tool]:
        return [tool for tool in self.tools.values() if tool.exposed]

    @cached_property
    def searchable(self) -> list[Tool]:
        return [tool for tool in self.tools.values() if tool.searchable]

    @cached_property
    def prompts(self) -> dict[str, Item]:
        named = (prompt for listing in self.listings for prompt in listing.prompts)
        return _unique((name, item) for name, item in named if self._permits(item.upstream, item.original))[0]

    @cached_property
    def resources(self) -> Resources:
        return Resources(self.listings, self._permits)


def _unique(named: Iterable[tuple[str, T]]) -> tuple[dict[str, T], dict[str, list[T]]]:
    """Those whose name is theirs alone, and the others by name."""
    unique: dict[str, T] = {}
    duplicates: dict[str, list[T]] = {}
    for name, each in named:
        if (first := unique.setdefault(name, each)) is not each:
            duplicates.setdefault(name, [first]).append(each)
    for name in duplicates:
        del unique[name]
    return unique, duplicates
