"""An upstream's last listing on disk, so that the next start can answer searches before it has connected."""

import hashlib
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog

from gateway import __version__
from gateway.catalog.listing import RawListing
from gateway.config.upstream import ConnectionSettings, UpstreamSettings
from gateway.store.files import write_private

log = structlog.get_logger()

# A lazy server that is never called would otherwise never show the tools of its newer versions.
TRUSTED_FOR_SECONDS = 7 * 86400


class Remembered(NamedTuple):
    """A listing from an earlier run, and whether it is recent enough to leave a lazy server stopped."""

    raw: RawListing
    recent: bool


class ListingCache:
    """Owns one upstream's file. Its methods block, so they are called in a thread.

    The file holds the listing as the upstream gave it, so filters and pins are applied afresh. Its first line
    is a digest of the rest, of the settings that the listing depends on, and of the gateway's version. A file
    that is damaged or outdated therefore just does not match, and is written again.
    """

    def __init__(self, state_dir: Path, upstream: str) -> None:
        self._upstream, self._path = upstream, state_dir / "cache" / f"{upstream}.listing"

    def read(self, settings: UpstreamSettings) -> Remembered | None:
        try:
            age = time.time() - self._path.stat().st_mtime
            digest, _, body = self._path.read_bytes().partition(b"\n")
            if digest != _digest(settings, body):
                return None
            return Remembered(msgspec.json.decode(body, type=RawListing), age < TRUSTED_FOR_SECONDS)
        except (OSError, msgspec.DecodeError, RecursionError):
            return None

    def write(self, settings: UpstreamSettings, raw: RawListing) -> None:
        try:
            body = msgspec.json.encode(raw)
            self._path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_private(self._path, _digest(settings, body) + b"\n" + body)
        except (OSError, ValueError) as error:  # The next start then lists the upstream, as the first did.
            log.info(
                "listing.not_saved", upstream=self._upstream, reason=getattr(error, "strerror", "not JSON")
            )


def _digest(settings: UpstreamSettings, body: bytes) -> bytes:
    # With `expose`, the gateway declares MCP Apps, and a server may then list more.
    terms = (
        __version__,
        settings.model_dump(include=set(ConnectionSettings.model_fields)),
        bool(settings.expose),
    )
    return hashlib.sha256(ascii(terms).encode() + body).hexdigest().encode()
