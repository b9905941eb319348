"""The settings of one upstream."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gateway.config.controls import Guard
from gateway.config.document import strings_in
from gateway.config.fields import (
    AsTyped,
    Duration,
    Globs,
    Headers,
    Limits,
    LocalPath,
    Name,
    Settings,
    Strings,
    WebUrl,
    header_name,
    switched,
)
from gateway.config.oauth import OAuthSettings
from gateway.config.sandbox import SandboxSettings
from gateway.config.variables import blanks

# The defaults of `max_instances`. A process is dear, and any caller can make up route values.
MAX_PROCESSES_OR_ROUTES, MAX_HTTP_SESSIONS = 64, 10_000

SECRET = "caller.secret."  # These blanks are filled from the vault, when a person's instance starts.
PERSON = "caller. person"  # A blank that no config can spell. It gives each person an instance of their own.

_STDIO_ONLY = {"args", "cwd", "env", "sandbox"}
_HTTP_ONLY = {"headers", "forward_headers", "ca_file", "proxy", "oauth", "transport"}
_MCP_ONLY = {"command", "transport", "protocol", "roots"}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish"}
_BLANK_IN_A_HOST = re.compile(r"://[^/?#\s\0]*\0(?!caller\.dir\0)")
_SET_BY_THE_HOP = re.compile(
    r"mcp-.*|host|accept|content-(type|length|encoding)|connection|transfer-encoding|last-event-id", re.I
)


def _forwardable(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in map(header_name, names):
        if name.lower() in ("authorization", "proxy-authorization", "cookie"):
            raise ValueError(f"{name} is the caller's credential and is never forwarded; use `headers`")
        if _SET_BY_THE_HOP.fullmatch(name):
            raise ValueError(f"{name} belongs to the protocol and cannot be forwarded")
    return names


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[^=\x00]+", name):
        raise ValueError("not a variable's name; write `NAME: value`")
    return name


def _file_or_url(value: Any, info: ValidationInfo) -> Path | str:
    if not isinstance(value, str) or not value or blanks(value):
        raise ValueError("expected a file's path or a URL, with no route or caller value")
    source: Path | str = TypeAdapter(WebUrl if "://" in value else LocalPath).validate_python(
        value, context=info.context
    )
    return source


class ToolOverride(Settings):
    """Replaces the name or the description of one tool, or fixes some of its arguments."""

    name: Name | None = Field(None, description="A new name, which still takes the prefix.")
    description: str | None = Field(None, description="A new description.")
    arguments: dict[str, Any] = Field(
        {}, description="Fixed arguments, which the model neither sees nor sets."
    )


class ConnectionSettings(Settings):
    """What a process or session is started with. Changing any of these restarts the upstream."""

    command: str | None = Field(None, min_length=1, description="The program of a stdio server.")
    args: tuple[AsTyped, ...] = Field((), description="Its arguments.")
    cwd: LocalPath = Field(Path(), validate_default=True, description="Its working folder.")
    env: dict[Annotated[str, AfterValidator(_variable_name)], AsTyped] = Field(
        {}, description="Its environment, besides a small base set."
    )
    sandbox: SandboxSettings | Literal[False] | None = Field(
        None, description="Confine it to the listed hosts and folders; `false` leaves it every right."
    )

    url: WebUrl | None = Field(None, description="The address of an HTTP server.")
    openapi: Annotated[Path | str, PlainValidator(_file_or_url, json_schema_input_type=str)] | None = Field(
        None, description="The OpenAPI file of the REST service at `url`, as a path or a URL."
    )
    transport: Literal["auto", "http", "sse"] = Field("auto", description="Streamable HTTP or HTTP+SSE.")
    headers: Headers = Field({}, description="Headers for every request.")
    ca_file: LocalPath | None = Field(None, description="A private certificate authority to trust.")
    proxy: WebUrl | None = Field(None, description="An HTTP proxy; by default, the environment's.")
    oauth: OAuthSettings | None = Field(None, description="Sign in with OAuth; `true` takes the defaults.")

    protocol: Literal["auto", "legacy", "modern"] = Field("auto", description="The era to speak.")
    roots: Literal["client"] | Strings = Field((), description="Folders to offer as roots, or `client`.")
    max_message_bytes: int = Field(64 * 2**20, ge=1024, description="The largest message to accept.")


class ListingSettings(Settings):
    """What turns the tools that a server lists into those that are published."""

    description: str = Field("", description="What the model is told that this server offers.")
    prefix: Name | Literal[""] | None = Field(None, description="Put before its tools' and prompts' names.")
    include: Globs = Field(("*",), description="Globs of the tools to keep; `tag:GLOB` picks by tag.")
    exclude: Globs = Field((), description="Globs of the tools to leave out.")
    expose: Globs = Field((), description="Globs of the tools to list directly.")
    confirm: Globs = Field((), description="Globs of the tools that ask the user first.")
    read_only_tools: Globs | None = Field(None, description="Globs of the tools that change nothing.")
    tools: dict[str, ToolOverride] = Field({}, description="New names and descriptions, by original name.")
    check_arguments: bool = Field(True, description="Check a batch's arguments against the input schema.")


class UpstreamSettings(ListingSettings, ConnectionSettings):
    """One entry of `upstreams`. The settings declared here are read at each use, so they apply at once."""

    enabled: bool = Field(True, description="`false` keeps the entry but ignores it.")
    timeout: Duration = Field(300, description="How long a call may stay silent.")
    connect_timeout: Duration = Field(120, description="How long starting and listing may take.")
    refresh: Duration = Field(300, description="How often to list again without being told of a change.")
    stateless: bool = Field(False, description="It keeps nothing between calls, so replicas may each run it.")
    identity: Literal["caller", "shared"] | None = Field(
        None, description="Whether each caller signs in to it, or all act as whoever did."
    )
    forward_headers: Annotated[Strings, AfterValidator(_forwardable)] = Field(
        (), description="Headers to copy from the caller's request."
    )
    confirm_destructive: bool | None = Field(None, description="Replaces the top-level setting.")
    limits: Limits = Field(Limits(), description="Limits on all callers together.")
    guards: tuple[Guard, ...] = Field(
        (), description="Rules that deny a call, or have it confirmed or approved."
    )
    audit_arguments: bool = Field(False, description="Record each call's arguments in its audit event.")
    isolation: Literal["caller", "shared"] = Field("caller", description="Who shares a process or session.")
    lazy: bool = Field(False, description="Stop it when idle; its tools stay searchable.")
    idle_timeout: Duration = Field(1800, description="When an unused process or session stops.")
    max_instances: int | None = Field(
        None, ge=1, description="The cap on callers and route values served at once."
    )

    @field_validator("oauth", mode="before", json_schema_input_type=OAuthSettings | bool | None)
    @classmethod
    def _oauth_switch(cls, value: Any) -> Any:
        return switched(value)

    @field_validator("sandbox", mode="before", json_schema_input_type=SandboxSettings | bool | None)
    @classmethod
    def _sandbox_switch(cls, value: Any) -> Any:
        switch = str(value).lower()
        return {} if switch in ("true", "yes", "on") else False if switch in ("false", "no", "off") else value

    @model_validator(mode="before")
    @classmethod
    def _nothing_else_when_disabled(cls, data: Any) -> Any:
        return {**data, "command": "disabled"} if data == {"enabled": False} else data

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if self.openapi and (mcp_only := sorted(self.model_fields_set & _MCP_ONLY)):
            raise ValueError(f"`{mcp_only[0]}` does not go with `openapi`")
        if self.openapi and not self.url:
            raise ValueError("`openapi` needs `url`, the service's address; the file's own is never used")
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` (a stdio server) or `url` (an HTTP server)")
        if misplaced := sorted(self.model_fields_set & (_STDIO_ONLY if self.url else _HTTP_ONLY)):
            raise ValueError(f"`{misplaced[0]}` does not go with `{'url' if self.url else 'command'}`")
        return self

    @model_validator(mode="after")
    def _one_credential(self) -> Self:
        given = {
            "`oauth`": self.oauth,
            "an Authorization header": "authorization" in map(str.lower, self.headers),
            "a user in the `url`": "@" in urlsplit(self.url or "").netloc,
        }
        if len(ways := [way for way, used in given.items() if used]) > 1:
            raise ValueError(f"give either {ways[0]} or {ways[1]}")
        return self

    @model_validator(mode="after")
    def _blanks_stay_data(self) -> Self:
        for flag, script in zip(self.args, self.args[1:], strict=False):
            in_shell = Path(self.command or "").name in _SHELLS and re.fullmatch(r"-[a-z]*c", flag)
            if in_shell and blanks(script):
                raise ValueError("a shell would run a route or caller value as code; pass it in `env`")
        if any(map(_BLANK_IN_A_HOST.search, [*self.args, *self.env.values(), *self.headers.values()])):
            raise ValueError("a route or caller value may fill a URL's path or query, never its host")
        return self

    @model_validator(mode="after")
    def _set_or_forwarded(self) -> Self:
        if both := set(map(str.lower, self.headers)) & set(map(str.lower, self.forward_headers)):
            raise ValueError(f"a caller could replace the header {min(both)}; set it or forward it, not both")
        return self

    @model_validator(mode="after")
    def _personal_as_a_whole(self) -> Self:
        elsewhere = [self.url or "", str(self.cwd), *self.args, *self.roots]
        elsewhere += map(str, (*self.sandbox.read, *self.sandbox.write) if self.sandbox else ())
        if any(name.startswith(SECRET) for text in elsewhere for name in blanks(text)):
            raise ValueError(
                "a personal secret goes in `headers` or `env`; anywhere else, others could see it"
            )
        if not all(re.fullmatch(r"\w{1,64}", name, re.ASCII) for name in self.secret_names):
            raise ValueError("a personal secret's name is 1 to 64 letters, digits or _")
        oauth = self.oauth
        if self.identity == "shared" and oauth and oauth.exchanges:
            raise ValueError(f"`{oauth.grant}` acts as each caller, so it cannot have `identity: shared`")
        if self.identity != "caller":
            return self
        if not (oauth.grant != "client_credentials" if oauth else self.secret_names):
            raise ValueError("`identity: caller` needs `oauth: true`, or a ${caller.secret.NAME}")
        if oauth and oauth.client_id and not oauth.issuer:
            raise ValueError("give `oauth.issuer`, the one authorization server that knows this `client_id`")
        if oauth and oauth.redirect_uri:
            raise ValueError("callers return to /account/callback/UPSTREAM, so remove `oauth.redirect_uri`")
        return self

    def part(self, kind: type[ConnectionSettings | ListingSettings]) -> dict[str, Any]:
        """The values of one group of settings, by name."""
        return {name: getattr(self, name) for name in kind.model_fields}

    @property
    def capacity(self) -> int:
        """How many callers or route values are served at once."""
        scarce = self.command or self.route_params
        return self.max_instances or (MAX_PROCESSES_OR_ROUTES if scarce else MAX_HTTP_SESSIONS)

    @cached_property
    def blanks(self) -> tuple[str, ...]:
        """The route and caller values that these settings need."""
        texts = [self.url or "", str(self.cwd), *self.args, *self.env.values(), *self.headers.values()]
        texts += map(str, (*self.sandbox.read, *self.sandbox.write) if self.sandbox else ())
        # Fixed arguments are filled in for each call. Only the caller's folder also concerns the process.
        texts += ["\0caller.dir\0"] if "caller.dir" in self._blanks_in_arguments else []
        names = {
            name for text in [*texts, *self.roots] for name in blanks(text) if not name.startswith(SECRET)
        }
        return tuple(sorted(names | {PERSON} if self.is_personal else names))

    @cached_property
    def secret_names(self) -> tuple[str, ...]:
        """The personal secrets that each caller has to enter."""
        names = (name for text in [*self.env.values(), *self.headers.values()] for name in blanks(text))
        return tuple(sorted({name.removeprefix(SECRET) for name in names if name.startswith(SECRET)}))

    @property
    def signs_in_each_caller(self) -> bool:
        return self.identity == "caller" and self.oauth is not None and self.oauth.in_browser

    @property
    def needs_setup(self) -> bool:
        """Whether each caller has to connect it on the account page."""
        return self.signs_in_each_caller or bool(self.secret_names)

    @property
    def is_personal(self) -> bool:
        """Whether it acts with each caller's own credentials."""
        return self.needs_setup or bool(self.oauth and self.oauth.exchanges)

    @cached_property
    def blanks_in_args(self) -> frozenset[str]:
        return frozenset(name for text in self.args for name in blanks(text))

    @cached_property
    def _blanks_in_arguments(self) -> tuple[str, ...]:
        texts = strings_in([override.arguments for override in self.tools.values()])
        return tuple(name for _, text in texts for name in blanks(text))

    @cached_property
    def route_params(self) -> frozenset[str]:
        names = (*self.blanks, *self._blanks_in_arguments)
        return frozenset(name.removeprefix("route.") for name in names if name.startswith("route."))

    @cached_property
    def depends_on_caller(self) -> bool:
        return any(name.startswith("caller.") for name in self.blanks)
