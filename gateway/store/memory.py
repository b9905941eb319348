"""The store of a single process. Everything in it expires and is bounded."""

import asyncio
import heapq
import io
import math
import time
from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from gateway.store.base import Quota, Store

MAX_KEYS = 50_000
# Larger values have a budget of their own, so that they never push out counters and other small records.
SMALL_VALUE_BYTES = 256
MAX_LARGE_BYTES = 16 * 2**20
SWEEP_INTERVAL = 60.0
_COPIED_AT_ONCE = 2**17  # A longer copy would hold up the event loop.


@dataclass(frozen=True, slots=True)
class _Blob:
    """A large value, with the timer that removes it."""

    data: bytes
    expiry: asyncio.TimerHandle


class _Holdings:
    """Knows who owns some keys and how much each weighs, so that the heaviest owner can give way first."""

    def __init__(self) -> None:
        self.total = 0
        self.weights: dict[str, int] = {}  # By owner.
        self._keys: dict[str, OrderedDict[str, int]] = {}  # Each owner's, the oldest first.
        self._owners: dict[str, str] = {}

    def add(self, owner: str, key: str, weight: int) -> None:
        self._owners[key] = owner
        self._keys.setdefault(owner, OrderedDict())[key] = weight
        self.weights[owner] = self.weights.get(owner, 0) + weight
        self.total += weight

    def touch(self, key: str) -> None:
        if (owner := self._owners.get(key)) is not None:
            self._keys[owner].move_to_end(key)

    def discard(self, key: str) -> None:
        if (owner := self._owners.pop(key, None)) is not None:
            weight = self._keys[owner].pop(key)
            self.weights[owner] -= weight
            self.total -= weight
            if not self._keys[owner]:
                del self._keys[owner], self.weights[owner]

    def oldest(self, owner: str) -> str:
        return next(iter(self._keys[owner]))

    def oldest_of_the_heaviest(self, spare: str) -> str:
        heaviest = map(
            self.oldest, heapq.nsmallest(2, self.weights, key=lambda owner: (-self.weights[owner], owner))
        )
        return next((key for key in heaviest if key != spare), spare)


class MemoryStore(Store):
    """Keeps everything in this process. When it is full, whoever holds the most loses their oldest."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, tuple[bytes, float]] = {}
        self._by_count, self._large = _Holdings(), _Holdings()
        self._next_sweep: asyncio.TimerHandle | None = None
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._blobs: dict[str, _Blob] = {}
        self._blob_bytes = _Holdings()

    async def get(self, key: str) -> bytes | None:
        found = self._values.get(key)
        if found is None or found[1] <= time.monotonic():
            return None
        self._by_count.touch(key)
        self._large.touch(key)
        return found[0]

    async def put(self, key: str, value: bytes, ttl: float | None, owner: str = "") -> None:
        self._forget(key)
        self._values[key] = (value, time.monotonic() + (math.inf if ttl is None else ttl))
        self._by_count.add(owner, key, 1)
        if len(value) > SMALL_VALUE_BYTES:
            self._large.add(owner, key, len(value))
            while self._large.total > MAX_LARGE_BYTES:
                self._forget(self._large.oldest_of_the_heaviest(spare=key))
        if len(self._values) > MAX_KEYS:
            self._forget(self._by_count.oldest_of_the_heaviest(spare=key))
        self._schedule_sweep()

    def _forget(self, key: str) -> None:
        self._values.pop(key, None)
        self._by_count.discard(key)
        self._large.discard(key)

    def _schedule_sweep(self) -> None:
        if self._values and not self._next_sweep:
            self._next_sweep = asyncio.get_running_loop().call_later(SWEEP_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        """Give back the memory of expired values, which nobody may ever ask for again."""
        now, self._next_sweep = time.monotonic(), None
        for key in [key for key, (_, expiry) in self._values.items() if expiry <= now]:
            self._forget(key)
        self._schedule_sweep()

    def lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def count(self, key: str, window: float) -> tuple[int, float]:
        counted = await self.get(key)
        left = window if counted is None else self._values[key][1] - time.monotonic()
        events = int(counted or 0) + 1
        await self.put(key, b"%d" % events, left)
        return events, left

    async def save_blob(self, owner: str, key: str, blob: bytes, quota: Quota) -> None:
        quota.check(len(blob))
        expiry = asyncio.get_running_loop().call_later(quota.ttl, self._drop, key)
        self._blobs[key] = _Blob(blob, expiry)
        self._blob_bytes.add(owner, key, len(blob))
        while self._blob_bytes.weights[owner] > quota.owner_bytes:
            self._drop(self._blob_bytes.oldest(owner))
        while self._blob_bytes.total > quota.total_bytes:
            self._drop(self._blob_bytes.oldest_of_the_heaviest(spare=key))

    async def read_blob(self, key: str, start: int, end: int) -> bytes | None:
        blob = self._blobs.get(key)
        if blob is None:
            return None
        wanted, copy = memoryview(blob.data)[start:end], io.BytesIO()
        for offset in range(0, len(wanted), _COPIED_AT_ONCE):
            if offset:
                await asyncio.sleep(0)
            copy.write(wanted[offset : offset + _COPIED_AT_ONCE])
        return copy.getvalue()

    async def close(self) -> None:
        if self._next_sweep:
            self._next_sweep.cancel()
        for key in list(self._blobs):
            self._drop(key)

    def _drop(self, key: str) -> None:
        self._blobs.pop(key).expiry.cancel()
        self._blob_bytes.discard(key)
