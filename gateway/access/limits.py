"""Rate and concurrency limits. Past one, a call is refused with a time to retry; nothing queues."""

import math
from collections import Counter

from gateway.config.fields import Limits
from gateway.protocol.caller import Identity
from gateway.protocol.errors import LimitReached
from gateway.store import MemoryStore, Store, StoreError

WINDOW = 60


class Limiter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._while_store_is_down = MemoryStore()
        self._running: Counter[str] = Counter()

    async def admit(self, identity: Identity, upstream: str, limits: Limits) -> list[str]:
        """Count one call against its caller and its upstream. Give the result to ``release``."""
        held: list[str] = []
        try:
            await self._take(f"caller:{identity.id}", "You are", identity, held)
            await self._take(f"upstream:{upstream}", f"The server [{upstream}] is", limits, held)
        except BaseException:
            self.release(held)
            raise
        return held

    async def _take(self, key: str, who_is: str, limits: Identity | Limits, held: list[str]) -> None:
        if limits.concurrent_calls:
            if self._running[key] >= limits.concurrent_calls:
                raise LimitReached(f"{who_is} at the limit of {limits.concurrent_calls} calls at once.", 1)
            self._running[key] += 1
            held.append(key)
        if limits.calls_per_minute:
            try:
                calls, left = await self._store.count(f"rate:{key}", WINDOW)
            except StoreError:
                calls, left = await self._while_store_is_down.count(key, WINDOW)
            if calls > limits.calls_per_minute:
                what = f"{who_is} at the limit of {limits.calls_per_minute} calls a minute."
                raise LimitReached(what, max(math.ceil(left), 1))

    def release(self, held: list[str]) -> None:
        for key in held:
            self._running[key] -= 1
            if not self._running[key]:
                del self._running[key]
