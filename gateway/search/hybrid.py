"""The `hybrid` ranker: scores every tool by shared words and by meaning, then reads the best closely."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.search.interface import Index, ToolText
from gateway.search.keyword import KeywordIndex
from gateway.search.lexicon import Lexicon, Visible
from gateway.search.model import TEXT_LENGTH, UNRELATED, WORD_LENGTH, Floats, directions, relatedness, scaled
from gateway.search.query import NameIndex, Term, terms
from gateway.search.segment import HybridSegment, Ints, prepare

_READ_CLOSELY = 32  # tools
_SERVER = 1.2
_COVERAGE = 0.6
_NAMED = 100  # more than any score
_CONVINCING = 0.25  # the cosine that a tool needs when no tool shares a word with the query


class _Mask(NamedTuple):
    """The hybrid index's form of a mask."""

    visible: Visible
    server_sizes: Ints  # how many of each server's tools are visible, but at least 1


class HybridIndex:
    """Ranks the tools of several segments against each other."""

    def __init__(self, segments: Sequence[HybridSegment]) -> None:
        self._vectors = np.concatenate([segment.vectors for segment in segments], dtype=np.float32)
        self._lexicon = Lexicon(segments)
        self._names = NameIndex([names for segment in segments for names in segment.names])
        self._server_sizes = np.array([len(segment.names) for segment in segments])
        self._server_starts = np.cumsum(self._server_sizes) - self._server_sizes

    def mask(self, visible: Sequence[bool]) -> _Mask:
        tools = np.array(visible, np.bool_)
        sizes = np.add.reduceat(tools, self._server_starts, dtype=np.int32)
        return _Mask(self._lexicon.visible(tools), np.maximum(sizes, 1))

    def rank(self, query: str, mask: _Mask, count: int) -> list[int]:
        visible = mask.visible
        if not visible.tools.any():
            return []
        scores = np.zeros(len(visible.tools), np.float32)
        best: list[int] = []
        if wanted := terms(query, self._lexicon, visible):
            scores, best = self._scores(wanted, mask, count)
        for tool, closeness in (named := self._names.find(query, visible.tools)).items():
            scores[tool] = max(scores[tool], 0) + _NAMED * closeness
        return sorted({*best, *named}, key=lambda tool: (-scores.item(tool), tool))[:count]

    def _scores(self, wanted: list[Term], mask: _Mask, count: int) -> tuple[Floats, list[int]]:
        """Every tool's score, and some tools among which are the best `count`."""
        visible = mask.visible.tools
        stress, weight, rarity = np.array([(term.stress, term.word.weight, term.rarity) for term in wanted]).T
        shares = stress * np.sqrt(weight + 1) * rarity
        shares = (shares / (shares**1.5).sum() ** (1 / 1.5)).astype(np.float32)
        impacts = self._lexicon.impacts([term.answers for term in wanted])
        shared = np.einsum("q,qt->t", shares, impacts) * visible

        meanings = directions(term.word for term in wanted).astype(np.float32)
        query = scaled((stress * weight).astype(np.float32) @ meanings, TEXT_LENGTH)
        cosines = self._vectors @ query / TEXT_LENGTH**2 * visible
        if shared.any():
            listed = (shared > 0) | (cosines > UNRELATED)
        else:
            listed = (cosines > _CONVINCING) & any(not term.word.is_gibberish for term in wanted)
        scores = np.where(listed, shared + cosines + _SERVER * self._server_means(cosines, mask), -np.inf)

        # No gain is negative, so the tools that are read closely stay ahead of the rest.
        best = (leading := _best(scores, max(count, _READ_CLOSELY)))[:_READ_CLOSELY]
        like = self._lexicon.likeness(best, meanings)
        whole_tool = relatedness(meanings @ self._vectors[best].T / (WORD_LENGTH * TEXT_LENGTH))
        gains = np.maximum(like.nearest_word - impacts[:, best], 0) + whole_tool
        # The cube keeps the last gain for a query that is nearly the whole name: "pull request list".
        scores[best] += (shares[:, None] * gains).sum(axis=0) + _COVERAGE * like.coverage + like.name**3
        return scores, leading.tolist()

    def _server_means(self, cosines: Floats, mask: _Mask) -> Floats:
        """For each tool, how near its whole server is to the query."""
        sums = np.add.reduceat(cosines.astype(np.float64), self._server_starts)
        return np.repeat((sums / mask.server_sizes).astype(np.float32), self._server_sizes)


def _best(scores: Floats, count: int) -> NDArray[np.intp]:
    """Ties keep the catalog's order."""
    least = np.partition(scores, -count)[-count] if 0 < count < len(scores) else -np.inf
    tools = np.flatnonzero(scores >= least if least > -np.inf else scores > least)
    return tools[np.argsort(-scores[tools], kind="stable")[:count]]


class HybridRanker:
    """Builds the segments and the index of the `hybrid` ranking."""

    def prepare(self, tools: Sequence[ToolText]) -> HybridSegment | None:
        return prepare(tools) if tools else None

    def combine(self, segments: Sequence[HybridSegment | None]) -> Index:
        filled = [segment for segment in segments if segment]
        return HybridIndex(filled) if filled else KeywordIndex([])  # Both would find nothing.
