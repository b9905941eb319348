"""The least MCP clients that can call a tool: Streamable HTTP in both eras, old HTTP+SSE, and stdio."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from urllib.parse import urljoin, urlsplit

import aiohttp
import msgspec
from msgspec.json import encode

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
INFO = {"name": "load", "version": "1.0.0"}
ELICITING = "eliciting"  # In place of an era: a modern client that declares elicitation, as real ones do.
MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientInfo": INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


class BenchError(Exception):
    """A program did not start, or answered with something other than what was asked for."""


def expect(condition, problem):
    if not condition:
        raise BenchError(problem)


class Result(msgspec.Struct, rename="camel"):
    """Only what the driver checks is decoded, which keeps the driver cheap."""

    is_error: bool = False
    protocol_version: str = ""


class Message(msgspec.Struct):
    id: int | str | None = None
    result: Result | None = None


decode = msgspec.json.Decoder(Message).decode


def loopback(url):
    if urlsplit(url).hostname not in ("127.0.0.1", "::1", "localhost"):
        raise BenchError(f"refusing to load anything but loopback: {url}")
    return url


def data_of(line):
    """An SSE line's data, if any. The servers measured here put a whole message on one line."""
    return line[5:].strip() if line.startswith(b"data:") else b""


def http_session():
    return aiohttp.ClientSession(
        # An idle connection is dropped before uvicorn would drop it (5 s), so that the two never race.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=["Accept-Encoding"],  # Compression would skew the CPU figures.
        read_bufsize=2**20,
    )


class Client:
    """Requests in either era. A transport supplies `send`, and `exchange`, which gives the reply's bytes."""

    def __init__(self, era):
        self.modern, self.meta = era != "legacy", dict(MODERN_META)
        if era == ELICITING:
            self.meta["io.modelcontextprotocol/clientCapabilities"] = {"elicitation": {"form": {}, "url": {}}}
        self.ids = itertools.count(1)
        self.notifications = 0
        self.headers = {**HEADERS, "MCP-Protocol-Version": MODERN} if self.modern else dict(HEADERS)

    async def handshake(self):
        if not self.modern:
            hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": INFO}
            reply = await self.request("initialize", hello)
            self.headers["MCP-Protocol-Version"] = decode(reply).result.protocol_version
            await self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return self

    async def request(self, method, params, *, fails=False):
        """The bytes of a result that has this request's id, and is a tool error exactly if `fails`."""
        if self.modern:
            params = {**params, "_meta": self.meta | params.get("_meta", {})}
        number = next(self.ids)
        raw = await self.exchange({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        reply = decode(raw)
        if reply.id != number or reply.result is None or reply.result.is_error != fails:
            raise BenchError(f"unexpected reply to {method}: {raw[:500]!r}")
        return raw

    async def call(self, tool, arguments, *, fails=False, **params):
        return await self.request("tools/call", {"name": tool, "arguments": arguments, **params}, fails=fails)


class HttpClient(Client):
    def __init__(self, era, http, url, key=None):
        super().__init__(era)
        self.http, self.url = http, loopback(url)
        if key:
            self.headers["Authorization"] = f"Bearer {key}"

    async def send(self, message):
        headers = self.headers
        if self.modern:
            headers = {**headers, "Mcp-Method": message["method"]}
            if "name" in message["params"]:
                headers["Mcp-Name"] = message["params"]["name"]
        async with self.http.post(
            self.url, data=encode(message), headers=headers, allow_redirects=False
        ) as reply:
            body = await reply.read()
        if reply.status >= 300:
            raise BenchError(f"HTTP {reply.status}: {body[:300]!r}")
        if message["method"] == "initialize" and "Mcp-Session-Id" in reply.headers:
            self.headers["Mcp-Session-Id"] = reply.headers["Mcp-Session-Id"]
        if reply.content_type == "text/event-stream":
            *earlier, body = [data for line in body.splitlines() if (data := data_of(line))] or [b""]
            self.notifications += len(earlier)
        return body

    exchange = send


class StreamClient(Client):
    """A client whose replies all arrive on one stream."""

    def __init__(self, era, send):
        super().__init__(era)
        self.send = send
        self.waiting = {}

    async def exchange(self, message):
        self.waiting[message["id"]] = reply = asyncio.get_running_loop().create_future()
        await self.send(message)
        return await reply

    @asynccontextmanager
    async def reading(self, messages):
        async def deliver():
            try:
                async for raw in messages:
                    if (reply := self.waiting.pop(decode(raw).id, None)) is None:
                        self.notifications += 1
                    elif not reply.done():
                        reply.set_result(raw)
            finally:
                for reply in self.waiting.values():
                    if not reply.done():
                        reply.set_exception(BenchError("the stream ended before the reply"))

        reader = asyncio.create_task(deliver())
        try:
            yield await self.handshake()
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)


@asynccontextmanager
async def over_http(url, era, key=None):
    async with http_session() as http:
        yield await HttpClient(era, http, url, key).handshake()


@asynccontextmanager
async def over_sse(url):
    async with http_session() as http, http.get(loopback(url), allow_redirects=False) as stream:
        if stream.status != 200:
            raise BenchError(f"HTTP {stream.status} from {url}")
        events = (data async for line in stream.content if (data := data_of(line)))
        poster = HttpClient("legacy", http, urljoin(url, (await anext(events)).decode()))
        async with StreamClient("legacy", poster.send).reading(events) as client:
            yield client


@asynccontextmanager
async def over_stdio(command, era, **options):
    """A client of a new process, whose id is its `pid`. The options are those of `subprocess.Popen`."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=2**26, **options)

    async def send(message):
        child.stdin.write(encode(message) + b"\n")

    try:
        async with StreamClient(era, send).reading(child.stdout) as client:
            client.pid = child.pid
            yield client
    finally:
        child.stdin.close()
        await child.wait()
