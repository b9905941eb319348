"""The processes of the chaos run, the faults that it puts them through, and what it reads off the gateway."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from tests.bench.processes import family, free_port, running
from tests.support import unruly
from tests.support.client import Client
from tests.support.running import eventually, write_config

CALLERS = ("alice-key", "bob-key", "carol-key")
MAX_MESSAGE_BYTES = 6 * 2**20
IDLE_SECONDS = 3
REST_SECONDS = 10  # By then idle processes have stopped, and pooled connections have closed.

# The real command, which on SIGUSR1 also writes down what cannot be seen from outside.
_OBSERVED = """
import asyncio, gc, pathlib, signal, sys
from gateway.cli import main

def report(*_):
    gc.collect()
    pathlib.Path("vitals").write_text(f"{len(asyncio.all_tasks())} {sys.getallocatedblocks()}")

signal.signal(signal.SIGUSR1, report)
main()
"""


class Stage:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.ports = {kind: free_port() for kind in unruly.KINDS if not kind.startswith("stdio")}
        self.servers, self.turns = {}, {kind: asyncio.Lock() for kind in unruly.KINDS}
        self.generations = dict.fromkeys(unruly.KINDS, 0)
        self.faults = (self.kill, self.reload, self.hang, self.kill, self.reload, self.break_config)

    def start_server(self, kind):
        command = [sys.executable, "-m", unruly.__name__, kind, str(self.ports[kind])]
        self.servers[kind] = subprocess.Popen(
            command, cwd=unruly.ROOT, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def stop_server(self, kind):
        with self.servers[kind] as server:
            server.kill()

    def write_config(self):
        upstreams = {}
        for kind, generation in self.generations.items():
            if kind in self.ports:
                place = {"url": f"http://127.0.0.1:{self.ports[kind]}/{generation}"}
            else:
                place = unruly.stdio(kind, env={"GENERATION": generation})
            upstreams[kind] = {
                **place,
                "expose": "commit_directly",
                "isolation": "caller" if kind in ("stdio-legacy", "http-legacy") else "shared",
                "idle_timeout": IDLE_SECONDS,
                "timeout": 2,
                "connect_timeout": 4,
                "max_message_bytes": MAX_MESSAGE_BYTES,
            }
        keys = {key.removesuffix("-key"): key for key in CALLERS}
        config = {"upstreams": upstreams, "auth": {"keys": keys}, "tool_search": {"ranking": "keyword"}}
        return write_config(self.folder, config)

    def signal_one(self, kind, chance, number):
        """Signal one of an upstream's processes, ours or the gateway's child, and return its pid."""
        pids = [self.servers[kind].pid] if kind in self.ports else []
        for pid in () if pids else family(self.gateway.pid):
            with suppress(OSError):
                if kind.encode() in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                    pids.append(pid)
        with suppress(IndexError, ProcessLookupError):
            os.kill(pid := chance.choice(pids), number)
            return pid
        return None

    async def kill(self, kind, chance):
        async with self.turns[kind]:
            self.signal_one(kind, chance, signal.SIGKILL)
            if kind in self.ports:
                self.stop_server(kind)
                await asyncio.sleep(chance.uniform(0, 0.5))
                self.start_server(kind)

    async def hang(self, kind, chance):
        """A frozen child may stay so: replacing it is the gateway's job."""
        async with self.turns[kind]:
            pid = self.signal_one(kind, chance, signal.SIGSTOP)
            if pid and (kind in self.ports or chance.random() < 0.5):
                await asyncio.sleep(chance.uniform(0.2, 3))
                if kind in self.ports or pid in family(self.gateway.pid):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGCONT)

    async def reload(self, kind, chance):
        self.generations[kind] += 1
        self.write_config()
        self.gateway.send_signal(signal.SIGHUP)

    async def break_config(self, kind, chance):
        write_config(self.folder, "upstreams: [")
        self.gateway.send_signal(signal.SIGHUP)

    async def not_recovered(self):
        """The upstreams that do not come to answer every caller."""
        async with aiohttp.ClientSession() as http:

            async def answers(kind, key):
                with suppress(aiohttp.ClientConnectorError):
                    return await Client(http, self.url, key=key).run(f"{kind}__echo", {"text": "up"})
                return ""

            missing = []
            for kind, key in ((kind, key) for kind in unruly.KINDS for key in CALLERS):
                deadline = time.monotonic() + 60
                while not (said := await answers(kind, key)).startswith("up") and time.monotonic() < deadline:
                    await asyncio.sleep(0.1)
                missing += [f"{kind} is not back: {said}"] * (not said.startswith("up"))
        return missing

    async def vitals(self):
        (file := self.folder / "vitals").unlink(missing_ok=True)
        processes = family(pid := self.gateway.pid)  # First, since the report collects garbage.
        self.gateway.send_signal(signal.SIGUSR1)
        tasks, objects = map(int, await eventually(lambda: file.exists() and file.read_text().split()))
        return {
            "tasks": tasks,
            "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
            "children": len(processes) - 1,
            "objects": objects,
            "megabytes": round(int(processes[pid][21]) * os.sysconf("SC_PAGE_SIZE") / 1e6),
        }

    async def at_rest(self, like=None):
        """The vitals after a rest, which lasts up to a minute if they are not yet `like` earlier ones."""
        for _ in range(6):
            await asyncio.sleep(REST_SECONDS)
            now = await self.vitals()
            if like is None or all(now[key] <= like[key] for key in ("tasks", "descriptors", "children")):
                break
        return now

    def complaints(self):
        """What the gateway logged as its own failure, or printed beside its log."""
        with (self.folder / "log").open() as log:
            return [
                line[:3000]
                for line in log
                if not line.startswith("{")
                or (
                    '"error"' in line
                    and (event := json.loads(line))["level"] == "error"
                    and event["event"] != "config.rejected"
                )
            ]


@asynccontextmanager
async def stage(folder):
    built = Stage(folder)
    with ExitStack() as stack:
        for kind in built.ports:
            built.start_server(kind)
            stack.callback(built.stop_server, kind)
        command = [sys.executable, "-c", _OBSERVED, "serve", "-c", built.write_config(), "--port", built.port]
        built.gateway = stack.enter_context(running(command, folder, PYTHONPATH=str(unruly.ROOT)))
        assert not (missing := await built.not_recovered()), missing
        yield built
