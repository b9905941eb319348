"""Failed attempts to get in: each is counted, the first few are logged, and a guess at a key is slowed."""

import asyncio
import time

import structlog
from prometheus_client import Counter

log = structlog.get_logger()

WINDOW_SECONDS = 60.0
LOGGED_IN_A_WINDOW = 20
UNDELAYED_IN_A_WINDOW = 10
DELAY_STEP, MAX_DELAY = 0.05, 2.0
# Each delayed answer holds a connection. Past this many, delays would harm the gateway more than a guesser.
MAX_DELAYED = 256


class FailedAttempts:
    """Owns the count of refused keys and tokens. It outlives reloads.

    Only the answer to a wrong key waits, and nothing is ever locked. So a right key always works at once,
    even if it comes through the same proxy as the guesses.
    """

    def __init__(self) -> None:
        self.counter = Counter("toolway_auth_failures", "Refused keys and tokens", ["kind"], registry=None)
        for kind in ("key", "token"):
            self.counter.labels(kind)
        self._window_end = 0.0
        self._failures = self._wrong_keys = self._unlogged = self._delayed = 0

    def rejected_token(self, reason: str, address: str | None) -> None:
        """A token is signed and cannot be guessed, and a client must learn at once that it has expired."""
        self._record("token", reason, address)

    async def wrong_key(self, reason: str, address: str | None) -> None:
        self._record("key", reason, address)
        self._wrong_keys += 1
        delay = min(MAX_DELAY, (self._wrong_keys - UNDELAYED_IN_A_WINDOW) * DELAY_STEP)
        if delay > 0 and self._delayed < MAX_DELAYED:
            self._delayed += 1
            try:
                await asyncio.sleep(delay)
            finally:
                self._delayed -= 1

    def _record(self, kind: str, reason: str, address: str | None) -> None:
        self.counter.labels(kind).inc()
        if (now := time.monotonic()) >= self._window_end:
            self._window_end, self._failures, self._wrong_keys = now + WINDOW_SECONDS, 0, 0
        self._failures += 1
        if self._failures <= LOGGED_IN_A_WINDOW:
            log.warning("auth.failed", kind=kind, reason=reason, address=address)
            return
        if not self._unlogged:
            asyncio.get_running_loop().call_later(self._window_end - now, self._log_the_rest)
        self._unlogged += 1

    def _log_the_rest(self) -> None:
        log.warning("auth.failed_often", more=self._unlogged)
        self._unlogged = 0
