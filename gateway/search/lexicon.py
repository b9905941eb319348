"""Which tools have which words. A hidden tool's words may be listed, but count for nothing."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz import process
from rapidfuzz.distance import OSA

from gateway.search.segment import HybridSegment, Ints
from gateway.search.word_vectors import WORD_LENGTH, Floats, directions, relatedness

Flags = NDArray[np.bool_]

# A tool's 32 most telling words are compared with the query's by meaning, and count for this much.
_PROMINENCE = np.arange(3, 35, dtype=np.float32) ** -1.5
SHORTEST_GUESS = 4  # letters; a shorter word is near too many others
_TWO_TYPOS_FROM = 8  # letters


class Likeness(NamedTuple):
    """Says, from 0 to 1, how close in meaning some tools' words are to a query's."""

    nearest_word: Floats  # for each word of the query and each tool, the best match
    coverage: Floats  # for each tool, how well its own words are matched
    name: Floats  # for each tool, how nearly its name and the query have the same words


class Lexicon:
    """The inverted index of several segments: it knows which tools have each word, and each stem."""

    def __init__(self, segments: Sequence[HybridSegment]) -> None:
        words = {word.text: word for segment in segments for word in segment.vocabulary}
        # Words are numbered in the order of their stems, so that one span of postings serves a whole stem.
        vocabulary = sorted(words.values(), key=lambda word: word.stem)
        self._ids = {word.text: number for number, word in enumerate(vocabulary)}
        self._directions = directions(vocabulary)
        self._sorted = sorted(words)
        self._buckets: dict[tuple[str, int], list[str]] = defaultdict(list)  # by initial and length
        for text in words:
            self._buckets[text[:1], len(text)].append(text)

        # By tool
        renumbered = [
            np.array([self._ids[word.text] for word in segment.vocabulary], np.int32)[segment.word_ids]
            for segment in segments
        ]
        self._sizes = np.concatenate([segment.sizes for segment in segments])
        self._word_ids = np.concatenate(renumbered)
        self._impacts = np.concatenate([segment.impacts for segment in segments])
        self._in_name = np.concatenate([segment.in_name for segment in segments])
        self._tool_starts = np.append(0, np.cumsum(self._sizes))

        # By word and by stem
        order = np.argsort(self._word_ids)
        self._posted_tools = np.repeat(np.arange(len(self._sizes), dtype=np.int32), self._sizes)[order]
        self._posted_impacts = self._impacts[order]
        starts = self._word_starts = [0, *np.cumsum(np.bincount(self._word_ids)).tolist()]
        self._stem_spans: dict[str, slice] = {}
        for number, word in enumerate(vocabulary):
            start = self._stem_spans[word.stem].start if word.stem in self._stem_spans else starts[number]
            self._stem_spans[word.stem] = slice(start, starts[number + 1])

    def word_uses(self, text: str, visible: Flags) -> int:
        """How many of the visible tools have this word."""
        if (number := self._ids.get(text)) is None:
            return 0
        return self._uses(slice(self._word_starts[number], self._word_starts[number + 1]), visible)

    def stem_uses(self, stem: str, visible: Flags) -> int:
        """The same, added up over the words with this stem."""
        return self._uses(self._stem_spans[stem], visible) if stem in self._stem_spans else 0

    def _uses(self, span: slice, visible: Flags) -> int:
        return int(np.count_nonzero(visible.take(self._posted_tools[span])))

    def starting_with(self, start: str) -> list[str]:
        return self._sorted[
            bisect_left(self._sorted, start) : bisect_left(self._sorted, start + "\U0010ffff")
        ]

    def near(self, text: str) -> dict[str, int]:
        """The words within a typo or two that start with one of the text's first two letters, by distance."""
        edits = 1 + (len(text) >= _TWO_TYPOS_FROM)
        lengths = range(max(len(text) - edits, SHORTEST_GUESS), len(text) + edits + 1)
        among = list(chain(*(self._buckets.get(bucket, ()) for bucket in product({*text[:2]}, lengths))))
        found = process.extract(text, among, scorer=OSA.distance, score_cutoff=edits, limit=None)
        return {known: distance for known, distance, _ in found}

    def impacts(self, rows: list[dict[str, float]]) -> Floats:
        """For each row of stems with their shares, and each tool: the best share of a stem's impact there."""
        tools = len(self._sizes)
        found = np.zeros(len(rows) * tools, np.float32)
        wanted = [
            (self._stem_spans[stem], at, share)
            for at, row in enumerate(rows)
            for stem, share in row.items()
            if stem in self._stem_spans
        ]
        if wanted:
            spans, row_numbers, shares = zip(*wanted, strict=True)
            sizes = [span.stop - span.start for span in spans]
            places = np.concatenate([self._posted_tools[span] for span in spans], dtype=np.intp)
            places += (np.array(row_numbers) * tools).repeat(sizes)
            impacts = np.concatenate([self._posted_impacts[span] for span in spans])
            np.maximum.at(found, places, impacts * np.array(shares, np.float32).repeat(sizes))
        return found.reshape(len(rows), tools)

    def likeness(self, tools: NDArray[np.intp], wanted: Floats) -> Likeness:
        """How like the wanted directions these tools' words are."""
        # A column for each tool, since numpy reduces fastest down the first axis.
        places = self._tool_starts[tools] + np.arange(len(_PROMINENCE))[:, None]
        ends = self._tool_starts[tools + 1]
        filled, places = places < ends, np.minimum(places, ends - 1)
        prominence, in_name = _PROMINENCE[:, None] * filled, self._in_name[places] & filled
        distinct, inverse = _distinct(self._word_ids[places], len(self._ids))
        related = relatedness(wanted @ self._directions[distinct].astype(np.float32).T / WORD_LENGTH**2)
        impacts = self._impacts[places]
        matched = related.max(axis=0)[inverse] * impacts
        return Likeness(
            nearest_word=(related.T.take(inverse, axis=0) * impacts[..., None]).max(axis=0).T,
            coverage=(matched * prominence).sum(axis=0) / prominence.sum(axis=0),
            name=(matched * in_name).sum(axis=0) / np.maximum(in_name.sum(axis=0), len(wanted)),
        )


class VisibleWords:
    """The words of the tools that one search may see, across the lexicons of its parts."""

    def __init__(self, parts: Sequence[tuple[Lexicon, Flags]]) -> None:
        self._parts = parts
        self.tools = sum(int(np.count_nonzero(visible)) for _, visible in parts)

    def word_uses(self, text: str) -> int:
        return sum(lexicon.word_uses(text, visible) for lexicon, visible in self._parts)

    def stem_uses(self, stem: str) -> int:
        return sum(lexicon.stem_uses(stem, visible) for lexicon, visible in self._parts)

    def completions(self, start: str) -> list[str]:
        return [
            text
            for lexicon, _ in self._parts
            for text in lexicon.starting_with(start)
            if self.word_uses(text)
        ]

    def correction(self, text: str) -> str | None:
        """The nearest word; on a tie, the most used."""
        ranked = [
            (distance, -uses, known)
            for lexicon, _ in self._parts
            for known, distance in lexicon.near(text).items()
            if (uses := self.word_uses(known))
        ]
        return min(ranked)[2] if ranked else None


def _distinct(ids: Ints, limit: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """What ``np.unique`` gives with ``return_inverse``, in a third of the time, for ids below the limit."""
    present, places = np.zeros(limit, np.bool_), np.empty(limit, np.intp)
    present[ids] = True
    distinct = np.flatnonzero(present)
    places[distinct] = np.arange(len(distinct))
    return distinct, places.take(ids)
