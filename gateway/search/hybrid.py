"""The `hybrid` ranker: scores every tool by shared words and by meaning, then reads the best closely."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gateway.search.interface import Part, Ranked, ToolText
from gateway.search.lexicon import Flags, Lexicon, VisibleWords
from gateway.search.query import NameIndex, Term, VisibleNames, terms
from gateway.search.segment import HybridSegment, prepare
from gateway.search.word_vectors import (
    TEXT_LENGTH,
    UNRELATED,
    WORD_LENGTH,
    Floats,
    directions,
    relatedness,
    scaled,
)

_READ_CLOSELY = 32  # tools
# What each signal counts for, where shared words and the word vectors' cosine count for 1.
_SENTENCE = 3
_SERVER = 1.2
_COVERAGE = 0.6
_NAMED = 100  # more than any score
_CONVINCING = 0.25  # the cosine that a tool needs when no tool shares a word with the query
# A best score below this is a weak match. The sentence model adds to every score, so it raises the bar.
_WEAK, _WEAK_WITH_SENTENCES = 1.3, 2.0


class HybridIndex:
    """Holds the words, vectors and names of the tools of several segments."""

    def __init__(self, segments: Sequence[HybridSegment]) -> None:
        self.lexicon = Lexicon(segments)
        self.names = NameIndex([names for segment in segments for names in segment.names])
        self._vectors = np.concatenate([segment.vectors for segment in segments], dtype=np.float32)
        self._server_sizes = np.array([len(segment.names) for segment in segments])
        self._server_starts = np.cumsum(self._server_sizes) - self._server_sizes

    def cosines(self, query: Floats, visible: Flags) -> Floats:
        """Two rows: how near each tool is to the query, and how near its whole server is."""
        own = self._vectors @ query / TEXT_LENGTH**2 * visible
        sums = np.add.reduceat(own.astype(np.float64), self._server_starts)
        sizes = np.maximum(np.add.reduceat(visible, self._server_starts, dtype=np.int32), 1)
        return np.stack([own, np.repeat((sums / sizes).astype(np.float32), self._server_sizes)])

    def gains(self, tools: NDArray[np.intp], meanings: Floats, shares: Floats, impacts: Floats) -> Floats:
        """What these tools gain when their words are compared with the query's, one by one and by meaning."""
        like = self.lexicon.likeness(tools, meanings)
        whole_tool = relatedness(meanings @ self._vectors[tools].T / (WORD_LENGTH * TEXT_LENGTH))
        by_word = np.maximum(like.nearest_word - impacts, 0) + whole_tool
        # The cube keeps the last gain for a query that is nearly the whole name: "pull request list".
        gains: Floats = (shares[:, None] * by_word).sum(axis=0) + _COVERAGE * like.coverage + like.name**3
        return gains


class HybridRanker:
    """Builds and searches the indexes of the `hybrid` ranking."""

    def prepare(self, tools: Sequence[ToolText]) -> HybridSegment:
        return prepare(tools)

    def combine(self, segments: Sequence[HybridSegment]) -> HybridIndex:
        return HybridIndex(segments)

    def rank(
        self, query: str, parts: Sequence[Part], count: int, similarities: Floats | None = None
    ) -> Ranked:
        masked = [(index, np.frombuffer(mask, np.bool_)) for index, mask in parts]
        words = VisibleWords([(index.lexicon, visible) for index, visible in masked])
        if not words.tools:
            return Ranked([], weak=True)
        named = VisibleNames([(index.names, visible) for index, visible in masked]).find(query)
        scores: dict[int, float] = {}
        if wanted := terms(query, words):
            scores = _scores(wanted, masked, similarities, count, list(named))
        for tool, closeness in named.items():
            scores[tool] = max(scores.get(tool, 0), 0) + _NAMED * closeness
        weak = max(scores.values(), default=0) < (_WEAK if similarities is None else _WEAK_WITH_SENTENCES)
        return Ranked(sorted(scores, key=lambda tool: (-scores[tool], tool))[:count], weak)


def _scores(
    wanted: list[Term],
    parts: list[tuple[HybridIndex, Flags]],
    similarities: Floats | None,
    count: int,
    named: list[int],
) -> dict[int, float]:
    """The scores of the named tools, and of some others among which are the best `count`."""
    visible = np.concatenate([flags for _, flags in parts])
    stress, weight, rarity = np.array([(term.stress, term.word.weight, term.rarity) for term in wanted]).T
    shares = stress * np.sqrt(weight + 1) * rarity
    shares = (shares / (shares**1.5).sum() ** (1 / 1.5)).astype(np.float32)
    answers = [term.answers for term in wanted]
    impacts = np.hstack([index.lexicon.impacts(answers) for index, _ in parts])
    shared = np.einsum("q,qt->t", shares, impacts) * visible

    meanings = directions(term.word for term in wanted).astype(np.float32)
    query = scaled((stress * weight).astype(np.float32) @ meanings, TEXT_LENGTH)
    cosines, of_server = np.hstack([index.cosines(query, flags) for index, flags in parts])
    of_sentence = 0 if similarities is None else similarities * visible
    nearness = np.maximum(cosines, of_sentence)
    if shared.any():
        listed = (shared > 0) | (nearness > UNRELATED)
    else:
        listed = (nearness > _CONVINCING) & any(not term.word.is_gibberish for term in wanted)
    scores = np.where(listed, shared + cosines + _SERVER * of_server + _SENTENCE * of_sentence, -np.inf)

    # No gain is negative, so the tools that are read closely stay ahead of the rest.
    leading = _best(scores, max(count, _READ_CLOSELY))
    best, start = leading[:_READ_CLOSELY], 0
    for index, flags in parts:
        if len(own := best[(start <= best) & (best < start + len(flags))]):
            scores[own] += index.gains(own - start, meanings, shares, impacts[:, own])
        start += len(flags)
    return {tool: scores.item(tool) for tool in [*leading.tolist(), *named]}


def _best(scores: Floats, count: int) -> NDArray[np.intp]:
    """Ties keep the catalog's order."""
    least = np.partition(scores, -count)[-count] if 0 < count < len(scores) else -np.inf
    tools = np.flatnonzero(scores >= least if least > -np.inf else scores > least)
    return tools[np.argsort(-scores[tools], kind="stable")[:count]]
