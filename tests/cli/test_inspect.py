"""toolway inspect: its questions, and what the Inspector is given."""

import asyncio
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support import mock
from tests.support.client import strong, text_of
from tests.support.commands import run
from tests.support.programs import INSPECTOR_SETTINGS, NODE_PROGRAMS
from tests.support.running import TOOLWAY, environment, eventually, free_port, toolway, write_config

QUESTION = "What is the value for the [organisation] route parameter?"
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
file = sys.argv[sys.argv.index("--config") + 1]
given = {{"argv": sys.argv[1:], "mode": os.stat(file).st_mode & 0o777, "file": file, **json.load(open(file))}}
json.dump(given, open("given.json", "w"))
"""


@pytest.fixture
def url(home):
    """Of the endpoint, up to its route value."""
    port = free_port()
    config = {
        "server": {"port": port},
        "upstreams": {"up": mock.stdio("legacy", "${route.organisation}", expose="whoami")},
        "endpoints": {"org": {"path": "/mcp/{organisation}"}},
        "auth": {"keys": {"alice": {"key": "alice-key", "claims": {"organisation": ["4f8a1c2e", "a b&é"]}}}},
    }
    write_config(home, config)
    return f"http://127.0.0.1:{port}/mcp/"


@pytest.fixture
def given(home, monkeypatch):
    """Puts a recorder in the Inspector's place."""
    (home / "mcp-inspector").write_text(RECORDER)
    (home / "mcp-inspector").chmod(0o755)
    monkeypatch.setenv("PATH", str(home))
    return home / "given.json"


def test_a_piped_answer_is_encoded_into_the_url_and_the_key_is_in_a_private_file(url, given):
    ran = run("inspect", stdin="a b&é\r\n")
    seen = json.loads(given.read_text())
    assert (ran.code, ran.err.startswith(QUESTION)) == (0, True)
    assert seen["mcpServers"]["org"]["url"] == url + "a%20b%26%C3%A9"
    assert seen["mcpServers"]["org"]["headers"] == {"Authorization": f"Bearer {strong('alice-key')}"}
    assert (seen["argv"], seen["mode"]) == (["--web", "--config", seen["file"]], 0o600)
    assert not os.access(seen["file"], os.F_OK)


def test_the_question_is_asked_on_a_terminal(url, given):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([*TOOLWAY, "inspect", "org"], **streams), os.fdopen(keyboard, "r+b", 0) as screen:
        os.close(terminal)
        shown = b""
        while QUESTION.encode() not in shown:
            shown += screen.read(1000)
        screen.write(b"4f8a1c2e\n")
        while b"/mcp/4f8a1c2e\r\n" not in shown:
            shown += screen.read(1000)
        asyncio.run(eventually(lambda: given.exists() and given.read_text()))
    assert json.loads(given.read_text())["mcpServers"]["org"]["url"] == url + "4f8a1c2e"


def test_a_param_skips_the_question(url, given):
    assert run("inspect", "--param", "organisation=4f8a1c2e").err.splitlines()[1:] == [
        f"Inspecting {url}4f8a1c2e"
    ]


@pytest.mark.parametrize(
    ("arguments", "answer", "message"),
    [
        ([], "\n", "Every route parameter needs a value to inspect this server"),
        ([], " \t\n", "Every route parameter needs a value to inspect this server"),
        ([], "", "Every route parameter needs a value to inspect this server"),
        ([], "..\n", "The [organisation] route value"),
        (["other"], "", "No endpoint is named [other]; there are: org"),
        (["--cli", "'open"], "a\n", "--cli"),
    ],
)
def test_a_bad_answer_launches_nothing(url, given, arguments, answer, message):
    ran = run("inspect", *arguments, stdin=answer)
    assert (ran.code, message in ran.err, given.exists()) == (1, True, False)


def test_a_missing_node_is_named(url, home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    assert "needs Node.js" in run("inspect", stdin="4f8a1c2e\n").err


REAL = {**INSPECTOR_SETTINGS, "PATH": f"{NODE_PROGRAMS}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.external
async def test_the_real_inspector_lists_and_calls_tools_under_the_route_value(url, home):
    async def inspect(arguments):
        ran = await toolway("inspect", "--cli", arguments, environ=REAL, stdin="4f8a1c2e\n")
        assert (ran.returncode, f"{url}4f8a1c2e" in ran.stderr) == (0, True), ran.stderr
        return json.loads(ran.stdout)

    listed = await inspect("--method tools/list")
    assert [tool["name"] for tool in listed["tools"]] == ["up__whoami", "search_tools", "execute_tools"]
    called = await inspect("--method tools/call --tool-name up__whoami")
    assert json.loads(text_of(called))["argv"] == ["4f8a1c2e"]


@pytest.mark.external
async def test_the_real_inspectors_page_gets_the_url(url, home, http):
    port = free_port()
    settings = {**REAL, "CLIENT_PORT": str(port), "HOST": "127.0.0.1", "MCP_INSPECTOR_API_TOKEN": "token"}
    inspecting = [*TOOLWAY, "inspect", "--param", "organisation=4f8a1c2e"]
    with (
        (home / "log").open("wb") as log,
        subprocess.Popen(inspecting, env=environment(settings), stdout=log, stderr=log) as process,
    ):
        try:
            await eventually(lambda: f":{port}" in (home / "log").read_text(), 60)
            headers = {"X-MCP-Remote-Auth": "Bearer token"}
            async with http.get(f"http://127.0.0.1:{port}/api/servers", headers=headers) as response:
                assert f"{url}4f8a1c2e" in await response.text()
        finally:
            process.terminate()
