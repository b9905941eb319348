"""The one rule by which callers share anything that is scarce.

A caller may take more only while all that they would then hold is no more than what is free now. So one
caller can hold about half, two about two thirds, and a newcomer finds room. The rule needs no list of
callers and no quota for each. Packet switches share their buffers this way, as "dynamic thresholds".
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple


def is_fair(held: int, wanted: int, free: int) -> bool:
    return held + wanted <= free


class _Waiter(NamedTuple):
    """A wish that did not fit when it was made."""

    amount: int
    under_way: bool
    granted: asyncio.Future[None]


class Shares:
    """Counts what each caller holds of one resource, and serves those who wait, the lightest holder first."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self.capacity = capacity
        self.used = 0
        self._held: dict[str, int] = {}
        self._waiting: dict[str, deque[_Waiter]] = {}

    def fits(self, owner: str, amount: int, *, under_way: bool = False) -> bool:
        """Work that is ``under_way`` may pass its owner's share, since it frees what it holds by ending."""
        capacity = self.capacity()
        free = capacity - self.used
        if under_way and amount <= free - capacity // 4:
            return True
        return not self.used or is_fair(self._held.get(owner, 0), amount, free)

    def add(self, owner: str, amount: int) -> None:
        """Count an amount, whether or not it fits."""
        self.used += amount
        if held := self._held.pop(owner, 0) + amount:
            self._held[owner] = held

    def give_back(self, owner: str, amount: int) -> None:
        self.add(owner, -amount)
        self._serve_waiters()

    async def take(self, owner: str, amount: int, *, under_way: bool = False) -> None:
        """Wait until the amount fits, and count it."""
        if self.fits(owner, amount, under_way=under_way):
            self.add(owner, amount)
            return
        waiter = _Waiter(amount, under_way, asyncio.get_running_loop().create_future())
        queue = self._waiting.setdefault(owner, deque())
        queue.insert(0 if under_way else len(queue), waiter)
        try:
            await waiter.granted
        except asyncio.CancelledError:
            if not waiter.granted.cancelled():
                self.add(owner, -amount)
            self._serve_waiters()
            raise

    def waiting(self, owner: str) -> int:
        return len(self._waiting.get(owner, ()))

    def must_give_way(self, owner: str) -> bool:
        """Whether this owner should let go of what they hold and are not using."""
        if owner in self._waiting or not self.fits(owner, 0):
            return True
        return bool(self._waiting) and self._held.get(owner, 0) == max(self._held.values(), default=0)

    def _serve_waiters(self) -> None:
        while any(map(self._serve_next, sorted(self._waiting, key=lambda owner: self._held.get(owner, 0)))):
            pass

    def _serve_next(self, owner: str) -> bool:
        """Return whether the owner's queue moved. If so, it goes behind those of equally light holders."""
        queue = self._waiting[owner]
        amount, under_way, granted = queue[0]
        if not granted.cancelled():
            if not self.fits(owner, amount, under_way=under_way):
                return False
            self.add(owner, amount)
            granted.set_result(None)
        queue.popleft()
        del self._waiting[owner]
        if queue:
            self._waiting[owner] = queue
        return True
