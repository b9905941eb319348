"""What every store offers. Times are in seconds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass


class StoreError(Exception):
    """The store cannot be reached, or has no room. The message is a whole sentence."""


@dataclass(frozen=True, slots=True)
class Quota:
    ttl: float
    owner_bytes: int
    total_bytes: int

    def check(self, size: int) -> None:
        if size > (limit := min(self.owner_bytes, self.total_bytes)):
            raise StoreError(f"It is larger than the {limit} bytes that can be saved.")


class Store(ABC):
    shared = False  # Whether other replicas see the same state.

    def __init__(self) -> None:
        self._hearers: dict[str, list[Callable[[bytes], None]]] = {}

    @abstractmethod
    async def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    async def put(self, key: str, value: bytes, ttl: float | None) -> None: ...

    @abstractmethod
    def lock(self, key: str) -> AbstractAsyncContextManager[object]:
        """Exclude everyone else who locks this key, on any replica."""

    @abstractmethod
    async def count(self, key: str, window: float) -> tuple[int, float]:
        """Count one event. Returns the events in the current window, and the time until it ends."""

    @abstractmethod
    async def save_blob(self, owner: str, key: str, blob: bytes, quota: Quota) -> None:
        """Keep a large value. To make room, the owner's oldest go first, then anyone's."""

    @abstractmethod
    async def read_blob(self, key: str, start: int, end: int) -> bytes | None:
        """A slice of a blob, at a cost in proportion to the slice. None once the blob is gone."""

    async def publish(self, channel: str, message: bytes) -> int:
        """Send to the replicas that listen on ``channel``. Returns how many there are."""
        return 0

    async def broadcast(self, topic: str, message: bytes) -> None:  # noqa: B027
        """Send to the other replicas. Topics, which have no spaces, share one subscription."""

    @contextmanager
    def hearing(self, topic: str, hear: Callable[[bytes], None]) -> Iterator[None]:
        """Hear the other replicas' broadcasts, as long as ``listen`` runs."""
        self._hearers.setdefault(topic, []).append(hear)
        try:
            yield
        finally:
            self._hearers[topic].remove(hear)
            if not self._hearers[topic]:
                del self._hearers[topic]

    async def listen(self, channels: Sequence[str], receive: Callable[[bytes], None]) -> None:  # noqa: B027
        """Hand ``receive`` what other replicas publish, until cancelled."""

    async def close(self) -> None:  # noqa: B027
        """Release the store's connections."""
