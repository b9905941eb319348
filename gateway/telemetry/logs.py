"""Logs on stderr: readable on a terminal, JSON anywhere else."""

import asyncio
import atexit
import errno
import json
import logging
import os
import re
import select
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict

from gateway.telemetry.redaction import redact, redact_value

FLUSH_DELAY = 0.02
# A reader may fall this far behind, some 80,000 audit events, before lines are dropped and counted.
MAX_UNSENT_BYTES = 16 * 2**20
EXIT_WAIT_SECONDS = 1.0
MAX_LIBRARY_MESSAGE = 500

# These fields hold the gateway's own names, words and URLs. Any other may quote someone else's text.
_OWN_FIELDS = frozenset(
    {
        "event",
        "caller",
        "endpoint",
        "upstream",
        "method",
        "name",
        "tool",
        "outcome",
        "ms",
        "kind",
        "url",
        "revision",
    }
)

_encode = msgspec.json.Encoder(enc_hook=str).encode
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")


class ThreadedWriter:
    """Writes to stdout or stderr from a thread, so that a reader who stops cannot stop the event loop.

    It bypasses ``sys.stdout`` and ``sys.stderr``, because a thread stuck in their lock would abort the exit.
    """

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


class _Stderr:
    """Gathers the lines of a moment into one write, which keeps a system call out of every tool call."""

    def __init__(self) -> None:
        self.finish: Callable[[str], str] = str
        self.takes_json_info = False
        self.writer = ThreadedWriter(2)
        self._dropped = 0
        self._lines: list[str] = []
        self._flusher: asyncio.AbstractEventLoop | None = None

    def write(self, line: str) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # Another thread, which must leave the loop's lines alone.
            self._send([line])
            return
        self._lines.append(line)
        if self._flusher is not loop:
            self._flusher = loop
            loop.call_later(FLUSH_DELAY, self.flush)

    debug = info = warning = error = critical = write

    def flush(self) -> None:
        lines, self._lines, self._flusher = self._lines, [], None
        if lines:
            self._send(lines)

    def _send(self, lines: list[str]) -> None:
        if self.writer.unsent > MAX_UNSENT_BYTES:
            self._dropped += len(lines)
            return
        self.writer.write((self.finish("\n".join(lines)) + "\n").encode(errors="backslashreplace"))
        if dropped := self._dropped:
            self._dropped = 0
            structlog.get_logger().error("log.dropped", lines=dropped)


_stderr = _Stderr()


def flush_logs() -> None:
    """Blocks until the lines are written, but only briefly if nothing reads them."""
    _stderr.flush()
    _stderr.writer.wait(EXIT_WAIT_SECONDS)


atexit.register(flush_logs)


def _without_secrets(_: Any, level: str, event: EventDict) -> EventDict:
    for key in event.keys() - _OWN_FIELDS:
        if type(value := event[key]) is str:
            event[key] = redact(value)
        elif value and key != "exc_info" and not isinstance(value, int | float):
            try:
                event[key] = redact_value(value)
            except UnicodeEncodeError:
                event[key] = redact(ascii(value))
    return event


def _as_json(_: Any, level: str, event: EventDict) -> str:
    if "exc_info" in event:
        event["exception"] = _traceback(event.pop("exc_info"))
    event["level"], event["time"] = level, datetime.now(UTC)
    try:
        return _encode(event).decode()
    except UnicodeEncodeError:  # A token's claim or a file's name can hold half of a surrogate pair.
        return json.dumps({**event, "time": msgspec.to_builtins(event["time"])}, default=str)


def log_many(name: str, events: list[EventDict]) -> None:
    """Log events at the level `info`. As JSON they skip structlog, which would cost each call a twentieth."""
    for event in events:
        if not _stderr.takes_json_info:
            structlog.get_logger().info(name, **event)
            continue
        if not _OWN_FIELDS.issuperset(event):
            _without_secrets(None, "info", event)
        event["event"] = name
        _stderr.write(_as_json(None, "info", event))


def _finish_json(lines: str) -> str:
    """Only ASCII goes out: some other characters end a line, or drive the terminal that shows the log."""
    return lines if lines.isascii() else _BEYOND_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], lines)


def _as_safe_text(_: Any, level: str, event: EventDict) -> EventDict:
    """Text from a peer must not start a new line or drive the terminal."""
    cause = event.pop("exc_info", None)
    safe = {key: value if type(value) in (int, float) else _printable(value) for key, value in event.items()}
    return {**safe, "exception": _traceback(cause)} if cause else safe


def _printable(value: object) -> str:
    text = str(value)
    return text if text.isprintable() else repr(text)[1:-1]


def _traceback(exc_info: object) -> str:
    """Where it happened and what kind it was. An exception's message may quote a call's arguments."""
    error = exc_info if isinstance(exc_info, BaseException) else sys.exception()
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = (
            error.exceptions[0]
            if isinstance(error, BaseExceptionGroup)
            else error.__cause__ or error.__context__
        )
    return "\n".join(
        "".join(["Traceback:\n", *traceback.format_tb(each.__traceback__), _kind(each)])
        for each in reversed(chain)
    )


def _kind(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        return f"{type(error).__name__}: {errno.errorcode[error.errno]}"
    return type(error).__name__


class _LibraryHandler(logging.Handler):
    """Passes the warnings of libraries, which use the standard ``logging``, into our log."""

    def emit(self, record: logging.LogRecord) -> None:
        # Only the first line and the exception's kind: the rest quotes requests, or a task's arguments.
        message = redact(record.getMessage()).partition("\n")[0][:MAX_LIBRARY_MESSAGE]
        detail = {"error": _kind(record.exc_info[1])} if record.exc_info and record.exc_info[1] else {}
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        structlog.get_logger().log(level, "library", logger=record.name, message=message, **detail)


def configure_logs(level: str, style: str) -> None:
    _stderr.flush()
    processors: list[Any] = [_as_json]
    _stderr.finish, _stderr.takes_json_info = _finish_json, level in ("debug", "info")
    if style == "text" or (style == "auto" and sys.stderr.isatty()):
        _stderr.finish, _stderr.takes_json_info = str, False
        processors = [
            _as_safe_text,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
                sort_keys=False,
                pad_event_to=18,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ]
    structlog.configure(
        processors=[_without_secrets, *processors],  # First, since an escape would disguise a secret.
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _stderr,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)
