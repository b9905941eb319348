"""The worker processes in which scripts run, and the limits that hold inside them."""

import asyncio
import os
import resource
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.capacity.shares import is_fair
from gateway.protocol.account import Account
from gateway.protocol.caller import RequestContext
from gateway.protocol.errors import LimitReached
from gateway.tasks import Tasks

if TYPE_CHECKING:
    from pydantic_monty import AsyncMonty, AsyncMontySession

MAX_WORKERS = 32
MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 256 * 2**20
IDLE_SECONDS = 60.0
_METER_INTERVAL = 0.02
_NICENESS = 10  # A script that spins yields the CPU to the gateway and its upstreams.


class _Meter:
    """Counts what a script's process grows by towards the memory budget, and kills it if there is no room.

    Reserving ``MAX_MEMORY_BYTES`` for each script instead would leave room for only one or two at a time.
    """

    def __init__(self, pid: int, account: Account) -> None:
        self._pid, self._account = pid, account
        self._counted, self._killed = 0, False
        self._timer = asyncio.get_running_loop().call_later(_METER_INTERVAL, self._measure)

    def _measure(self) -> None:
        with suppress(OSError):  # Only Linux has the file, and only while the process lives.
            _, resident, shared, *_ = map(int, Path(f"/proc/{self._pid}/statm").read_text().split())
            growth = max((resident - shared) * resource.getpagesize() - self._counted, 0)
            if growth and not self._account.try_take(growth):
                self._killed = True
                os.kill(self._pid, signal.SIGKILL)
                return
            self._counted += growth
            self._timer = asyncio.get_running_loop().call_later(_METER_INTERVAL, self._measure)

    def stop(self) -> None:
        """Raises ``LimitReached`` if the script was killed."""
        self._timer.cancel()
        self._account.give_back(self._counted)
        if self._killed:
            raise LimitReached("The script was stopped: your share of the gateway's memory is in use.", 5)


class Workers:
    """Owns the pool of Monty processes. The first script opens it, and it closes when none has run lately.

    A script keeps its worker while it waits for its calls, so a caller may take another only while they
    hold fewer than are free. One caller can then hold half of them, which leaves room for others.
    """

    def __init__(self) -> None:
        self._pool: AsyncMonty | None = None
        self._opening = asyncio.Lock()
        self._held: Counter[str] = Counter()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._closing = Tasks()

    @property
    def in_use(self) -> int:
        return self._held.total()

    @asynccontextmanager
    async def session(self, context: RequestContext, max_pauses: int) -> AsyncIterator["AsyncMontySession"]:
        """A new interpreter, which shares nothing with an earlier one. Raises ``LimitReached``."""
        identity, meter = context.identity, None
        held = self._held[identity.id]
        if not is_fair(held, 1, MAX_WORKERS - self.in_use) or held >= (
            identity.concurrent_calls or MAX_WORKERS
        ):
            raise LimitReached(f"No more scripts can run for you at once; {held} of yours are running.", 1)
        self._held[identity.id] += 1
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            checkout = (self._pool or await self._open()).checkout(
                limits={
                    "max_feed_duration_secs": MAX_CPU_SECONDS,
                    "max_memory": MAX_MEMORY_BYTES,
                    "max_suspensions": max_pauses,
                },
                os_policy={"sleep": "call_host"},  # So that sleep counts towards the script's own deadline.
            )
            async with checkout as session:
                if pid := session.worker_pid:
                    _lower_priority(pid)
                    meter = _Meter(pid, context.account)
                try:
                    yield session
                finally:
                    if meter:
                        meter.stop()
        finally:
            self._held -= Counter([identity.id])
            if not self._held:
                self._idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_pool)

    async def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._close_pool()
        await self._closing.finish()

    async def _open(self) -> "AsyncMonty":
        from pydantic_monty import AsyncMonty

        async with self._opening:
            if self._pool is None:
                self._pool = await AsyncMonty(
                    min_processes=0,
                    max_processes=MAX_WORKERS,
                    # Only Linux has the CPU clock, which does not charge a script for a busy machine.
                    execution_clock="cpu" if sys.platform == "linux" else "wall",
                    request_timeout=30 * MAX_CPU_SECONDS,
                ).__aenter__()
            return self._pool

    def _close_pool(self) -> None:
        if pool := self._pool:
            self._pool = None
            self._closing.spawn(_closed(pool))


def _lower_priority(pid: int) -> None:
    """On Linux each thread has a priority of its own. If the process has died, its first use will say so."""
    with suppress(OSError):
        threads = Path(f"/proc/{pid}/task").iterdir() if sys.platform == "linux" else [Path(str(pid))]
        for thread in threads:
            os.setpriority(os.PRIO_PROCESS, int(thread.name), _NICENESS)


async def _closed(pool: "AsyncMonty") -> None:
    await pool.__aexit__(None, None, None)
