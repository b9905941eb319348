"""Writing to stdout or stderr from a thread, so that a reader who stops cannot stop the event loop."""

import os
import select
import threading
from contextlib import suppress


class Outlet:
    """It bypasses ``sys.stdout`` and ``sys.stderr``: a thread stuck in their lock would abort the exit."""

    def __init__(self, descriptor: int) -> None:
        self.unsent = 0  # In bytes. What to leave out when this grows is the owner's choice.
        self._descriptor = descriptor
        self._chunks: list[bytes] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def write(self, data: bytes) -> None:
        with self._changed:
            self._chunks.append(data)
            self.unsent += len(data)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()

    def wait(self, seconds: float) -> None:
        """Block until everything has been written, or for this long."""
        with self._changed:
            self._changed.wait_for(lambda: not self.unsent, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                chunks, self._chunks = self._chunks, []
            with suppress(OSError):  # Its reader has gone.
                self._send(memoryview(b"".join(chunks)))
            with self._changed:
                self.unsent -= sum(map(len, chunks))
                self._changed.notify_all()

    def _send(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # The parent process made it non-blocking.
                select.select([], [self._descriptor], [])
