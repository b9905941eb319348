"""Rankers: from a query to tools, best first. Knows nothing of the network or of callers.

A ranker prepares each upstream's **documents** as a **segment**, and combines segments into an
**index**. A **mask** says which of an index's documents a search may see.
"""

import os
from collections.abc import Sequence
from typing import Literal

from gateway.search.interface import Document, Index, Mask, Ranker, Segment
from gateway.search.keyword import KeywordRanker, has_terms
from gateway.search.names import nearest_names

__all__ = ["Document", "Index", "Mask", "Ranker", "Segment", "has_terms", "nearest_names", "ranker"]


def ranker(name: Literal["hybrid", "keyword"]) -> Ranker:
    """The ranker that `tool_search.ranking` names. Loads nothing until it is first used."""
    return KeywordRanker() if name == "keyword" else _LazyHybridRanker()


class _LazyHybridRanker:
    """Leaves the import of numpy to the worker thread that builds the first index."""

    def prepare(self, documents: Sequence[Document]) -> Segment:
        return _hybrid().prepare(documents)

    def combine(self, segments: Sequence[Segment]) -> Index:
        return _hybrid().combine(segments)


def _hybrid() -> Ranker:
    # Our products are too small to share out, and OpenBLAS's threads spin after each one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from gateway.search.hybrid import HybridRanker

    return HybridRanker()
