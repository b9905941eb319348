"""The keys that clients give a server, under one name each."""

import re
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_BRIDGE = re.compile(r"(.*[/\\])?mcp-remote(@[\w.^~-]+|\.cmd)?")
_LAUNCHER = re.compile(r"(.*[/\\])?(npx|bunx|pnpx|pnpm)(\.cmd|\.exe)?|dlx|-y|--yes|-q")
_BRIDGE_SWITCHES = {"--allow-http", "--debug", "--silent"}
_BRIDGE_OPTIONS = {"--header", "--ignore-tool", "--transport", "--host", "--auth-timeout"}


def _as_text(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("a value cannot hold a NUL character")
    return str(value).lower() if isinstance(value, int | float) else value


def _without_nulls(value: Any) -> Any:
    return (
        {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else value
    )


def _any_of(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[dict[str, Text], BeforeValidator(_without_nulls)]


class OAuthFields(BaseModel):
    enabled: bool = True
    client_id: Text | None = _any_of("clientId", "CLIENT_ID", "client_id")
    client_secret: Text | None = _any_of("clientSecret", "CLIENT_SECRET", "client_secret")
    scopes: list[str] | str = []


class ServerFields(BaseModel):
    model_config = ConfigDict(extra="allow")

    command: Text | None = None
    args: list[Text] = []
    cwd: Text | None = None
    env: Texts = {}
    env_file: Text | None = _any_of("envFile")
    env_vars: list[Text | Texts] = []

    url: Text | None = _any_of("httpUrl", "url", "serverUrl")
    headers: Texts = _any_of("headers", "http_headers", default={})
    env_http_headers: Texts = {}
    bearer_token: Text | None = None
    bearer_token_env_var: Text | None = None
    oauth: OAuthFields | None = _any_of("oauth", "auth")
    scopes: list[str] = []

    description: Text | None = None
    enabled: bool = True
    disabled: bool = False
    sandboxed: bool = _any_of("sandboxEnabled", default=False)
    # Codex's `tools` is a table of approvals; Copilot's is a list of the tools to keep.
    include: list[str] | dict[str, Any] | None = _any_of("includeTools", "enabled_tools", "tools")
    exclude: list[str] = _any_of("excludeTools", "disabled_tools", "disabledTools", default=[])
    exclude_globs: list[str] = []
    timeout_ms: float = _any_of("timeout", default=0)
    tool_timeout_sec: float = 0
    startup_timeout_sec: float = 0
    startup_timeout_ms: float = 0

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return _without_nulls(data)

    @model_validator(mode="after")
    def _unwrapped(self) -> Self:
        """Without what the client needed only to start the server or to reach it."""
        if (
            (self.command or "").lower() in ("cmd", "cmd.exe")
            and self.args[1:]
            and self.args[0].lower() == "/c"
        ):
            self.command, *self.args = self.args[1:]
        if self.command and not self.args and re.match(r"[\w-]+ [^'\"]+$", self.command):
            self.command, *self.args = self.command.split()  # Cursor takes a whole command line.
        if bridge := _bridge_options([self.command or "", *self.args]):
            self._reach_directly(bridge)
        return self

    def _reach_directly(self, options: list[tuple[str, str]]) -> None:
        if self.env_file or "NODE_EXTRA_CA_CERTS" in self.env:
            return
        for option, text in options:
            value = re.sub(r"\$\{(\w+)\}", lambda match: self.env.get(match[1], match[0]), text)
            if option == "url":
                self.url = value
            elif option == "--ignore-tool":
                self.exclude_globs.append(value)
            elif option == "--header":
                name, _, value = value.partition(":")
                self.headers[name.strip()] = value.strip()
        self.command = None


def _bridge_options(words: list[str]) -> list[tuple[str, str]] | None:
    """The URL and options of an ``mcp-remote`` command, unless it does something that only it can."""
    rest = iter(words)
    if not _BRIDGE.fullmatch(next((word for word in rest if not _LAUNCHER.fullmatch(word)), "")):
        return None
    options = []
    for word in rest:
        if word in _BRIDGE_OPTIONS:
            options.append((word, next(rest, "")))
        elif word.startswith(("http://", "https://", "$")):
            options.append(("url", word))
        elif word not in _BRIDGE_SWITCHES and not word.isdigit():  # A number is its sign-in port.
            return None
    return options if "url" in dict(options) else None
