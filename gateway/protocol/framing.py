"""Cutting a byte stream into lines and server-sent events, however it was chunked."""

import io
import re
from dataclasses import dataclass

KEEP_ALIVE = b": keep-alive\n\n"
EVENT_START, EVENT_END = b"event: message\ndata: ", b"\n\n"

_BOM = b"\xef\xbb\xbf"
_ENDS_KEPT = 200
_MAX_FIELD_BYTES = 2**15  # No id or name of an event is longer.
_MAX_NOISE_BYTES = 2**14
_TERMINAL_NOISE = re.compile(
    rb"(?:\x1b[\]P_][^\x07\x1b]*+(?:\x07|\x1b\\)"  # A window title, or a shell's marks.
    rb"|\x1b\[[0-?]*+[ -/]*+[@-~]|\x1b[ -/]*+[0-~]"  # Colours and cursor movements.
    rb"|(?!\[\s*\{)[^{\r\x1b]{0,200}(?:\r|\.\.\.|\xe2\x80\xa6|\x1b\[[012]?K)"  # An unfinished status line.
    rb"|[\x00-\x20.\x80-\xff])++"  # Control characters, a byte order mark, or a spinner.
)


class Oversized(bytes):
    """Stands for a line or an event that passed the limit. Only its two ends are kept."""


class _Collected:
    """The start of a message that is still arriving. Of one that passes the limit, only the ends are kept."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = io.BytesIO()  # It grows in place, and gives its bytes up without a copy.
        self.size, self.skipping = 0, False

    def add(self, data: bytes) -> None:
        self.size += self._buffer.write(data)
        if self.skipping or self.size > self._limit:
            with self._buffer.getbuffer() as whole:
                ends = bytes(whole[:_ENDS_KEPT]) + bytes(whole[_ENDS_KEPT:][-_ENDS_KEPT:])
            self._buffer, self.skipping = io.BytesIO(), True
            self.size = self._buffer.write(ends)

    def take(self) -> bytes:
        data = Oversized(self._buffer.getvalue()) if self.skipping else self._buffer.getvalue()
        self._buffer, self.size, self.skipping = io.BytesIO(), 0, False
        return data


class Lines:
    """Cuts a stream into lines that end in LF. A line past the limit comes out as ``Oversized``."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = _Collected(limit)

    def feed(self, chunk: bytes) -> list[bytes]:
        first, ended, rest = chunk.partition(b"\n")  # On a long line, it is far faster than ``split``.
        lines, rest = ([first], rest) if ended else ([], first)
        if b"\n" in rest:
            lines += rest.split(b"\n")
            rest = lines.pop()
        if len(chunk) > self._limit:
            lines = [Oversized(line) if len(line) > self._limit else line for line in lines]
        if lines and self._partial.size:
            self._partial.add(lines[0])
            lines[0] = self._partial.take()
        if rest:
            self._partial.add(rest)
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
        self._name, self._id = "", self.last_id
        self._line = b""  # The unfinished line, until it is known to be data.
        self._data = _Collected(self._limit)
        self._has_data = self._in_data = False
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
        *ended, unfinished = chunk.split(b"\n")
        events = [event for piece in ended if (event := self._end_line(piece))]
        if unfinished:
            self._continue_line(unfinished)
        return events

    @property
    def size(self) -> int:
        """The bytes that the unfinished event holds."""
        return self._data.size

    @property
    def skipping(self) -> bool:
        """Whether the unfinished event has already passed the limit."""
        return self._data.skipping

    def _continue_line(self, piece: bytes) -> None:
        """Data goes straight to its event, so that a long line is never copied whole."""
        if self._in_data:
            self._data.add(piece)
            return
        line = self._line + piece
        unmarked = line.removeprefix(_BOM) if self._first_line else line
        if unmarked.startswith(b"data:") and len(unmarked) > len(b"data:"):
            self._read(line)
            self._line, self._in_data = b"", True
        else:
            self._line = line[:_MAX_FIELD_BYTES]

    def _end_line(self, piece: bytes) -> Event | None:
        if self._in_data:
            self._data.add(piece)
            self._in_data = False
            return None
        line, self._line = self._line + piece, b""
        return self._read(line)

    def _read(self, line: bytes) -> Event | None:
        if self._first_line:
            line, self._first_line = line.removeprefix(_BOM), False
        if not line:
            event = Event(self._name or "message", self._data.take())
            self._name, self._has_data, self.last_id = "", False, self._id
            return event if event.data else None
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data.add(b"\n" + value if self._has_data else value)
            self._has_data = True
        elif field == b"event":
            self._name = value.decode(errors="replace")
        elif field == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace") or None
        elif field == b"retry" and value.isdigit():
            self.retry_seconds = int(value[:10]) / 1000
        return None


def sse_event(line: bytes) -> bytes:
    return EVENT_START + line + EVENT_END
