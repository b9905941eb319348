"""What every ranker takes and offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from gateway.catalog.listing import Listing
from gateway.catalog.tools import Tool
from gateway.protocol.codec import compact


@dataclass(frozen=True, slots=True)
class ToolText:
    """The searchable text of one tool."""

    name: str  # as published: "files__read_file"
    short_name: str  # without the prefix
    server: str
    server_description: str
    title: str
    description: str
    schema: bytes  # the input schema as compact JSON, of any shape, size and depth

    @classmethod
    def of(cls, listing: Listing, tool: Tool) -> Self:
        texts = listing.upstream, listing.description, tool.text("title"), tool.text("description")
        return cls(tool.name, tool.short_name, *texts, compact(tool.definition["inputSchema"]))


# Each ranker has its own form of these two. They never change once made, so every caller can share them.
Segment: TypeAlias = Any
Index: TypeAlias = Any


class Part(NamedTuple):
    """An index, and the mask that says which of its tools one search may see."""

    tools: Index
    mask: bytes  # 1 or 0 for each tool


class Ranked(NamedTuple):
    """The outcome of a search."""

    positions: list[int]  # among the tools of all the parts in turn, best first
    weak: bool  # Whether even the best tool is probably not what was asked for.


class Ranker(Protocol):
    """Builds an index in two stages, so that a change to one upstream repeats only that upstream's work."""

    def prepare(self, tools: Sequence[ToolText]) -> Segment:
        """The slow part, for one upstream with at least one tool. Call it in a worker thread."""

    def combine(self, segments: Sequence[Segment]) -> Index:
        """Takes at least one segment. Call it in a worker thread."""

    def rank(self, query: str, parts: Sequence[Part], count: int, similarities: Any = None) -> Ranked:
        """Finds at most `count` tools. `similarities` holds a sentence model's score for each tool.

        The answer is the one that a single index of the visible tools alone would give, and a larger
        `count` only extends it.
        """
