"""The clients that may ask a person for access. None of them is stored.

A client either names itself by the URL of its client ID metadata document, or registers (RFC 7591) and
gets its own registration back, sealed, as its id. So no table grows when strangers register.
"""

import asyncio
import hashlib
import hmac
import ipaddress
import re
import secrets
import socket
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from aiohttp.abc import ResolveResult
from yarl import URL

from gateway.config.models import is_loopback
from gateway.network import proxy_for, read_body, trust
from gateway.protocol.codec import Json, MalformedJson, parse
from gateway.store.vault import Vault

AUTH_METHODS = ("none", "client_secret_post", "client_secret_basic")
MAX_NAME_LENGTH = 80
MAX_REDIRECT_BYTES = 800  # All of a registration's URIs together, since its id carries them.
MAX_DOCUMENT_BYTES = 32 * 1024
MAX_DOCUMENTS = 256
DOCUMENT_SECONDS = 300
FETCH_TIMEOUT = 5

_CLIENT_ID = "client id"
_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:/[\w.~:/?\[\]!$&'()*+,;=%@-]*", re.ASCII)
# A browser runs or opens these itself, so they lead to no client.
_BROWSER_SCHEMES = {
    "javascript",
    "vbscript",
    "data",
    "blob",
    "file",
    "filesystem",
    "about",
    "ftp",
    "ws",
    "wss",
}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Refusal(Exception):
    """An OAuth error, with its code from RFC 6749 or RFC 7591."""

    def __init__(self, code: str, description: str) -> None:
        super().__init__(description)
        self.code = code


class Client(msgspec.Struct, array_like=True):
    """What a client says about itself. Only its redirect URIs, and its document's host, prove anything."""

    name: str
    redirect_uris: list[str]
    secret_digest: str = ""
    document_host: str = ""

    def redirect_for(self, requested: str | None) -> str:
        """Match exactly, except for the port of a loopback address (RFC 8252, section 7.3)."""
        if requested is None and len(self.redirect_uris) == 1:
            return self.redirect_uris[0]
        registered = map(_without_loopback_port, self.redirect_uris)
        if requested and _is_safe_redirect(requested) and _without_loopback_port(requested) in registered:
            return requested
        raise Refusal("invalid_request", "The client asked to return to an address that it did not register.")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def names_a_document(client_id: str) -> bool:
    return client_id.startswith("https://")


class Clients:
    """Registers and recognises clients, and caches their metadata documents."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._documents: dict[str, tuple[Client, float]] = {}

    def register(self, metadata: Json) -> Json:
        client = _described_by(metadata)
        if sum(map(len, client.redirect_uris)) > MAX_REDIRECT_BYTES or len(client.redirect_uris) > 20:
            message = f"A client has at most 20 redirect URIs, of {MAX_REDIRECT_BYTES} bytes in all."
            raise Refusal("invalid_redirect_uri", message)
        if (method := metadata.get("token_endpoint_auth_method") or "none") not in AUTH_METHODS:
            message = f"token_endpoint_auth_method must be one of: {', '.join(AUTH_METHODS)}."
            raise Refusal("invalid_client_metadata", message)
        answer: Json = {
            "client_name": client.name,
            "redirect_uris": client.redirect_uris,
            "token_endpoint_auth_method": method,
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "client_id_issued_at": int(time.time()),
        }
        if method != "none":
            answer |= {"client_secret": secrets.token_urlsafe(32), "client_secret_expires_at": 0}
            client.secret_digest = digest(answer["client_secret"])
        return {"client_id": self._vault.seal(_CLIENT_ID, client), **answer}

    def registered(self, client_id: str) -> Client:
        if client := self._vault.unseal(_CLIENT_ID, client_id, Client):
            return client
        raise Refusal(
            "invalid_client", "The client is not registered here. Remove the server and add it again."
        )

    def authenticate(self, client_id: str, secret: str) -> None:
        """A client with a document is public: PKCE and its redirect URI stand in for a secret."""
        expected = "" if names_a_document(client_id) else self.registered(client_id).secret_digest
        if expected and not hmac.compare_digest(expected, digest(secret)):
            raise Refusal("invalid_client", "The client's secret is missing or wrong.")

    async def find(self, client_id: str) -> Client:
        if not names_a_document(client_id):
            return self.registered(client_id)
        client, fresh_until = self._documents.get(client_id, (None, 0))
        if client is None or fresh_until < time.monotonic():
            client = _documented_by(client_id, await _fetch(client_id))
            self._documents[client_id] = client, time.monotonic() + DOCUMENT_SECONDS
            if len(self._documents) > MAX_DOCUMENTS:
                del self._documents[next(iter(self._documents))]
        return client


def _described_by(metadata: Json) -> Client:
    uris, name = metadata.get("redirect_uris"), metadata.get("client_name")
    if not (type(uris) is list and uris and all(map(_is_safe_redirect, uris))):
        raise Refusal(
            "invalid_redirect_uri",
            "redirect_uris must list HTTPS addresses, loopback addresses or an app's own, with no fragment.",
        )
    # Invisible characters could make one name read as another.
    visible = "".join(filter(str.isprintable, name[:MAX_NAME_LENGTH])).strip() if type(name) is str else ""
    return Client(visible or "Unnamed client", uris)


def _is_safe_redirect(uri: Any) -> bool:
    if type(uri) is not str or not _URI.fullmatch(uri):
        return False
    try:
        parts = urlsplit(uri)
        host, _ = parts.hostname or "", parts.port
    except ValueError:
        return False
    if "@" in parts.netloc or "%" in parts.netloc or parts.scheme in _BROWSER_SCHEMES:
        return False
    return is_loopback(host) if parts.scheme == "http" else bool(host) or parts.scheme != "https"


def _without_loopback_port(uri: str) -> str:
    return re.sub(r"^(http://[^/?]*?):\d+(?=[/?]|$)", r"\1", uri)  # Only a loopback address may use HTTP.


def _documented_by(url: str, document: Json) -> Client:
    if document.get("client_id") != url:
        raise Refusal(
            "invalid_client", "The client's metadata document names another client_id than its URL."
        )
    methods = document.get("token_endpoint_auth_methods_supported")
    offers_none = type(methods) is list and "none" in methods
    if document.get("token_endpoint_auth_method", "none") != "none" and not offers_none:
        raise Refusal("invalid_client", "A client with a metadata document must accept the auth method none.")
    return msgspec.structs.replace(_described_by(document), document_host=urlsplit(url).netloc)


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):  # These forms carry an IPv4 address, which is what counts.
        translated = ipaddress.IPv4Address(parsed.packed[-4:]) if parsed in _NAT64 else None
        parsed = parsed.ipv4_mapped or parsed.sixtofour or translated or parsed
    return parsed.is_global and not parsed.is_multicast


class _PublicResolver(aiohttp.ThreadedResolver):
    """Checks the very addresses that are then connected to, so a name cannot change in between."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        addresses = await super().resolve(host, port, family)
        if not all(is_public(each["host"]) for each in addresses):
            raise OSError("it is not a public address")
        return addresses


async def _fetch(client_id: str) -> Json:
    """A stranger chooses this URL, so it must lead to a public host, and its answer is never shown."""
    # The host ends in a letter, because aiohttp would connect to an IP address without the resolver.
    well_formed = re.fullmatch(
        r"https://[a-z0-9.-]*[a-z](:\d{1,4}|:[1-6]\d{4})?(/[\w.~%-]+)+/?", client_id, re.ASCII
    )
    if not well_formed or {".", ".."} & set(client_id.split("/")):
        raise Refusal("invalid_client", "A client_id URL needs a host name and a path, and nothing else.")
    try:
        url = URL(client_id, encoded=True)
        proxy = proxy_for(url)  # A proxy resolves names itself, and has its own rules on where it connects.
        connector = aiohttp.TCPConnector(resolver=None if proxy else _PublicResolver(), ssl=trust(None))
        async with (
            asyncio.timeout(FETCH_TIMEOUT),
            aiohttp.ClientSession(connector=connector, proxy=proxy, auto_decompress=False) as http,
            http.get(url, headers={"Accept-Encoding": "identity"}, allow_redirects=False) as response,
        ):
            body = await read_body(response.content, MAX_DOCUMENT_BYTES) if response.status == 200 else None
        document = parse(body or b"")
    except (aiohttp.ClientError, OSError, MalformedJson, ValueError):
        document = None
    if type(document) is not dict:
        raise Refusal(
            "invalid_client",
            "The client's metadata document could not be fetched. It must be a JSON object of at most "
            f"{MAX_DOCUMENT_BYTES} bytes, at a public HTTPS address that does not redirect.",
        )
    return document
