"""The `keyword` ranker: fixed points for each query term found in a tool's name, description or schema.

A term is found in a text exactly when it is a substring of one of the text's own terms. So a query reads
the catalog's vocabulary, and not all of its text once for each term.
"""

import heapq
import re
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from gateway.search.interface import Part, Ranked, ToolText

_TERM = re.compile(r"[^\W_]+")
_WHOLE_NAME_POINTS = 8
_FIELD_POINTS = (4, 2, 1)  # name, description, schema


def has_terms(query: str) -> bool:
    """Whether there is anything to rank by."""
    return _TERM.search(query) is not None


def _terms(text: str) -> tuple[str, ...]:
    # Unlike findall, this lets other threads run during a long text.
    return tuple([match[0] for match in _TERM.finditer(text.lower())])


class _Entry(NamedTuple):
    """Holds the terms of one tool."""

    names: set[tuple[str, ...]]  # the terms with and without the prefix
    fields: list[tuple[str, ...]]  # each one's distinct terms


class _Field:
    """Finds the tools whose name, description or schema contains a term."""

    def __init__(self, tools: list[tuple[str, ...]]) -> None:
        self._holders: dict[str, array[int]] = defaultdict(lambda: array("I"))
        for tool, terms in enumerate(tools):
            for term in terms:
                self._holders[term].append(tool)
        self._vocabulary = " ".join(self._holders) + " "

    def holders(self, term: str) -> set[int]:
        return set(chain.from_iterable(self._holders[longer] for longer in self._containing(term)))

    def _containing(self, term: str) -> Iterator[str]:
        text, end = self._vocabulary, 0
        while (at := text.find(term, end)) >= 0:
            end = text.find(" ", at)
            yield text[text.rfind(" ", 0, at) + 1 : end]


class KeywordIndex:
    """Gives tools their points for a query."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._fields = [_Field([entry.fields[at] for entry in entries]) for at in range(len(_FIELD_POINTS))]
        self._named: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for tool, entry in enumerate(entries):
            for name in entry.names - {()}:
                self._named[name].append(tool)

    def points(self, terms: tuple[str, ...], size: int) -> list[int]:
        scores = [0] * size
        for tool in self._named.get(terms, ()):
            scores[tool] = _WHOLE_NAME_POINTS
        for term, times in Counter(terms).items():
            for field, points in zip(self._fields, _FIELD_POINTS, strict=True):
                for tool in field.holders(term):
                    scores[tool] += points * times
        return scores


class KeywordRanker:
    """Builds and searches the indexes of the `keyword` ranking."""

    def prepare(self, tools: Sequence[ToolText]) -> list[_Entry]:
        return list(map(_entry, tools))

    def combine(self, segments: Sequence[list[_Entry]]) -> KeywordIndex:
        return KeywordIndex(list(chain.from_iterable(segments)))

    def rank(self, query: str, parts: Sequence[Part], count: int, similarities: Any = None) -> Ranked:
        terms, mask = _terms(query), b"".join(part.mask for part in parts)
        scores = list(chain.from_iterable(index.points(terms, len(own)) for index, own in parts))
        found = [tool for tool, score in enumerate(scores) if score and mask[tool]]
        # A match is weak if it is worth less than having each term in the description.
        weak = max(map(scores.__getitem__, found), default=0) < len(terms) * _FIELD_POINTS[1]
        return Ranked(heapq.nlargest(count, found, key=scores.__getitem__), weak)


def _entry(tool: ToolText) -> _Entry:
    texts = tool.name, tool.description, tool.schema.decode(errors="replace")
    names = {_terms(tool.name), _terms(tool.short_name)}
    return _Entry(names, [tuple({sys.intern(term) for term in _terms(text)}) for text in texts])
