"""Gateways for tests: in this process, or as the real command."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from gateway.app import Gateway
from gateway.config import load_config
from gateway.server.listener import bind
from gateway.telemetry.logs import configure_logs
from tests.support.client import MODERN, Client, strong

TOOLWAY = [sys.executable, "-m", "gateway"]
NO_MODEL = {"TOOLWAY_SEARCH_MODEL": "none"}  # A test that wants a sentence model names it in its config.


def _with_strong_keys(config):
    auth = config.get("auth")
    if not (isinstance(auth, dict) and isinstance(auth.get("keys"), dict)):
        return config
    keys = {
        name: strong(key) if isinstance(key, str) else {**key, "key": strong(key["key"])}
        for name, key in auth["keys"].items()
    }
    return {**config, "auth": {**auth, "keys": keys}}


def write_config(folder, config):
    """`config` is YAML text, or the data. The file is replaced in one step."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.new").write_text(
        config if isinstance(config, str) else yaml.safe_dump(_with_strong_keys(config), sort_keys=False)
    )
    return (folder / "config.new").replace(folder / "config.yaml")


async def eventually(condition, timeout=15):
    """Wait until `condition()`, which may be async, is truthy, and return its value."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if asyncio.iscoroutine(value) else value:
                return value
            await asyncio.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Served:
    url: str  # Without a path.
    config: Path
    http: object

    async def client(self, version=MODERN, path="/mcp", **options):
        return await Client(self.http, self.url + path, version, **options).connect()


@dataclass
class InProcess(Served):
    gateway: Gateway
    load: object

    async def reload(self, config):
        write_config(self.config.parent, config)
        await self.gateway.reload(self.load)


@asynccontextmanager
async def in_process(folder, config, http, environ=None):
    path = write_config(folder, config)
    with bind("127.0.0.1", 0) as listening:
        port = listening.getsockname()[1]

        def load():
            return load_config(path, port=port, environ=NO_MODEL | (environ or {}))

        configure_logs(load().telemetry.log_level, "json")
        async with Gateway(load()) as gateway, gateway.serving_http(listening):
            yield InProcess(f"http://127.0.0.1:{port}", path, http, gateway, load)


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOOLWAY_")}
    return inherited | NO_MODEL | (extra or {})


@dataclass
class Process(Served):
    process: subprocess.Popen
    log: Path

    def events(self, name):
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"] == name]


@contextmanager
def as_process(folder, config, http=None, environ=None, port=0, prefix=()):
    """`toolway serve`, from the moment that it listens."""
    path, log = write_config(folder, config), folder / "gateway.log"
    with log.open("wb") as output:
        command = [*prefix, *TOOLWAY, "serve", "-c", path, "--port", str(port)]
        process = subprocess.Popen(command, env=environment(environ), stdout=output, stderr=output)
    served = Process("", path, http, process, log)
    try:
        deadline = time.monotonic() + 60
        while not (listening := served.events("listening")):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        served.url = f"http://127.0.0.1:{listening[0]['port']}"
        yield served
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()
            process.wait()


async def toolway(*arguments, cwd=None, environ=None, stdin=""):
    """Run a command to its end, while this process's mocks go on serving."""
    command = [*TOOLWAY, *map(str, arguments)]
    options = {"cwd": cwd, "env": environment(environ), "input": stdin, "timeout": 100}
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, **options)
