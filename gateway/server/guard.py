"""Origin and Host checks, against other sites' pages and DNS rebinding, and CORS for the allowed ones."""

from collections.abc import Mapping
from functools import lru_cache

from yarl import URL

from gateway.access.errors import Forbidden
from gateway.config import Config
from gateway.config.models import is_loopback
from gateway.protocol import headers as mcp

_ASKED = "Access-Control-Request-Headers"
_USUAL_HEADERS = (
    f"Authorization, Content-Type, Last-Event-ID, {mcp.VERSION}, {mcp.SESSION}, {mcp.METHOD}, {mcp.NAME}"
)


@lru_cache(maxsize=256)
def _host_in(authority: str) -> str:
    try:
        return (URL(authority if "://" in authority else f"http://{authority}").host or "").rstrip(".")
    except ValueError:
        return ""


@lru_cache(maxsize=256)
def _is_local(authority: str) -> bool:
    return is_loopback(_host_in(authority))


def _origin_of(url: str) -> str:
    parsed = URL(url)
    return str(parsed.origin()).lower() if parsed.absolute else url


class Guard:
    def __init__(self, config: Config) -> None:
        server = config.server
        self._cross_origins = {_origin_of(origin) for origin in server.allowed_origins}
        self._own_origin = _origin_of(server.base_url)
        # With auth on, a rebound page has no key, so any name may lead here.
        self._any_host = config.access is not None or "*" in server.allowed_hosts
        self._hosts = {_host_in(host) for host in (*server.allowed_hosts, server.base_url)}

    def check(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The headers that every response to this request needs. Raises ``Forbidden``."""
        host = headers.get("Host", "localhost")
        if not (self._any_host or _is_local(host) or _host_in(host) in self._hosts):
            raise Forbidden(
                f"The host [{_host_in(host)[:100]}] is not allowed; add it to `server.allowed_hosts`."
            )
        if (origin := headers.get("Origin")) is None:
            return {}
        if origin.lower() in self._cross_origins or "*" in self._cross_origins:
            return {
                "Access-Control-Allow-Origin": origin,
                "Access-Control-Expose-Headers": f"{mcp.SESSION}, WWW-Authenticate, Retry-After",
                "Vary": "Origin",
            }
        if origin.lower() == self._own_origin or _is_local(origin):
            return {}
        raise Forbidden(f"The origin [{origin[:100]}] is not allowed; add it to `server.allowed_origins`.")


def preflight(headers: Mapping[str, str]) -> dict[str, str]:
    """Any header may be sent, since ``Mcp-Param-*`` has no fixed names."""
    return {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": ", ".join(filter(None, [_USUAL_HEADERS, headers.get(_ASKED)])),
        "Access-Control-Max-Age": "3600",
    }
