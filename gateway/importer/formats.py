"""The server lists of MCP clients, one row for each. To read a new client's file, add a row."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

# How a file refers to variables: `${NAME}` and its relatives; those and `$NAME`; `{env:NAME}`; not at all;
# or as our own config does, for what a person types after `toolway add`.
Syntax = Literal["braces", "bare", "opencode", "none", "toolway"]

SECONDS, MILLISECONDS = 1.0, 0.001


@dataclass(frozen=True)
class Format:
    """Where one client keeps its servers, how its file is recognised, and what its values mean.

    Several clients share a place. The first row that fits decides, so a place's general row comes last.
    """

    place: tuple[str, ...]  # The keys that lead to the servers.
    files: tuple[str, ...] = ()  # Globs on the path that mark a file as this client's.
    keys: tuple[str, ...] = ()  # An entry's keys that do so.
    types: tuple[str, ...] = ()  # An entry's `type` that does so.
    syntax: Syntax = "braces"
    http_syntax: Syntax | None = None  # For a URL and headers, if it differs.
    timeout_unit: float | None = None  # None when several clients write such a file.
    default_timeouts: tuple[tuple[str, ...], ...] = ()  # Where the file sets a `timeout` for all servers.
    callback: str = "http://localhost:{port}/callback"  # The redirect URI that a callback port stands for.
    tool_rules: tuple[str, ...] = ()  # Settings outside the list that switch tools on and off.

    def fits(self, path: Path, servers: dict[str, Any]) -> bool:
        entries = [entry for entry in servers.values() if isinstance(entry, dict)]
        if not (self.files or self.keys or self.types):
            return bool(servers)
        marked = any(entry.keys() & self.keys or entry.get("type") in self.types for entry in entries)
        return bool(servers) and (marked or any(map(path.absolute().match, self.files)))


_OPENCODE: dict[str, Any] = {
    "types": ("local", "remote"),
    "syntax": "opencode",
    "timeout_unit": MILLISECONDS,
    "default_timeouts": (("mcp", "timeout"), ("experimental", "mcp_timeout")),
    "callback": "http://127.0.0.1:{port}/mcp/oauth/callback",
    "tool_rules": ("tools", "permission", "agent"),
}

FORMATS = (
    # Gemini CLI, and its extensions.
    Format(
        ("mcpServers",),
        files=("settings.json", "gemini-extension.json"),
        keys=("httpUrl", "includeTools", "excludeTools", "trust"),
        syntax="bare",
        timeout_unit=MILLISECONDS,
    ),
    # Cline, and its fork Roo Code.
    Format(("mcpServers",), files=("*mcp_settings.json", ".roo/mcp.json"), timeout_unit=SECONDS),
    # Claude Code, and its plugins.
    Format(("mcpServers",), files=(".mcp.json", ".claude.json", "plugin.json"), timeout_unit=MILLISECONDS),
    # Claude Desktop, Cursor, Windsurf, and the many that follow them.
    Format(("mcpServers",)),
    # Codex.
    Format(("mcp_servers",), syntax="none"),
    # opencode 1 and 2.
    Format(("mcp",), **_OPENCODE),
    Format(("mcp", "servers"), **_OPENCODE),
    # VS Code: mcp.json, settings in two spellings, a workspace and a dev container.
    Format(("servers",)),
    Format(("mcp.servers",)),
    Format(("mcp", "servers")),
    Format(("settings", "mcp", "servers")),
    Format(("customizations", "vscode", "mcp", "servers")),
    # Zed.
    Format(
        ("context_servers",),
        syntax="none",
        timeout_unit=SECONDS,
        default_timeouts=(("context_server_timeout",),),
        tool_rules=("agent",),
    ),
    # Goose.
    Format(
        ("extensions",), keys=("cmd", "uri", "type"), syntax="none", http_syntax="bare", timeout_unit=SECONDS
    ),
    # A plugin's list, which needs no wrapper. It is tried only if the file has no other list.
    Format((), keys=("command", "url"), timeout_unit=MILLISECONDS),
)
