"""What a word means, by the static token embeddings in the `wordllama` wheel.

Its two files are read directly. Importing `wordllama` would add a root log handler, and loading its
vocabulary into `tokenizers` takes 35 MB, a quarter of the gateway's memory, to split single words.
"""

import functools
import math
import os
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from importlib.metadata import distribution
from itertools import chain, pairwise
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.search.text import stem

WIDTH = 256
# Vectors have these lengths and hold whole numbers, whose products float32 sums without rounding.
# So a tool's score does not depend on where its row lies, and equal tools tie.
WORD_LENGTH = 256
TEXT_LENGTH = 2048
UNRELATED = 0.1  # the cosine up to which two vectors have nothing in common
_ROW_BYTES = 2 * WIDTH
_WORD_START = "▁"
_SHORTEST_PART = 3
_LETTERS_A_TOKEN = 2.7  # Rare words have about three, and random letters two.

Floats = NDArray[np.float32]


class Word(msgspec.Struct, frozen=True, gc=False):
    """One word, with its meaning as a direction and a weight."""

    text: str
    stem: str
    direction: bytes  # WIDTH signed bytes
    weight: float  # how much it says: about 6 for "get", and 24 for "screenshot"
    is_gibberish: bool  # The model can only spell it out, so its direction is chance.


@functools.cache
def _path(name: str) -> Path:
    return Path(str(distribution("wordllama").locate_file(f"wordllama/{name}")))


class _TokenIds:
    """Finds a token's row by the hash of its text. A dictionary of the texts would take 4 MB more."""

    def __init__(self, ids: dict[str, int]) -> None:
        self.size = len(ids)
        tokens = sorted(ids, key=hash)
        self._hashes, self._ids = array("q", map(hash, tokens)), array("i", map(ids.__getitem__, tokens))

    def get(self, token: str) -> int:
        """The row, or `size` for a text that is no token."""
        at = bisect_left(self._hashes, wanted := hash(token))
        return self._ids[at] if at < self.size and self._hashes[at] == wanted else self.size


@functools.cache
def _token_ids() -> _TokenIds:
    text = _path("tokenizers/l2_supercat_tokenizer_config.json").read_bytes()
    members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # Leaves the large merge table unparsed.
    return _TokenIds(msgspec.json.decode(members(members(text)["model"])["vocab"], type=dict[str, int]))


@functools.cache
def _table() -> tuple[int, int]:
    """The open file of vectors, and where in it the table starts: it follows a short header."""
    file = os.open(_path("weights/l2_supercat_256.safetensors"), os.O_RDONLY)
    return file, os.fstat(file).st_size - _token_ids().size * _ROW_BYTES


def _rows(tokens: Iterable[int]) -> NDArray[np.float16]:
    """Rows are read one by one, since a memory map soon brings all 16 MB of the table into the process."""
    file, start = _table()
    rows = b"".join([os.pread(file, _ROW_BYTES, start + token * _ROW_BYTES) for token in tokens])
    return np.frombuffer(rows, np.float16).reshape(-1, WIDTH)


def _whole(*texts: str) -> list[int]:
    """The tokens of those texts that have one to themselves."""
    ids = _token_ids()
    return [row for text in dict.fromkeys(texts) if (row := ids.get(_WORD_START + text)) < ids.size]


def _pieces(text: str) -> list[int]:
    """Byte-pair encoding: keep joining the two neighbours that make the earliest token.

    A character outside the vocabulary is left out, since its bytes would carry no meaning.
    """
    ids = _token_ids()
    pieces = [_WORD_START, *text]
    none = ids.size
    joins = [ids.get(a + b) for a, b in pairwise(pieces)]
    while (earliest := min(joins, default=none)) != none:
        at = joins.index(earliest)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        changed = slice(max(at - 1, 0), at + 2)
        joins[changed] = [ids.get(a + b) for a, b in pairwise(pieces[changed])]
    return [row for piece in pieces if piece != _WORD_START and (row := ids.get(piece)) != none]


def is_common(text: str) -> bool:
    return bool(_whole(text, text.title(), stem(text)))


@functools.lru_cache(maxsize=4096)
def parts(text: str, most: int = 3) -> tuple[str, ...]:
    """`heapsnapshot` is `heap` and `snapshot`. Empty unless the text is made of common words."""
    if _whole(text):
        return (text,)
    for cut in range(len(text) - _SHORTEST_PART, _SHORTEST_PART - 1, -1):
        if most > 1 and _whole(text[:cut]) and (rest := parts(text[cut:], most - 1)):
            return (text[:cut], *rest)
    return ()


@functools.lru_cache(maxsize=32768)
def word(text: str) -> Word:
    """The model knows some words only as `Tokyo` or `SQL`, so the cases with the fewest tokens count."""
    forms = [[token] for token in _whole(text, text.title(), text.upper())]
    forms = forms or [_pieces(text), _pieces(text.title())]
    fewest = min(map(len, forms))
    forms = [form for form in forms if len(form) == fewest]
    # Half of its meaning is its stem's, which brings "commits" and "committing" together.
    of_stem = _whole(root := stem(text)) * len(forms)
    rows = _rows(chain(*forms, of_stem))
    vector = rows.sum(axis=0, dtype=np.float32) / (len(forms) + len(of_stem))
    weight = math.sqrt(vector @ vector)
    direction = np.rint(vector * (WORD_LENGTH / (weight or 1))).astype(np.int8)
    is_gibberish = fewest > 1 and len(text.encode()) < _LETTERS_A_TOKEN * fewest
    return Word(text, root, direction.tobytes(), weight, is_gibberish)


def directions(words: Iterable[Word]) -> NDArray[np.int8]:
    return np.frombuffer(b"".join([word.direction for word in words]), np.int8).reshape(-1, WIDTH)


def scaled(vectors: Floats, length: int) -> Floats:
    lengths = np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
    whole: Floats = np.rint(vectors * (length / (lengths + 1e-9)))
    return whole


def relatedness(cosines: Floats) -> Floats:
    """From 0 to 1."""
    related: Floats = np.maximum(cosines - UNRELATED, 0) / (1 - UNRELATED)
    return related
