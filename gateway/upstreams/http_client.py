"""One source's HTTP connections: its headers, credentials, trust, proxy and redirects."""

import os
import ssl
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.config.models import is_loopback
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.errors import OutcomeUnknown, Unavailable
from gateway.store import Store

CONNECT_TIMEOUT = 10
MAX_REDIRECTS = 3
# Below the 5 s after which Node and uvicorn close an idle connection: a call written to one that is
# just closing could not be sent again.
KEEP_ALIVE = 4

NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_NOTHING_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


@cache
def _trust(ca_file: Path) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.load_verify_locations(ca_file)
    return context


def _environment_proxy(url: URL) -> str | None:
    host = url.host or ""
    return None if is_loopback(host) or proxy_bypass(host) else getproxies().get(url.scheme)


def broken(error: Exception) -> OutcomeUnknown:
    """Only the error's type is shown: its text may quote a URL or a header."""
    return OutcomeUnknown(f"the connection was lost ({type(error).__name__})")


class HttpClient:
    def __init__(self, name: str, settings: UpstreamSettings, store: Store, state_dir: Path) -> None:
        self.url = URL(settings.url or "")
        self._settings = settings
        self._session: aiohttp.ClientSession | None = None

    def _open(self) -> aiohttp.ClientSession:
        settings = self._settings
        try:
            trust = _trust(settings.ca_file) if settings.ca_file else True
        except OSError as error:
            raise Unavailable(f"its ca_file, {settings.ca_file}, cannot be used: {error.strerror}") from None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trust, keepalive_timeout=KEEP_ALIVE),
            headers={"User-Agent": f"toolway/{__version__}", **settings.headers},
            proxy=settings.proxy or _environment_proxy(self.url),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
        )
        return self._session

    async def request(
        self, method: str, headers: Mapping[str, str], body: bytes | None = None, url: URL | None = None
    ) -> aiohttp.ClientResponse:
        """The response, which the caller releases."""
        session, target = self._session or self._open(), url or self.url
        for _ in range(MAX_REDIRECTS + 1):
            try:
                response = await session.request(
                    method, target, headers=headers, data=body, allow_redirects=False
                )
            except _NOTHING_SENT as error:
                raise Unavailable(f"cannot connect to {target.host}:{target.port}: {_why(error)}") from None
            except NETWORK_ERRORS as error:
                raise broken(error) from None
            if not 300 <= response.status < 400:
                return response
            response.release()
            target = self.same_origin(response.headers.get("Location", ""), target)
            if response.status not in (307, 308):
                raise Unavailable(
                    f"it redirects to {target.path} (HTTP {response.status}); use that as its `url`"
                )
        raise Unavailable("it redirects in a loop")

    def same_origin(self, reference: str, base: URL) -> URL:
        """Credentials go to the origin in the config and to no other."""
        try:
            target = base.join(URL(reference))
            if target.origin() == self.url.origin():
                return target
        except ValueError:
            raise Unavailable("it points to a malformed URL") from None
        raise Unavailable(
            f"it points to another origin, {target.origin()}; if you trust that, use it as `url`"
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _why(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted; a private authority goes in `ca_file`"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host name is not known"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = os.strerror(error.errno).lower() if error.errno else "connection failed"
        return f"its proxy: {cause}" if isinstance(error, aiohttp.ClientProxyConnectionError) else cause
    return f"no answer in {CONNECT_TIMEOUT} s"
