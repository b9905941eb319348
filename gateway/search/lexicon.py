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

from gateway.search.model import WORD_LENGTH, Floats, directions, relatedness
from gateway.search.segment import HybridSegment, Ints

Flags = NDArray[np.bool_]

# A tool's 32 most telling words are compared with the query's by meaning, and count for this much.
_PROMINENCE = np.arange(3, 35, dtype=np.float32) ** -1.5
SHORTEST_GUESS = 4  # letters; a shorter word is near too many others
_TWO_TYPOS_FROM = 8  # letters


class Visible(NamedTuple):
    """The tools that one search may see, and how many of them have each word."""

    tools: Flags
    word_uses: Ints  # for each word, how many of those tools have it
    stem_uses: Ints  # the same, added up over each stem's words


class Likeness(NamedTuple):
    """Says, from 0 to 1, how close in meaning some tools' words are to a query's."""

    nearest_word: Floats  # for each word of the query and each tool, the best match
    coverage: Floats  # for each tool, how well its own words are matched
    name: Floats  # for each tool, how nearly its name and the query have the same words


class Lexicon:
    """The inverted index of several segments: it knows which tools have each word, and each stem."""

    def __init__(self, segments: Sequence[HybridSegment]) -> None:
        vocabulary = {word.text: word for segment in segments for word in segment.vocabulary}
        self._ids = {text: number for number, text in enumerate(vocabulary)}
        self._directions = directions(vocabulary.values())
        self._sorted = sorted(vocabulary)
        self._buckets: dict[tuple[str, int], list[str]] = defaultdict(list)  # by initial and length
        self._stem_ids: dict[str, int] = {}
        for text, word in vocabulary.items():
            self._buckets[text[:1], len(text)].append(text)
            self._stem_ids.setdefault(word.stem, len(self._stem_ids))
        stem_of_word = np.array([self._stem_ids[word.stem] for word in vocabulary.values()], np.int32)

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

        # By stem
        stems = stem_of_word[self._word_ids]
        order = np.argsort(stems)
        self._posted_tools = np.repeat(np.arange(len(self._sizes), dtype=np.int32), self._sizes)[order]
        self._posted_impacts = self._impacts[order]
        self._stem_starts = [0, *np.cumsum(np.bincount(stems)).tolist()]

    def visible(self, tools: Flags) -> Visible:
        word_uses = np.bincount(self._word_ids[tools.repeat(self._sizes)], minlength=len(self._ids))
        stem_uses = np.add.reduceat(tools.take(self._posted_tools), self._stem_starts[:-1], dtype=np.int32)
        return Visible(tools, word_uses.astype(np.int32), stem_uses)

    def word_uses(self, text: str, visible: Visible) -> int:
        return visible.word_uses.item(self._ids[text]) if text in self._ids else 0

    def stem_uses(self, stem: str, visible: Visible) -> int:
        return visible.stem_uses.item(self._stem_ids[stem]) if stem in self._stem_ids else 0

    def completions(self, start: str, visible: Visible) -> list[str]:
        first, end = bisect_left(self._sorted, start), bisect_left(self._sorted, start + "\U0010ffff")
        return [text for text in self._sorted[first:end] if self.word_uses(text, visible)]

    def impacts(self, rows: list[dict[str, float]]) -> Floats:
        """For each row of stems with their shares, and each tool: the best share of a stem's impact there."""
        tools, starts = len(self._sizes), self._stem_starts
        found = np.zeros(len(rows) * tools, np.float32)
        wanted = [
            (slice(starts[number], starts[number + 1]), at, share)
            for at, row in enumerate(rows)
            for stem, share in row.items()
            if (number := self._stem_ids.get(stem)) is not None
        ]
        if wanted:
            spans, row_numbers, shares = zip(*wanted, strict=True)
            sizes = [span.stop - span.start for span in spans]
            places = np.concatenate([self._posted_tools[span] for span in spans], dtype=np.intp)
            places += (np.array(row_numbers) * tools).repeat(sizes)
            impacts = np.concatenate([self._posted_impacts[span] for span in spans])
            np.maximum.at(found, places, impacts * np.array(shares, np.float32).repeat(sizes))
        return found.reshape(len(rows), tools)

    def correction(self, text: str, visible: Visible) -> str | None:
        """The nearest word that starts with one of the text's first two letters; on a tie, the most used."""
        edits = 1 + (len(text) >= _TWO_TYPOS_FROM)
        lengths = range(max(len(text) - edits, SHORTEST_GUESS), len(text) + edits + 1)
        among = list(chain(*(self._buckets.get(bucket, ()) for bucket in product({*text[:2]}, lengths))))
        near = process.extract(text, among, scorer=OSA.distance, score_cutoff=edits, limit=None)
        ranked = [
            (distance, -uses, known)
            for known, distance, _ in near
            if (uses := self.word_uses(known, visible))
        ]
        return min(ranked)[2] if ranked else None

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


def _distinct(ids: Ints, limit: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """What ``np.unique`` gives with ``return_inverse``, in a third of the time, for ids below the limit."""
    present, places = np.zeros(limit, np.bool_), np.empty(limit, np.intp)
    present[ids] = True
    distinct = np.flatnonzero(present)
    places[distinct] = np.arange(len(distinct))
    return distinct, places.take(ids)
