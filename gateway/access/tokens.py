"""From a JWT to an identity: its signature, its claims, and what the rules give it."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self
from urllib.parse import unquote

from joserfc import jws
from joserfc.errors import ClaimError, ExpiredTokenError
from joserfc.jwt import ClaimsOption, JWTClaimsRegistry

from gateway.access.issuer import ALGORITHMS, MALFORMED, REGISTRY, Issuer
from gateway.config.auth import JwtSettings
from gateway.config.fields import Limits
from gateway.protocol.caller import Identity
from gateway.protocol.codec import Json, parse
from gateway.protocol.errors import Forbidden, Unauthorized

LEEWAY = 30  # Seconds by which our clock and the issuer's may differ.
MAX_REMEMBERED = 4096
_FAR_FUTURE = 2**40  # A JSON number can be too large for a float.


class TokenVerifier:
    def __init__(self, settings: JwtSettings, limits: Limits, previous: Self | None = None) -> None:
        """``previous`` hands on the issuer's keys, so that a reload does not need the issuer to be up."""
        self._settings, self._limits = settings, limits
        self._issuer = Issuer(settings.issuer, settings.jwks_url, settings.ca_file)
        if previous and previous._issuer.source == self._issuer.source:
            self._issuer = previous._issuer
        self._verified: dict[tuple[bytes, str], tuple[Identity, float]] = {}

    async def verify(self, token: str, resource: str) -> Identity:
        """``resource`` is the public URL that was asked for."""
        encoded = token.encode(errors="replace")
        known = self._verified.get(key := (hashlib.sha256(encoded).digest(), resource))
        if known and time.time() < known[1]:
            return known[0]
        signature, claims = _read(encoded)
        # The claims come first, so that another issuer's token never causes a fetch.
        self._check(claims, resource)
        if not await self._issuer.signed(signature):
            raise Unauthorized("The token is not signed by any of its issuer's keys.")
        identity = self._identity(_flattened(claims))
        self._verified.pop(key, None)
        self._verified[key] = identity, min(identity.expires_at or 0, time.time() + self._issuer.fresh_for)
        if len(self._verified) > MAX_REMEMBERED:
            del self._verified[next(iter(self._verified))]
        return identity

    def renew(self, identity: Identity, resource: str) -> Identity | None:
        """What a token that was verified under earlier settings gets under these."""
        try:
            self._check_addressee(identity.claims, resource)
            return self._identity(identity.claims)
        except (Unauthorized, Forbidden):
            return None

    def _check(self, claims: Json, resource: str) -> None:
        needed: ClaimsOption = {"essential": True}
        try:
            JWTClaimsRegistry(leeway=LEEWAY, iss=needed, aud=needed, exp=needed, sub=needed).validate(claims)
        except ExpiredTokenError:
            raise Unauthorized("The token has expired.") from None
        except ClaimError as error:
            raise Unauthorized(f"The token's [{error.claim}] claim is missing or not valid.") from None
        self._check_addressee(claims, resource)

    def _check_addressee(self, claims: Mapping[str, Any], resource: str) -> None:
        if claims["iss"] != self._settings.issuer:
            raise Unauthorized(f"The token is not from the issuer {self._settings.issuer}.")
        accepted = {_plain(each) for each in (resource, *self._settings.audience)}
        named = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
        if accepted.isdisjoint(map(_plain, named)):
            raise Unauthorized(f"The token's audience is not {resource}.")

    def _identity(self, claims: Mapping[str, Any]) -> Identity:
        bearer = Identity(f"jwt:{claims['iss']} {claims['sub']}", claims["sub"], claims, allow=())
        scopes = {scope for name in ("scope", "scp") for each in bearer.claim(name) for scope in each.split()}
        eligible = [
            rule
            for rule in self._settings.rules
            if all(set(values) & set(bearer.claim(name)) for name, values in rule.claims.items())
        ]
        rules = [rule for rule in eligible if rule.scope is None or rule.scope in scopes]
        if not any(rule.allow or rule.admin for rule in rules):
            wanted = tuple(sorted({rule.scope for rule in eligible if rule.scope and rule.allow}))
            hint = f" Ask for one of these scopes: {' '.join(wanted)}." if wanted else ""
            raise Forbidden(f"No rule in `auth.jwt.rules` gives this token anything.{hint}", scopes=wanted)
        limits = next((rule.limits for rule in rules if rule.limits), self._limits)
        return replace(
            bearer,
            name=next(filter(None, bearer.claim(self._settings.name_claim)), bearer.name),
            allow=tuple(glob for rule in rules for glob in rule.allow),
            deny=tuple(glob for rule in rules for glob in rule.deny),
            admin=any(rule.admin for rule in rules),
            calls_per_minute=limits.calls_per_minute,
            concurrent_calls=limits.concurrent_calls,
            expires_at=min(claims["exp"], _FAR_FUTURE) + LEEWAY,
        )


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


def _flattened(claims: Json) -> Json:
    """As a config names them: ``realm_access.roles`` for a nested claim, and ``true`` as text."""
    flat: Json = {}
    for name, value in claims.items():
        if type(value) is dict:
            flat = {f"{name}.{inner}": each for inner, each in _flattened(value).items()} | flat
        else:
            flat[name] = str(value).lower() if type(value) is bool else value
    return flat
