"""What every store offers. Times are in seconds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from gateway.protocol.errors import StoreError
from gateway.store.bus import Bus


@dataclass(frozen=True, slots=True)
class Quota:
    """Says how long a blob is kept, and how many bytes of blobs one owner and all owners may keep."""

    ttl: float
    owner_bytes: int
    total_bytes: int

    def check(self, size: int) -> None:
        if size > (limit := min(self.owner_bytes, self.total_bytes)):
            raise StoreError(f"It is larger than the {limit} bytes that can be saved.")


class Store(ABC):
    """Keeps values, locks, counters and blobs, and has the channels that its ``bus`` runs on."""

    shared = False  # Whether other replicas see the same state.

    def __init__(self) -> None:
        self.bus = Bus(self)

    @abstractmethod
    async def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    async def put(self, key: str, value: bytes, ttl: float | None, owner: str = "") -> None:
        """A value that a caller can make at will names its ``owner``, so that it pushes out no other's."""

    @abstractmethod
    def lock(self, key: str) -> AbstractAsyncContextManager[object]:
        """Exclude everyone else who locks this key, on any replica."""

    @abstractmethod
    async def count(self, key: str, window: float) -> tuple[int, float]:
        """Count one event. Returns the events in the current window, and the time until it ends."""

    @abstractmethod
    async def save_blob(self, owner: str, key: str, blob: bytes, quota: Quota) -> None:
        """Keep a large value.

        Past the owner's share, the owner's oldest go. Past the total, whoever holds the most bytes, counting
        this value, loses their oldest. The value itself always stays.
        """

    @abstractmethod
    async def read_blob(self, key: str, start: int, end: int) -> bytes | None:
        """A slice of a blob, at a cost in proportion to the slice. None once the blob is gone."""

    async def publish(self, channel: str, message: bytes) -> int:
        """Send to the replicas that listen on ``channel``. Returns how many there are."""
        return 0

    async def listen(self, channels: Sequence[str], receive: Callable[[str, bytes], None]) -> None:  # noqa: B027
        """Hand ``receive`` the channel and the data of each message, until cancelled.

        The first channel must be this replica's own.
        """

    async def check(self) -> None:  # noqa: B027
        """Try everything that the gateway needs of the store. Raises ``StoreError``."""

    async def close(self) -> None:  # noqa: B027
        """Release the store's connections."""
