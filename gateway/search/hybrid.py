"""The `hybrid` ranker."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import Stemmer

from gateway.search.interface import Document
from gateway.search.model import WIDTH, Floats, model
from gateway.search.names import spelling
from gateway.search.text import words

Entry = tuple[set[str], Counter[str], Floats]


def _embed(found: list[str]) -> Floats:
    vector = sum((model().vector(word) for word in found), np.zeros(WIDTH, np.float32))
    return vector / (np.linalg.norm(vector) or 1)


class HybridIndex:
    def __init__(self, entries: list[Entry]) -> None:
        self._vectors = np.array([vector for _, _, vector in entries]).reshape(-1, WIDTH)
        self._names = defaultdict(list)
        self._postings: dict[str, dict[int, float]] = defaultdict(dict)
        for at, (names, stems, _) in enumerate(entries):
            for name in names:
                self._names[name].append(at)
            for stem, times in stems.items():
                self._postings[stem][at] = times / (times + 1.2)

    def mask(self, visible: Sequence[bool]) -> np.ndarray:
        return np.array(visible, bool)

    def rank(self, query: str, mask: np.ndarray, count: int) -> list[int]:
        found = words(query)
        scores = np.zeros(len(mask))
        for stem in Stemmer.Stemmer("english").stemWords(found):
            hits = {at: impact for at, impact in self._postings.get(stem, {}).items() if mask[at]}
            for at, impact in hits.items():
                scores[at] += impact * np.log1p(mask.sum() / len(hits)) / 30
        scores[self._names.get(spelling(query), [])] += 100
        matches = np.flatnonzero(mask & (scores > 0))
        scores += self._vectors @ _embed(found)
        return [int(at) for at in matches[np.argsort(-scores[matches], kind="stable")[:count]]]


class HybridRanker:
    def prepare(self, documents: Sequence[Document]) -> list[Entry]:
        stemmer = Stemmer.Stemmer("english")
        entries = []
        for document in documents:
            found = words(f"{document.name} {document.short_name} {document.description}")
            names = {spelling(document.name), spelling(document.short_name)}
            entries.append((names, Counter(stemmer.stemWords(found)), _embed(found)))
        return entries

    def combine(self, segments: Sequence[list[Entry]]) -> HybridIndex:
        return HybridIndex([entry for segment in segments for entry in segment])
