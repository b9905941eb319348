"""The tools that a query names, which come before all others."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from rapidfuzz import process
from rapidfuzz.distance import OSA

from gateway.search.lexicon import Flags
from gateway.search.model import is_common
from gateway.search.names import spelling

_SHORTEST_TYPO = 3  # letters
_IDENTIFIER = re.compile(r"\b(?=\w*(?:_|[-.]\w|[a-z][A-Z]))\w+(?:[-.]\w+)*")


class Pins:
    def __init__(self, names: Sequence[tuple[str, str]]) -> None:
        """Takes each tool's name, with and without the prefix."""
        self._names = names
        self._tools: dict[str, list[int]] = defaultdict(list)
        for tool, both in enumerate(names):
            for spelt in {*map(spelling, both)} - {""}:
                self._tools[spelt].append(tool)
        self._shelves: dict[tuple[int, str, str], list[str]] = defaultdict(list)
        for spelt in self._tools:
            for shelf in _shelves(spelt, len(spelt)):
                self._shelves[shelf].append(spelt)

    def find(self, query: str, visible: Flags) -> dict[int, int]:
        """The named tools, each with a rank from 1 up: the higher, the closer the query is to its name."""
        return dict.fromkeys(self._mentioned(query, visible), 1) | self._named(query.strip(), visible)

    def _mentioned(self, query: str, visible: Flags) -> list[int]:
        """Names among other words. Prose has `to-do` and `YouTube` too, so those must be spelt exactly."""
        return [
            tool
            for text in _IDENTIFIER.findall(query)
            for tool in self._visible([spelling(text)], visible)
            if "_" in text or text in self._names[tool]
        ]

    def _named(self, query: str, visible: Flags) -> dict[int, int]:
        spelt = spelling(query)
        tools = self._visible([spelt], visible)
        if not tools and (near := self._one_edit_from(spelt)):
            plain_words = all(is_common(piece[:40]) for piece in query.casefold().split())
            tools = [] if plain_words else self._visible(near, visible)
        if not tools and "__" in query[:100] and " " not in query:  # A client adds prefixes of its own.
            return self._named(query.partition("__")[2][:200], visible)
        return {tool: _closeness(query, *self._names[tool]) for tool in tools}

    def _visible(self, spellings: list[str], visible: Flags) -> list[int]:
        return [tool for spelt in spellings for tool in self._tools.get(spelt, ()) if visible[tool]]

    def _one_edit_from(self, spelt: str) -> list[str]:
        if len(spelt) < _SHORTEST_TYPO:
            return []
        lengths = range(len(spelt) - 1, len(spelt) + 2)
        shelves = [self._shelves.get(shelf, []) for length in lengths for shelf in _shelves(spelt, length)]
        found = process.extract(spelt, list(chain(*shelves)), scorer=OSA.distance, score_cutoff=1, limit=None)
        return [near for near, _, _ in found]


def _shelves(spelt: str, length: int) -> list[tuple[int, str, str]]:
    """One edit leaves the first letter or the last as it was, so few names have to be compared."""
    return [(length, spelt[0], ""), (length, "", spelt[-1])]


def _closeness(query: str, name: str, short_name: str) -> int:
    return 2 + 4 * (query == name) + 2 * (query == short_name) + (spelling(query) == spelling(name))
