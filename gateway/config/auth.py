"""Who may connect, and what each may use."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from gateway.config.fields import Globs, Limits, LocalPath, Settings, Strings, WebUrl, switched
from gateway.config.keys import HASH_PREFIX, digest_in, digest_of, guessable_because
from gateway.config.oauth import Params, Scopes

_GOOGLE = "https://accounts.google.com"


class Grant(Settings):
    """What a key or a rule gives its callers."""

    deny: Globs = Field((), description="Globs on `upstream/name` to refuse; they win over `allow`.")
    read_only: bool = Field(False, description="Offer read-only tools alone, on every endpoint.")
    admin: bool = Field(False, description="May open the console and read the metrics.")
    limits: Limits | None = Field(None, description="Replaces `auth.limits`.")

    @field_validator("allow", "deny", check_fields=False)
    @classmethod
    def _name_an_upstream(cls, globs: tuple[str, ...]) -> tuple[str, ...]:
        for glob in globs:
            if "/" not in glob and not glob.startswith("*"):
                raise ValueError(f'globs match upstream/name; write "{glob}/*" or "*/{glob}"')
        return globs


class KeySettings(Grant):
    """One caller who is known by a key."""

    key: str = Field(description="The bearer token, or `sha256:` and its hash in hex.")
    allow: Globs = Field(("*",), description="Globs on `upstream/name` to allow.")
    claims: dict[str, Strings] = Field({}, description="Values for route parameters and `${caller.CLAIM}`.")
    metrics: bool = Field(False, description="Reads `/metrics` and nothing else.")

    @field_validator("key")
    @classmethod
    def _usable(cls, key: str) -> str:
        if not (key := key.strip()):
            raise ValueError("the key is empty")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("a key is printable ASCII, since it travels in a header")
        if key.lower().startswith(HASH_PREFIX) and not digest_in(key):
            raise ValueError(f"expected {HASH_PREFIX} and 64 hexadecimal digits")
        if not digest_in(key) and (reason := guessable_because(key)):
            raise ValueError(
                f"this key could be guessed: {reason}; make one with `toolway key add NAME --rotate`, "
                "or with `openssl rand -hex 24` for a variable"
            )
        return key

    @property
    def is_hash(self) -> bool:
        return digest_in(self.key) is not None

    @property
    def digest(self) -> bytes:
        return digest_in(self.key) or digest_of(self.key)


class JwtRule(Grant):
    scope: str | None = Field(None, description="Applies to tokens with this scope.")
    claims: dict[str, Strings] = Field({}, description="Applies to tokens with one of each claim's values.")
    allow: Globs = Field((), description="Globs on `upstream/name` to allow.")

    @field_validator("claims", mode="before")
    @classmethod
    def _no_comma_lists(cls, claims: Any) -> Any:
        for value in claims.values() if isinstance(claims, dict) else ():
            if isinstance(value, str) and ", " in value:
                raise ValueError('write several values as a list, [a, b], and one with a comma as ["a, b"]')
        return claims

    @model_validator(mode="after")
    def _cannot_be_avoided(self) -> Self:
        if self.scope and (self.deny or self.read_only) and not (self.allow or self.admin):
            raise ValueError(
                "a client could avoid this restriction by leaving out the scope; tie it to `claims`"
            )
        return self

    @property
    def restricts(self) -> bool:
        return bool(self.deny or self.read_only or self.limits)

    @field_validator("scope")
    @classmethod
    def _one_scope(cls, scope: str | None) -> str | None:
        if scope is not None and not re.fullmatch(r"[!#-\[\]-~]+", scope):  # RFC 6749, 3.3.
            raise ValueError("expected one scope, with no space or quote; give each scope its own rule")
        return scope


class ClaimRules(Settings):
    """How the claims of a token or of a sign-in become a caller."""

    name_claim: str = Field("sub", description="The claim that gives `${caller.name}`.")
    rules: tuple[JwtRule, ...] = Field((), description="A caller gets what the matching rules give.")


class JwtSettings(ClaimRules):
    """The issuer whose access tokens clients may bring, having signed in there themselves."""

    issuer: WebUrl = Field(description="The OIDC issuer, exactly as its tokens name it.")
    audience: Strings = Field((), description="Accepted besides the endpoint's public URL.")
    jwks_url: WebUrl | None = Field(None, description="Where its keys are; by default, discovered.")
    ca_file: LocalPath | None = Field(None, description="A private certificate authority to trust for it.")


class LoginSettings(ClaimRules):
    """The gateway's own app at the company's provider. Without an issuer, people sign in with their keys."""

    issuer: WebUrl | None = Field(None, description="The OIDC provider, exactly as it names itself.")
    client_id: str | None = Field(None, description="The gateway's app there.")
    client_secret: str | None = Field(None, description="That app's secret.")
    scopes: Scopes = Field(
        (), description="The scopes to ask for; by default, the usual ones that it offers."
    )
    params: Params = Field({}, description="More parameters for the authorization request.")
    ca_file: LocalPath | None = Field(None, description="A private certificate authority to trust for it.")

    @model_validator(mode="after")
    def _whole_app(self) -> Self:
        if self.model_fields_set and not (self.issuer and self.client_id):
            raise ValueError("a provider needs `issuer` and `client_id`; `login: true` signs in with keys")
        return self

    @property
    def app(self) -> str:
        """A sign-in lasts only as long as this stays the same."""
        return f"{self.issuer} {self.client_id}"


class AuthSettings(Settings):
    """The ways in which a caller can say who they are."""

    keys: dict[str, KeySettings] = Field({}, description="Bearer keys, by the caller's name.")
    login: LoginSettings | None = Field(None, description="Let clients sign in at the gateway, by URL alone.")
    jwt: JwtSettings | None = Field(None, description="Accept tokens from an OIDC issuer.")
    limits: Limits = Field(Limits(), description="Limits on each caller.")

    @field_validator("login", mode="before", json_schema_input_type=LoginSettings | bool | None)
    @classmethod
    def _login_switch(cls, value: Any) -> Any:
        return switched(value)

    @property
    def provider(self) -> LoginSettings | None:
        """Return ``login`` if it names a provider. It may leave its rules to a ``jwt`` of that issuer."""
        login, jwt = self.login, self.jwt
        if login is None or login.issuer is None:
            return None
        if jwt and jwt.issuer == login.issuer:
            inherited = ClaimRules.model_fields.keys() - login.model_fields_set
            return login.model_copy(update={name: getattr(jwt, name) for name in inherited})
        return login

    @property
    def rule_sections(self) -> dict[str, ClaimRules]:
        return {key: each for key, each in {"jwt": self.jwt, "login": self.login}.items() if each}

    @property
    def has_caller_keys(self) -> bool:
        return any(not key.metrics for key in self.keys.values())

    @property
    def clients_need_a_key(self) -> bool:
        """Whether a client's settings should send a key, since it has no way to sign in by itself."""
        return self.has_caller_keys and not self.login

    @field_validator("keys", mode="before", json_schema_input_type=dict[str, KeySettings | str])
    @classmethod
    def _bare_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {name: {"key": key} if isinstance(key, str) else key for name, key in keys.items()}

    @model_validator(mode="after")
    def _distinct_callers(self) -> Self:
        if self.login and not (self.provider or self.keys):
            raise ValueError("`login: true` signs people in with their keys, so give `keys`, or a provider")
        if not (self.keys or self.jwt or self.login):
            raise ValueError("give `keys`, `login` or `jwt`, or say `auth: none`")
        if (provider := self.provider) and provider.issuer == _GOOGLE:
            grants = [rule for rule in provider.rules if rule.allow or rule.admin]
            if not all(rule.claims for rule in grants):
                raise ValueError(
                    "anyone can have a Google account; give each rule `claims: {hd: example.com}`"
                )
        owners: dict[bytes, str] = {}
        for name, settings in self.keys.items():
            if (owner := owners.setdefault(settings.digest, name)) != name:
                raise ValueError(f"the keys of {owner} and {name} are the same; give each caller their own")
        return self
