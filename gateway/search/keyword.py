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
from typing import NamedTuple

from gateway.search.interface import Document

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
    names: set[tuple[str, ...]]  # the terms with and without the prefix
    fields: list[tuple[str, ...]]  # each one's distinct terms


class _Field:
    def __init__(self, tools: list[tuple[str, ...]]) -> None:
        self._holders: dict[str, array[int]] = defaultdict(lambda: array("I"))
        for tool, terms in enumerate(tools):
            for term in terms:
                self._holders[term].append(tool)
        self._vocabulary = " ".join(self._holders) + " "

    def holders(self, term: str) -> set[int]:
        return set(chain.from_iterable(self._holders[longer] for longer in self._around(term)))

    def _around(self, term: str) -> Iterator[str]:
        text, end = self._vocabulary, 0
        while (at := text.find(term, end)) >= 0:
            end = text.find(" ", at)
            yield text[text.rfind(" ", 0, at) + 1 : end]


class KeywordIndex:
    def __init__(self, entries: list[_Entry]) -> None:
        self._fields = [_Field([entry.fields[at] for entry in entries]) for at in range(len(_FIELD_POINTS))]
        self._named: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for tool, entry in enumerate(entries):
            for name in entry.names - {()}:
                self._named[name].append(tool)

    def mask(self, visible: Sequence[bool]) -> bytes:
        return bytes(visible)

    def rank(self, query: str, mask: bytes, count: int) -> list[int]:
        terms, scores = _terms(query), [0] * len(mask)
        for tool in self._named.get(terms, ()):
            scores[tool] = _WHOLE_NAME_POINTS
        for term, times in Counter(terms).items():
            for field, points in zip(self._fields, _FIELD_POINTS, strict=True):
                for tool in field.holders(term):
                    scores[tool] += points * times
        found = [tool for tool, score in enumerate(scores) if score and mask[tool]]
        return heapq.nlargest(count, found, key=scores.__getitem__)


class KeywordRanker:
    def prepare(self, documents: Sequence[Document]) -> list[_Entry]:
        return list(map(_entry, documents))

    def combine(self, segments: Sequence[list[_Entry]]) -> KeywordIndex:
        return KeywordIndex(list(chain.from_iterable(segments)))


def _entry(document: Document) -> _Entry:
    texts = document.name, document.description, document.schema.decode(errors="replace")
    names = {_terms(document.name), _terms(document.short_name)}
    return _Entry(names, [tuple({sys.intern(term) for term in _terms(text)}) for text in texts])
