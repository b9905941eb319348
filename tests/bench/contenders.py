"""Who is measured: how each program is started and reached."""

import asyncio
import json
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import yaml

from tests.bench import namespace
from tests.bench.clients import BenchError, over_http, over_sse
from tests.bench.packages import FASTMCP, MCP_HUB, NPM_PROXY, PYPI_PROXY, SUPERGATEWAY, Package
from tests.bench.processes import MOCK, free_port, running, scratch_folder

HERE = Path(__file__).parent
TOOLWAY_COMMAND = [sys.executable, "-m", "gateway"]
STDIO_MOCK = [sys.executable, str(MOCK), "--stdio"]

# Each function below gives the command that serves `target` on `port`. A target is a list of words: the
# upstream's URL alone, or its command. `home` is an empty folder for the program's files.


def upstream_settings(target):
    first, *rest = target
    return {"url": first} if first.startswith("http://") else {"command": first, "args": rest}


def write_config(config, home):
    (home / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def toolway_serving(config, port, home):
    write_config(config, home)
    return [*TOOLWAY_COMMAND, "serve", "--port", port]


def mock_config(target):
    """An exposed tool cannot be in a batch, so the upstream is there twice: as `up` and as `hidden`."""
    settings = upstream_settings(target)
    return {"upstreams": {"up": {**settings, "expose": ["*"]}, "hidden": settings}}


def toolway(target, port, home):
    return toolway_serving(mock_config(target), port, home)


def floor(target, port, home):
    return [sys.executable, HERE / "floor.py", port, *target]


def mcp_hub(target, port, home):
    (home / "hub.json").write_text(json.dumps({"mcpServers": {"up": upstream_settings(target)}}))
    # With a fresh marketplace list in its cache, it does not try to download one.
    (cache := home / ".local/share/mcp-hub/cache").mkdir(parents=True)
    listing = {"registry": {"servers": [{}]}, "lastFetchedAt": time.time() * 1000, "serverDocumentation": {}}
    (cache / "registry.json").write_text(json.dumps(listing))
    return [MCP_HUB.program("mcp-hub"), "--port", port, "--config", "hub.json"]


def fastmcp(mode):
    script = [FASTMCP.program("python"), HERE / "fastmcp_server.py", mode]
    return lambda target, port, home: [*script, port, *target]


def supergateway(target, port, home):
    flags = ["--outputTransport", "streamableHttp", "--stateful", "--logLevel", "none"]
    return [SUPERGATEWAY.program("supergateway"), "--port", port, *flags, "--stdio", shlex.join(target)]


def npm_proxy(target, port, home):
    flags = ["--host", "127.0.0.1", "--server", "stream", "--no-eventStore", "--upstreamProtocol", "auto"]
    return [NPM_PROXY.program("mcp-proxy"), "--port", port, *flags, "--", *target]


def pypi_proxy(target, port, home):
    return [PYPI_PROXY.program("mcp-proxy"), "--port", port, "--log-level", "WARNING", "--", *target]


@dataclass(frozen=True)
class Contender:
    name: str
    command: Callable
    package: Package | None = None  # Peers have one.
    prefix: str = ""
    eras: tuple = ("modern", "legacy")
    upstreams: tuple = ("HTTP", "stdio")
    old_sse: bool = False
    key: str | None = None
    warm_up: float = 0.5  # Seconds. Node compiles as it runs, and gets faster for some 15,000 calls.

    @asynccontextmanager
    async def start(self, target):
        # Some peers listen on every address, and have no flag against it.
        if self.package and not namespace.entered():
            raise BenchError(f"{self.name} runs only inside the comparison's network namespace")
        port, variables = free_port(), {"TOOLWAY_KEY": self.key} if self.key else {}
        with (
            scratch_folder() as home,
            running(self.command(target, port, home), home, **variables) as process,
        ):
            async with AsyncExitStack() as clients:
                yield Instance(self, process, f"http://127.0.0.1:{port}", home, clients)


@dataclass(frozen=True)
class Instance:
    """A contender that is running, and its open clients."""

    contender: Contender
    process: subprocess.Popen
    origin: str
    home: Path
    clients: AsyncExitStack

    async def connect(self, first_call, era="modern", path="/mcp"):
        """A client, as soon as the program listens and `first_call(client)` has succeeded."""
        url, deadline = self.origin + path, time.monotonic() + 30
        while True:
            try:
                async with asyncio.timeout(30), AsyncExitStack() as attempt:
                    opening = (
                        over_sse(url) if self.contender.old_sse else over_http(url, era, self.contender.key)
                    )
                    client = await attempt.enter_async_context(opening)
                    await first_call(client)
                    self.clients.push_async_exit(attempt.pop_all())
                    return client
            except (aiohttp.ClientError, BenchError) as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    log = (self.home / "log").read_text(errors="replace")
                    raise BenchError(f"{error}\nThe end of its log:\n{log[-1000:]}") from error
                await asyncio.sleep(0.005)


def mock(servers=1, tools=3):
    flags = ["--servers", servers, "--tools", tools]
    return Contender("mock", lambda target, port, home: [sys.executable, MOCK, "--port", port, *flags])


TOOLWAY = Contender("Toolway", toolway, prefix="up__")
TOOLWAYS = [TOOLWAY, replace(TOOLWAY, name="Toolway, key", key=secrets.token_hex(24))]
FLOOR = Contender("bare proxy", floor)
FASTMCP_PROXY = Contender("FastMCP", fastmcp("proxy"), FASTMCP)
LEGACY_ONLY, STDIO_ONLY, NODE = {"eras": ("legacy",)}, {"upstreams": ("stdio",)}, {"warm_up": 8}
PEERS = [
    Contender("mcp-hub", mcp_hub, MCP_HUB, "up__", old_sse=True, **LEGACY_ONLY, **NODE),
    Contender("supergateway", supergateway, SUPERGATEWAY, **LEGACY_ONLY, **STDIO_ONLY, **NODE),
    Contender("mcp-proxy (npm)", npm_proxy, NPM_PROXY, **STDIO_ONLY, **NODE),
    Contender("mcp-proxy (PyPI)", pypi_proxy, PYPI_PROXY, **LEGACY_ONLY, **STDIO_ONLY),
    FASTMCP_PROXY,
]


def serving(config, contender=TOOLWAY, checkout=None):
    """Start Toolway with a config of the caller's making. `checkout` is the source of another version."""

    def command(*arguments):
        return (["env", f"PYTHONPATH={checkout.resolve()}"] if checkout else []) + toolway_serving(*arguments)

    return replace(contender, command=command).start(config)
