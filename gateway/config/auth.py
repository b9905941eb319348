"""Who may connect, and what each may use."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from gateway.config.fields import Limits, LocalPath, Settings, Strings, WebUrl


class Grant(Settings):
    deny: Strings = Field((), description="Globs on `upstream/name` to refuse; they win over `allow`.")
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
    key: str = Field(description="The bearer token.")
    allow: Strings = Field(("*",), description="Globs on `upstream/name` to allow.")
    claims: dict[str, Strings] = Field({}, description="Values for route parameters and `${caller.CLAIM}`.")
    metrics: bool = Field(False, description="Reads `/metrics` and nothing else.")

    @field_validator("key")
    @classmethod
    def _usable(cls, key: str) -> str:
        if not (key := key.strip()):
            raise ValueError("the key is empty")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("a key is printable ASCII, since it travels in a header")
        return key


class JwtRule(Grant):
    scope: str | None = Field(None, description="Applies to tokens with this scope.")
    claims: dict[str, Strings] = Field({}, description="Applies to tokens with one of each claim's values.")
    allow: Strings = Field((), description="Globs on `upstream/name` to allow.")

    @field_validator("scope")
    @classmethod
    def _one_scope(cls, scope: str | None) -> str | None:
        if scope is not None and not re.fullmatch(r"[!#-\[\]-~]+", scope):  # RFC 6749, 3.3.
            raise ValueError("expected one scope, with no space or quote; give each scope its own rule")
        return scope


class JwtSettings(Settings):
    issuer: WebUrl = Field(description="The OIDC issuer, exactly as its tokens name it.")
    audience: Strings = Field((), description="Accepted besides the endpoint's public URL.")
    jwks_url: WebUrl | None = Field(None, description="Where its keys are; by default, discovered.")
    ca_file: LocalPath | None = Field(None, description="A private certificate authority to trust for it.")
    name_claim: str = Field("sub", description="The claim that gives `${caller.name}`.")
    rules: tuple[JwtRule, ...] = Field((), description="A token gets what its matching rules give.")


class AuthSettings(Settings):
    keys: dict[str, KeySettings] = Field({}, description="Bearer keys, by the caller's name.")
    jwt: JwtSettings | None = Field(None, description="Accept tokens from an OIDC issuer.")
    limits: Limits = Field(Limits(), description="Limits on each caller.")

    @field_validator("keys", mode="before", json_schema_input_type=dict[str, KeySettings | str])
    @classmethod
    def _bare_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {name: {"key": key} if isinstance(key, str) else key for name, key in keys.items()}

    @model_validator(mode="after")
    def _distinct_callers(self) -> Self:
        if not self.keys and not self.jwt:
            raise ValueError("give `keys` or `jwt`, or say `auth: none`")
        owners: dict[str, str] = {}
        for name, settings in self.keys.items():
            if (owner := owners.setdefault(settings.key, name)) != name:
                raise ValueError(f"the keys of {owner} and {name} are the same; give each caller their own")
        return self
