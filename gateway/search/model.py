"""Word vectors from the static token embeddings in the `wordllama` wheel.

The two files are read directly. Importing `wordllama` would add a root log handler, and loading its
vocabulary into `tokenizers` takes 35 MB, a quarter of the gateway's memory, to split single words.
"""

import functools
from importlib.metadata import distribution
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

WIDTH = 256
_WORD_START = "▁"

Floats = NDArray[np.float32]


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int]


class _TokenizerFile(msgspec.Struct):
    model: _Vocabulary


class Model:
    def __init__(self) -> None:
        folder = Path(str(distribution("wordllama").locate_file("wordllama")))
        tokenizer = folder / "tokenizers/l2_supercat_tokenizer_config.json"
        self._ids = msgspec.json.decode(tokenizer.read_bytes(), type=_TokenizerFile).model.vocab
        # The file is a short header and then the one table.
        weights = np.memmap(folder / "weights/l2_supercat_256.safetensors", np.float16, "r")
        self._table = np.asarray(weights[-len(self._ids) * WIDTH :]).reshape(-1, WIDTH)

    def tokens(self, word: str) -> list[int]:
        """Byte-pair encoding: keep joining the two neighbours that make the earliest token.

        A character outside the vocabulary is left out, since its bytes would carry no meaning.
        """
        ids = self._ids
        if _WORD_START + word in ids:
            return [ids[_WORD_START + word]]
        pieces = [_WORD_START, *word]
        while joins := [(ids[a + b], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in ids]:
            _, at = min(joins)
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return [ids[piece] for piece in pieces if piece in ids and piece != _WORD_START]

    def vector(self, word: str) -> Floats:
        vector: Floats = self._table[self.tokens(word)].sum(axis=0, dtype=np.float32)
        return vector


@functools.cache
def model() -> Model:
    return Model()
