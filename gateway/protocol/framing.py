"""Cutting a byte stream into lines and server-sent events, however it was chunked."""

import re
from dataclasses import dataclass

KEEP_ALIVE = b": keep-alive\n\n"

_ENDS_KEPT = 200
_MAX_NOISE_BYTES = 2**14
_TERMINAL_NOISE = re.compile(
    rb"(?:\x1b[\]P_][^\x07\x1b]*+(?:\x07|\x1b\\)"  # A window title, or a shell's marks.
    rb"|\x1b\[[0-?]*+[ -/]*+[@-~]|\x1b[ -/]*+[0-~]"  # Colours and cursor movements.
    rb"|(?!\[\s*\{)[^{\r\x1b]{0,200}(?:\r|\.\.\.|\xe2\x80\xa6|\x1b\[[012]?K)"  # An unfinished status line.
    rb"|[\x00-\x20.\x80-\xff])++"  # Control characters, a byte order mark, or a spinner.
)


class Oversized(bytes):
    """Stands for a line or an event that passed the limit. Only its two ends are kept."""


class Lines:
    """Cuts a stream into lines that end in LF. A line past the limit comes out as ``Oversized``."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self.skipping = False

    def feed(self, chunk: bytes) -> list[bytes]:
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            self._partial += lines[0]
            lines[0] = Oversized(self._partial) if self.skipping else bytes(self._partial)
            self._partial, self.skipping = bytearray(), False
        if rest:
            self._partial += rest
            if self.skipping or len(self._partial) > self._limit:
                del self._partial[_ENDS_KEPT:-_ENDS_KEPT]
                self.skipping = True
        if lines and (len(chunk) > self._limit or len(lines[0]) > self._limit):
            return [Oversized(line) if len(line) > self._limit else line for line in lines]
        return lines


def without_terminal_noise(line: bytes) -> bytes:
    """Drop what a shell or a progress bar left in front of a message.

    Other text stays, because a log line such as ``Received: {...}`` quotes a message that is not for us.
    """
    noise = None if line.startswith(b"{") else _TERMINAL_NOISE.match(line, 0, _MAX_NOISE_BYTES)
    return type(line)(line[noise.end() :]) if noise else line


@dataclass(frozen=True, slots=True)
class Event:
    """One server-sent event. Its name is ``message`` unless the stream gave another."""

    name: str
    data: bytes


class Events:
    """Parses ``text/event-stream``, and remembers where and when to resume."""

    def __init__(self, limit: int) -> None:
        self.last_id: str | None = None
        self.retry_seconds: float | None = None
        self._limit = limit
        self.reconnect()

    def reconnect(self) -> None:
        """Forget the event that a lost connection left unfinished."""
        self._lines = Lines(self._limit + len(b"data: "))
        self._name, self._id = "", self.last_id
        self._data = bytearray()
        self._skipping = False
        self._after_cr = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return [event for line in self._lines.feed(chunk) if (event := self._read(line))]

    @property
    def skipping(self) -> bool:
        """Whether the unfinished event has already passed the limit."""
        return self._skipping or self._lines.skipping

    def _read(self, line: bytes) -> Event | None:
        oversized = type(line) is Oversized
        if self._first_line:
            line, self._first_line = line.removeprefix(b"\xef\xbb\xbf"), False
        if not line:
            event = Event(self._name or "message", (Oversized if self._skipping else bytes)(self._data[:-1]))
            self._name, self._data, self._skipping, self.last_id = "", bytearray(), False, self._id
            return event if event.data else None
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data += value + b"\n"
            if oversized or len(self._data) > self._limit + 1:
                del self._data[_ENDS_KEPT:-_ENDS_KEPT]
                self._skipping = True
        elif field == b"event":
            self._name = value.decode(errors="replace")
        elif field == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace") or None
        elif field == b"retry" and value.isdigit():
            self.retry_seconds = int(value[:10]) / 1000
        return None


def sse_event(line: bytes) -> bytes:
    return b"event: message\ndata: " + line + b"\n\n"
