"""The settings of the whole gateway."""

import hashlib
import ipaddress
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Discriminator, Field, PrivateAttr, Tag, field_validator
from yarl import URL

from gateway.config.auth import AuthSettings
from gateway.config.controls import ApprovalSettings, HookSettings, Webhook
from gateway.config.endpoint import EndpointSettings, ToolSearchSettings
from gateway.config.fields import (
    MIN_ENCRYPTION_KEY_LENGTH,
    AsTyped,
    Duration,
    LocalPath,
    Name,
    Settings,
    Strings,
    WebUrl,
)
from gateway.config.secrets import secrets_of
from gateway.config.upstream import UpstreamSettings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _redis_url(url: str) -> str:
    if not url.startswith(("redis://", "rediss://", "unix://", "redis+sentinel://", "rediss+sentinel://")):
        raise ValueError(
            "expected a URL that starts with redis://, rediss:// or unix://, or redis+sentinel://"
        )
    return url


def _encryption_key(key: str) -> str:
    if len(key := key.strip()) < MIN_ENCRYPTION_KEY_LENGTH or len(set(key)) < 8:
        raise ValueError("this could be guessed; make one with `openssl rand -hex 32`")
    return key


def _origins(origins: tuple[str, ...]) -> tuple[str, ...]:
    if any("://" not in origin and origin not in ("*", "null") for origin in origins):
        raise ValueError("an origin starts with its scheme, as in https://app.example.com")
    try:
        for origin in origins:
            URL(origin)
    except ValueError:
        raise ValueError(
            "an origin's host or port is malformed; `*` cannot stand for a part of one"
        ) from None
    return origins


class ServerSettings(Settings):
    """Where the gateway listens, where it keeps its files, and how much it accepts."""

    host: str = Field("127.0.0.1", description="The address to listen on; beyond loopback it needs `auth`.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    public_url: WebUrl | None = Field(None, description="Where clients reach the gateway.")
    allowed_origins: Annotated[Strings, AfterValidator(_origins)] = Field(
        (), description="Web origins that may call it, with CORS."
    )
    allowed_hosts: Strings = Field((), description="Host names besides loopback; checked only without auth.")
    state_dir: LocalPath = Field(
        Path(".toolway"), validate_default=True, description="Tokens, pins and callers' folders."
    )
    encryption_key: Annotated[str, AfterValidator(_encryption_key)] | None = Field(
        None, description="Encrypts stored tokens and secrets; by default, made in `state_dir`."
    )
    max_request_bytes: int = Field(32 * 2**20, ge=1024, description="The largest request body.")
    max_requests: int = Field(10_000, ge=1, description="Requests and streams open at once.")
    max_memory_bytes: int = Field(
        2**30, ge=64 * 2**20, description="Memory for requests, answers and the work on them."
    )
    drain_timeout: Duration = Field(60, description="How long running calls get to finish on SIGTERM.")

    @property
    def local_url(self) -> str:
        """Where a program on this machine reaches the gateway."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    @property
    def base_url(self) -> str:
        return (self.public_url or self.local_url).rstrip("/")

    @property
    def base_path(self) -> str:
        """The prefix that a proxy takes off each path."""
        return URL(self.base_url).raw_path.rstrip("/")


class SavedResultSettings(Settings):
    """How long results that did not fit an answer are kept, and in how much space."""

    ttl: Duration = Field(3600, description="How long a saved result can be read.")
    max_caller_bytes: int = Field(
        128 * 2**20, ge=1024, description="One caller's share; their oldest goes first."
    )
    max_total_bytes: int = Field(512 * 2**20, ge=1024, description="All callers together.")


class QuestionSettings(Settings):
    """The limits on calls that wait for the user's answer."""

    timeout: Duration = Field(600, description="How long a call waits for the user's answer.")
    max_parked: int = Field(100, ge=1, description="Requests of one caller that may wait at once.")


class TelemetrySettings(Settings):
    """What is logged, in which format, and where traces go."""

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least to log.")
    log_format: Literal["auto", "json", "text"] = Field("auto", description="`auto` is text on a terminal.")
    keep_queries: bool = Field(False, description="Show the text of weak searches in the console.")
    traces: WebUrl | None = Field(
        None, description="An OTLP/HTTP collector, such as `http://localhost:4318`."
    )


class Disabled(NamedTuple):
    """A key or an upstream that was left out of a config, because a variable of its own has no value."""

    kind: Literal["key", "upstream"]
    name: str
    reason: str


@dataclass(frozen=True)
class Origin:
    """How a config was read: from which file, with which variables, and what had to be left out."""

    path: Path = Path()
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    disabled: tuple[Disabled, ...] = ()
    secret_files: tuple[Path, ...] = ()  # The files besides the config that values may come from.


class Config(Settings):
    """The whole config file, checked and with its variables filled in. A reload makes a new one."""

    upstreams: dict[Name, UpstreamSettings] = Field(description="The MCP servers, by name.")
    server: ServerSettings = Field({}, validate_default=True, description="How the gateway listens.")
    tool_search: ToolSearchSettings = Field(ToolSearchSettings(), description="The meta-tools' limits.")
    endpoints: dict[Name, EndpointSettings] = Field(
        {"main": {"path": "/mcp"}},
        validate_default=True,
        min_length=1,
        description="The URLs, by name.",
    )
    auth: (
        Annotated[
            Annotated[AuthSettings, Tag("[on]")] | Annotated[Literal["none"], Tag("[off]")],
            Discriminator(lambda value: "[off]" if isinstance(value, str) else "[on]"),
        ]
        | None
    ) = Field(None, description="Who may connect; `none` opens a public address to anyone.")
    redis: Annotated[str, AfterValidator(_redis_url)] | None = Field(
        None, description="State that replicas share."
    )
    secret_commands: dict[Name, Annotated[tuple[AsTyped, ...], Field(min_length=1)]] = Field(
        {}, description="The programs that print `${secret:NAME}`, each with its arguments."
    )
    saved_results: SavedResultSettings = Field(SavedResultSettings(), description="Results that did not fit.")
    confirm_destructive: bool = Field(
        True, description="Ask the user before a destructive catalog tool runs."
    )
    questions: QuestionSettings = Field(QuestionSettings(), description="Waiting for the user.")
    hook: HookSettings | None = Field(None, description="A service that checks each call and its result.")
    approvals: ApprovalSettings = Field(
        ApprovalSettings(), description="Calls that wait for an administrator."
    )
    telemetry: TelemetrySettings = Field(TelemetrySettings(), description="Logs and traces.")

    _origin: Origin = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._origin = (context or {}).get("origin") or Origin()

    @field_validator("upstreams")
    @classmethod
    def _enabled_only(cls, upstreams: dict[str, UpstreamSettings]) -> dict[str, UpstreamSettings]:
        return {name: settings for name, settings in upstreams.items() if settings.enabled}

    @property
    def origin(self) -> Origin:
        return self._origin

    @cached_property
    def secrets(self) -> frozenset[str]:
        """The values to hide in upstreams' failures and notifications, and in logs."""
        return secrets_of(self, self.origin.variables)

    @cached_property
    def access(self) -> AuthSettings | None:
        """The auth settings, if auth is on."""
        return self.auth if isinstance(self.auth, AuthSettings) else None

    @cached_property
    def fingerprint(self) -> str:
        """Lets a command tell whether the gateway on its port runs this very file."""
        path = self.origin.path
        return hashlib.sha256(bytes(path.parent.resolve() / path.name)).hexdigest()[:16]

    @cached_property
    def has_account_page(self) -> bool:
        """Whether people sign in at the gateway's own pages, which then take `/account` and `/oauth`."""
        upstreams = self.upstreams.values()
        return bool(self.access and (self.access.login or any(each.needs_setup for each in upstreams)))

    def only(self, upstreams: Collection[str]) -> Self:
        """The same config without its other upstreams, for a command that has no use for them."""
        kept = {name: each for name, each in self.upstreams.items() if name in upstreams}
        return self.model_copy(update={"upstreams": kept})

    def with_key(self, name: str, key: str) -> "Config":
        """A copy in which this caller has another key, for a command's own gateway."""
        assert self.access
        keys = self.access.keys | {name: self.access.keys[name].model_copy(update={"key": key})}
        copy = self.model_copy(update={"auth": self.access.model_copy(update={"keys": keys})})
        copy.__dict__.pop("access", None)
        return copy

    @property
    def webhooks(self) -> list[Webhook]:
        return list(filter(None, (self.hook, self.approvals.webhook)))

    @cached_property
    def has_approvals(self) -> bool:
        return any(guard.then == "approve" for each in self.upstreams.values() for guard in each.guards)

    def prefix_of(self, upstream: str) -> str:
        prefix = self.upstreams[upstream].prefix
        return upstream if prefix is None else prefix

    def upstreams_of(self, endpoint: EndpointSettings) -> list[str]:
        if endpoint.upstreams is not None:
            return [name for name in dict.fromkeys(endpoint.upstreams) if name in self.upstreams]
        return [name for name, each in self.upstreams.items() if each.route_params <= set(endpoint.params)]

    def tool_search_of(self, endpoint: EndpointSettings) -> ToolSearchSettings:
        return self.tool_search.model_copy(update=endpoint.tool_search.model_dump(exclude_unset=True))
