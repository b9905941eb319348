"""What every ranker takes and offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias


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


# Each ranker has its own form of these two. They never change once made, so callers may keep and
# share them; a segment goes back to the ranker that made it, and a mask to its index.
Segment: TypeAlias = Any
Mask: TypeAlias = Any


class Index(Protocol):
    """Ranks the tools of several upstreams. It never changes, so every caller can share it."""

    def mask(self, visible: Sequence[bool]) -> Mask:
        """Takes one flag for each tool."""

    def rank(self, query: str, mask: Mask, count: int) -> list[int]:
        """At most `count` positions in the concatenated segments, best first.

        The answer is the one that an index of the visible tools alone would give, and a larger
        `count` only extends it.
        """


class Ranker(Protocol):
    """Builds an index in two stages, so that a change to one upstream repeats only that upstream's work."""

    def prepare(self, tools: Sequence[ToolText]) -> Segment:
        """The slow part, for one upstream. Call it in a worker thread."""

    def combine(self, segments: Sequence[Segment]) -> Index:
        """Call it in a worker thread."""
