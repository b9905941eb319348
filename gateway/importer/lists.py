"""Finding the entries in a client's settings file, as it is really saved."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.config.document import NO_BREAK_SPACE, ConfigError, read_plain_yaml
from gateway.importer.formats import FORMATS, Format

MAX_LIST_BYTES = 64 * 2**20  # ~/.claude.json also holds history.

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
_CLIENT_FOLDERS = {".vscode", ".cursor", ".gemini", ".codex", ".devcontainer", ".zed", ".roo", ".opencode"}
_PLUGIN_FOLDER = ".claude-plugin"


@dataclass(frozen=True)
class Entry:
    """One server in a client's list, with what the rest of the file says about it."""

    name: str
    fields: Any
    format: Format
    disabled: bool = False
    workspace: Path | None = None  # The project that it belongs to, and so its working folder.
    plugin: Path | None = None  # The folder of the plugin that it belongs to.
    inputs: Sequence[Any] = ()
    other_rules: Sequence[str] = ()  # The file's settings, outside the entry, that switch some of its tools.


def read_entries(path: Path) -> list[Entry]:
    path = Path(os.path.normpath(path))
    data, folder = parse_file(path), path.absolute().parent
    if folder.name == _PLUGIN_FOLDER:
        entries = list(_plugin_entries(data, path, folder.parent))
    elif (folder / _PLUGIN_FOLDER).is_dir() or path.name == "gemini-extension.json":
        entries = list(_entries(data, path, plugin=folder))
    else:
        entries = list(_entries(data, path, workspace=_workspace(path.absolute())))
    for project_folder, project in table(data, "projects").items():
        entries += _entries(project, path, workspace=Path(project_folder))
    if not entries:
        places = dict.fromkeys(f"`{each.place[0]}`" for each in FORMATS if 0 < len(each.place) < 3)
        raise ConfigError(f"{path}: no servers under {', '.join(places)}")
    return entries


def table(data: Any, *keys: str) -> dict[str, Any]:
    """The mapping at ``keys``, or an empty one."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _plugin_entries(manifest: Any, path: Path, plugin: Path) -> Iterator[Entry]:
    """A plugin's manifest holds its servers or names their files, besides the usual ``.mcp.json``."""
    yield from _entries(manifest, path, plugin=plugin)
    named = table(manifest).get("mcpServers")
    files = [
        plugin / each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)
    ]
    if (plugin / ".mcp.json").exists():
        files.append(plugin / ".mcp.json")
    for file in dict.fromkeys(files):
        yield from _entries(parse_file(file), file, plugin=plugin)


def _entries(
    data: Any, path: Path, workspace: Path | None = None, plugin: Path | None = None
) -> Iterator[Entry]:
    switches = table(data) | table(data, "mcp")
    allowed = _listed(switches, "allowed", "allowMCPServers")
    off = _listed(switches, "excluded", "excludeMCPServers", "disabledMcpServers", "disabledMcpjsonServers")
    places_read: set[tuple[str, ...]] = set()
    for format in FORMATS:
        servers = table(data, *format.place)
        is_fallback = not format.place and places_read
        if format.place in places_read or is_fallback or not format.fits(path, servers):
            continue
        places_read.add(format.place)
        if not format.place:
            workspace, plugin = None, plugin or path.absolute().parent
        inputs = _listed(table(data, *format.place[:-1]), "inputs", "mcp.inputs")
        timeouts = (table(data, *keys[:-1]).get(keys[-1]) for keys in format.default_timeouts)
        timeout = next(filter(None, timeouts), None)
        rules = {key: str(table(data, key)) for key in format.tool_rules}
        for name, fields in servers.items():
            if timeout and isinstance(fields, dict):
                fields = {"timeout": timeout} | fields
            disabled = name in off or bool(allowed and name not in allowed)
            other_rules = [key for key, text in rules.items() if f"'{name}" in text]
            yield Entry(name, fields, format, disabled, workspace, plugin, inputs, other_rules)


def _listed(data: dict[str, Any], *keys: str) -> list[Any]:
    return [item for key in keys if isinstance(data.get(key), list) for item in data[key]]


def _workspace(path: Path) -> Path | None:
    if path.parent.name in _CLIENT_FOLDERS and path.parent.parent != Path.home():
        return path.parent.parent
    in_project = path.name.endswith((".mcp.json", ".code-workspace"))
    if in_project or (path.stem == "opencode" and path.parent.name != "opencode"):
        return path.parent
    return None


def parse_file(path: Path) -> Any:
    """A JSON, TOML or YAML file as plain data."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_plain_yaml(path)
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
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}{_toml_hint(text, str(error))}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _toml_hint(text: str, message: str) -> str:
    """The parser gives a position alone, so the cause is looked for on that line."""
    if not (position := re.search(r"at line (\d+)", message)):
        return f"; {_HINTS['']}"
    line = text.split("\n")[int(position[1]) - 1]
    return next((f"; {hint}" for mark, hint in _HINTS.items() if mark not in ("", "'") and mark in line), "")


def _parse_json(text: str) -> Any:
    """JSON with comments and trailing commas. Their line breaks stay, so that an error has the right line."""
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda found: found[1] or "\n" * found[0].count("\n") or " ", text)
    return json.loads(text, parse_float=str)  # 3.10 stays as it was typed.
