"""The checks that an HTTP request passes before its body is read: its host, its origin and its path."""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, unquote

from yarl import URL

from gateway.access.identity import resource_url
from gateway.config import Config
from gateway.config.endpoint import EndpointSettings, unsafe_because
from gateway.config.models import is_loopback
from gateway.protocol import headers as mcp
from gateway.protocol.codec import Json
from gateway.protocol.errors import BadRequest, Forbidden, Unauthorized

METADATA_PATH = "/.well-known/oauth-protected-resource"

_SIGN_IN_PATH = re.compile(r"/(account|oauth|\.well-known/oauth-authorization-server)(/|$)")
_NO_ROUTE_VALUES: dict[str, str] = {}
_USUAL_HEADERS = (
    f"Authorization, Content-Type, Last-Event-ID, {mcp.VERSION}, {mcp.SESSION}, {mcp.METHOD}, {mcp.NAME}"
)


class Admission:
    """Decides, for one config, where a request may come from and which endpoint it names.

    The Host and Origin checks keep out other sites' pages and DNS rebinding. A request that is turned
    away for its credential is told here how to sign in.
    """

    def __init__(self, config: Config) -> None:
        self._config, server, endpoints = config, config.server, config.endpoints.items()
        self._cross_origins = {_origin_of(origin) for origin in server.allowed_origins}
        self._own_origin = _origin_of(server.base_url)
        # With auth on, a page that rebinds a name has no key, so any name may lead here.
        self._any_host = config.access is not None or "*" in server.allowed_hosts
        self._hosts = {_host_in(host) for host in (*server.allowed_hosts, server.base_url)}
        self._fixed_paths = {each.path.rstrip("/"): name for name, each in endpoints if not each.params}
        # A literal segment wins over a parameter, and a parameter with a pattern over one without.
        self._path_patterns = sorted(
            ((name, each) for name, each in endpoints if each.params),
            key=lambda pair: [(bool(param), not pattern) for param, pattern, _ in pair[1].segments],
        )

    def check_origin(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Return the CORS headers that every response to this request needs, or raise ``Forbidden``."""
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
        # The console posts to whichever name it was opened under. With auth on, that alone gains nothing.
        same_origin = self._config.access is not None and origin.partition("://")[2] == host
        if origin.lower() == self._own_origin or _is_local(origin) or same_origin:
            return {}
        raise Forbidden(f"The origin [{origin[:100]}] is not allowed; add it to `server.allowed_origins`.")

    def is_sign_in_path(self, raw_path: str) -> bool:
        """These paths are the gateway's own only while people sign in here; else endpoints may use them."""
        return self._config.has_account_page and _SIGN_IN_PATH.match(raw_path) is not None

    def endpoint_at(self, raw_path: str) -> tuple[str, dict[str, str]] | None:
        """Return the endpoint's name and its route values. A path may end with a slash or without."""
        if (path := raw_path.removesuffix("/")) in self._fixed_paths:
            return self._fixed_paths[path], _NO_ROUTE_VALUES
        parts = [unquote(part, errors="surrogateescape") for part in path.split("/")[1:]]
        for name, endpoint in self._path_patterns:
            if (values := _route_values(endpoint, parts)) is not None:
                return name, values
        return None

    def resource_metadata(self, path: str, query: str) -> Json | None:
        """Return the protected-resource metadata (RFC 9728) of a URL's path and query.

        There is none without a sign-in, since some clients ignore their configured key when they find it.
        """
        if (auth := self._config.access) is None:
            return None
        jwt = None if auth.login else auth.jwt
        if not (auth.login or jwt):
            return None
        metadata: Json = {
            "resource": resource_url(self._config, path) + _echoed(query),
            "authorization_servers": [jwt.issuer if jwt else self._config.server.base_url],
            "bearer_methods_supported": ["header"],
        }
        # Clients ask for all of these, so one that only denies, or only opens the console, is left out.
        scopes = sorted({rule.scope for rule in jwt.rules if rule.scope and rule.allow}) if jwt else []
        return {**metadata, "scopes_supported": scopes} if scopes else metadata

    def challenge(self, path: str, query: str, error: Unauthorized | Forbidden) -> dict[str, str]:
        """Return the ``WWW-Authenticate`` header for a refusal, if signing in could help."""
        fields: dict[str, str] = {}
        if isinstance(error, Forbidden):
            if not error.scopes:
                return {}
            fields = {"error": "insufficient_scope", "scope": " ".join(error.scopes)}
        elif error.presented:
            fields = {"error": "invalid_token"}
        if metadata := self.resource_metadata(path, query):
            resource = quote(path.rstrip("/"), safe="/%") + _echoed(query)
            fields["resource_metadata"] = self._config.server.base_url + METADATA_PATH + resource
            if "scopes_supported" in metadata:
                fields.setdefault("scope", " ".join(metadata["scopes_supported"]))
        parameters = ", ".join(f'{key}="{value}"' for key, value in (fields or {"realm": "toolway"}).items())
        return {"WWW-Authenticate": f"Bearer {parameters}"}


def _echoed(query: str) -> str:
    """A client may insist that the resource is its very URL, query and all (RFC 9728, section 3.3)."""
    return f"?{query}" if re.fullmatch(r"[\w.~%&=+-]{1,200}", query, re.ASCII) else ""


def preflight_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Any header may be sent, since ``Mcp-Param-*`` has no fixed names."""
    requested = headers.get("Access-Control-Request-Headers")
    return {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": f"{_USUAL_HEADERS}, {requested}" if requested else _USUAL_HEADERS,
        "Access-Control-Max-Age": "3600",
    }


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


def _route_values(endpoint: EndpointSettings, parts: list[str]) -> dict[str, str] | None:
    if len(parts) != len(endpoint.segments):
        return None
    pairs = list(zip(endpoint.segments, parts, strict=True))
    if any(literal != part for (param, _, literal), part in pairs if not param):
        return None
    for (param, pattern, _), part in pairs:
        if param and (reason := unsafe_because(part)):
            raise BadRequest(f"The [{param}] route value {reason}.")
        if pattern and not re.fullmatch(pattern, part):
            return None
    return {param: part for (param, _, _), part in pairs if param}
