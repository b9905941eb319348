"""From a request's credential to an identity, and from an identity to the route values it may use."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from gateway.access.attempts import FailedAttempts
from gateway.access.holders import Holders, first_id
from gateway.access.rules import Rules, flattened
from gateway.access.sign_ins import AccessTokens, Person
from gateway.config import Config
from gateway.config.auth import AuthSettings
from gateway.config.endpoint import EndpointSettings
from gateway.config.keys import MIN_KEY_LENGTH, digest_of
from gateway.protocol.caller import ANYONE, Identity, RequestContext
from gateway.protocol.errors import Forbidden, Unauthorized
from gateway.store.vault import Vault

if TYPE_CHECKING:
    from gateway.access.issuer import Issuer
    from gateway.access.tokens import TokenVerifier


def resource_url(config: Config, path: str) -> str:
    """What a token for this path names as its audience."""
    return config.server.base_url + path.rstrip("/")


def _key_identity(auth: AuthSettings, name: str, holders: Holders) -> Identity:
    key = auth.keys[name]
    limits = key.limits or auth.limits
    return Identity(
        id=holders[name].id if name in holders else first_id(name),
        name=name,
        claims=key.claims,
        allow=() if key.metrics else key.allow,
        deny=key.deny,
        read_only=key.read_only,
        admin=key.admin and not key.metrics,
        metrics_only=key.metrics,
        calls_per_minute=limits.calls_per_minute,
        concurrent_calls=limits.concurrent_calls,
        key_digest=key.digest,
    )


def _issuer(previous: "Gatekeeper | None", url: str, jwks_url: str | None, ca_file: Path | None) -> "Issuer":
    """Keep the keys that were fetched before, so that a reload does not need the issuer to be up."""
    from gateway.access.issuer import Issuer

    known = previous.issuers.values() if previous else ()
    new = Issuer(url, jwks_url, ca_file)
    return next((each for each in known if each.source == new.source), new)


class Gatekeeper:
    """Knows the keys and the token rules of one config, and says who a request is from.

    ``previous`` is the gatekeeper of the config before, which hands on the issuers' signing keys and the
    count of failures.
    """

    def __init__(self, config: Config, vault: Vault, previous: "Gatekeeper | None", holders: Holders) -> None:
        self.failures: FailedAttempts = previous.failures if previous else FailedAttempts()
        self._config, auth = config, config.access
        self.open = auth is None
        identities = [_key_identity(auth, name, holders) for name in auth.keys] if auth else []
        self._keys = {identity.key_digest: identity for identity in identities}
        self._tokens: TokenVerifier | None = None
        self.issuers: dict[str, Issuer] = {}  # By the key in `auth` that names each.
        if auth and (jwt := auth.jwt):
            from gateway.access import tokens

            self.issuers["jwt"] = _issuer(previous, jwt.issuer, jwt.jwks_url, jwt.ca_file)
            self._tokens = tokens.TokenVerifier(
                jwt, Rules(jwt, auth.limits, auth.keys, signed_in=False), self.issuers["jwt"]
            )
        self._login_app, self._login_rules = "", None
        if auth and (login := auth.provider) and login.issuer:
            self.issuers["login"] = _issuer(previous, login.issuer, None, login.ca_file)
            self._login_app, self._login_rules = (
                login.app,
                Rules(login, auth.limits, auth.keys, signed_in=True),
            )
        self._own_tokens = AccessTokens(vault, self.identity_of) if auth and auth.login else None

    async def identify(self, authorization: str | None, path: str, address: str | None = None) -> Identity:
        """``path`` is the one that was asked for, which a JWT must name. ``address`` is for the log."""
        if self.open:
            return ANYONE
        scheme, _, token = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise Unauthorized("Send a key or a token, as `Authorization: Bearer ...`.", presented=False)
        if identity := self._identity_with(token):
            return identity
        try:
            if self._tokens and token.count(".") == 2:
                return await self._tokens.verify(token, resource_url(self._config, path))
            if self._own_tokens and token.count(".") == 4:
                return await self._own_tokens.verify(token, path)
        except (Unauthorized, Forbidden) as error:
            self.failures.rejected_token(str(error), address)
            raise
        return await self.identify_key(token, address)

    async def identify_key(self, key: str, address: str | None = None) -> Identity:
        """Check a key, from a header or from the sign-in page. The refusal of a wrong one may be delayed."""
        if identity := self._identity_with(key):
            return identity
        await self.failures.wrong_key(reason := "The key is not known.", address)
        raise Unauthorized(reason)

    def _identity_with(self, key: str) -> Identity | None:
        """Looking up a digest takes no longer for a nearly right key than for a wrong one.

        The config cannot tell that a hash stands for a short key, so the length is checked here.
        """
        return self._keys.get(digest_of(key)) if len(key) >= MIN_KEY_LENGTH else None

    def identity_named(self, key_name: str) -> Identity:
        """For a command that has read the config, and so needs no key."""
        return next(each for each in self._keys.values() if each.name == key_name)

    def identity_of(self, person: Person) -> Identity:
        """Return what someone who has signed in gets under this config."""
        if (session := person.provider) is None:
            if (identity := self._keys.get(person.key_digest)) is None:
                raise Unauthorized("The key with which this sign-in was made has been removed.")
            if identity.metrics_only:
                raise Forbidden("This key reads /metrics and nothing else.")
            return identity
        if self._login_rules is None or session.app != self._login_app:
            raise Unauthorized("The gateway no longer uses the provider of this sign-in.")
        return self._login_rules.identity(flattened(session.claims), session.access_token, None)

    def renew(self, context: RequestContext) -> bool:
        """Bring an open request's identity up to today's settings. False if it is no longer admitted."""
        if context.identity is ANYONE and context.headers is None:  # On stdio, whoever can read the config.
            return context.endpoint in self._config.endpoints
        if (endpoint := self._config.endpoints.get(context.endpoint)) is None:
            return False
        if not context.route.keys() >= set(endpoint.params):  # Its path has gained a parameter.
            return False
        path = endpoint.path_with({name: quote(value, safe="") for name, value in context.route.items()})
        if (identity := self._renewed(context.identity, path)) is None:
            return False
        context.identity = identity
        try:
            self.admit(identity, endpoint, context.route)
        except Forbidden:
            return False
        return True

    def _renewed(self, identity: Identity, path: str) -> Identity | None:
        if identity is ANYONE or self.open:
            return ANYONE if identity is ANYONE and self.open else None
        if identity.key_digest:
            renewed = self._keys.get(identity.key_digest)
            if (
                renewed and identity.expires_at
            ):  # The key's owner signed in, and this is a token for a client.
                renewed = replace(renewed, expires_at=identity.expires_at) if self._own_tokens else None
        elif identity.signed_in:
            renewed = self._renewed_sign_in(identity)
        else:
            renewed = self._tokens.renew(identity, resource_url(self._config, path)) if self._tokens else None
        return renewed if renewed and renewed.id == identity.id else None

    def _renewed_sign_in(self, identity: Identity) -> Identity | None:
        if self._login_rules is None or identity.claims["iss"] != self.issuers["login"].url:
            return None
        try:
            return self._login_rules.identity(identity.claims, identity.provider_token, identity.expires_at)
        except Forbidden:
            return None

    def admit(self, identity: Identity, endpoint: EndpointSettings, route: Mapping[str, str]) -> None:
        if identity.metrics_only:
            raise Forbidden("This key reads /metrics and nothing else.")
        for name, value in route.items():
            if not self.open and name not in endpoint.open_params and value not in identity.claim(name):
                raise Forbidden(f"Your [{name}] claim does not allow this route value.")
