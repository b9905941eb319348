"""Verifying the JWTs that an OIDC issuer signs: access tokens from clients, and ID tokens at sign-in."""

import hashlib
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from joserfc import jws
from joserfc.errors import ClaimError, ExpiredTokenError
from joserfc.jwt import ClaimsOption, JWTClaimsRegistry

from gateway.access.issuer import ALGORITHMS, MALFORMED, REGISTRY, Issuer
from gateway.access.rules import Rules, flattened
from gateway.config.auth import JwtSettings
from gateway.protocol.caller import Identity
from gateway.protocol.codec import Json, parse
from gateway.protocol.errors import Forbidden, Unauthorized

LEEWAY = 30  # Seconds by which our clock and the issuer's may differ.
MAX_REMEMBERED = 4096
_FAR_FUTURE = 2**40  # A JSON number can be too large for a float.


class TokenVerifier:
    """Verifies the JWTs of ``auth.jwt``, and remembers the good ones so that a call checks no signature."""

    def __init__(self, settings: JwtSettings, rules: Rules, issuer: Issuer) -> None:
        self._settings, self._issuer = settings, issuer
        self._rules = rules
        self._verified: dict[tuple[bytes, str], tuple[Identity, float]] = {}

    async def verify(self, token: str, resource: str) -> Identity:
        """``resource`` is the public URL that was asked for."""
        encoded = token.encode(errors="replace")
        known = self._verified.get(key := (hashlib.sha256(encoded).digest(), resource))
        if known and time.time() < known[1]:
            return known[0]
        signature, claims = _read(encoded)
        # The claims come first, so that another issuer's token never causes a fetch.
        _check_required(claims)
        self._check_addressee(claims, resource)
        if not await self._issuer.signed(signature):
            raise Unauthorized("The token is not signed by any of its issuer's keys.")
        identity = self._identity(flattened(claims), token)
        self._verified.pop(key, None)
        self._verified[key] = identity, min(identity.expires_at or 0, time.time() + self._issuer.fresh_for)
        if len(self._verified) > MAX_REMEMBERED:
            del self._verified[next(iter(self._verified))]
        return identity

    def renew(self, identity: Identity, resource: str) -> Identity | None:
        """Return what a token that was verified under earlier settings gets under these."""
        try:
            self._check_addressee(identity.claims, resource)
            return self._identity(identity.claims, identity.provider_token)
        except (Unauthorized, Forbidden):
            return None

    def _check_addressee(self, claims: Mapping[str, Any], resource: str) -> None:
        if claims["iss"] != self._settings.issuer:
            raise Unauthorized(f"The token is not from the issuer {self._settings.issuer}.")
        if claims.get("token_use") == "id" or claims.get("typ") == "ID":  # As Cognito and Keycloak mark one.
            raise Unauthorized("This is an ID token. Send the access token.")
        named, fixed = _audiences(claims), set(map(_plain, self._settings.audience))
        # A client may name the resource with the query of its URL, which does not choose the endpoint.
        names_resource = any(_plain(each.partition("?")[0]) == _plain(resource) for each in named)
        if not names_resource and fixed.isdisjoint(map(_plain, named)):
            raise Unauthorized(f"The token's audience is not {resource}.")

    def _identity(self, claims: Mapping[str, Any], token: str) -> Identity:
        return self._rules.identity(claims, token, min(claims["exp"], _FAR_FUTURE) + LEEWAY)


async def verify_id_token(token: str, issuer: Issuer, client_id: str) -> Json:
    """Return the claims of an ID token that the issuer made for this client (OIDC Core, 3.1.3.7)."""
    signature, claims = _read(token.encode(errors="replace"))
    _check_required(claims)
    if claims["iss"] != issuer.url:
        raise Unauthorized(f"The ID token is not from the issuer {issuer.url}.")
    if client_id not in _audiences(claims) or claims.get("azp", client_id) != client_id:
        raise Unauthorized("The ID token was made for another app.")
    if not await issuer.signed(signature):
        raise Unauthorized("The ID token is not signed by any of its issuer's keys.")
    return claims


def _check_required(claims: Json) -> None:
    needed: ClaimsOption = {"essential": True}
    try:
        JWTClaimsRegistry(leeway=LEEWAY, iss=needed, exp=needed, sub=needed).validate(claims)
    except ExpiredTokenError:
        raise Unauthorized("The token has expired.") from None
    except ClaimError as error:
        raise Unauthorized(f"The token's [{error.claim}] claim is missing or not valid.") from None


def _audiences(claims: Mapping[str, Any]) -> list[str]:
    """Cognito's access tokens have no ``aud``, and name the app in ``client_id``."""
    named = claims.get("aud", claims.get("client_id") if claims.get("token_use") == "access" else None)
    audiences = named if isinstance(named, list) else [named]
    if not all(isinstance(each, str) for each in audiences):
        raise Unauthorized("The token's [aud] claim is missing or not valid.")
    return audiences


def _read(token: bytes) -> tuple[jws.CompactSignature, Json]:
    """Nothing in what this returns is verified yet."""
    try:
        signature = jws.extract_compact(token, registry=REGISTRY)
        algorithm, claims = signature.protected["alg"], parse(signature.payload)
    except MALFORMED:
        claims = None
    if type(claims) is not dict:
        raise Unauthorized("This is neither a known key nor a well-formed token.")
    if algorithm not in ALGORITHMS:
        raise Unauthorized("The token must be signed with a public-key algorithm, such as RS256.")
    return signature, claims


def _plain(audience: str) -> str:
    return unquote(audience).removesuffix("/")
