"""Noticing that a file changed. The path is polled, which sees a rename and a swapped link too."""

import asyncio
from contextlib import suppress
from pathlib import Path

INTERVAL = 0.5


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


class Watch:
    """Waits for files to change. Make it before they are read, so that no change is missed."""

    def __init__(self, path: Path) -> None:
        self.asked = asyncio.Event()  # Set, it counts as a change.
        self._applied = {path: _stamp(path)}

    def add(self, path: Path) -> None:
        self._applied[path] = _stamp(path)

    async def change(self) -> None:
        """Wait for a change, and then until the file is no longer being written."""
        seen = self._applied
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL if seen == self._applied else INTERVAL / 5):
                    await self.asked.wait()
            before, seen = seen, {path: _stamp(path) for path in seen}
            changed, still_being_written = seen != self._applied, seen != before
            if self.asked.is_set() or (changed and not still_being_written):
                self.asked.clear()
                self._applied = seen
                return
