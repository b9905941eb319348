import json
import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from gateway.cli.connect import command
from gateway.config.snippets import CLIENTS, snippet
from gateway.importer.importing import import_servers

URL = "http://127.0.0.1:8000/mcp"
OPEN = "upstreams: {}\n"
KEYED = OPEN + "auth: {keys: {alice: hush-alice-7Hq2xVn9}}\n"
ROUTED = OPEN + "endpoints: {main: {path: /mcp}, org: {path: '/mcp/{org}'}}\n"


@pytest.fixture
def connect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TOOLWAY_KEY", "TOOLWAY_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    app = typer.Typer()
    app.command()(command)

    def run(config, *args):
        Path("config.yaml").write_text(config)
        return CliRunner().invoke(app, args, catch_exceptions=False)

    return run


def entry_in(text):
    (servers,) = (tomllib.loads(text) if text.startswith("[") else json.loads(text)).values()
    return servers["toolway"]


def bearer(reference):
    return {"headers": {"Authorization": f"Bearer {reference}"}}


@pytest.mark.parametrize(
    ("client", "top_key", "entry", "with_key"),
    [
        (
            "claude-code",
            "mcpServers",
            {"type": "http", "url": URL, "timeout": 600_000},
            bearer("${TOOLWAY_CLIENT_KEY}"),
        ),
        (
            "claude-desktop",
            "mcpServers",
            {"command": "npx", "args": ["-y", "mcp-remote", URL, "--allow-http"]},
            {
                "args": ["-y", "mcp-remote", URL, "--allow-http", "--header", "Authorization:${AUTH_HEADER}"],
                "env": {"AUTH_HEADER": "Bearer YOUR_KEY"},
            },
        ),
        ("cursor", "mcpServers", {"url": URL}, bearer("${env:TOOLWAY_CLIENT_KEY}")),
        (
            "vscode",
            '"servers"',
            {"type": "http", "url": f"{URL}?max_output_bytes=8000"},
            bearer("${env:TOOLWAY_CLIENT_KEY}"),
        ),
        (
            "codex",
            "[mcp_servers.toolway]",
            {"url": f"{URL}?max_output_bytes=10000", "startup_timeout_sec": 30, "tool_timeout_sec": 600},
            {"bearer_token_env_var": "TOOLWAY_CLIENT_KEY"},
        ),
        (
            "gemini",
            "mcpServers",
            {"type": "http", "url": f"{URL}?max_output_bytes=40000"},
            bearer("${TOOLWAY_CLIENT_KEY}"),
        ),
    ],
)
def test_each_clients_snippet(connect, client, top_key, entry, with_key):
    plain, keyed = connect(OPEN, client), connect(KEYED, client)
    assert top_key in plain.stdout
    assert CLIENTS[client].file in plain.stderr
    assert entry_in(plain.stdout) == entry
    assert entry_in(keyed.stdout) == entry | with_key
    assert "your key" in keyed.stderr
    assert "hush" not in keyed.output


@pytest.mark.parametrize("flags", [[], ["--stdio"]])
@pytest.mark.parametrize("client", CLIENTS)
def test_import_knows_each_snippet_as_the_gateway(connect, client, flags):
    saved = Path("list.toml" if client == "codex" else "list.json")
    saved.write_text(connect(KEYED, client, *flags).stdout)
    (outcome,) = import_servers(saved, Path("config.yaml")).servers
    assert outcome.notes == ["it points at the gateway itself"]


def test_the_public_url_the_endpoint_and_its_route_values(connect):
    config = ROUTED + "server: {public_url: 'https://mcp.example.com/'}\nauth: none\n"
    result = connect(config, "Cursor", "-e", "org", "--param", "org=a b", "--json")
    assert entry_in(json.loads(result.stdout)["snippet"]) == {"url": "https://mcp.example.com/mcp/a%20b"}


def test_a_client_that_signs_in_gets_no_header(connect):
    config = (
        OPEN
        + "auth: {jwt: {issuer: 'https://id.example'}, keys: {m: {key: hush-7Hq2xVn9RbT4, metrics: true}}}\n"
    )
    assert entry_in(connect(config, "cursor").stdout) == {"url": URL}


def test_stdio_uses_absolute_paths_and_names_the_limit(connect):
    result = connect(OPEN, "vscode", "--stdio")
    entry = entry_in(result.stdout)
    assert Path(entry["command"]).is_absolute()
    assert Path(entry["command"]).is_file()
    assert entry["args"] == ["serve", "--stdio", "-c", str(Path("config.yaml").absolute())]
    assert "max_output_bytes: 8000" in result.stderr


def test_a_limit_already_on_the_url_is_kept():
    url = f"{URL}?max_output_bytes=500&a=b"
    assert entry_in(snippet("vscode", url, needs_key=False))["url"] == url


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["emacs"], "there are: claude-code, claude-desktop"),
        (["cursor"], "there are: main, org"),
        (["cursor", "-e", "org"], "--param org=VALUE"),
    ],
)
def test_mistakes_name_the_fix(connect, args, problem):
    result = connect(ROUTED, *args)
    assert (result.exit_code, result.stdout) == (1, "")
    assert problem in result.stderr
