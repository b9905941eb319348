"""What one row runs on: a gateway, its mock upstream, the heavy client, and the measurement around a load."""

import asyncio
import hashlib
import itertools
import json
import math
import signal
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from msgspec.json import encode

from tests.bench.calls import echo
from tests.bench.clients import HEADERS, INFO, LEGACY, HttpClient, expect, http_session, loopback
from tests.bench.contenders import TOOLWAY, Contender, toolway_serving, write_config
from tests.bench.neighbours.bystander import ROOT, watching
from tests.bench.processes import peak_bytes, settle

LEAST_SECONDS, MOST_SECONDS = 3, 400
UPSTREAM = Contender(
    "mock",
    lambda _, port, home: [
        "env",
        f"PYTHONPATH={ROOT}",
        sys.executable,
        "-m",
        f"{__package__}.upstream",
        port,
    ],
)


def key_of(name):
    return hashlib.sha256(name.encode()).hexdigest()


def keys(names, **settings):
    return {name: {"key": key_of(name), **settings} for name in names}


@dataclass
class Answer:
    """Only the start of a large answer is kept."""

    start: bytes
    size: int

    @property
    def envelope(self):
        return json.loads(json.loads(self.start[self.start.index(b"{") :])["result"]["content"][0]["text"])


async def skim(content):
    """Read a body, or one event of a stream, without parsing it."""
    start, size = b"", 0
    while chunk := await content.readany():
        if size or not chunk.startswith(b":"):
            start, size = start + chunk[: 2**17 - len(start)], size + len(chunk)
            if chunk.endswith(b"\n\n"):
                break
    return Answer(start, size)


class HeavyClient:
    """A legacy client, which every contender serves."""

    def __init__(self, stage, name):
        self.stage, self.url, self.ids = stage, stage.url, itertools.count(1)
        self.headers = {**HEADERS, "Authorization": f"Bearer {key_of(name)}", "MCP-Protocol-Version": LEGACY}
        self.stream = None  # In the old transport, where all answers arrive.

    async def connect(self):
        if self.stage.contender.old_sse:
            self.stream = await self.stage.exits.enter_async_context(self.stage.http.get(self.url))
            endpoint = (await skim(self.stream.content)).start.split(b"data: ")[1].strip()
            self.url = self.stage.gateway.origin + endpoint.decode()
        await self.request("initialize", {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": INFO})
        (await self.post({"jsonrpc": "2.0", "method": "notifications/initialized"})).release()
        return self

    def post(self, message):
        async def slices():
            for start in range(0, len(body), 2**18):
                yield body[start : start + 2**18]

        body = memoryview(encode(message))
        headers = {**self.headers, "Content-Length": str(len(body))}
        return self.stage.http.post(loopback(self.url), data=slices(), headers=headers)

    def send(self, method, params):
        return self.post({"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params})

    async def request(self, method, params):
        async with self.send(method, params) as response:
            if "Mcp-Session-Id" in response.headers:
                self.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
            return await skim((self.stream if self.stream and response.ok else response).content)

    def call(self, name, **arguments):
        return self.request("tools/call", {"name": name, "arguments": arguments})

    async def execute(self, *calls):
        items = [dict(zip(("name", "arguments", "select"), each, strict=False)) for each in calls]
        return (await self.call("execute_tools", calls=items)).envelope

    async def open_stream(self):
        """Open a stream on a bare socket, which costs the driver little. Return whether it was accepted."""
        reader, writer = await self.stage.open_socket()
        headers = {**self.headers, "Host": urlsplit(self.url).netloc}
        writer.write("\r\n".join(["GET /mcp HTTP/1.1", *map(": ".join, headers.items()), "\r\n"]).encode())
        if not (accepted := b" 200 " in await reader.read(100)):
            writer.close()
        return accepted


@dataclass
class Stage:
    """One contender in front of the mock. A row calls `start`, prepares, and then calls `measure`."""

    contender: Contender
    scale: float
    exits: AsyncExitStack
    figures: dict = field(default_factory=dict)

    def scaled(self, size):
        return math.ceil(size * self.scale)

    async def start(self, upstreams=None, more_keys=None, prefix=(), **sections):
        """`upstreams` is a function of the mock's origin. The peers get no settings and no keys."""
        self.http = await self.exits.enter_async_context(http_session())
        self.upstream = await self.exits.enter_async_context(UPSTREAM.start(None))
        self.mock = await self.upstream.connect(echo())
        url = f"{self.upstream.origin}/mcp"
        self.config = {
            "upstreams": {"up": {"url": url, "expose": ["*"]}, "hidden": {"url": url}},
            "auth": {"keys": keys(["light", "heavy", "revoked"]) | (more_keys or {})},
            **sections,
        }
        self.config["upstreams"] |= upstreams(self.upstream.origin) if upstreams else {}
        command = self.contender.command if self.contender.package else toolway_serving
        starting = replace(self.contender, command=lambda *given: [*prefix, *command(*given)])
        target = [url] if self.contender.package else self.config
        self.gateway = await self.exits.enter_async_context(starting.start(target))
        self.url, self.pid = self.gateway.origin + "/mcp", self.gateway.process.pid
        await replace(self.gateway, contender=replace(starting, key=key_of("light"))).connect(
            echo(self.contender.prefix)
        )
        return await self.client("heavy")

    def client(self, name):
        return HeavyClient(self, name).connect()

    async def rows(self, megabytes, form):
        """The arguments of a large result, once the mock has built it."""
        arguments = {"kb": self.scaled(megabytes * 1024), "form": form}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        message["params"] = {"name": "large", "arguments": arguments}
        async with self.http.post(self.mock.url, json=message) as response:
            await skim(response.content)
        return arguments

    async def open_socket(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.url).port)
        self.exits.callback(writer.close)
        return reader, writer

    async def measure(self, load, *, repeat=True, revoke=True):
        """Run `load` beside the second client, again and again if it is short, and revoke a key meanwhile."""
        await settle(self.pid)
        is_toolway, times = not self.contender.package, []
        async with watching(
            url=self.url,
            key=key_of("light"),
            prefix=self.contender.prefix,
            old_sse=self.contender.old_sse,
            selects=is_toolway,
            pid=self.pid,
        ) as seen:
            revoking = asyncio.ensure_future(self._revoke() if is_toolway and revoke else asyncio.sleep(0))
            try:
                while not times or (repeat and sum(times) < LEAST_SECONDS):
                    began = time.perf_counter()
                    async with asyncio.timeout(MOST_SECONDS):
                        note = await load()
                    times.append(time.perf_counter() - began)
                await asyncio.sleep(max(LEAST_SECONDS - sum(times), 0))
            finally:
                revoked = await revoking
        waits = seen["waits"]
        for failure in list(dict.fromkeys(seen["failures"]))[:2]:
            print(f"The second client of {self.contender.name}: {failure}", file=sys.stderr)
        self.figures = {
            "p99 ms": waits[int(0.99 * (len(waits) - 1))] * 1e3,
            "Worst ms": waits[-1] * 1e3,
            "Failed": len(seen["failures"]),
            "Revoked in ms": revoked * 1e3 if revoked else math.nan,
            "Peak MB": max(seen["peak"], peak_bytes(self.pid)) / 2**20,
            "Load s": sorted(times)[len(times) // 2],
            "Note": note or "",
        }

    async def _revoke(self):
        """The seconds from the signal until the key is refused."""
        del self.config["auth"]["keys"]["revoked"]
        await asyncio.sleep(0.3)
        write_config(self.config, self.gateway.home)
        self.gateway.process.send_signal(signal.SIGHUP)
        began, headers = time.perf_counter(), HttpClient("modern", None, self.url, key_of("revoked")).headers
        while True:
            async with self.http.post(self.url, data=b"{}", headers=headers) as response:
                if response.status == 401:
                    return time.perf_counter() - began
            expect(time.perf_counter() - began < 60, "the key was never revoked")
            await asyncio.sleep(0.02)


@asynccontextmanager
async def stage_for(contender=TOOLWAY, scale=1.0):
    async with AsyncExitStack() as exits:
        yield Stage(contender, scale, exits)
