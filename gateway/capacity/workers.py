"""Runs callers' long work beside the event loop: on small data in threads, and on large data in processes.

A thread is no help with large data, because the JSON codec holds the interpreter's lock for a whole message.
A process also uses another core, has a limit on its memory, and is killed when its request is cancelled.
Reloads and listings use the event loop's own executor, so they never queue behind anything here.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, cast

import structlog

from gateway.capacity.shares import Shares
from gateway.capacity.worker import send
from gateway.protocol.account import unwrapped

T = TypeVar("T")

log = structlog.get_logger()

MAX_THREADS = 2
MAX_PROCESSES = 4
IDLE_SECONDS = 30.0
_NICENESS = 10  # The event loop comes first, yet a worker still advances on a busy machine.


class _Process:
    """One worker process. Its methods block, so all but ``kill`` run in a thread."""

    def __init__(self) -> None:
        self._socket, self._their_socket = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        # It gets none of the gateway's secrets. The second variable has glibc return large blocks at once.
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_MMAP_THRESHOLD_": str(2**18)}
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with self._their_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gateway.capacity.worker"],
                stdin=self._their_socket.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                process_group=0,  # Ctrl-C begins a drain, which still needs the workers.
            )
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _NICENESS)

    def has_ended(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def call(self, allowance: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Return the function's value and its error. The event loop runs between any two reads or writes."""
        if self._process is None:
            self._start()
        send((allowance, function, arguments), self._socket)
        with self._socket.makefile("rb") as stream:
            return pickle.load(stream)

    def kill(self) -> None:
        """Make a running ``call`` fail at once."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._process:
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._socket.close()
        self._their_socket.close()
        if self._process:
            self._process.wait()


class Workers:
    """Owns the threads and the processes, and gives each caller a fair share of both.

    A process is started when it is first needed, and ends when it has been idle for a while.
    """

    def __init__(self) -> None:
        self._thread_turns, self._process_turns = Shares(lambda: MAX_THREADS), Shares(lambda: MAX_PROCESSES)
        self._threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="callers")
        self._couriers = ThreadPoolExecutor(MAX_PROCESSES + 1, thread_name_prefix="workers")
        self._idle: dict[_Process, asyncio.TimerHandle] = {}
        self._loop = asyncio.get_running_loop()

    async def in_thread(self, owner: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        await self._thread_turns.take(owner, 1)
        running = self._loop.run_in_executor(self._threads, function, *map(unwrapped, arguments))
        # A thread cannot be stopped, so its turn lasts until it ends, even if the request is cancelled.
        running.add_done_callback(lambda _: self._thread_turns.give_back(owner, 1))
        return await asyncio.shield(running)

    async def in_process(
        self, owner: str, allowance: int, function: Callable[..., T], arguments: tuple[Any, ...]
    ) -> T:
        """Raises ``MemoryError`` if the work needs over ``allowance`` bytes, or its process is killed."""
        await self._process_turns.take(owner, 1)
        try:
            value, error = await self._call(self._idle_or_new(), allowance, function, arguments)
        finally:
            self._process_turns.give_back(owner, 1)
        if error:
            raise error
        return cast(T, value)

    def _idle_or_new(self) -> _Process:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if not process.has_ended():
                return process
            process.close()
        return _Process()

    async def _call(self, process: _Process, *job: Any) -> Any:
        running = self._couriers.submit(process.call, *job)
        try:
            outcome = await asyncio.wrap_future(running)
        except BaseException as error:
            process.kill()
            running.add_done_callback(lambda _: process.close())
            if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                log.warning("worker.lost", reason=repr(error))
                raise MemoryError("its worker process was killed") from None
            raise
        self._idle[process] = self._loop.call_later(IDLE_SECONDS, self._retire, process)
        return outcome

    def _retire(self, process: _Process) -> None:
        self._idle.pop(process).cancel()
        self._couriers.submit(process.close)

    async def close(self) -> None:
        for process in list(self._idle):
            self._retire(process)
        self._threads.shutdown(wait=False)
        await asyncio.to_thread(self._couriers.shutdown)
