"""The store of a single process. Everything in it expires and is bounded."""

import asyncio
import heapq
import math
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from gateway.store.base import Quota, Store

MAX_KEYS = 50_000
# Larger values have a budget of their own, so that they never push out counters and other small records.
SMALL_VALUE_BYTES = 256
MAX_LARGE_BYTES = 16 * 2**20
SWEEP_INTERVAL = 60.0


@dataclass(frozen=True, slots=True)
class _Blob:
    """A large value, with its owner and the timer that removes it."""

    owner: str
    data: bytes
    expiry: asyncio.TimerHandle


@dataclass(slots=True)
class _Queue:
    """Holds some keys, oldest first, and their values' total size."""

    keys: OrderedDict[str, int] = field(default_factory=OrderedDict)
    size: int = 0

    @property
    def oldest(self) -> str:
        return next(iter(self.keys))

    def add(self, key: str, size: int) -> None:
        self.keys[key] = size
        self.size += size

    def discard(self, key: str) -> None:
        self.size -= self.keys.pop(key, 0)


class MemoryStore(Store):
    """Keeps everything in this process. When it is full, the least recently used values are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._values: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self._large = _Queue()
        self._next_sweep: asyncio.TimerHandle | None = None
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._blobs: dict[str, _Blob] = {}
        self._blob_bytes = 0
        self._queues: dict[str, _Queue] = {}

    async def get(self, key: str) -> bytes | None:
        found = self._values.get(key)
        if found is None or found[1] <= time.monotonic():
            return None
        self._values.move_to_end(key)
        if key in self._large.keys:
            self._large.keys.move_to_end(key)
        return found[0]

    async def put(self, key: str, value: bytes, ttl: float | None) -> None:
        self._forget(key)
        self._values[key] = (value, time.monotonic() + (math.inf if ttl is None else ttl))
        if len(value) > SMALL_VALUE_BYTES:
            self._large.add(key, len(value))
            while self._large.size > MAX_LARGE_BYTES:
                self._forget(self._large.oldest)
        if len(self._values) > MAX_KEYS:
            self._forget(next(iter(self._values)))
        self._schedule_sweep()

    def _forget(self, key: str) -> None:
        self._values.pop(key, None)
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
        self._blobs[key] = _Blob(owner, blob, expiry)
        own = self._queues.setdefault(owner, _Queue())
        own.add(key, len(blob))
        self._blob_bytes += len(blob)
        while own.size > quota.owner_bytes:
            self._drop(own.oldest)
        if self._blob_bytes > quota.total_bytes:
            self._evict_from_the_heaviest(quota.total_bytes, spare=key)

    def _evict_from_the_heaviest(self, limit: int, spare: str) -> None:
        heaviest = [(-queue.size, owner, queue) for owner, queue in self._queues.items()]
        heapq.heapify(heaviest)
        while self._blob_bytes > limit:
            _, owner, queue = heapq.heappop(heaviest)
            if queue.keys and queue.oldest != spare:
                self._drop(queue.oldest)
                heapq.heappush(heaviest, (-queue.size, owner, queue))

    async def read_blob(self, key: str, start: int, end: int) -> bytes | None:
        blob = self._blobs.get(key)
        return blob.data[start:end] if blob else None

    async def close(self) -> None:
        if self._next_sweep:
            self._next_sweep.cancel()
        for key in list(self._blobs):
            self._drop(key)

    def _drop(self, key: str) -> None:
        blob = self._blobs.pop(key)
        blob.expiry.cancel()
        self._blob_bytes -= len(blob.data)
        self._queues[blob.owner].discard(key)
        if not self._queues[blob.owner].keys:
            del self._queues[blob.owner]
