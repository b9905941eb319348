"""One upstream's tools as the hybrid ranker reads them. No number here depends on a second tool."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.search.glossary import long_form
from gateway.search.interface import ToolText
from gateway.search.text import schema_text, words
from gateway.search.word_vectors import TEXT_LENGTH, Floats, Word, directions, parts, scaled, word

Ints = NDArray[np.int32]

_BATCH = 12  # tools, which share the cost of each call to numpy
_FIELD_WORDS = 500
_LABEL_CHARACTERS = 200
_DESCRIPTION_CHARACTERS = 2000
# For each of `_fields`: what one use of a word counts for, and the field's share of the tool's vector.
_USE, _SHARE = np.array(
    [(3, 0.4), (2, 0.3), (0.5, 0), (1, 0), (1, 0.8), (0.7, 0.7), (0.7, 0.3)], np.float32
).T
_SATURATION = 0.3  # BM25's k1. It is low: that a tool has a word matters, and hardly how often.
_LENGTH_EFFECT = 0.3  # BM25's b
_USUAL_FIELD_WORDS = 20


def _fields(tool: ToolText) -> list[list[str]]:
    name, server = words(tool.short_name[:_LABEL_CHARACTERS]), words(tool.server[:_LABEL_CHARACTERS])
    prefix = words(tool.name.removesuffix(tool.short_name)[:_LABEL_CHARACTERS])
    implied = [part for text in name + server for part in (*parts(text), *long_form(text)) if part != text]
    return [
        name or [""],  # so that every tool has a word
        server,
        prefix + implied,
        words(tool.title[:_LABEL_CHARACTERS]),
        words(tool.description[:_DESCRIPTION_CHARACTERS]),
        words(schema_text(tool.schema)),
        words(tool.server_description[:_LABEL_CHARACTERS]),
    ]


@dataclass(frozen=True)
class HybridSegment:
    """Holds the words and the vector of each tool of one upstream."""

    names: list[tuple[str, str]]  # with and without the prefix
    vocabulary: list[Word]
    vectors: NDArray[np.int16]
    # The next three hold each tool's words in turn, the most telling first. `sizes` says how many it has.
    word_ids: Ints
    impacts: Floats  # from 0 to 1: how much the word is what the tool is about
    in_name: NDArray[np.bool_]
    sizes: Ints


def prepare(tools: Sequence[ToolText]) -> HybridSegment:
    """Takes at least one tool."""
    ids: dict[str, int] = defaultdict(count().__next__)
    batches = [_read(tools[at : at + _BATCH], ids) for at in range(0, len(tools), _BATCH)]
    names = [(tool.name, tool.short_name) for tool in tools]
    return HybridSegment(names, list(map(word, ids)), *map(np.concatenate, zip(*batches, strict=True)))


def _read(tools: Sequence[ToolText], ids: dict[str, int]) -> tuple[NDArray[Any], ...]:
    """These tools' part of a segment's arrays."""
    texts, counts = _count(tools)
    found = list(map(word, texts))
    weights = np.array([each.weight for each in found], np.float32)

    sums = np.rint(np.sqrt(counts) * weights * 4) @ directions(found).astype(np.float32)
    vectors = scaled((scaled(sums, TEXT_LENGTH) * _SHARE[:, None]).sum(axis=1), TEXT_LENGTH)

    excess = np.maximum(counts.sum(axis=2, keepdims=True) / _USUAL_FIELD_WORDS - 1, 0)
    all_uses = (counts * (_USE[:, None] / (1 + _LENGTH_EFFECT * excess))).sum(axis=1)
    rows, columns = np.nonzero(all_uses)
    uses = all_uses[rows, columns]
    order = np.lexsort((-uses * np.sqrt(weights[columns]), rows))
    word_ids = np.array([ids[text] for text in texts], np.int32)[columns]
    impacts = uses / (uses + _SATURATION)
    in_name = counts[rows, 0, columns] > 0
    sizes = np.bincount(rows).astype(np.int32)
    return vectors.astype(np.int16), word_ids[order], impacts[order], in_name[order], sizes


def _count(tools: Sequence[ToolText]) -> tuple[list[str], Floats]:
    """The distinct words, and how often each is used, by tool and field."""
    fields = [field[:_FIELD_WORDS] for tool in tools for field in _fields(tool)]
    ids: dict[str, int] = defaultdict(count().__next__)
    columns = np.fromiter(map(ids.__getitem__, chain(*fields)), np.intp)
    rows = np.repeat(np.arange(len(fields)), list(map(len, fields)))
    counts = np.bincount(rows * len(ids) + columns, minlength=len(fields) * len(ids))
    return list(ids), counts.astype(np.float32).reshape(len(tools), len(_USE), len(ids))
