"""Child processes: their environment, their output, and their end."""

import asyncio
import json
import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gateway.app import Gateway
from gateway.config import load_config
from gateway.upstreams.transports import stdio
from tests.bench.processes import family
from tests.support import mock
from tests.support.running import as_process, eventually, write_config

SERVER = shlex.join([sys.executable, *mock.stdio()["args"]])
# A wrapper and a helper that both ignore SIGTERM and the end of their input.
STUBBORN = f"trap '' TERM; sleep 60 & echo $$ $! > pids; {SERVER}; sleep 60"

reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def shell(script, **settings):
    return {"command": "sh", "args": ["-c", script], **settings}


def states(*pids):
    """One letter for each of the processes that exists; Z is a zombie."""
    found = []
    for pid in pids:
        with suppress(OSError):
            found.append(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0])
    return found


def ended(*pids):
    return set(states(*pids)) <= {"Z"}  # Reaping an orphan is up to the system's first process.


async def pids_in(folder):
    file = folder / "pids"
    return await eventually(lambda: file.exists() and file.read_text().split())


async def test_a_child_gets_a_small_environment_and_its_declared_variables(front, monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "TOOLWAY_KEY_COPY", "PYTHONPATH", "LC_TIME", "no_proxy"):
        monkeypatch.setenv(name, "C")
    up = await front("stdio-legacy", env={"DECLARED": "yes"})
    env = (await up.json("whoami"))["env"]
    assert (env["DECLARED"], env["LC_TIME"], env["no_proxy"]) == ("yes", "C", "C")
    assert env["PATH"].startswith(os.environ["PATH"])
    assert not env.keys() & {"AWS_SECRET_ACCESS_KEY", "TOOLWAY_KEY_COPY", "PYTHONPATH"}


async def test_a_banner_and_a_full_stderr_do_not_block_the_start(front):
    noise = """echo 'Listening...'; echo; echo '{"level":"info","id":1}'; head -c 262144 /dev/zero >&2"""
    up = await front(**shell(f"{noise}; exec {SERVER}"))
    assert await up.text("echo", text="up") == "up"


async def test_floods_on_stdout_and_stderr_are_drained(front):
    up = await front("stdio-legacy")
    assert await up.text("shout", fd=2, text="x", count=2**20) == "shouted"
    assert await up.text("shout", fd=1, text="y\n", count=50_000) == "shouted"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"command": "no-such-program"}, "the command `no-such-program` was not found, or cannot be run"),
        ({"command": "npx -y thing"}, "put its arguments in `args`"),
        ({"command": "sh", "cwd": "nowhere"}, "nowhere, is not a folder"),
        (shell("echo 'API_KEY is not set' >&2; exit 2"), "exited with code 2: API_KEY is not set"),
        (shell(r"printf 'No module\n    at load (a.js:1)\nBye' >&2; exit 1"), "code 1: No module Bye"),
        (shell(r"""printf 'Trace\n  File "a"\n    f()\nOops' >&2; exit 1"""), "code 1: Trace Oops"),
        (shell("kill -9 $$"), "got signal 9"),
        (shell("exec sleep 60 >&-"), "closed its pipes"),
    ],
)
async def test_a_child_that_cannot_start_says_why(short_grace, front, settings, reason):
    up = await front(**settings)
    assert reason in await up.failure()
    assert reason in await up.text("echo")


async def test_a_file_that_is_no_program_says_why(front, tmp_path):
    (script := tmp_path / "server").write_text("#!/no/such/interpreter\n")
    script.chmod(0o755)
    assert "did not start" in await (await front(command=str(script))).failure()


async def test_stderr_is_not_shown_once_it_may_hold_a_callers_data(front):
    up = await front("stdio-legacy")
    await up.text("shout", fd=2, text="alice's diary", count=1)
    assert "exited with code 3. Its outcome" in await up.text("crash")


async def test_a_child_that_stops_reading_gets_no_endless_backlog(short_grace, front, monkeypatch):
    monkeypatch.setattr(stdio, "MAX_UNREAD_BYTES", 100_000)
    up = await front("stdio-legacy")
    os.kill((await up.json("whoami"))["pid"], signal.SIGSTOP)
    calls = [asyncio.create_task(up.text("echo", text="x" * 1_000_000)) for _ in range(4)]
    assert "has stopped reading" in await next(asyncio.as_completed(calls))
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


@reads_proc
async def test_removing_an_upstream_ends_its_whole_process_group(short_grace, front, tmp_path):
    up = await front(**shell(STUBBORN, cwd=str(tmp_path)))
    server, (wrapper, helper) = (await up.json("whoami"))["pid"], await pids_in(tmp_path)
    assert len(states(wrapper, helper, server)) == 3
    await up.gateway.reload({"upstreams": {}})
    await eventually(lambda: ended(helper, server) and not states(wrapper))


@reads_proc
async def test_what_a_crashed_child_started_is_ended_too(short_grace, front, tmp_path):
    up = await front(**shell(f"sleep 60 & echo $! >> pids; exec {SERVER}", cwd=str(tmp_path)))
    assert "exited with code 3" in await up.text("crash")
    helper = (await pids_in(tmp_path))[0]
    await eventually(lambda: ended(helper))


@pytest.mark.parametrize("turns", range(7))
@reads_proc
async def test_stopping_in_the_middle_of_a_start_leaves_no_child(tmp_path, short_grace, turns):

    before = family(os.getpid()).keys()
    config = {"upstreams": {"up": {"command": "sleep", "args": [60]}}}
    async with Gateway(load_config(write_config(tmp_path, config), environ={})):
        for _ in range(turns):
            await asyncio.sleep(0)
    assert family(os.getpid()).keys() <= before


@reads_proc
async def test_no_child_outlives_a_killed_gateway(tmp_path, http):
    config = {"upstreams": {"up": shell(STUBBORN, expose="*")}, "tool_search": {"ranking": "keyword"}}
    with as_process(tmp_path, config, http) as gateway:
        seen = await (await gateway.client()).call("up__whoami")
        everyone = [json.loads(seen["content"][0]["text"])["pid"], *await pids_in(tmp_path)]
        assert not ended(*everyone)
        gateway.process.kill()
        await eventually(lambda: ended(*everyone))
