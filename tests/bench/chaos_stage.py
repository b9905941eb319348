"""The processes of the chaos run, the faults that it puts them through, and what it measures."""

import asyncio
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import aiohttp

from tests.bench.processes import family, free_port, running
from tests.oauth.authority import Authority
from tests.support import unruly
from tests.support.client import Client
from tests.support.login import run_login
from tests.support.programs import Valkey
from tests.support.running import eventually, write_config

SANDBOXED, SIGNED_IN, REST = "sandboxed", "signed-in", "rest"
CHILDREN = {"stdio-legacy": "stdio-legacy", "stdio-modern": "stdio-modern", SANDBOXED: "stdio-modern"}
MCP_UPSTREAMS = (*unruly.KINDS, SANDBOXED, SIGNED_IN)
UPSTREAMS = (*MCP_UPSTREAMS, REST)

CALLERS = ("alice-key", "bob-key", "carol-key")
MAX_MESSAGE_BYTES = 6 * 2**20
WAIT_SECONDS = 1  # A batch or script that takes longer has to be collected.
TOKEN_SECONDS = 5
IDLE_SECONDS = 3
REST_SECONDS = 10  # By then idle processes have stopped, and pooled connections have closed.
RECONNECT_SECONDS = 3  # How long after Valkey is back a replica may still be without it.

# The real command, which on SIGUSR1 also writes down what cannot be seen from outside. Worker processes
# stop sooner than they would, so that the run need not wait a minute to count the children.
_OBSERVED = f"""
import asyncio, gc, pathlib, signal, sys
from gateway.capacity import workers
from gateway.cli import main
from gateway.metatools.scripts import workers as script_workers

def report(*_):
    gc.collect()
    pathlib.Path("vitals").write_text(f"{{len(asyncio.all_tasks())}} {{sys.getallocatedblocks()}}")

workers.IDLE_SECONDS = script_workers.IDLE_SECONDS = {IDLE_SECONDS}
signal.signal(signal.SIGUSR1, report)
main()
"""


class BriefAuthority(Authority):
    """Its tokens last a few seconds. A refresh token works once, so a race for it loses the sign-in."""

    def issue(self, terms, refreshable):
        answer = super().issue(terms, refreshable)
        self.access[answer["access_token"]]["until"] = time.time() + TOKEN_SECONDS
        return answer | {"expires_in": TOKEN_SECONDS}


class Replica:
    """One `toolway serve`. Each start has a folder of its own, and the same port."""

    def __init__(self, folder, config):
        self.folder, self.config, self.port = folder, config, free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.homes, self.stack, self.listening = [], ExitStack(), False

    async def start(self):
        self.homes.append(home := self.folder / str(len(self.homes)))
        home.mkdir(parents=True)
        command = [sys.executable, "-c", _OBSERVED, "serve", "-c", self.config, "--port", self.port]
        self.process = self.stack.enter_context(running(command, home, PYTHONPATH=str(unruly.ROOT)))
        await eventually(lambda: '"listening"' in (home / "log").read_text(), timeout=60)
        self.listening = True

    async def stop(self, number=signal.SIGTERM):
        self.listening = False
        self.process.send_signal(number)
        await eventually(lambda: self.process.poll() is not None, timeout=60)
        self.stack.close()

    async def vitals(self, valkey):
        """Connections to Valkey are not counted: their pool has a limit, and keeps all that it has opened."""
        (file := self.homes[-1] / "vitals").unlink(missing_ok=True)
        processes = family(pid := self.process.pid)  # First, since the report collects garbage.
        self.process.send_signal(signal.SIGUSR1)
        tasks, objects = map(int, await eventually(lambda: file.exists() and file.read_text().split()))
        sockets = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
        pooled = {f"socket:[{each[9]}]" for each in sockets if each[2].endswith(f":{valkey.port:04X}")}
        return {
            "tasks": tasks,
            "descriptors": sum(
                str(each.readlink()) not in pooled for each in Path(f"/proc/{pid}/fd").iterdir()
            ),
            "children": len(processes) - 1,
            "objects": objects,
            "megabytes": round(int(processes[pid][21]) * os.sysconf("SC_PAGE_SIZE") / 1e6),
        }

    def complaints(self):
        """What it logged as its own failure, or printed beside its log."""
        return [
            line[:3000]
            for home in self.homes
            for line in (home / "log").read_text().split("\n")[:-1]
            if not line.startswith("{")
            or (
                '"error"' in line
                and (event := json.loads(line))["level"] == "error"
                and event["event"] != "config.rejected"
            )
        ]


class Stage:
    """Two replicas, their Valkey and their upstreams. The first replica lives through the whole run."""

    def __init__(self, folder, authority, signed_in):
        self.folder, self.authority, self.signed_in = folder, authority, signed_in
        self.ledger = folder / "effects" / "ledger"
        self.ledger.parent.mkdir()
        self.valkey = Valkey(folder, "--appendonly", "yes")
        self.ports = {name: free_port() for name in UPSTREAMS if name not in (*CHILDREN, SIGNED_IN)}
        self.servers, self.turns = {}, {name: asyncio.Lock() for name in (*UPSTREAMS, "outage")}
        self.generations = dict.fromkeys(UPSTREAMS, 0)
        self.replicas = [Replica(folder / name, self.write_config()) for name in ("steady", "restarted")]
        self.outage_ends = 0
        usual = (self.kill, self.reload, self.hang, self.revoke_tokens, self.kill, self.break_config)
        rare = (self.freeze_valkey, self.drain_replica, self.kill_valkey, self.kill_replica)
        self.faults = [fault for outage in rare for fault in (*usual, self.reload, outage)]

    def start_server(self, name):
        program = ["tests.bench.chaos_rest"] if name == REST else [unruly.__name__, name]
        self.servers[name] = subprocess.Popen(
            [sys.executable, "-m", *program, str(self.ports[name])],
            cwd=unruly.ROOT,
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def stop_server(self, name):
        with self.servers[name] as server:
            server.kill()

    def place_of(self, name):
        """Where an upstream is. A new generation changes that, so the gateway has to connect anew."""
        generation = self.generations[name]
        if name == SIGNED_IN:
            headers = {"X-Generation": str(generation)}
            return {"url": self.signed_in.url, "oauth": True, "identity": "shared", "headers": headers}
        if name in self.ports:
            origin = f"http://127.0.0.1:{self.ports[name]}"
            return {"url": f"{origin}/{generation}"} | (
                {"openapi": f"{origin}/openapi.json"} if name == REST else {}
            )
        place = unruly.stdio(CHILDREN[name], env={"GENERATION": generation})
        place["args"].insert(0, f"-Xupstream={name}")  # By this, `signal_one` finds its processes.
        if name == SANDBOXED:
            place["sandbox"] = {"read": [str(unruly.ROOT / "tests")], "write": [str(self.ledger.parent)]}
        return place

    def write_config(self):
        upstreams = {
            name: {
                **self.place_of(name),
                "expose": "commit_directly",
                "timeout": 2,
                "connect_timeout": 4,
                "max_message_bytes": MAX_MESSAGE_BYTES,
            }
            for name in UPSTREAMS
        }
        for name in MCP_UPSTREAMS:
            isolation = "caller" if name in ("stdio-legacy", "http-legacy") else "shared"
            upstreams[name] |= {"isolation": isolation, "idle_timeout": IDLE_SECONDS}
            # The replicas share one session of the legacy HTTP server. Those of the others cannot be shared.
            upstreams[name]["stateless"] = name != "http-legacy"
        config = {
            "upstreams": upstreams,
            "auth": {"keys": {key.removesuffix("-key"): key for key in CALLERS}},
            "tool_search": {"ranking": "keyword", "wait": WAIT_SECONDS},
            "confirm_destructive": False,
            "redis": self.valkey.url,
            "server": {"encryption_key": "0123456789abcdef" * 4, "drain_timeout": 10},
            "questions": {"timeout": 15},  # A client whose answer is refused in an outage does not try again.
        }
        return write_config(self.folder, config)

    async def sign_in(self):
        assert await run_login(f"toolway login {SIGNED_IN}", self.write_config()) == 0

    def descendants(self):
        return [pid for each in self.replicas if each.listening for pid in family(each.process.pid)]

    def signal_one(self, name, chance, number):
        """Signal one of an upstream's processes, ours or a gateway's child, and return its pid."""
        pids = [self.servers[name].pid] if name in self.ports else []
        for pid in self.descendants() if name in CHILDREN else ():
            with suppress(OSError):
                if f"-Xupstream={name}".encode() in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                    pids.append(pid)
        with suppress(IndexError, ProcessLookupError):
            os.kill(pid := chance.choice(pids), number)
            return pid
        return None

    # Each fault takes a source of chance.

    async def kill(self, chance):
        async with self.turns[name := chance.choice([*self.ports, *CHILDREN])]:
            self.signal_one(name, chance, signal.SIGKILL)
            if name in self.ports:
                self.stop_server(name)
                await asyncio.sleep(chance.uniform(0, 0.5))
                self.start_server(name)

    async def hang(self, chance):
        """A frozen child may stay so: replacing it is the gateway's job."""
        async with self.turns[name := chance.choice([*self.ports, *CHILDREN])]:
            pid = self.signal_one(name, chance, signal.SIGSTOP)
            if pid and (name in self.ports or chance.random() < 0.5):
                await asyncio.sleep(chance.uniform(0.2, 3))
                if name in self.ports or pid in self.descendants():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGCONT)

    async def reload(self, chance):
        self.generations[chance.choice(UPSTREAMS)] += 1
        self.write_config()
        self.ask_to_reload()

    async def break_config(self, chance):
        if not self.turns["outage"].locked():  # A replica could not start on it.
            write_config(self.folder, "upstreams: [")
            self.ask_to_reload()

    def ask_to_reload(self):
        for replica in self.replicas:
            if replica.listening:
                replica.process.send_signal(signal.SIGHUP)

    async def revoke_tokens(self, chance):
        self.authority.access.clear()

    @contextmanager
    def outage(self):
        """Meanwhile a request may fail as a whole, but may get no wrong answer and run nothing twice."""
        self.outage_ends = math.inf
        try:
            yield
        finally:
            self.outage_ends = time.monotonic() + RECONNECT_SECONDS

    async def freeze_valkey(self, chance):
        async with self.turns["outage"]:
            with self.outage():
                self.valkey.process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(chance.uniform(0.2, 3))
                self.valkey.process.send_signal(signal.SIGCONT)

    async def kill_valkey(self, chance):
        """It comes back with its data."""
        async with self.turns["outage"]:
            with self.outage():
                self.valkey.kill()
                await asyncio.sleep(chance.uniform(0.2, 3))
                await asyncio.to_thread(self.valkey.start)

    async def restart_replica(self, number):
        async with self.turns["outage"]:
            with self.outage():
                await self.replicas[1].stop(number)
                self.write_config()
                if number == signal.SIGKILL:  # It may have died with the only copy of a new refresh token.
                    await self.sign_in()
                await self.replicas[1].start()

    async def drain_replica(self, chance):
        await self.restart_replica(signal.SIGTERM)

    async def kill_replica(self, chance):
        await self.restart_replica(signal.SIGKILL)

    async def not_recovered(self):
        """The upstreams that do not come to answer every caller on every replica."""
        async with aiohttp.ClientSession() as http:

            async def problem(replica, name, key):
                client, deadline = Client(http, replica.url, key=key), time.monotonic() + 60
                while time.monotonic() < deadline:
                    said = await client.execute((f"{name}__echo", {"text": "up"}))
                    if said["ok"] and said["results"][0]["content"][0]["text"] == "up":
                        return None
                    await asyncio.sleep(0.3)
                return f"{name} is not back: {said}"

            tries = (
                problem(each, name, key) for each in self.replicas for name in UPSTREAMS for key in CALLERS
            )
            return list(filter(None, await asyncio.gather(*tries)))

    async def at_rest(self, like=None):
        """Each replica's vitals after a rest, which lasts up to 30 s if they are not `like` earlier ones."""
        for _ in range(3):
            await asyncio.sleep(REST_SECONDS)
            now = [await replica.vitals(self.valkey) for replica in self.replicas]
            if like is None or all(
                each[key] <= earlier[key]
                for each, earlier in zip(now, like, strict=True)
                for key in ("tasks", "descriptors", "children")
            ):
                break
        return now


@asynccontextmanager
async def stage(folder):
    async with AsyncExitStack() as stack:
        authority = await BriefAuthority().start()
        stack.push_async_callback(authority.runner.cleanup)
        signed_in = authority.protect(await unruly.make("http-modern").start())
        signed_in.requests = signed_in.received = deque(maxlen=0)
        stack.push_async_callback(signed_in.stop)

        built = Stage(folder, authority, signed_in)
        stack.enter_context(built.valkey)
        for name in built.ports:
            built.start_server(name)
            stack.callback(built.stop_server, name)
        await built.sign_in()
        for replica in built.replicas:
            stack.push_async_callback(asyncio.to_thread, replica.stack.close)
            await replica.start()
        assert not (missing := await built.not_recovered()), missing
        yield built
