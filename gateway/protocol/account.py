"""What every floor knows of the memory budget. ``capacity/budget.py`` holds the budget itself."""

import io
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

# Data up to this size is handled on the event loop. Larger data needs room in the budget, and a worker.
LARGE = 256 * 2**10
# What a caller can keep in memory at will, a request or an unread answer, is counted from this size.
COUNTED = 16 * 2**10
DECODED_GROWTH = 8  # Python's objects for usual JSON take about this many times its bytes.


class Given:
    """An argument that a worker takes over, so that the gateway does not hold a copy while the work runs."""

    def __init__(self, value: Any, size: int) -> None:
        self._value, self.size = [value], size

    def take(self) -> Any:
        return self._value.pop()


def unwrapped(argument: Any) -> Any:
    return argument.take() if type(argument) is Given else argument


class Account:
    """The bytes that one request holds, and its way to the workers.

    This class counts nothing and works in place, which suits a request that came through no front.
    """

    __slots__ = ()

    size = 0
    kept = False

    async def take(self, amount: int) -> None:
        """Wait for room before the bytes are read. Raises ``LimitReached`` if none comes."""

    def try_take(self, amount: int) -> bool:
        return True

    def add(self, amount: int) -> None:
        """Count bytes that are in memory already."""

    def give_back(self, amount: int) -> None: ...

    def keep(self) -> None:
        """Have the front leave the account open, since the work outlives its request."""

    def clear(self) -> None:
        """Give everything back."""

    async def pace(self) -> None:
        """Wait between two slices of a large message, so that small calls are served in between."""

    async def join(self, pieces: Iterable[memoryview]) -> bytes:
        """Copy the pieces of a large message together, a slice at a time."""
        joined = io.BytesIO()
        for piece in pieces:
            for start in range(0, len(piece), LARGE):
                if joined.write(piece[start : start + LARGE]) == LARGE:
                    await self.pace()
        return joined.getvalue()

    def gives_way(self) -> bool:
        """Whether an answer that its client has stopped reading must be dropped to make room."""
        return False

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Do long work beside the event loop, when it is plain Python or cannot leave this process."""
        return function(*map(unwrapped, arguments))

    async def run(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        """Do long work on ``size`` bytes of data beside the event loop. Raises ``MemoryError``.

        Large work runs in another process, so the function must be a module's own, and change nothing.
        """
        return await self.in_thread(function, *arguments)
