"""An upstream's HTTP connections: their headers, credentials, trust, proxy and redirects."""

import asyncio
import io
import os
import ssl
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

import aiohttp
from yarl import URL

from gateway.config.models import is_loopback
from gateway.config.upstream import UpstreamSettings
from gateway.network import CONNECT_TIMEOUT, UNTRUSTED, SharedConnections, as_written, trust
from gateway.protocol.account import LARGE
from gateway.protocol.caller import Caller
from gateway.protocol.errors import OutcomeUnknown, Unavailable
from gateway.store.vault import Vault
from gateway.upstreams.personal import PersonalAccess
from gateway.upstreams.transports.refusals import Refusal

if TYPE_CHECKING:
    from gateway.upstreams.oauth.bearer import Bearer

MAX_REDIRECTS = 3
MAX_COOKIE_JARS = 10_000

NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_NOTHING_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


def broken(error: Exception) -> OutcomeUnknown:
    """Only the error's type is shown: its text may quote a URL or a header."""
    if isinstance(error, aiohttp.ClientResponseError):
        return OutcomeUnknown("its answer is not valid HTTP, or its headers are too long")
    return OutcomeUnknown(f"the connection was lost ({type(error).__name__})")


class NotAboutTheToken(Unavailable):
    """A 401 blames the session, so a new token would not help."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.describe())
        self.refusal = refusal


class Cookies:
    """Keeps the cookies of one connection, which a load balancer needs to find the session's server.

    Callers may share a connection. Cookies that were set during one caller's request go only with that
    caller's later requests; those that the handshake got go with everyone's.
    """

    def __init__(
        self, jars: dict[Hashable, aiohttp.CookieJar] | None = None, sender: Hashable = None
    ) -> None:
        self._jars, self._sender = {} if jars is None else jars, sender

    def of(self, sender: Hashable) -> "Cookies":
        return Cookies(self._jars, sender)

    def keep(self, response: aiohttp.ClientResponse) -> None:
        if lines := response.headers.getall("Set-Cookie", ()):
            self._set(lines, response.url)

    def replace(self, header: str, url: URL) -> None:
        """Keep only the cookies in a ``Cookie`` header."""
        self._jars.clear()
        if header:
            self._set([f"{pair}; Path=/" for pair in header.split("; ")], url)

    def _set(self, lines: Sequence[str], url: URL) -> None:
        if (jar := self._jars.pop(self._sender, None)) is None:
            jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)  # "Unsafe" admits IP addresses.
        jar.update_cookies_from_headers(lines, url)
        self._jars[self._sender] = jar
        if len(self._jars) > MAX_COOKIE_JARS:
            del self._jars[next(sender for sender in self._jars if sender is not None)]

    def added_to(self, headers: Mapping[str, str], url: URL) -> Mapping[str, str]:
        """Return the headers with the cookies for ``url``. A configured cookie wins over one of its name."""
        if not self._jars:
            return headers
        jars = [self._jars[sender] for sender in (None, self._sender) if sender in self._jars]
        pairs = {
            name: f"{name}={each.coded_value}"
            for jar in jars
            for name, each in jar.filter_cookies(url).items()
        }
        name = next((name for name in headers if name.lower() == "cookie"), "Cookie")
        for pair in filter(None, map(str.strip, headers.get(name, "").split(";"))):
            pairs[pair.partition("=")[0]] = pair
        return {**headers, name: "; ".join(pairs.values())} if pairs else headers


class HttpClient:
    """Owns the connections to one upstream's origin, and adds its headers and its sign-in to each request."""

    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        vault: Vault,
        personal: PersonalAccess | None,
        on_login: Callable[[], None],
    ) -> None:
        self.url = as_written(settings.url or "")
        self._name, self._settings, self._on_login = name, settings, on_login
        self._vault, self._personal = vault, personal
        self._connections = personal.connections if personal else SharedConnections()
        self._closed = False
        self._session: aiohttp.ClientSession | None = None
        self._trust: ssl.SSLContext | bool = True
        self._bearer: Bearer | None = None

    def _open(self) -> aiohttp.ClientSession:
        self._read_ca_file()
        self._session = self._connections.acquire(self.url, self._settings.proxy)
        return self._session

    def _read_ca_file(self) -> None:
        if self._settings.ca_file or self.url.scheme == "https":
            self._trust = trust(self._settings.ca_file)

    async def _open_bearer(self) -> "Bearer":
        # The SDK takes most of a second to import, which would hold up every running call.
        await asyncio.to_thread(import_module, "gateway.upstreams.oauth.bearer")
        from gateway.upstreams.oauth.bearer import Bearer

        self._bearer = self._bearer or Bearer(
            self._name, self._settings, self._vault, self._personal, self._on_login
        )
        return self._bearer

    def sender(self, caller: Caller) -> Hashable:
        """Return what tells callers apart at this upstream: their identity and their forwarded headers."""
        received = caller.context.headers or {}
        return caller.context.identity.id, *map(received.get, self._settings.forward_headers)

    async def request(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: URL | None = None,
        cookies: Cookies | None = None,
        *,
        rest: bool = False,
    ) -> aiohttp.ClientResponse:
        """Return the response, which the caller must release.

        ``rest`` marks a request to a REST service. There a redirect that is not followed is an answer
        like any other, and a PUT or DELETE that was lost is not sent again.
        """
        session, target = self._session or self._open(), url or self.url
        if self._settings.headers:  # Not as the session's own: aiohttp shows those to a proxy, in the clear.
            headers = {**self._settings.headers, **headers}
        if self._settings.oauth is None:
            response = await self._send(session, method, headers, body, target, cookies, rest)
            if response.status == 401 and _offers_sign_in(response):
                response.release()
                raise Unavailable(
                    f"it needs a sign-in; add `oauth: true`, and run `toolway login {self._name}`"
                )
            return response
        bearer = self._bearer or await self._open_bearer()

        async def attempt(token: Mapping[str, str]) -> aiohttp.ClientResponse:
            response = await self._send(session, method, {**headers, **token}, body, target, cookies, rest)
            if response.status == 401 and (refusal := await Refusal.read(response)).blames_the_session:
                raise NotAboutTheToken(refusal)
            return response

        return await bearer.send(attempt)

    async def _send(
        self,
        session: aiohttp.ClientSession,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None,
        target: URL,
        cookies: Cookies | None,
        rest: bool,
    ) -> aiohttp.ClientResponse:
        middlewares = (_send_once,) if rest and method in ("PUT", "DELETE") else None
        for _ in range(MAX_REDIRECTS + 1):
            sent = cookies.added_to(headers, target) if cookies else headers
            try:
                response = await session.request(
                    method,
                    target,
                    headers=sent,
                    data=io.BytesIO(body) if body and len(body) > LARGE else body,  # It goes in slices.
                    allow_redirects=False,
                    ssl=self._trust,
                    middlewares=middlewares,
                )
            except _NOTHING_SENT as error:
                if isinstance(error, aiohttp.ClientConnectorCertificateError):
                    self._read_ca_file()  # It may have been renewed; the next attempt uses it.
                raise Unavailable(f"cannot connect to {target.host}:{target.port}: {_why(error)}") from None
            except NETWORK_ERRORS as error:
                raise broken(error) from None
            if cookies:
                cookies.keep(response)
            if not 300 <= response.status < 400 or (rest and not self._may_follow(response)):
                return response
            response.release()
            target = self.same_origin(response.headers.get("Location", ""), target)
            if response.status not in (307, 308) and not rest:
                raise Unavailable(
                    f"it redirects to {target.path} (HTTP {response.status}); use that as its `url`"
                )
        raise Unavailable("it redirects in a loop")

    def _may_follow(self, response: aiohttp.ClientResponse) -> bool:
        """Whether a redirect stays at the origin, and can be followed with the same method."""
        statuses = (301, 302, 303, 307, 308) if response.method in ("GET", "HEAD") else (307, 308)
        try:
            self.same_origin(response.headers["Location"], response.url)
        except (KeyError, Unavailable):
            return False
        return response.status in statuses

    def same_origin(self, reference: str, base: URL) -> URL:
        """Resolve a URL that the server named. Credentials go to the origin in the config and to no other."""
        try:
            target = base.join(as_written(reference))
            if self._means_itself(target):
                return URL(f"{self.url.scheme}://{self.url.raw_authority}{target.raw_path_qs}", encoded=True)
        except ValueError:
            raise Unavailable("it points to a malformed URL") from None
        raise Unavailable(
            f"it points to another origin, {target.origin()}; if you trust that, use it as `url`"
        )

    def _means_itself(self, target: URL) -> bool:
        """Behind a proxy, a server knows neither its public address nor that it is reached by HTTPS."""
        origin, host = target.origin(), target.host or ""
        return (
            origin == self.url.origin()
            or (host == self.url.host and (target.scheme, self.url.scheme) == ("http", "https"))
            or host in ("0.0.0.0", "::")
            or (is_loopback(host) and not is_loopback(self.url.host or ""))
        )

    async def close(self) -> None:
        if self._bearer:
            await self._bearer.close()
        was_open, self._closed = self._session and not self._closed, True
        if was_open:
            await self._connections.release()


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp repeats a lost PUT or DELETE, whose second answer (404, 409) would hide that the first ran."""
    try:
        return await send(request)
    except _NOTHING_SENT:
        raise
    except NETWORK_ERRORS as error:
        raise broken(error) from None


def _offers_sign_in(response: aiohttp.ClientResponse) -> bool:
    """Whether a request without credentials was pointed to an authorization server."""
    named = any("resource_metadata=" in each for each in response.headers.getall("WWW-Authenticate", ()))
    return named and "Authorization" not in response.request_info.headers


def _why(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return UNTRUSTED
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
