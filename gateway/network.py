"""What all HTTP traffic has in common: trusted authorities, the choice of a proxy, and bounded bodies."""

import io
import re
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network
from pathlib import Path
from urllib.request import getproxies

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.config.models import is_loopback
from gateway.protocol.account import LARGE
from gateway.protocol.errors import Unavailable

CONNECT_TIMEOUT = 10
# Node and uvicorn close an idle connection after 5 s. We close ours first, because a call that is written
# to a closing connection cannot safely be sent again.
IDLE_CONNECTION_SECONDS = 4
MAX_HEADER_BYTES = 2**17  # Above what Node (16 KB) and httpx (100 KB) accept.
UNTRUSTED = "its certificate is not trusted; a private authority goes in `ca_file`"


def open_session(url: URL, proxy: str | None = None) -> aiohttp.ClientSession:
    """Make a pool of connections to the origin of ``url``. It keeps no cookies."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=IDLE_CONNECTION_SECONDS, socket_factory=_probing_socket
        ),
        headers={"User-Agent": f"toolway/{__version__}"},
        proxy=proxy_for(url, proxy),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        max_headers=512,
    )


class SharedConnections:
    """One pool of connections for several clients of an origin. It is open while any of them uses it.

    Credentials go with each request, so sharing is safe. Without it, a thousand people who each call now
    and then would each need a new connection for every call.
    """

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._users = 0

    def acquire(self, url: URL, proxy: str | None) -> aiohttp.ClientSession:
        self._session = self._session or open_session(url, proxy)
        self._users += 1
        return self._session

    async def release(self) -> None:
        self._users -= 1
        if self._session and not self._users:
            unused, self._session = self._session, None
            await unused.close()


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """TCP keep-alive holds a quiet stream open through a NAT, and ends a dead one within a minute."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # macOS calls the first option TCP_KEEPALIVE.
    for name, value in {
        "TCP_KEEPIDLE": 30,
        "TCP_KEEPALIVE": 30,
        "TCP_KEEPINTVL": 10,
        "TCP_KEEPCNT": 3,
    }.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def as_written(url: str) -> URL:
    """Parse a URL without respelling the escapes in its query, which a signature may cover."""
    parsed, query = URL(url), url.partition("#")[0].partition("?")[2]
    if not re.fullmatch(r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})+", query, re.ASCII):
        return parsed
    return URL(f"{parsed.with_query(None).with_fragment(None)}?{query}", encoded=True)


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
    # Python 3.13 changed both defaults. Strict checks refuse the certificates that inspecting proxies sign,
    # and without partial chains a company's intermediate authority cannot be trusted by itself.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if certificates is not None:
        context.load_verify_locations(cadata=certificates)
    return context


def proxy_for(url: URL, configured: str | None = None) -> str | None:
    """Choose the configured proxy, or else the environment's, which is never used for this machine."""
    if configured or is_loopback(url.host or ""):
        return configured
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or (url.scheme not in proxies and proxy.startswith("socks")):
        return None
    from requests.utils import should_bypass_proxies  # It reads NO_PROXY's ranges and ports; urllib does not.

    if should_bypass_proxies(str(url), None) or _in_ipv6_range(url.host or "", proxies.get("no", "")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _in_ipv6_range(host: str, no_proxy: str) -> bool:
    """curl reads IPv6 ranges in NO_PROXY too, and requests does not."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if IPv6Address(host) in IPv6Network(entry.strip(), strict=False):
                return True
    return False


async def read_body(
    content: aiohttp.StreamReader, limit: int, while_large: Callable[[], Awaitable[None]] | None = None
) -> bytes | None:
    """Read a request's or a response's body. Return None as soon as it is longer than ``limit``.

    If the body turns out to be large, each further piece of it waits for ``while_large``.
    """
    body = io.BytesIO()  # It grows in place, so no step copies a large body whole.
    while not content.at_eof():
        body.write(await content.readany())
        if body.tell() > limit:
            return None
        if while_large and body.tell() > LARGE:
            await while_large()
    return body.getvalue()
