"""The keys that clients give a server, under one name each and without a client's wrappers."""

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
    """The keys that clients give a server's sign-in, under one name each."""

    model_config = ConfigDict(extra="allow")

    enabled: bool = True
    client_id: Text | None = _any_of("clientId", "CLIENT_ID", "client_id")
    client_secret: Text | None = _any_of("clientSecret", "CLIENT_SECRET", "client_secret")
    scopes: list[str] | str = _any_of("scopes", "scope", default=[])
    redirect_uri: Text | None = _any_of("redirectUri", "redirect_uri")
    callback_port: int | None = _any_of("callbackPort", "callback_port")

    @model_validator(mode="before")
    @classmethod
    def _from_a_switch(cls, data: Any) -> Any:
        return {"enabled": data} if isinstance(data, bool) else _without_nulls(data)


class Timeouts(BaseModel):
    """A ``timeout`` that is given in two parts, as opencode 2 does."""

    model_config = ConfigDict(extra="allow")

    startup: float = 0
    request: float = 0


class ServerFields(BaseModel):
    """The keys that clients give a server, under one name each."""

    model_config = ConfigDict(extra="allow")

    type: Text | None = None
    command: Text | None = _any_of("command", "cmd")
    args: list[Text] = []
    cwd: Text | None = None
    env: Texts = _any_of("env", "environment", "envs", default={})
    env_file: Text | None = _any_of("envFile")
    env_vars: list[Text | Texts] = _any_of("env_vars", "env_keys", default=[])

    url: Text | None = _any_of("httpUrl", "url", "serverUrl", "uri")
    headers: Texts = _any_of("headers", "http_headers", default={})
    env_http_headers: Texts = {}
    bearer_token: Text | None = None
    bearer_token_env_var: Text | None = None
    oauth: OAuthFields | None = _any_of("oauth", "auth")
    scopes: list[str] = []
    oauth_resource: Text | None = None

    description: Text | None = None
    enabled: bool = True
    disabled: bool = False
    sandboxed: bool = _any_of("sandboxEnabled", default=False)
    # Codex's `tools` is a table of approvals; Copilot's is a list of the tools to keep.
    include: list[str] | dict[str, Any] | None = _any_of("includeTools", "enabled_tools", "tools")
    available_tools: list[str] = []  # Goose's, where an empty list keeps all.
    exclude: list[str] = _any_of("excludeTools", "disabled_tools", "disabledTools", default=[])
    exclude_globs: list[str] = []
    timeout: float | Timeouts = 0
    tool_timeout_sec: float = 0
    startup_timeout_sec: float = 0
    startup_timeout_ms: float = 0

    @model_validator(mode="before")
    @classmethod
    def _with_a_plain_command(cls, data: Any) -> Any:
        """opencode gives the command as a list of words, and older versions of Zed as a table."""
        command = data.get("command") if isinstance(data, dict) else None
        if isinstance(command, list) and command:
            data = data | {"command": command[0], "args": command[1:]}
        elif isinstance(command, dict):
            data = data | {"command": command.get("path")} | {k: v for k, v in command.items() if k != "path"}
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
        if self.command and not self.args and re.match(r"[\w-]+\s[^'\"]+$", self.command):
            self.command, *self.args = self.command.split()  # Cursor takes a whole command line.
        if bridge := _bridge_options([self.command or "", *self.args]):
            self._reach_directly(bridge)
        if not self.command:
            self._fill_in_own_variables()
        return self

    def _reach_directly(self, options: list[tuple[str, str]]) -> None:
        if self.env_file or "NODE_EXTRA_CA_CERTS" in self.env:
            return
        for option, value in options:
            if option == "url":
                self.url = value
            elif option == "--ignore-tool":
                self.exclude_globs.append(value)
            elif option == "--header":
                name, _, value = value.partition(":")
                self.headers[name.strip()] = value.strip()
        self.command, self.args = None, []

    def _fill_in_own_variables(self) -> None:
        """The bridge and Goose fill a URL and headers from the entry's ``env``, which has no other use."""
        env, used = self.env, set()

        def value_of(reference: re.Match[str]) -> str:
            used.add(name := reference[1] or reference[2])
            return env.get(name, reference[0])

        variable = re.compile(r"\$\{(\w+)\}|\$(\w+)")
        self.url = self.url and variable.sub(value_of, self.url)
        self.headers = {name: variable.sub(value_of, value) for name, value in self.headers.items()}
        self.env = {name: value for name, value in env.items() if name not in used}
        self.env_vars = [name for name in self.env_vars if not isinstance(name, str) or name not in used]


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
