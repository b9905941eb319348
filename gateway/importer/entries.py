"""One entry of a client's list as the settings of an upstream."""

import glob
import re
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ValidationError,
)

from gateway.config import ConfigError, secrets
from gateway.config.oauth import OAuthSettings
from gateway.config.sources import read_env_file
from gateway.importer.fields import OAuthFields, ServerFields, Timeouts
from gateway.importer.formats import SECONDS
from gateway.importer.lists import Entry
from gateway.importer.values import NewVariables, Translator

# These change nothing here: the gateway detects the transport, and approvals get a note of their own.
_NOT_WORTH_A_NOTE = {
    *("transport", "transportType", "url", "name", "display_name", "gallery", "version", "required"),
    *("source", "bundled", "remote", "trust", "autoApprove", "alwaysAllow", "tools"),
    "default_tools_approval_mode",
}
_STDIO_FIELDS = ("args", "cwd", "env", "env_file", "env_vars")
_HTTP_FIELDS = (
    "url",
    "headers",
    "env_http_headers",
    "bearer_token",
    "bearer_token_env_var",
    "oauth",
    "scopes",
)
_PART_OF_THE_CLIENT = {"builtin", "platform", "frontend", "inline_python"}
# Cline's longest timeout is an hour, and few would allow a call only that many milliseconds.
_MOST_SECONDS = 3600
_CONTAINER_PROGRAM = re.compile(r"(.*[/\\])?(docker|podman|nerdctl|finch)(\.exe)?")
_PASSED_TO_CONTAINER = re.compile(r"(?:^| )(?:-e ?|--env[ =])([A-Z_][A-Z\d_]*|[a-z]+_\w+)(?= |$)")
_SHELL_VARIABLE = re.compile(r"(?<![\w$])\$\{?(?!(?:HOME|PATH|PWD|TMPDIR|USER)\b)([A-Z][A-Z\d_]+)\b")


class Conversion:
    """Turns one entry into an upstream's ``settings``, with ``notes`` on what is left to the person."""

    def __init__(self, entry: Entry, name: str, variables: NewVariables, folder: Path) -> None:
        self.notes: list[str] = []
        self._entry = entry
        self._folder = folder
        self._fields = fields = ServerFields.model_validate(entry.fields)
        syntax = (not fields.command and entry.format.http_syntax) or entry.format.syntax
        self._translate = Translator(entry, syntax, name, variables)
        if not fields.command and not fields.url:
            if fields.type in _PART_OF_THE_CLIENT or "settings" in (fields.model_extra or ()):
                raise ValueError(
                    "it is a part or an extension of the client, and the file does not say how to start it"
                )
            raise ValueError("it has neither a command nor a URL")
        found = (self._stdio() if fields.command else self._http()) | self._shared()
        self.settings = {key: value for key, value in found.items() if value}
        include = fields.available_tools or fields.include
        if isinstance(include, list) and "*" not in include:
            self.settings["include"] = _globs(include)
        if entry.disabled or fields.disabled or not fields.enabled:
            self.settings["enabled"] = False
        elif fields.sandboxed:
            self.disable("the client ran it in a sandbox; give it one here, and then enable it")
        self.dropped = self._dropped()
        if self.dropped:
            self.notes.append(f"not carried over: {', '.join(self.dropped)}")

    def _dropped(self) -> list[str]:
        """Everything that the entry says and the upstream does not."""
        fields = self._fields
        unknown = {key for key, value in (fields.model_extra or {}).items() if value not in ("", [], {})}
        dropped = sorted(unknown - _NOT_WORTH_A_NOTE)
        dropped += [
            key for key in (_HTTP_FIELDS if fields.command else _STDIO_FIELDS) if getattr(fields, key)
        ]
        for key, table in (("oauth", fields.oauth), ("timeout", fields.timeout)):
            if isinstance(table, BaseModel):
                dropped += [f"{key}.{inner}" for inner in table.model_extra or ()]
        return dropped + [f"its rules under the file's `{key}`" for key in self._entry.other_rules]

    def disable(self, reason: str) -> None:
        self.settings["enabled"] = False
        self.notes.append(reason)

    def _stdio(self) -> dict[str, Any]:
        fields, text = self._fields, self._translate.text
        forwarded = [each if isinstance(each, str) else each.get("name", "") for each in fields.env_vars]
        # A client passes its whole environment to a server, and the gateway only what `env` names.
        if _CONTAINER_PROGRAM.fullmatch(fields.command or ""):
            forwarded += _PASSED_TO_CONTAINER.findall(" ".join(fields.args))
        env = {name: f"${{{name}}}" for name in forwarded if name.isidentifier()}
        env |= {name: text(name, value) for name, value in fields.env.items()}
        env |= {name: value for name, value in self._env_file().items() if name not in fields.env}
        own = [name for name, value in fields.env.items() if not re.search(rf"\$\W*{re.escape(name)}", value)]
        args = [text(flag, argument, own=own) for flag, argument in secrets.flagged(fields.args)]
        script = " ".join(args).replace("$${", "$") if "-c" in args or "-lc" in args else ""
        unfilled = _SHELL_VARIABLE.findall(re.sub(r"\$\{\w+", "", script))
        if unset := [
            name for name in dict.fromkeys(unfilled) if name not in env and f"{name}=" not in script
        ]:
            self.notes.append(f"its script reads {', '.join(unset)}; list under `env` what it should get")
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
            values = read_env_file(Path(path.replace("${HOME}", "~")).expanduser())
        except (OSError, ConfigError, RuntimeError):
            self.notes.append(f"its envFile {path} cannot be read; add those variables under `env`")
            return {}
        return {
            name: self._translate.secret(name, str(value), f"copy {name} from {path}") if value else ""
            for name, value in values.items()
            if name not in self._fields.env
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
        elif not fields.oauth and url.startswith("https:") and "${" not in f"{url}{headers}":
            self.notes.append("if it needs a sign-in, add `oauth: true` and run `toolway login`")
        return {"url": url, "headers": headers, "oauth": oauth}

    def _oauth(self) -> dict[str, Any] | bool:
        oauth = self._fields.oauth or OAuthFields(
            enabled=bool(self._fields.scopes or self._fields.oauth_resource)
        )
        scopes = oauth.scopes.split() if isinstance(oauth.scopes, str) else oauth.scopes
        if not oauth.enabled:
            return False
        found = {
            "client_id": self._translate.text("", oauth.client_id or "", lambda *_: iter(())),
            "client_secret": self._translate.text("client_secret", oauth.client_secret or ""),
            "scopes": scopes or self._fields.scopes,
            "resource": self._translate.text("", self._fields.oauth_resource or ""),
            "redirect_uri": self._redirect_uri(oauth),
        }
        return {key: value for key, value in found.items() if value} or True

    def _redirect_uri(self, oauth: OAuthFields) -> str | None:
        """A client that was registered beforehand is refused with any other."""
        port = oauth.callback_port
        uri = oauth.redirect_uri or (self._entry.format.callback.format(port=port) if port else None)
        try:
            OAuthSettings.model_validate({"redirect_uri": uri})
        except ValidationError:
            self.notes.append("its redirect URI was not carried over: `toolway login` needs one on loopback")
            return None
        return uri and self._translate.text("", uri, lambda *_: iter(()))

    def _shared(self) -> dict[str, Any]:
        fields = self._fields
        timeouts = (
            fields.timeout if isinstance(fields.timeout, Timeouts) else Timeouts(request=fields.timeout)
        )
        startup = fields.startup_timeout_sec or fields.startup_timeout_ms / 1000
        return {
            "description": self._translate.text("", fields.description or ""),
            "exclude": [*_globs(fields.exclude), *fields.exclude_globs],
            "timeout": _duration(fields.tool_timeout_sec or self._seconds(timeouts.request)),
            "connect_timeout": _duration(startup or self._seconds(timeouts.startup)),
        }

    def _seconds(self, timeout: float) -> float:
        unit = self._entry.format.timeout_unit
        if unit == SECONDS or timeout < 1000:  # Less than a second would fail every call.
            return timeout
        if unit is None and timeout <= _MOST_SECONDS:
            self.notes.append(
                f"its timeout of {timeout:g} was read as seconds; some clients mean milliseconds"
            )
            return timeout
        return timeout / 1000


def _globs(names: list[str]) -> list[str]:
    """Clients list exact names, and Gemini CLI lets ``name(...)`` stand for one."""
    return [glob.escape(name.partition("(")[0].strip()) for name in names]


def _duration(seconds: float) -> str | None:
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s" if seconds > 0 else None
