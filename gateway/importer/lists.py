"""Finding the entries in a client's settings file, as it is really saved."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gateway.config.document import NO_BREAK_SPACE, ConfigError

MAX_LIST_BYTES = 64 * 2**20  # ~/.claude.json also holds history.

# Where each client keeps its list. VS Code has one in mcp.json, settings, workspaces and dev containers.
_PLACES = [
    ("mcpServers",),
    ("mcp_servers",),
    ("servers",),
    ("mcp.servers",),
    ("mcp", "servers"),
    ("settings", "mcp", "servers"),
    ("customizations", "vscode", "mcp", "servers"),
]
# By the character at which the parser stopped.
_HINTS = {
    "\\": "write each \\ of a Windows path as \\\\",
    "`": "remove the ``` lines",
    "\xa0": NO_BREAK_SPACE,
    "\N{LEFT DOUBLE QUOTATION MARK}": "use straight quotes",
    "'": "use double quotes",
    "": "the file is empty or ends too soon",
}
# A string or a comment that is never closed matches to the end, so that no text is scanned twice.
_STRING = r'("[^"\\]*(?:\\.[^"\\]*)*"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])", re.DOTALL)
_CLIENT_FOLDERS = {".vscode", ".cursor", ".gemini", ".codex", ".devcontainer"}
_GEMINI_KEYS = {"httpUrl", "includeTools", "excludeTools", "trust"}

# How a file refers to variables: `${NAME}` and its relatives; those and `$NAME`; or not at all.
Syntax = Literal["braces", "bare", "none"]


@dataclass(frozen=True)
class Entry:
    """One server in a client's list, with what the rest of the file says about it."""

    name: str
    fields: Any
    disabled: bool
    syntax: Syntax
    workspace: Path | None  # The project that it belongs to, and so its working folder.
    inputs: list[Any]


def read_entries(path: Path) -> list[Entry]:
    data = _parse(path)
    entries = list(_entries(data, _syntax(path, data), _workspace(path.absolute())))
    for folder, project in table(data, "projects").items():
        entries += _entries(project, "braces", Path(folder))
    if not entries:
        raise ConfigError(f"{path}: no servers under `mcpServers`, `servers`, `mcp.servers` or `mcp_servers`")
    return entries


def table(data: Any, *keys: str) -> dict[str, Any]:
    """The mapping at ``keys``, or an empty one."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _entries(data: Any, syntax: Syntax, workspace: Path | None) -> Iterator[Entry]:
    switches = table(data) | table(data, "mcp")
    allowed = _listed(switches, "allowed", "allowMCPServers")
    off = _listed(switches, "excluded", "excludeMCPServers", "disabledMcpServers")
    for place in _PLACES:
        inputs = _listed(table(data, *place[:-1]), "inputs", "mcp.inputs")
        for name, fields in table(data, *place).items():
            disabled = name in off or bool(allowed and name not in allowed)
            yield Entry(name, fields, disabled, syntax, workspace, inputs)


def _listed(data: dict[str, Any], *keys: str) -> list[Any]:
    return [item for key in keys if isinstance(data.get(key), list) for item in data[key]]


def _syntax(path: Path, data: Any) -> Syntax:
    servers = table(data, "mcpServers")
    has_gemini_keys = any(table(fields).keys() & _GEMINI_KEYS for fields in servers.values())
    if servers and (has_gemini_keys or path.name == "settings.json"):
        return "bare"
    return "none" if table(data, "mcp_servers") else "braces"


def _workspace(path: Path) -> Path | None:
    if path.parent.name in _CLIENT_FOLDERS and path.parent.parent != Path.home():
        return path.parent.parent
    return path.parent if path.name.endswith((".mcp.json", ".code-workspace")) else None


def _parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_LIST_BYTES + 1)
        if len(raw) > MAX_LIST_BYTES:
            raise ConfigError(f"{path}: larger than {MAX_LIST_BYTES} bytes")
        text = raw.decode(json.detect_encoding(raw))
        return tomllib.loads(text) if path.suffix.lower() == ".toml" else _parse_json(text)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path}: cannot be read as text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        stopped_at = "" if problem == "Unterminated string" else error.doc[error.pos : error.pos + 1]
        hint = _HINTS.get(stopped_at, "check the commas, quotes and braces")
        raise ConfigError(f"{path}:{error.lineno}: not valid JSON: {problem}; {hint}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse_json(text: str) -> Any:
    """JSON with comments and trailing commas. Their line breaks stay, so that an error has the right line."""
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda found: found[1] or "\n" * found[0].count("\n") or " ", text)
    return json.loads(text, parse_float=str)  # 3.10 stays as it was typed.
