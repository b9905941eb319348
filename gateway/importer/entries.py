"""One entry of a client's list as the settings of an upstream."""

import glob
import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gateway.config import secrets
from gateway.importer.lists import Entry
from gateway.importer.values import Translator, Variables

# The gateway detects the transport itself, and approvals get a note of their own.
_NOT_WORTH_A_NOTE = {"type", "transport", "transportType", "url", "name", "gallery", "version", "required"}
_APPROVALS = {"trust", "autoApprove", "alwaysAllow", "tools", "default_tools_approval_mode"}
_ENV_LINE = re.compile(r"""^[ \t]*(?:export +)?([A-Za-z_]\w*)[ \t]*=[ \t]*("[^"]*"|'[^']*'|.*)""", re.M)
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

    enabled: bool = True
    client_id: Text | None = _any_of("clientId", "CLIENT_ID", "client_id")
    client_secret: Text | None = _any_of("clientSecret", "CLIENT_SECRET", "client_secret")
    scopes: list[str] | str = []


class ServerFields(BaseModel):
    """The keys that clients give a server, under one name each."""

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


class Conversion:
    """Turns one entry into an upstream's ``settings``, with ``notes`` on what is left to the person."""

    def __init__(self, entry: Entry, name: str, variables: Variables, folder: Path) -> None:
        self.notes: list[str] = []
        self._entry = entry
        self._folder = folder
        self._fields = fields = ServerFields.model_validate(entry.fields)
        self._translate = Translator(entry, name, variables)
        if not fields.command and not fields.url:
            raise ValueError("it has neither a command nor a URL")
        found = (self._stdio() if fields.command else self._http()) | self._shared()
        self.settings = {key: value for key, value in found.items() if value}
        if isinstance(fields.include, list) and "*" not in fields.include:
            self.settings["include"] = _globs(fields.include)
        if entry.disabled or fields.disabled or not fields.enabled:
            self.settings["enabled"] = False
        elif fields.sandboxed:
            self.disable("the client ran it in a sandbox, and the gateway has none")
        if dropped := sorted(set(fields.model_extra or ()) - _NOT_WORTH_A_NOTE - _APPROVALS):
            self.notes.append(f"not carried over: {', '.join(dropped)}")

    def disable(self, reason: str) -> None:
        self.settings["enabled"] = False
        self.notes.append(reason)

    def _stdio(self) -> dict[str, Any]:
        fields, text = self._fields, self._translate.text
        forwarded = [each if isinstance(each, str) else each.get("name", "") for each in fields.env_vars]
        env = {name: f"${{{name}}}" for name in forwarded}
        env |= {name: text(name, value) for name, value in fields.env.items()}
        env = self._env_file() | env
        own = [name for name, value in fields.env.items() if not re.search(rf"\$\W*{re.escape(name)}", value)]
        args = [text(flag, argument, own=own) for flag, argument in secrets.flagged(fields.args)]
        return {"command": text("", fields.command or ""), "args": args, "cwd": self._cwd(), "env": env}

    def _cwd(self) -> str | None:
        cwd = self._path(self._fields.cwd or "")
        return None if cwd in ("", str(self._folder)) else cwd

    def _path(self, text: str) -> str:
        path = self._translate.text("", text, lambda *_: iter(()))
        relative = self._entry.workspace and not path.startswith(("$", "~"))
        return str(Path(self._entry.workspace or "", path)) if relative else path

    def _env_file(self) -> dict[str, str]:
        """Such a file is kept out of version control for a reason, so none of its values is copied."""
        if not self._fields.env_file:
            return {}
        path = self._path(self._fields.env_file)
        try:
            raw = Path(path.replace("${HOME}", "~")).expanduser().read_bytes()
            lines = _ENV_LINE.findall(raw.decode(json.detect_encoding(raw)))
        except (OSError, UnicodeError, RuntimeError):
            self.notes.append(f"its envFile {path} cannot be read; add those variables under `env`")
            return {}
        values = {name: value.strip().strip("\"'") for name, value in lines if name not in self._fields.env}
        return {
            name: value and self._translate.secret(name, value, f"copy {name} from {path}")
            for name, value in values.items()
        }

    def _http(self) -> dict[str, Any]:
        fields, text = self._fields, self._translate.text
        written = fields.headers | (
            {"Authorization": f"Bearer {fields.bearer_token}"} if fields.bearer_token else {}
        )
        headers = {name: text(name, value, secrets.in_header) for name, value in written.items()}
        headers |= {name: f"${{{variable}}}" for name, variable in fields.env_http_headers.items()}
        if fields.bearer_token_env_var:
            headers["Authorization"] = f"Bearer ${{{fields.bearer_token_env_var}}}"
        url, oauth = text("", (fields.url or "").strip()), self._oauth()
        if oauth:
            self.notes.append("sign in with `toolway login`")
        elif url.startswith("https:") and "${" not in f"{url}{headers}":
            self.notes.append("if it needs a sign-in, add `oauth: true` and run `toolway login`")
        return {"url": url, "headers": headers, "oauth": oauth}

    def _oauth(self) -> dict[str, Any] | bool:
        oauth = self._fields.oauth or OAuthFields(enabled=bool(self._fields.scopes))
        scopes = oauth.scopes.split() if isinstance(oauth.scopes, str) else oauth.scopes
        if not oauth.enabled:
            return False
        found = {
            "client_id": self._translate.text("", oauth.client_id or "", lambda *_: iter(())),
            "client_secret": self._translate.text("client_secret", oauth.client_secret or ""),
            "scopes": scopes or self._fields.scopes,
        }
        return {key: value for key, value in found.items() if value} or True

    def _shared(self) -> dict[str, Any]:
        fields = self._fields
        # Some clients give `timeout` in seconds; read as milliseconds, it would fail every call.
        timeout = fields.timeout_ms / 1000 if fields.timeout_ms >= 1000 else fields.timeout_ms
        return {
            "description": self._translate.text("", fields.description or ""),
            "exclude": [*_globs(fields.exclude), *fields.exclude_globs],
            "timeout": _duration(fields.tool_timeout_sec or timeout),
            "connect_timeout": _duration(fields.startup_timeout_sec or fields.startup_timeout_ms / 1000),
        }


def _globs(names: list[str]) -> list[str]:
    """Clients list exact names, and Gemini CLI lets ``name(...)`` stand for one."""
    return [glob.escape(name.partition("(")[0]) for name in names]


def _duration(seconds: float) -> str | None:
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s" if seconds > 0 else None
