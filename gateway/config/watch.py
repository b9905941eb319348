"""Noticing that a file changed. The path is polled, which sees a rename and a swapped link too."""

import asyncio
import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

INTERVAL = 0.5
# A program that never closes the file must not hold up a revocation for ever.
MAX_WAIT_FOR_WRITER = 30.0


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. Elsewhere, or for another user's file, it cannot be told."""
    if sys.platform != "linux":
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # A writer that comes while the lease is held causes a signal. This one is ignored by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


class Watch:
    """Waits for files to change. Make it before they are read, so that no change is missed."""

    def __init__(self, path: Path) -> None:
        self.asked = asyncio.Event()  # Set, it counts as a change.
        self._applied = {path: _stamp(path)}

    def add(self, path: Path) -> None:
        self._applied[path] = _stamp(path)

    async def change(self, retry_in: float | None = None) -> None:
        """Wait for a change or for ``retry_in`` seconds, and then until no file is being written.

        The first half of a config can be a valid one that lacks a ``deny``, so it must not be read.
        """
        seen, started = self._applied, time.monotonic()
        last_write = started
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL if seen == self._applied else INTERVAL / 5):
                    await self.asked.wait()
            before, seen, now = seen, {path: _stamp(path) for path in seen}, time.monotonic()
            changed = [path for path, stamp in seen.items() if stamp != self._applied.get(path)]
            if seen != before:
                last_write = now
            is_due = changed or (retry_in is not None and now >= started + retry_in)
            has_writer = now < last_write + MAX_WAIT_FOR_WRITER and any(map(_is_open_for_writing, changed))
            if self.asked.is_set() or (is_due and seen == before and not has_writer):
                self.asked.clear()
                self._applied = seen
                return
