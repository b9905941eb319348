"""Deadlines that are set for every request and seldom reached.

A timer of the event loop for each would be a tenth of a call's cost, so they share one.
"""

import asyncio
import math
from collections.abc import Callable

# Each ring looks at every alarm, so those that are close together ring as one.
PRECISION = 0.02
# The loop holds its timer, and so this object, until it wakes; the owner may be long gone by then.
LONGEST_SLEEP = 1.0


class Alarms:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: dict[Callable[[], None], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def set(self, ring: Callable[[], None], seconds: float) -> None:
        """Setting the same one again moves it."""
        self._due[ring] = at = self._loop.time() + seconds
        if at < self._next:
            self._wake_at(at)

    def clear(self, ring: Callable[[], None]) -> None:
        self._due.pop(ring, None)

    def _wake_at(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next = min(at, self._loop.time() + LONGEST_SLEEP)
        self._timer = self._loop.call_at(self._next, self._wake)

    def _wake(self) -> None:
        now, self._next = self._loop.time(), math.inf
        reached = [ring for ring, at in self._due.items() if at <= now]
        for ring in reached:
            del self._due[ring]
        if self._due:
            self._wake_at(max(min(self._due.values()), now + PRECISION))
        for ring in reached:
            ring()
