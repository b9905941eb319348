"""The life of a sentence model: it is fetched, loaded, and given each listing's tools, in the background."""

import asyncio
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import structlog

from gateway.catalog.listing import Listing
from gateway.search.download import TOKENIZER, WEIGHTS, files_in, hashes, is_complete
from gateway.search.interface import ToolText
from gateway.tasks import Tasks

if TYPE_CHECKING:
    from gateway.search.sentences import VectorFile

T = TypeVar("T")
log = structlog.get_logger()

PATIENCE = 3.0  # How long after a listing's embedding began a search still waits for it.
FIRST_RETRY, LAST_RETRY = 300.0, 86_400.0
_BATCH = 32  # tools; listings take turns, so that a large one does not hold up a small one


class _Embedding(NamedTuple):
    """The work on one listing, and the time until which a search waits for it."""

    task: asyncio.Task[None]
    deadline: float


class SentenceModel:
    """Owns one model, and the vectors of the listings that are searched with it.

    Search never depends on it. While the model is being fetched, when it cannot be loaded, and while a tool
    that a search may see still lacks its vector, `similarities` is None and the ranker does without.
    """

    def __init__(self, source: str, state_dir: Path) -> None:
        """`source` is a name on the Hugging Face hub, or an absolute path. Work starts with `add`."""
        self._source, self._state_dir = source, state_dir
        self._tasks = Tasks()
        self._loading: asyncio.Task[VectorFile | None] | None = None
        self._downloading = asyncio.Event()
        self._embeddings: weakref.WeakKeyDictionary[Listing, _Embedding] = weakref.WeakKeyDictionary()
        self._vectors: weakref.WeakKeyDictionary[Listing, Any] = weakref.WeakKeyDictionary()
        # One thread leaves the other cores to calls, and the libraries keep megabytes for each thread.
        self._thread = ThreadPoolExecutor(1, "sentence-model")

    def add(self, listings: Sequence[Listing]) -> None:
        """Start to embed those that are new."""
        for listing in listings:
            if listing not in self._embeddings:
                task = self._tasks.spawn(self._embed(weakref.ref(listing)))
                self._embeddings[listing] = _Embedding(task, time.monotonic() + PATIENCE)

    async def wait(self, listings: Sequence[Listing]) -> None:
        """Wait briefly for these listings' vectors, but never for a download."""
        self.add(lacking := [listing for listing in listings if listing not in self._vectors])
        for task, deadline in [self._embeddings[listing] for listing in lacking]:
            if not task.done() and (seconds := deadline - time.monotonic()) > 0:
                download = self._tasks.spawn(self._downloading.wait())
                try:
                    await asyncio.wait([task, download], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    download.cancel()

    def similarities(self, query: str, groups: Sequence[Listing | int]) -> Any:
        """A score for each searchable tool of the listings. A number stands for that many hidden tools."""
        vectors = [each if isinstance(each, int) else self._vectors.get(each) for each in groups]
        if (file := _result(self._loading)) is None or any(each is None for each in vectors):
            return None
        return file.encoder.similarities(query, vectors)

    async def _embed(self, listing: "weakref.ref[Listing]") -> None:
        """It holds the listing weakly, and gives up when that has been replaced."""
        self._loading = self._loading or self._tasks.spawn(self._load())
        if (file := await asyncio.shield(self._loading)) is None:
            return
        batches: list[Any] = []
        while (current := listing()) and (tools := current.searchable[len(batches) * _BATCH :][:_BATCH]):
            texts = [ToolText.of(current, tool) for tool in tools]
            del current
            batches.append(await self._in_thread(file.vectors, texts))
        if current:
            self._vectors[current] = await self._in_thread(file.joined, batches)

    async def _load(self) -> "VectorFile | None":
        folder = Path(self._source) if Path(self._source).is_absolute() else await self._fetched(self._source)
        try:
            file = await self._in_thread(_open, folder, self._state_dir / "vectors.sqlite")
        except Exception as error:  # noqa: BLE001  The libraries raise plain exceptions for a bad file.
            log.warning("search.model_unavailable", model=self._source, reason=str(error)[:500])
            return None
        log.info("search.model_ready", model=self._source)
        return file

    async def _fetched(self, name: str) -> Path:
        folder, pause = self._state_dir / "models" / name.replace("/", "--"), FIRST_RETRY
        if not await self._in_thread(is_complete, folder, name):
            self._downloading.set()
            log.info("search.model_downloading", model=name, folder=str(folder))
            while reason := await self._download(folder, name):
                log.warning("search.model_unavailable", model=name, reason=reason, retry_in=pause)
                await asyncio.sleep(pause)
                pause = min(pause * 2, LAST_RETRY)
            self._downloading.clear()
        return folder

    async def _download(self, folder: Path, name: str) -> str:
        """Returns why it failed, if it did."""
        try:
            self._state_dir.mkdir(0o700, parents=True, exist_ok=True)
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "gateway.search.download", folder, name),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            return str(error)
        try:
            _, said = await child.communicate()
        finally:
            if child.returncode is None:
                child.kill()
                await child.communicate()
        last_line = said.decode(errors="replace").strip().rpartition("\n")[2][:500]
        return (last_line or "the download was ended") if child.returncode else ""

    def _in_thread(self, function: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def close(self) -> None:
        await self._tasks.cancel()


def _open(folder: Path, vectors: Path) -> "VectorFile":
    if not (files := files_in(folder)):
        raise ValueError(f"the folder must hold {TOKENIZER} and one of {', '.join(WEIGHTS)}")
    from gateway.search.sentences import Encoder, VectorFile

    return VectorFile(vectors, Encoder(files[0], files[1], identity="".join(hashes(files))))


def _result(task: asyncio.Task[Any] | None) -> Any:
    return task.result() if task and task.done() and not task.cancelled() and not task.exception() else None
