"""Logs on stderr: readable on a terminal, JSON anywhere else."""

import asyncio
import atexit
import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict

from gateway.telemetry.redaction import redact

FLUSH_DELAY = 0.02

_encode = msgspec.json.Encoder(enc_hook=str).encode


class _Stderr:
    """Gathers the lines of a moment into one write, which keeps a system call out of every tool call."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._flusher: asyncio.AbstractEventLoop | None = None

    def write(self, line: str) -> None:
        self._lines.append(line)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self.flush()
            return
        if self._flusher is not loop:
            self._flusher = loop
            loop.call_later(FLUSH_DELAY, self.flush)

    debug = info = warning = error = critical = write

    def flush(self) -> None:
        lines, self._lines, self._flusher = self._lines, [], None
        if lines:
            with suppress(OSError):  # A closed pipe must not fail a call.
                print(redact("\n".join(lines)), file=sys.stderr, flush=True)


_stderr = _Stderr()
flush_logs = _stderr.flush
atexit.register(flush_logs)


def _as_json(_: Any, level: str, event: EventDict) -> str:
    if "exc_info" in event:
        event = structlog.processors.format_exc_info(None, level, event)
    event["level"], event["time"] = level, datetime.now(UTC)
    return _encode(event).decode()


def _escape_controls(_: Any, level: str, event: EventDict) -> EventDict:
    """Text from a peer must not start a new line or drive the terminal."""
    return {
        key: repr(value)[1:-1] if isinstance(value, str) and not value.isprintable() else value
        for key, value in event.items()
    }


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = record.exc_info[0] if record.exc_info else None
        # Only the exception's type: an HTTP parser's error quotes the request, headers included.
        detail = {"error": cause.__name__} if cause else {}
        structlog.get_logger().warning("library", logger=record.name, message=record.getMessage(), **detail)


def configure_logs(level: str, style: str) -> None:
    processors: list[Any] = [_as_json]
    if style == "text" or (style == "auto" and sys.stderr.isatty()):
        processors = [
            _escape_controls,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            # Rich's tracebacks would show local variables, and with them arguments.
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                sort_keys=False,
                pad_event_to=18,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _stderr,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)
