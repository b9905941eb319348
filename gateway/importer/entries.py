"""One entry of a client's list as the settings of an upstream."""

import glob
import json
import re
from pathlib import Path
from typing import Any

from gateway.config import secrets
from gateway.importer.fields import OAuthFields, ServerFields
from gateway.importer.lists import Entry
from gateway.importer.values import Translator, Variables

# The gateway detects the transport itself, and approvals get a note of their own.
_NOT_WORTH_A_NOTE = {"type", "transport", "transportType", "url", "name", "gallery", "version", "required"}
_APPROVALS = {"trust", "autoApprove", "alwaysAllow", "tools", "default_tools_approval_mode"}
_ENV_LINE = re.compile(r"""^[ \t]*(?:export +)?([A-Za-z_]\w*)[ \t]*=[ \t]*("[^"]*"|'[^']*'|.*)""", re.M)


class Conversion:
    """``settings`` for the upstream, and ``notes`` on what the person has to see to."""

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
