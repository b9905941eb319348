"""Rate and concurrency limits. Past one, a call is refused with a time to retry; nothing queues."""

import math
from collections import Counter

from gateway.config.fields import Limits
from gateway.protocol.caller import Identity
from gateway.protocol.errors import LimitReached
from gateway.store import MemoryStore, Store, StoreError

WINDOW = 60

_Subject = tuple[str, str, Identity | Limits]  # Its key, how a refusal names it, and its limits.


class Limiter:
    """Counts calls for each caller and upstream. Rates are shared through the store; concurrency is local."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._while_store_is_down = MemoryStore()
        self._running: Counter[str] = Counter()

    async def admit(self, identity: Identity, upstream: str, limits: Limits) -> list[str]:
        """Count one call against its caller and its upstream. Give the result to ``release``."""
        subjects: list[_Subject] = [
            (f"caller:{identity.id}", "You are", identity),
            (f"upstream:{upstream}", f"The server [{upstream}] is", limits),
        ]
        held: list[str] = []
        try:
            # Check concurrency before the rate, so that a refused call does not count against the rate.
            for key, who_is, allowed in subjects:
                if allowed.concurrent_calls:
                    held.append(self._take_place(key, who_is, allowed.concurrent_calls))
            for key, who_is, allowed in subjects:
                if allowed.calls_per_minute:
                    await self._count(key, who_is, allowed.calls_per_minute)
        except BaseException:
            self.release(held)
            raise
        return held

    def _take_place(self, key: str, who_is: str, limit: int) -> str:
        if self._running[key] >= limit:
            raise LimitReached(f"{who_is} at the limit of {limit} calls at once.", 1)
        self._running[key] += 1
        return key

    async def _count(self, key: str, who_is: str, limit: int) -> None:
        try:
            calls, left = await self._store.count(f"rate:{key}", WINDOW)
        except StoreError:
            calls, left = await self._while_store_is_down.count(key, WINDOW)
        if calls > limit:
            raise LimitReached(f"{who_is} at the limit of {limit} calls a minute.", max(math.ceil(left), 1))

    def release(self, held: list[str]) -> None:
        for key in held:
            self._running[key] -= 1
            if not self._running[key]:
                del self._running[key]
