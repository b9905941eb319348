"""The sentence model at work: it turns a text into a vector, and keeps tools' vectors on disk.

Everything here blocks. `model.py` decides when it runs, and in which thread.
"""

import ctypes
import hashlib
import os
import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import structlog
from tokenizers import Tokenizer, Truncation

from gateway.search.interface import ToolText
from gateway.search.word_vectors import TEXT_LENGTH, Floats, scaled

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reports to its maker unless this is set first.

import onnxruntime  # type: ignore[import-untyped, import-not-found, unused-ignore]

log = structlog.get_logger()

_TOOL_TOKENS, _QUERY_TOKENS = 96, 64
_MAX_CHARACTERS = 1000
_MAX_STORED = 100_000  # vectors, of about 1 KB each
_NAME_BREAKS = re.compile(r"[_.-]+|(?<=[a-z])(?=[A-Z])")
# Models differ in the cosine that they give to texts with nothing in common. These measure it.
_UNRELATED = (
    "Create a calendar event",
    "Restart the database",
    "Convert a photo to text",
    "Get a stock price",
)


class Encoder:
    """Runs an ONNX model on one core. Any thread may call it, and it releases the interpreter meanwhile."""

    def __init__(self, weights: Path, tokenizer: Path, identity: str) -> None:
        self.identity = identity  # Vectors of different models must never meet.
        self._tokenizer = Tokenizer.from_file(str(tokenizer)).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.log_severity_level = 4  # It would write to stderr; its errors reach us as exceptions.
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        probes = np.array([self.vector(text) for text in _UNRELATED])
        self._floor = float((probes @ probes.T)[np.triu_indices(len(probes), 1)].mean()) / TEXT_LENGTH**2

    def vector(self, text: str, tokens: int = _TOOL_TOKENS) -> Floats:
        """Texts go one at a time: in a batch, a quantized model's vectors depend on their neighbours."""
        text = text[:_MAX_CHARACTERS].encode(errors="replace").decode()
        ids = np.array(
            [self._tokenizer.encode(text, padding=None, truncation=Truncation(max_length=tokens)).ids],
            np.int64,
        )
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        by_token = self._session.run(None, {name: inputs[name] for name in self._inputs})[0][0]
        return scaled(by_token.mean(axis=0), TEXT_LENGTH)

    def similarities(self, query: str, groups: Sequence[Floats | int]) -> Floats:
        """From about 0 to 1 for each row of the groups. A number stands for that many hidden tools."""
        wanted = self.vector(query, _QUERY_TOKENS)
        products = [
            np.zeros(each, np.float32) if isinstance(each, int) else each.dot(wanted) for each in groups
        ]
        cosines: Floats = np.concatenate(products) / TEXT_LENGTH**2
        return (cosines - self._floor) / (1 - self._floor)


def sentence(tool: ToolText) -> str:
    """What the model reads of a tool."""
    return f"{tool.server} {_NAME_BREAKS.sub(' ', tool.short_name)}: {tool.description or tool.title}"


class VectorFile:
    """Remembers vectors across restarts, in an SQLite file that several gateways may share.

    It is only a cache. If the file cannot be used, that is logged, and the vectors are computed each time.
    """

    def __init__(self, path: Path, encoder: Encoder) -> None:
        self._path, self.encoder = path, encoder
        self._warned = False
        self._computed = True  # Whether the model has been loaded or run since pages were given back.

    def vectors(self, tools: Sequence[ToolText]) -> Floats:
        texts = [sentence(tool)[:_MAX_CHARACTERS] for tool in tools]
        keys = [hashlib.sha256(ascii((self.encoder.identity, text)).encode()).digest()[:16] for text in texts]
        wanted = f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(keys))})"
        stored = dict(self._run((wanted, [keys])))
        new = {
            key: self.encoder.vector(text).astype("<i2").tobytes()
            for key, text in zip(keys, texts, strict=True)
            if key not in stored
        }
        if new:
            self._computed = True
            self._run(
                ("INSERT OR IGNORE INTO vectors VALUES (?, ?)", list(new.items())),
                ("DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?", [[_MAX_STORED]]),
            )
        stored |= new
        return np.array([np.frombuffer(stored[key], "<i2") for key in keys], np.float32)

    def joined(self, batches: Sequence[Floats]) -> Floats:
        """Ends the work on a listing. Loading and embedding leave some 12 MB of free pages with glibc."""
        vectors = np.concatenate(batches)
        if self._computed and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        self._computed = False
        return vectors

    def _run(self, *statements: tuple[str, Sequence[Sequence[object]]]) -> list[tuple[bytes, bytes]]:
        """Runs each statement once for each of its lists of values, in one transaction."""
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB)")
                return [
                    row for sql, lists in statements for each in lists for row in database.execute(sql, each)
                ]
        except (sqlite3.Error, OSError) as error:
            if not self._warned:
                log.warning("search.vectors_not_kept", file=str(self._path), reason=str(error))
            self._warned = True
            return []
