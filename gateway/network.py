"""What all HTTP traffic has in common: trusted authorities, the choice of a proxy, and bounded bodies."""

import ssl
from functools import lru_cache
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.config.models import is_loopback
from gateway.protocol.errors import Unavailable

CONNECT_TIMEOUT = 10
# Node and uvicorn close an idle connection after 5 s. We close ours first, because a call that is written
# to a closing connection cannot safely be sent again.
IDLE_CONNECTION_SECONDS = 4
UNTRUSTED = "its certificate is not trusted; a private authority goes in `ca_file`"


def open_session(url: URL, proxy: str | None = None) -> aiohttp.ClientSession:
    """Make a pool of connections to the origin of ``url``. It keeps no cookies."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_CONNECTION_SECONDS),
        headers={"User-Agent": f"toolway/{__version__}"},
        proxy=proxy_for(url, proxy),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
    )


def trust(ca_file: Path | None) -> ssl.SSLContext:
    """Trust the system's authorities, and those that ``ca_file`` holds now."""
    try:
        return _trusting(ca_file.read_text("ascii", "ignore") if ca_file else None)
    except (ssl.SSLError, ValueError):
        raise Unavailable(f"its `ca_file`, {ca_file}, holds no PEM certificate") from None
    except OSError as error:
        raise Unavailable(f"its `ca_file`, {ca_file}, cannot be read: {error.strerror}") from None


@lru_cache(64)  # Loading the system's authorities takes tens of milliseconds.
def _trusting(certificates: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if certificates is not None:
        context.load_verify_locations(cadata=certificates)
    return context


def proxy_for(url: URL, configured: str | None = None) -> str | None:
    """Choose the configured proxy, or else the environment's, which is never used for this machine."""
    if configured or is_loopback(host := url.host or "") or proxy_bypass(host):
        return configured
    proxy = getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


async def read_body(content: aiohttp.StreamReader, limit: int) -> bytes | None:
    """Read a request's or a response's body. Return None as soon as it is longer than ``limit``."""
    chunks, size = [], 0
    while not content.at_eof():
        chunks.append(chunk := await content.readany())
        if (size := size + len(chunk)) > limit:
            return None
    return b"".join(chunks)
