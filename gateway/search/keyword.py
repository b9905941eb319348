"""The `keyword` ranker: fixed points for each query term found in a tool's name, description or schema."""

import heapq
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

from gateway.search.interface import Document

_TERM = re.compile(r"[^\W_]+")


def has_terms(query: str) -> bool:
    """Whether there is anything to rank by."""
    return _TERM.search(query) is not None


def _terms(text: str) -> list[str]:
    return _TERM.findall(text.lower())


class _Entry(NamedTuple):
    name_terms: tuple[list[str], list[str]]  # with and without the prefix
    name: str
    description: str
    schema: str

    def score(self, terms: list[str], repeats: Counter[str]) -> int:
        points = 8 if terms in self.name_terms else 0
        for term, times in repeats.items():
            points += times * (
                4 * (term in self.name) + 2 * (term in self.description) + (term in self.schema)
            )
        return points


class KeywordIndex:
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = entries

    def mask(self, visible: Sequence[bool]) -> list[int]:
        return list(compress(range(len(self._entries)), visible))

    def rank(self, query: str, mask: list[int], count: int) -> list[int]:
        terms = _terms(query)
        if not terms:
            return []
        repeats = Counter(terms)
        scores = {at: score for at in mask if (score := self._entries[at].score(terms, repeats))}
        return heapq.nlargest(count, scores, key=scores.__getitem__)


class KeywordRanker:
    def prepare(self, documents: Sequence[Document]) -> list[_Entry]:
        return [
            _Entry(
                (_terms(document.name), _terms(document.short_name)),
                document.name.lower(),
                document.description.lower(),
                document.schema.decode(errors="replace").lower(),
            )
            for document in documents
        ]

    def combine(self, segments: Sequence[list[_Entry]]) -> KeywordIndex:
        return KeywordIndex(list(chain.from_iterable(segments)))
