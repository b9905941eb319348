"""The commands beside a gateway that people leave running: finding it, its status, and its service."""

import asyncio
import json
import os
import plistlib
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import mock
from tests.support.commands import command, run
from tests.support.running import as_process, environment, eventually, free_port, write_config

pytestmark = pytest.mark.usefixtures("home")

ANN = "ann-u8Rk2mXq7LpZ4vNc9TbW3yHs"


async def test_commands_find_their_gateway_on_any_port_and_tell_its_state(home, http, upstream, monkeypatch):
    keys = {"ann": "${ANN_KEY}", "bob": "${BOB_KEY}"}
    config = {
        "upstreams": {"up": {"url": "${UP_URL}"}},
        "auth": {"keys": keys},
        "server": {"port": free_port()},
    }
    secrets = {"ANN_KEY": ANN, "BOB_KEY": ANN.replace("ann", "bob"), "UP_URL": (await upstream()).url}
    with as_process(home, config, http, secrets) as served:
        monkeypatch.setenv("ANN_KEY", ANN)  # The commands get no other secret.
        await (await served.client(key=ANN)).run("up__remember", {"value": "kept"})
        ran = await command("call", "up__recall", "--key", "ann")
        assert ("kept" in ran.out, ran.err) == (True, "")
        assert f"{served.url}/mcp" in (await command("connect", "cursor")).out
        ran = await command("status")
        assert (ran.code, f"at {served.url}, process {served.process.pid}" in ran.out) == (0, True)
        assert "Calls: 2, of which 0 failed" in ran.out

        (record,) = (home / ".toolway" / "running").iterdir()
        bearer = {"Authorization": f"Bearer {json.loads(record.read_text())['status_token']}"}
        for path in ("/console/api/search", "/metrics", "/mcp"):
            async with http.get(served.url + path, headers=bearer) as response:
                assert response.status == 401
        assert record.stat().st_mode & 0o777 == 0o600

        served.config.write_text("upstreams: {up: {ulr: x}}")
        await eventually(lambda: served.events("config.rejected"))
        ran = await command("status")
        assert (ran.code, "the previous config still serves" in ran.out, "`url`" in ran.out) == (
            1,
            True,
            True,
        )

        served.config.unlink()
        assert "TOOLWAY_CLIENT_KEY" in (await command("search", "--url", served.url)).err
        monkeypatch.setenv("TOOLWAY_CLIENT_KEY", ANN)
        assert "up__echo" in (await command("search", "echo", "--url", served.url)).out
        assert "admin key" in (await command("status", "--url", f"{served.url}/mcp")).err
        served.process.kill()
        served.process.wait()
    write_config(home, config)
    assert "No gateway is running for config.yaml" in (await command("status")).err
    assert not record.exists()
    assert "Connection refused" in (await command("status", "--url", served.url)).err


async def test_a_command_says_that_it_starts_its_own_gateway_and_what_pins_withhold(home, upstream):
    upstreams = {"old": {"url": (await upstream(tools=[mock.tool("one")])).url}}
    write_config(home, {"upstreams": upstreams, "server": {"port": free_port()}})
    assert (await command("pin")).code == 0
    upstreams |= {"new": {"url": (await upstream()).url}, "unset": {"url": "${NOT_SET_ANYWHERE}"}}
    write_config(home, {"upstreams": upstreams, "server": {"port": free_port()}})
    for arguments in (("search", "echo"), ("call", "new__echo")):
        notes = (await command(*arguments)).err
        assert "starts its own" in notes
        assert "Left out for lack of a variable: unset." in notes
        assert f"Pins withhold new or changed tools: {len(mock.TOOLS)} of new." in notes


async def test_check_takes_names_and_fails_for_a_key_that_cannot_be_used(home, upstream):
    url = (await upstream()).url
    upstreams = {
        "up": {"url": url},
        "team": {"url": url + "?t=${caller.team}"},
        "unset": {"url": "${NO_URL}"},
    }
    keys = {"ann": {"key": ANN, "claims": {"team": "../x"}}}
    write_config(home, {"upstreams": upstreams, "auth": {"keys": keys}})
    ran = await command("check", "up", "--json")
    assert (ran.code, [each["name"] for each in json.loads(ran.out)["upstreams"]]) == (0, ["up"])
    assert "did you mean team?" in (await command("check", "teem")).err
    ran = await command("check", "team", "--key", "ann")
    assert (ran.code, "team cannot be used with the key ann: The value of ${caller.team}" in ran.out) == (
        1,
        True,
    )
    ran = await command("check")
    assert (ran.code, "NO_URL is not set" in ran.out, "ready" in ran.out) == (1, True, True)


@pytest.mark.parametrize(("typed", "code", "ran"), [(b"y\n", 0, ["echo"]), (b"n\n", 1, []), (None, 1, [])])
async def test_call_asks_on_the_terminal(home, upstream, typed, code, ran):
    up = await upstream("modern")
    write_config(
        home, {"upstreams": {"up": {"url": up.url, "confirm": "echo"}}, "server": {"port": free_port()}}
    )
    keyboard, terminal = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "gateway", "call", "up__echo", '{"text": "hi"}'),
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment(),
    )
    assert b'Run up__echo with {"text":"hi"}?' in await process.stderr.readuntil(b"[y/N]")
    if typed:
        os.write(keyboard, typed)
    else:
        # Python misses a signal that comes between the prompt and the read, so press Ctrl-C until it ends.
        async with asyncio.timeout(90):
            while process.returncode is None:
                process.send_signal(signal.SIGINT)
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), 15)
    _, errors = await process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, up.ran, b"Traceback" in errors) == (code, ran, False)


def test_help_is_grouped_and_has_a_short_flag():
    assert [line for line in run("-h").out.splitlines() if line.endswith(":")][1:3] == ["Set up:", "Run:"]
    assert "toolway add time -- uvx mcp-server-time" in run("add", "-h").out


@pytest.fixture
def service_config(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (folder := home / '100% "my" $HOME').mkdir()
    return write_config(folder, "upstreams: {a: {url: '${A_URL}'}}")


def test_a_service_is_refused_while_it_would_lack_the_shells_variables(home, service_config, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("A_URL", "http://h.example")
    monkeypatch.setenv("TOOLWAY_KEY", ANN)
    assert "Put A_URL, TOOLWAY_KEY in" in run("service", "install", "-c", service_config).err
    service_config.with_name(".env").write_text(f"A_URL=http://h.example\nTOOLWAY_KEY={ANN}\n")
    assert "enable --now toolway" in run("service", "install", "-c", service_config).out
    unit = home / ".config/systemd/user/toolway.service"
    assert r'100%% \x22my\x22 $$HOME/config.yaml"' in unit.read_text()
    assert ANN not in unit.read_text()

    other = write_config(home, "upstreams:")
    other.with_name(".env").write_text(f"TOOLWAY_KEY={ANN}")
    assert "another --name" in run("service", "install").err
    assert (run("service", "uninstall").code, unit.exists()) == (0, False)


def test_a_launchd_agent(home, service_config, monkeypatch):
    service_config.with_name(".env").write_text("A_URL=http://h.example")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "launchctl bootstrap" in run("service", "install", "-c", service_config).out
    agent = plistlib.loads((home / "Library/LaunchAgents/toolway.plist").read_bytes())
    assert agent["ProgramArguments"][1:] == ["serve", "-c", str(service_config)]
    assert agent["EnvironmentVariables"]["PATH"] == os.environ["PATH"]
