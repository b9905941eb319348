"""The text that points each client at the gateway."""

import json
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

# Short and without an underscore: clients put it before each tool's name, and Gemini CLI splits on `_`.
SERVER_NAME = "toolway"
# Not TOOLWAY_KEY, which would make the caller's key an admin key of any gateway started from that shell.
KEY_VARIABLE = "TOOLWAY_CLIENT_KEY"

_CALL_SECONDS = 600


@dataclass(frozen=True)
class Client:
    """What we know of one MCP client: its settings file, its size limit, and how it reads a key."""

    title: str
    file: str
    max_output_bytes: int | None = None  # Above this it cuts an answer, or moves it to a file.
    key_reference: str = f"${{{KEY_VARIABLE}}}"
    key_advice: str = f"Set {KEY_VARIABLE} to your key in the environment that starts it."
    settings: dict[str, Any] = field(default_factory=dict)


CLIENTS = {
    "claude-code": Client(
        "Claude Code", ".mcp.json or ~/.claude.json", settings={"timeout": _CALL_SECONDS * 1000}
    ),
    "claude-desktop": Client(
        "Claude Desktop",
        "claude_desktop_config.json",
        key_reference="YOUR_KEY",
        key_advice="Replace YOUR_KEY with your key.",
    ),
    "cursor": Client(
        "Cursor", ".cursor/mcp.json or ~/.cursor/mcp.json", key_reference=f"${{env:{KEY_VARIABLE}}}"
    ),
    "vscode": Client("VS Code", ".vscode/mcp.json", 8000, key_reference=f"${{env:{KEY_VARIABLE}}}"),
    "codex": Client(
        "Codex",
        "~/.codex/config.toml",
        10_000,
        settings={"startup_timeout_sec": 30, "tool_timeout_sec": _CALL_SECONDS},
    ),
    "gemini": Client("Gemini CLI", "~/.gemini/settings.json", 40_000),
}


def snippet(client: str, url: str, needs_key: bool) -> str:
    """The settings that connect one of ``CLIENTS`` to the endpoint at ``url``. They never hold a key."""
    url = _with_limit(url, CLIENTS[client].max_output_bytes)
    bearer = f"Bearer {CLIENTS[client].key_reference}"
    if client == "claude-desktop":
        return _as_file(client, _bridge(url, bearer if needs_key else None))
    entry: dict[str, Any] = {"url": url} if client in ("cursor", "codex") else {"type": "http", "url": url}
    if needs_key and client == "codex":
        entry["bearer_token_env_var"] = KEY_VARIABLE
    elif needs_key:
        entry["headers"] = {"Authorization": bearer}
    return _as_file(client, entry)


def stdio_snippet(client: str, command: list[str]) -> str:
    """The settings with which the client starts a gateway of its own."""
    kind = {"type": "stdio"} if client == "vscode" else {}
    return _as_file(client, {**kind, "command": command[0], "args": command[1:]})


def _with_limit(url: str, limit: int | None) -> str:
    if limit is None:
        return url
    parts = urlsplit(url)
    return parts._replace(
        query=urlencode({"max_output_bytes": limit, **dict(parse_qsl(parts.query))})
    ).geturl()


def _bridge(url: str, bearer: str | None) -> dict[str, Any]:
    """Claude Desktop's file takes stdio servers only, and its connectors cannot reach a private address."""
    args = ["-y", "mcp-remote", url, *(["--allow-http"] if url.startswith("http:") else [])]
    if bearer is None:
        return {"command": "npx", "args": args}
    # On Windows it splits an argument at a space, so the bridge takes the value from its environment.
    args += ["--header", "Authorization:${AUTH_HEADER}"]
    return {"command": "npx", "args": args, "env": {"AUTH_HEADER": bearer}}


def _as_file(client: str, entry: dict[str, Any]) -> str:
    entry = entry | CLIENTS[client].settings
    if client == "codex":
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items())
        return "\n".join([f"[mcp_servers.{SERVER_NAME}]", *lines])
    top_key = "servers" if client == "vscode" else "mcpServers"
    return json.dumps({top_key: {SERVER_NAME: entry}}, indent=2, ensure_ascii=False)
