"""How commands find the gateway that serves their config, whatever its port.

A gateway leaves a record in its state folder, and holds a lock on that file for as long as it lives. A
record that nobody has locked was left by a crash, so its port may now be anybody's.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
import msgspec
import structlog

from gateway.config import Config
from gateway.protocol.codec import MalformedJson, parse
from gateway.store.files import replacing

log = structlog.get_logger()


class Running(msgspec.Struct, frozen=True):
    """A gateway that serves now. Its token reads the console's status, and opens nothing else."""

    url: str
    pid: int | None = None
    status_token: str | None = None


def _folder(config: Config) -> Path:
    return config.server.state_dir / "running"


@contextmanager
def announced(config: Config, status_token: str) -> Iterator[None]:
    """Keep this process's record while the block runs."""
    path = _folder(config) / f"{config.fingerprint}-{config.server.port}-{os.getpid()}.json"
    record = msgspec.json.encode(Running(config.server.local_url, os.getpid(), status_token))
    with ExitStack() as stack:
        try:
            config.server.state_dir.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with replacing(path, record) as draft:  # It is locked before anyone can see it.
                draft.chmod(0o600)
                fcntl.flock(stack.enter_context(draft.open("r+b")), fcntl.LOCK_EX)
            stack.callback(path.unlink, missing_ok=True)
            list(_live_records(config))
        except OSError as error:  # Commands then look on the config's own port.
            log.info("state_dir.unwritable", path=str(config.server.state_dir), reason=error.strerror)
        yield


def _live_records(config: Config) -> Iterator[Running]:
    """Yield the config's gateways, and delete the records of those that have died."""
    for path in sorted(_folder(config).glob(f"{config.fingerprint}-*.json")):
        with suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield msgspec.json.decode(file.read(), type=Running)
            else:
                path.unlink()


async def find_running(config: Config) -> Running | None:
    """The config's own port is tried last, for a gateway that could not write its record."""
    for candidate in [*_live_records(config), Running(config.server.local_url)]:
        with suppress(aiohttp.ClientError, TimeoutError, MalformedJson, AttributeError):
            timeout = aiohttp.ClientTimeout(total=10 if candidate.pid else 2)
            async with aiohttp.request("GET", f"{candidate.url}/healthz", timeout=timeout) as response:
                if parse(await response.read()).get("config") == config.fingerprint:
                    return candidate
    return None
