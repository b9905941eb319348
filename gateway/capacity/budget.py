"""The memory budget, and the account through which one request draws on it.

Half of ``server.max_memory_bytes`` is for data: requests, upstreams' answers, the results that a batch
keeps, and answers that a client has not yet read. The other half is for the workers that parse and select.
They are apart so that a request never waits for a worker's memory behind data that waits for a worker.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gateway.capacity.shares import Shares
from gateway.capacity.workers import Workers
from gateway.protocol.account import LARGE, Account
from gateway.protocol.errors import LimitReached
from gateway.telemetry.activity import Activity

T = TypeVar("T")

PATIENCE = 30.0  # How long data waits for room.
# When memory is short, a client that has read nothing for this long loses its answer. That is therefore
# also the time after which a refused request can find room.
STALLED_SECONDS = 5
MAX_WAITING = 256  # Of one caller. Each holds some socket buffers that the budget does not count.

_WORST_GROWTH = 32  # A job on JSON may take this many times its bytes.
_MIN_WORK_BYTES = 32 * 2**20


class Budget:
    """Owns the count of the bytes that callers hold, and the workers. It outlives reloads."""

    def __init__(self, max_bytes: Callable[[], int], activity: Activity) -> None:
        self.data = Shares(lambda: max_bytes() // 2)
        self.work = Shares(lambda: max_bytes() // 2)
        self.slices = Shares(
            lambda: 1
        )  # However many large messages move, a turn of the loop moves one slice.
        self.workers = Workers()
        self.activity = activity


@dataclass(slots=True, eq=False)
class BudgetAccount(Account):
    """What one request holds of the budget. Its front clears it, unless a job has taken that over."""

    budget: Budget
    owner: str
    size: int = 0
    kept: bool = False

    async def take(self, amount: int) -> None:
        data, under_way = self.budget.data, self.size > LARGE
        try:
            if not data.fits(self.owner, amount, under_way=under_way):
                if data.waiting(self.owner) >= MAX_WAITING:
                    raise TimeoutError
                self.budget.activity.shortage("memory", "waited", self.owner)
            async with asyncio.timeout(PATIENCE):
                await data.take(self.owner, amount, under_way=under_way)
        except TimeoutError:
            self.budget.activity.shortage("memory", "refused", self.owner)
            message = "Your share of the gateway's memory (`server.max_memory_bytes`) is in use."
            raise LimitReached(message, STALLED_SECONDS) from None
        self.size += amount

    def try_take(self, amount: int) -> bool:
        if fits := self.budget.data.fits(self.owner, amount, under_way=self.size > LARGE):
            self.add(amount)
        else:
            self.budget.activity.shortage("memory", "dropped", self.owner)
        return fits

    def add(self, amount: int) -> None:
        self.size += amount
        self.budget.data.add(self.owner, amount)

    def give_back(self, amount: int) -> None:
        amount = min(amount, self.size)
        self.size -= amount
        self.budget.data.give_back(self.owner, amount)

    def keep(self) -> None:
        self.kept = True

    def clear(self) -> None:
        self.kept = False
        self.give_back(self.size)

    async def pace(self) -> None:
        await self.budget.slices.take(self.owner, 1)
        try:
            await asyncio.sleep(0)
        finally:
            self.budget.slices.give_back(self.owner, 1)

    def gives_way(self) -> bool:
        if must := self.budget.data.must_give_way(self.owner):
            self.budget.activity.shortage("memory", "dropped", self.owner)
        return must

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self.budget.workers.in_thread(self.owner, function, arguments)

    async def run(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        workers, work = self.budget.workers, self.budget.work
        if size <= LARGE:
            return await self.in_thread(function, *arguments)
        # The largest job leaves an eighth, so that others' smaller ones need not wait for it. But data that
        # a raised `max_message_bytes` has let in always gets the room to be copied.
        most = max(work.capacity() * 7 // 8, _MIN_WORK_BYTES + 4 * size)
        allowance = min(_MIN_WORK_BYTES + _WORST_GROWTH * size, most)
        if not work.fits(self.owner, allowance):
            self.budget.activity.shortage("workers", "waited", self.owner)
        await work.take(self.owner, allowance)
        try:
            return await workers.in_process(self.owner, allowance, function, arguments)
        except MemoryError:
            self.budget.activity.shortage("workers", "refused", self.owner)
            raise
        finally:
            work.give_back(self.owner, allowance)
