"""The store of a single process. Everything in it expires and is bounded."""

import asyncio
import math
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from gateway.store.base import Quota, Store

MAX_KEYS = 50_000


@dataclass(frozen=True, slots=True)
class _Blob:
    """A large value, with its owner and the timer that removes it."""

    owner: str
    data: bytes
    expiry: asyncio.TimerHandle


@dataclass(slots=True)
class _Queue:
    """Holds some blobs' keys, oldest first, and their total size."""

    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)
    size: int = 0


class MemoryStore(Store):
    """Keeps everything in this process. When it is full, the least recently used values are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._values: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._blobs: dict[str, _Blob] = {}
        self._everyone = _Queue()
        self._queues: dict[str, _Queue] = {}

    async def get(self, key: str) -> bytes | None:
        found = self._values.get(key)
        if found is None or found[1] <= time.monotonic():
            return None
        self._values.move_to_end(key)
        return found[0]

    async def put(self, key: str, value: bytes, ttl: float | None) -> None:
        self._values[key] = (value, time.monotonic() + (math.inf if ttl is None else ttl))
        self._values.move_to_end(key)
        if len(self._values) > MAX_KEYS:
            self._values.popitem(last=False)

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
        for queue, limit in ((own, quota.owner_bytes), (self._everyone, quota.total_bytes)):
            queue.keys[key] = None
            queue.size += len(blob)
            while queue.size > limit:
                self._drop(next(iter(queue.keys)))

    async def read_blob(self, key: str, start: int, end: int) -> bytes | None:
        blob = self._blobs.get(key)
        return blob.data[start:end] if blob else None

    async def close(self) -> None:
        for key in list(self._blobs):
            self._drop(key)

    def _drop(self, key: str) -> None:
        blob = self._blobs.pop(key)
        blob.expiry.cancel()
        for queue in (self._queues[blob.owner], self._everyone):
            del queue.keys[key]
            queue.size -= len(blob.data)
        if not self._queues[blob.owner].keys:
            del self._queues[blob.owner]
