"""What one endpoint shows of several listings under one policy."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import TypeVar
from weakref import WeakKeyDictionary

import structlog

from gateway.catalog.apps import Apps
from gateway.catalog.listing import MAX_INSTRUCTIONS, NAME_IN_TEXT, SENTENCE_END, Item, Listing
from gateway.catalog.names import RESERVED, Names
from gateway.catalog.resources import Permissions, Resources
from gateway.catalog.tools import Tool

T = TypeVar("T")
log = structlog.get_logger()

_MAX_LOGGED = 20


class Visibility:
    """The rules of one endpoint and one policy. It remembers their outcome for each listing in use."""

    def __init__(self, keeps: Callable[[Tool], bool], policy: Permissions) -> None:
        self.keeps, self.policy = keeps, policy
        self._masks: WeakKeyDictionary[Listing, bytes] = WeakKeyDictionary()

    def mask(self, listing: Listing) -> bytes:
        """Holds 1 or 0 for each of the listing's searchable tools."""
        if listing not in self._masks:
            self._masks[listing] = bytes(map(self.keeps, listing.searchable))
        return self._masks[listing]


class ToolsByName:
    """Looks a published name up in the listings, and remembers the tools that it found."""

    def __init__(self, listings: Sequence[Listing], keeps: Callable[[Tool], bool]) -> None:
        self._listings, self._keeps = listings, keeps
        self._found: dict[str, Tool] = {}

    def get(self, name: str) -> Tool | None:
        """A name that several tools claim, or that a meta-tool has, belongs to none."""
        if (tool := self._found.get(name)) is None and name not in RESERVED:
            claimants = self.claimants(name)
            if len(claimants) == 1:
                tool = self._found[name] = claimants[0]
        return tool

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def claimants(self, name: str) -> list[Tool]:
        return [tool for each in self._listings for tool in each.by_name.get(name, ()) if self._keeps(tool)]


class Catalog:
    """The tools, prompts and resources that one policy may use. All else is absent, as if it were unknown.

    The listings are shared by every policy. A catalog copies nothing from them and does no work until it is
    asked, so that a change to a listing costs little however many policies there are.
    """

    def __init__(self, listings: Sequence[Listing], visibility: Visibility) -> None:
        self.listings, self._visibility = listings, visibility
        self.tools = ToolsByName(listings, visibility.keeps)
        self._masks: dict[Listing, bytes] | None = None

    @cached_property
    def duplicates(self) -> dict[str, list[Tool]]:
        """The names that belong to no tool, each with the tools that claim it."""
        seen, contested = set(RESERVED), set[str]()
        for listing in self.listings:
            contested.update(listing.repeated, listing.by_name.keys() & seen)
            seen.update(listing.by_name)
        claims = {name: self.tools.claimants(name) for name in sorted(contested)}
        duplicates = {name: tools for name, tools in claims.items() if len(tools) + (name in RESERVED) > 1}
        for name, tools in list(duplicates.items())[:_MAX_LOGGED]:
            claimed_by = [f"{tool.upstream}/{tool.original[:100]}" for tool in tools[:_MAX_LOGGED]]
            log.warning("tool.duplicate", tool=name, claimed_by=claimed_by)
        return duplicates

    @cached_property
    def exposed(self) -> list[Tool]:
        tools = (tool for listing in self.listings for tool in listing.exposed)
        return [tool for tool in tools if self._visibility.keeps(tool) and tool.name not in self.duplicates]

    @property
    def has_masks(self) -> bool:
        return self._masks is not None

    def masks(self) -> dict[Listing, bytes]:
        """For each listing, which of its searchable tools are in the catalog.

        The first call may test every tool against the policy. It is safe to make it in a thread.
        """
        if self._masks is None:
            masks = {listing: self._visibility.mask(listing) for listing in self.listings}
            for listing, mask in masks.items():
                if not listing.by_name.keys().isdisjoint(self.duplicates):
                    pairs = zip(listing.searchable, mask, strict=True)
                    masks[listing] = bytes(kept and tool.name not in self.duplicates for tool, kept in pairs)
            self._masks = masks
        return self._masks

    @property
    def searchable(self) -> list[Tool]:
        return self.searchable_in("")

    def searchable_in(self, upstream: str) -> list[Tool]:
        """The searchable tools of one upstream or, for the empty name, of all."""
        masks = [pair for pair in self.masks().items() if upstream in ("", pair[0].upstream)]
        return [tool for listing, mask in masks for tool in compress(listing.searchable, mask)]

    def instructions(self, upstream: str) -> str:
        """An upstream's instructions, without the sentences that name a tool which is not in the catalog."""
        listing = next(each for each in self.listings if each.upstream == upstream)
        text = listing.instructions[:MAX_INSTRUCTIONS]
        hidden = set(NAME_IN_TEXT.findall(text)).intersection(listing.originals)
        hidden -= {
            tool.original for tool in listing.tools if tool.original in hidden and tool.name in self.tools
        }
        sentences = SENTENCE_END.split(text)
        kept = [each for each in sentences if not hidden or hidden.isdisjoint(NAME_IN_TEXT.findall(each))]
        return " ".join(" ".join(kept).split())

    @cached_property
    def apps(self) -> Apps:
        tools = (tool for each in self.listings if each.has_pages for tool in each.tools)
        kept = [tool for tool in tools if self.tools.get(tool.name) is tool]
        return Apps(
            kept, self.listings, lambda tool: self.resources.permitted(tool.upstream, tool.app_uri or "")
        )

    @cached_property
    def prompts(self) -> dict[str, Item]:
        return _unique(
            (name, item)
            for listing in self.listings
            for name, item in listing.prompts
            if self._visibility.policy.permits(Names.of(item.upstream, listing.prefix, item.original))
        )

    @cached_property
    def resources(self) -> Resources:
        return Resources(self.listings, self._visibility.policy)


def _unique(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Those whose name is theirs alone."""
    claims: dict[str, list[T]] = {}
    for name, each in named:
        claims.setdefault(name, []).append(each)
    return {name: claimants[0] for name, claimants in claims.items() if len(claimants) == 1}
