"""init, check, search and call, and the mistakes that people make with them."""

import json
import signal
import socket
from pathlib import Path
from unittest.mock import patch

import pytest

from gateway import __version__
from gateway.cli import COMMANDS
from tests.support import mock
from tests.support.commands import command, run
from tests.support.running import as_process, eventually, free_port, toolway, write_config

pytestmark = pytest.mark.usefixtures("home")

KEYS = {"keys": {"alice": {"key": "alice-key", "deny": "*/echo"}, "bob": "bob-key"}}


@pytest.fixture
async def up(upstream):
    return await upstream()


@pytest.fixture
def configure(home, up):
    def write(settings=None, **keys):
        config = {"upstreams": {"up": {"url": up.url, **(settings or {})}}, "server": {"port": free_port()}}
        return write_config(home, config | keys)

    write()
    return write


def test_help_and_version():
    assert run("--version").out == f"toolway {__version__}\n"
    assert all(f" {name} " in run("--help").out for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_a_config(name):
    assert "--config" in run(name, "--help").out


def test_help_shows_a_switch_without_a_value():
    assert "--json Print JSON." in " ".join(run("call", "--help").out.split())


def test_an_interrupt_while_a_command_loads_is_quiet():
    with patch("gateway.cli.import_module", side_effect=KeyboardInterrupt):
        assert run("check") == (130, "", "")


def test_init_writes_the_checked_in_config_and_never_overwrites(home):
    assert run("init").code == 0
    assert (home / "config.yaml").read_text() == (Path(__file__).parents[2] / "config.yaml").read_text()
    (home / "config.yaml").write_text("mine")
    assert run("init") == (1, "", "config.yaml already exists; it was left as it is.\n")
    assert (home / "config.yaml").read_text() == "mine"
    assert "toolway serve -c new/other.yaml" in run("init", "-c", "new/other.yaml").out


def test_init_says_why_it_cannot_write(home):
    (home / "file").touch()
    assert run("init", "-c", "file/config.yaml").err == "Cannot write file/config.yaml: Not a directory\n"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, ["config.yaml", "toolway init"]),
        ("upstreams:\n  a:\n    comand: x\n", ["config.yaml:3", "comand", "command"]),
        ("upstreams:\n  a:\n    url: ${NOT_SET_ANYWHERE}\n", ["config.yaml:3", "NOT_SET_ANYWHERE"]),
        ("upstreams: {}\nserver: {host: 0.0.0.0}\n", ["TOOLWAY_KEY", "auth: none"]),
    ],
)
def test_serve_names_a_mistake_in_the_config(home, config, words):
    if config:
        write_config(home, config)
    ran = run("serve")
    assert (ran.code, [word for word in words if word not in ran.err]) == (1, [])


def test_serve_names_a_taken_port_and_a_misplaced_flag(home):
    write_config(home, "upstreams: {}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is already in use" in run("serve", "--port", port).err
    assert "go with --stdio" in run("serve", "--key", "alice").err


async def test_serve_says_that_a_new_address_needs_a_restart(home):
    with as_process(home, "upstreams: {}") as served:
        write_config(home, "upstreams: {}\nserver: {host: localhost}")
        served.process.send_signal(signal.SIGHUP)
        rejected, *_ = await eventually(lambda: served.events("config.rejected"))
    assert rejected["reason"] == "`server.host` cannot change while the gateway runs; restart it"


async def test_check_names_whom_it_waits_for_and_waits_as_long_as_the_config_says(configure, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        configure({"url": f"http://127.0.0.1:{silent.getsockname()[1]}", "connect_timeout": 0.1})
        ran = await command("check")
    assert "Waiting for up, up to 0.1 s" in ran.err
    assert "within 0.1 s" in ran.out
    assert "bytes" not in ran.out


async def test_check_shows_each_upstream_and_fails_for_idle_restrictions(configure):
    configure(
        {"exclude": ["nothing_*"], "expose": "echo", "prefix": "p" * 40},
        auth={"keys": {"alice": {"key": "alice-key", "deny": ["up/drop_*", "up/greet"]}}},
    )
    ran = await command("check")
    _, row, *warnings = ran.out.splitlines()
    assert (ran.code, row.split()[:5]) == (1, ["up", "ready", "2025-11-25", "13", "1"])
    assert warnings == [
        f"warning: {'p' * 40}__echo is over 40 characters; rename it, or clients may cut it",
        'error: up: "nothing_*" in `exclude` matches no tool',
        'error: auth.keys.alice: "up/drop_*" matches nothing',
    ]


async def test_check_fails_with_the_reason_for_each_problem(configure, up, upstream):
    closed = free_port()
    configure(
        upstreams={
            "a": {"url": up.url, "prefix": "", "include": "echo"},
            "b": {
                "url": (await upstream(tools=[mock.tool("echo"), mock.tool("search_tools")])).url,
                "prefix": "",
            },
            "missing": {"command": "no-such-program"},
            "refusing": {"url": f"http://127.0.0.1:{closed}/mcp"},
        }
    )
    ran = await command("check", "--json")
    missing, refusing, *duplicates = json.loads(ran.out)["problems"]
    assert ran.code == 1
    assert "no-such-program" in missing
    assert refusing == f"refusing: cannot connect to 127.0.0.1:{closed}: connection refused"
    assert [line.partition(";")[0] for line in sorted(duplicates)] == [
        "Duplicate tool name [echo]: a/echo and b/echo",
        "Duplicate tool name [search_tools]: b/search_tools and a meta-tool",
    ]


async def test_search_shows_signatures_and_pages(configure):
    ran = await command("search", "return", "text", "unchanged", "--limit", 1)
    assert ran.out == "up__echo(text?)\n  Return the given text unchanged.\nThere are more: --offset 1\n"
    assert (await command("search", "zzqxj")).out == "No tool matches.\n"
    assert (
        json.loads((await command("search", "--json", "--offset", 12)).out)["tools"][0]["name"] == "up__crash"
    )


async def test_search_names_what_is_down_and_what_is_wrong(configure, up):
    configure(upstreams={"up": {"url": up.url}, "gone": {"command": "no-such-program"}})
    assert "Unavailable: gone. `toolway check` says why." in (await command("search", "echo")).out
    ran = await command("search", "--server", "nope")
    assert (ran.code, "there is none named [nope]" in ran.err) == (1, True)


async def test_call_prints_what_the_model_would_see(configure):
    ran = await command(
        "call", "up__echo", "-", "--select", "a[1]", "--json", stdin='{"text": "{\\"a\\": [1, 2]}"}'
    )
    entry = {"name": "up__echo", "content": [], "isError": False, "structuredContent": 2}
    assert (ran.code, json.loads(ran.out)) == (0, {"ok": True, "results": [entry]})
    assert '"text": "progress ok"' in (await command("call", "up__progress")).out
    ran = await command("call", "up__ecko")
    assert (ran.code, "Did you mean: up__echo" in ran.out) == (1, True)


async def test_call_reaches_an_exposed_tool_directly(configure):
    configure({"expose": "*"})

    async def printed(**result):
        return (await command("call", "up__reply", json.dumps({"result": result}))).out

    image = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
    link = {"type": "resource_link", "uri": "mock://note", "name": "note"}
    lines = (await printed(content=[*mock.text("hi")["content"], image, link])).splitlines()
    assert (lines[:2], json.loads(lines[2])) == (["hi", "[image: image/png, 3 bytes]"], link)
    assert json.loads(await printed(content=[], structuredContent={"a": 1})) == {"a": 1}
    assert "Tool [nope] was not found" in (await command("call", "nope")).err


async def test_a_command_uses_the_running_gateway(serve, monkeypatch):
    gateway = await serve(upstreams={"up": mock.stdio()})
    await (await gateway.client()).run("up__remember", {"value": "kept"})
    gateway.config.write_text(f"{gateway.config.read_text()}server: {{port: {gateway.url.split(':')[-1]}}}")
    assert "kept" in (await command("call", "up__recall", "-c", gateway.config)).out


async def test_a_command_says_when_the_running_gateway_has_another_key(serve):
    gateway = await serve(upstreams={}, auth={"keys": {"a": "started-with-key"}})
    gateway.config.write_text(f"upstreams: {{}}\nserver: {{port: {gateway.url.split(':')[-1]}}}")
    ran = await command("search", "-c", gateway.config)
    assert (ran.code, "Give TOOLWAY_KEY" in ran.err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["up__echo", "{text: hi}"], "The arguments are not valid JSON"),
        (["up__echo"], "Choose a key with --key NAME; the config has: alice, bob"),
        (["up__echo", "--key", "eve"], "No key is named [eve]"),
        (["up__echo", "--key", "alice"], "Tool [up__echo] was not found in the catalog."),
        (["up__echo", "--param", "org"], "--param takes NAME=VALUE"),
        (["up__echo", "--param", "org=a"], "The path /mcp has no [org] route parameter"),
        (["up__echo", "-e", "other"], "No endpoint is named [other]; there are: main"),
        (["up__recall", "--key", "bob", "--select", "a"], "up__recall is listed directly"),
    ],
)
async def test_call_names_a_mistake(configure, arguments, message):
    configure({"expose": "recall"}, auth=KEYS)
    ran = await command("call", *arguments)
    assert ran.code == 1
    assert message in ran.out + ran.err


async def test_a_name_that_the_locale_cannot_show_is_escaped(configure):
    configure({"exclude": "café"})
    ran = await toolway("check", environ={"PYTHONIOENCODING": "ascii"})
    assert (ran.returncode, '"caf\\xe9" in `exclude`' in ran.stdout) == (1, True)
