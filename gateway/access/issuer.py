"""An OIDC issuer's public keys: found by discovery, kept for a while, and fetched again as they rotate."""

import asyncio
import math
import time
import warnings
from contextlib import suppress
from pathlib import Path

import aiohttp
import structlog
from joserfc import jws
from joserfc.errors import JoseError, SecurityWarning
from joserfc.jwk import JWKRegistry, Key
from yarl import URL

from gateway.network import UNTRUSTED, open_session, read_body, trust
from gateway.protocol.codec import Json, MalformedJson, parse
from gateway.protocol.errors import IssuerUnavailable, Unavailable
from gateway.protocol.messages import list_in

log = structlog.get_logger()

KEYS_FRESH = 300  # How long a withdrawn key can still be trusted while the issuer is up.
KEYS_USABLE = 24 * 3600  # And while it is down.
REFETCH_PAUSE = 5  # Anyone can send a token with an unknown key, so that must not be a way to flood it.
FETCH_TIMEOUT = 5
MAX_DOCUMENT_BYTES = 2**20

# No HMAC, with which a public key could be used as the secret, and no "none".
ALGORITHMS = [
    *(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    *("EdDSA", "Ed25519", "Ed448"),
]
REGISTRY = jws.JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
REGISTRY.max_header_length = 8192  # Some issuers put a certificate chain there.

# What joserfc raises for a token or a key that has a field of the wrong shape.
MALFORMED = (JoseError, ValueError, TypeError, LookupError, RecursionError)


class IssuerError(Exception):
    """The issuer gave no usable answer. The message tells the operator why."""


class Issuer:
    """Owns one issuer's metadata and public keys, and says whether one of them signed a token."""

    def __init__(self, url: str, jwks_url: str | None, ca_file: Path | None) -> None:
        self.url, self._jwks_url, self.ca_file = self.source = url, jwks_url, ca_file
        self._keys: list[Key] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching, self._discovering = asyncio.Lock(), asyncio.Lock()
        self._metadata: Json | IssuerError = {}
        self._metadata_fresh_until = -math.inf

    @property
    def fresh_for(self) -> float:
        """Seconds until the keys are due to be fetched again."""
        return max(self._fetched_at + KEYS_FRESH, self._tried_at + REFETCH_PAUSE) - time.monotonic()

    async def signed(self, token: jws.CompactSignature) -> bool:
        """Raises ``IssuerUnavailable`` when the answer might be yes, had the keys been fetched."""
        # While one request waits for a routine refresh, the others go on with the keys at hand.
        if (self.fresh_for > 0 or self._fetching.locked()) and self._fits(token):
            return True
        await self._refresh()
        if self._fits(token):
            return True
        if self._tried_at > self._fetched_at:
            raise IssuerUnavailable("The token cannot be checked: its issuer's keys could not be fetched.")
        return False

    def _fits(self, token: jws.CompactSignature) -> bool:
        if time.monotonic() - self._fetched_at > KEYS_USABLE:
            return False
        for key in self._keys:
            if token.protected.get("kid") in (None, key.kid):
                # joserfc warns of the name "EdDSA", which is the issuer's choice and not ours.
                with suppress(*MALFORMED), warnings.catch_warnings(action="ignore", category=SecurityWarning):
                    if jws.validate_compact(token, key, registry=REGISTRY):
                        return True
        return False

    async def _refresh(self) -> None:
        async with self._fetching:
            if time.monotonic() - self._tried_at < REFETCH_PAUSE:
                return
            try:
                self._keys = await self.fetch_keys()
            except IssuerError as error:
                self._tried_at = time.monotonic()
                log.warning("issuer.unavailable", issuer=self.url, reason=str(error))
            else:
                self._fetched_at = self._tried_at = time.monotonic()

    async def fetch_keys(self) -> list[Key]:
        url, keys = self._jwks_url or str((await self._discover()).get("jwks_uri")), []
        if not (self._jwks_url or self.is_as_secure(url)):
            raise IssuerError("its metadata has no `jwks_uri` as secure as the issuer; set `jwks_url`")
        for each in list_in(await fetch_document(url, self.ca_file) or {}, "keys"):
            with suppress(*MALFORMED):  # One key of an unknown kind does not spoil the set (RFC 7517, 5).
                if each["kty"] != "oct":
                    keys.append(JWKRegistry.import_key(each))
        if not keys:
            raise IssuerError(f"{url} is missing, redirects, or holds no public key")
        return keys

    def is_as_secure(self, url: object) -> bool:
        return str(url).startswith(("https://", f"{URL(self.url).scheme}://"))

    async def metadata(self) -> Json:
        """A stranger can cause this to be asked for, so a failure is remembered for a moment too."""
        async with self._discovering:
            if time.monotonic() >= self._metadata_fresh_until:
                try:
                    self._metadata, fresh_for = await self._discover(), KEYS_FRESH
                except IssuerError as error:
                    self._metadata, fresh_for = error, REFETCH_PAUSE
                self._metadata_fresh_until = time.monotonic() + fresh_for
        if isinstance(self._metadata, IssuerError):
            raise IssuerError(str(self._metadata))
        return self._metadata

    async def _discover(self) -> Json:
        issuer = URL(self.url)
        origin, path = issuer.origin(), issuer.raw_path.rstrip("/")
        for url in (
            f"{origin}{path}/.well-known/openid-configuration",
            f"{origin}/.well-known/oauth-authorization-server{path}",
        ):
            if (metadata := await fetch_document(url, self.ca_file)) is None:
                continue
            if metadata.get("issuer") != self.url:
                raise IssuerError(
                    f"it calls itself {str(metadata.get('issuer'))[:200]}; use that as `issuer`"
                )
            return metadata
        raise IssuerError("it publishes no metadata; check `issuer`, or set `jwks_url`")


async def fetch_document(url: str, ca_file: Path | None, token: str | None = None) -> Json | None:
    """Return None if there is nothing at this address, or nothing for this token."""
    headers = {"Accept": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
    try:
        trusted = trust(ca_file) if url.startswith("https:") else True
        async with (
            asyncio.timeout(FETCH_TIMEOUT),
            open_session(URL(url)) as http,
            http.get(url, headers=headers, allow_redirects=False, ssl=trusted) as response,
        ):
            if 300 <= response.status < 500 and response.status not in (408, 429):
                return None
            if response.status != 200:
                raise IssuerError(f"{url} answered HTTP {response.status}")
            body = await read_body(response.content, MAX_DOCUMENT_BYTES)
    except TimeoutError:
        raise IssuerError(f"{url}: no answer in {FETCH_TIMEOUT:g} s") from None
    except aiohttp.ClientConnectorCertificateError:
        raise IssuerError(f"{url}: {UNTRUSTED}") from None
    except (aiohttp.ClientError, OSError, ValueError, Unavailable) as error:
        raise IssuerError(f"{url}: {error}") from None
    if body is None:
        raise IssuerError(f"{url} sent more than {MAX_DOCUMENT_BYTES} bytes")
    with suppress(MalformedJson):
        if type(document := parse(body)) is dict:
            return document
    raise IssuerError(f"{url} did not send a JSON object")
