"""Which tools have which words. A hidden tool's words may be listed, but count for nothing."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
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
_TWO_TYPOS_FROM = 8  # letters


class Visible(NamedTuple):
    """The hybrid ranker's mask."""

    tools: Flags
    uses: Ints  # for each word, how many of those tools have it


class Lexicon:
    def __init__(self, segments: Sequence[HybridSegment]) -> None:
        vocabulary = {word.text: word for segment in segments for word in segment.vocabulary}
        self._ids = {text: number for number, text in enumerate(vocabulary)}
        self._directions = directions(vocabulary.values())
        self._by_initial: dict[str, list[str]] = defaultdict(list)
        self._by_stem: dict[str, tuple[str, ...]] = {}
        for text, word in vocabulary.items():
            self._by_stem[word.stem] = (*self._by_stem.get(word.stem, ()), text)
            self._by_initial[text[:1]].append(text)
        for texts in self._by_initial.values():
            texts.sort()

        # By tool
        renumbered = [
            np.array([self._ids[word.text] for word in segment.vocabulary], np.int32)[segment.word_ids]
            for segment in segments
        ]
        sizes = np.concatenate([segment.sizes for segment in segments])
        self._word_ids = np.concatenate(renumbered)
        self._impacts = np.concatenate([segment.impacts for segment in segments])
        self._tool_starts = np.append(0, np.cumsum(sizes))

        # By word
        order = np.argsort(self._word_ids)
        self._posted_tools = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[order]
        self._posted_impacts = self._impacts[order]
        self._word_starts = [0, *np.cumsum(np.bincount(self._word_ids)).tolist()]

    def forms(self, *stems: str) -> list[str]:
        """The words with these stems."""
        return [text for stem in stems for text in self._by_stem.get(stem, ())]

    def completions(self, start: str) -> list[str]:
        texts = self._by_initial.get(start[0], [])
        return texts[bisect_left(texts, start) : bisect_left(texts, start + "\U0010ffff")]

    def _span(self, text: str) -> slice:
        number = self._ids[text]
        return slice(self._word_starts[number], self._word_starts[number + 1])

    def visible(self, tools: Flags) -> Visible:
        uses = np.add.reduceat(tools.take(self._posted_tools), self._word_starts[:-1], dtype=np.int32)
        return Visible(tools, uses)

    def uses(self, texts: list[str], visible: Visible) -> int:
        """How many tools have each of these words, added up."""
        return sum([visible.uses.item(self._ids[text]) for text in texts if text in self._ids])

    def impacts(self, rows: list[dict[str, float]]) -> Floats:
        """For each row of words with their shares, and each tool: the best share of a word's impact there."""
        tools = len(self._tool_starts) - 1
        found = np.zeros(len(rows) * tools, np.float32)
        wanted = [(self._span(text), at, share) for at, row in enumerate(rows) for text, share in row.items()]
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
        ranked = [
            (distance, -uses, known)
            for initial in {*text[:2]}
            for known, distance, _ in process.extract(
                text, self._by_initial.get(initial, []), scorer=OSA.distance, score_cutoff=edits, limit=None
            )
            if (uses := self.uses([known], visible))
        ]
        return min(ranked)[2] if ranked else None

    def likeness(self, tools: NDArray[np.intp], wanted: Floats) -> tuple[Floats, Floats]:
        """How like the wanted directions these tools' words are, from 0 to 1.

        First each direction's best match in each tool; then, for each tool, how well its words are matched.
        """
        places = self._tool_starts[tools, None] + np.arange(len(_PROMINENCE))
        ends = self._tool_starts[tools + 1, None]
        prominence = _PROMINENCE * (places < ends)
        places = np.minimum(places, ends - 1)
        distinct, inverse = np.unique(self._word_ids[places], return_inverse=True)
        related = relatedness(wanted @ self._directions[distinct].astype(np.float32).T / WORD_LENGTH**2)
        like = related.take(inverse, axis=1) * self._impacts[places]
        return like.max(axis=2), (like.max(axis=0) * prominence).sum(axis=1) / prominence.sum(axis=1)
