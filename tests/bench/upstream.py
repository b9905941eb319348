"""A very cheap mock MCP upstream: Streamable HTTP on loopback or stdio, in both eras, lenient on purpose.

    python upstream.py --stdio
    python upstream.py --port 9100 [--servers 100 --tools 10000]

Over HTTP, server N is at `/mcp/N`. `POST /change/NAME` adds the tool NAME to every server and announces it.
"""

import argparse
import asyncio
import itertools
import sys
from functools import cache

import uvloop
from msgspec import Raw
from msgspec.json import decode, encode

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
META = "io.modelcontextprotocol/"
INFO = {"name": "mock-upstream", "version": "1.0.0"}
CAPABILITIES = {"tools": {"listChanged": True}}
CACHE = {"ttlMs": 60_000, "cacheScope": "public"}

SERVICES = (
    "billing crm github slack calendar drive jira mail maps payroll warehouse support wiki "
    "metrics deploy dns storage search video survey ads ledger chat identity shipping"
)
VERBS = (
    "create list get update delete archive export import assign approve reject merge copy "
    "move share watch validate summarize schedule restore"
)
NOUNS = (
    "invoice customer issue message event file ticket order report project user team comment "
    "label record payment contract alert document task"
)


def tool(name, description, /, **parameters):
    """Each parameter is a type's name, or a whole schema."""
    fields = {
        key: {"type": kind, "description": f"The {key} to use."} if isinstance(kind, str) else kind
        for key, kind in parameters.items()
    }
    return {"name": name, "description": description, "inputSchema": {"type": "object", "properties": fields}}


ROW = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 0}, "name": {"type": "string", "pattern": "^item-"}},
    "additionalProperties": False,
}
WORKING_TOOLS = [
    tool("echo", "Return the given text unchanged.", text="string"),
    tool("report", "Return kb KiB of structured rows.", kb="integer", tag="string"),
    tool("count", "Count the rows, with progress after each.", rows={"type": "array", "items": ROW}),
]


def topics():
    """10,000 triples of verb, noun and service: one for each filler tool."""
    return itertools.product(VERBS.split(), NOUNS.split(), SERVICES.split())


def filler(verb, noun, service):
    description = (
        f"{verb.title()} a {noun} in the {service} service. Takes the {noun} identifier and "
        f"an optional filter, and returns the {noun} with its owner, status and timestamps."
    )
    parameters = {f"{noun}_id": "string", "filter": "string", "limit": "integer"}
    return tool(f"{service}_{verb}_{noun}", description, **parameters)


def catalogs(servers, tools):
    """Each server's tools: the working ones, and its share of the fillers that make `tools` in all."""
    fillers = [filler(*topic) for topic in itertools.islice(topics(), tools - servers * len(WORKING_TOOLS))]
    return [WORKING_TOOLS + fillers[number::servers] for number in range(servers)]


@cache
def report_rows(kb):
    """About `kb` KiB of rows: as JSON, and as JSON escaped for use inside a JSON string."""
    rows, size = [], 0
    while size < kb * 1024:
        n = len(rows)
        row = {"id": n, "name": f"item-{n:05}", "price": n + 0.25, "ok": True, "tags": ["a", "b"]}
        rows.append(encode({**row, "note": "the quick brown fox jumps over the lazy dog"}))
        size += len(rows[-1]) + 1
    raw = b"[" + b",".join(rows) + b"]"
    return raw, encode(raw.decode())[1:-1]


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def report(kb, tag):
    """A structured result and its mirror, spliced from cached bytes so that the mock stays cheap."""
    raw, escaped = report_rows(kb)
    head = b'{"tag":' + encode(tag) + b',"rows":'
    mirror = encode(head.decode())[:-1] + escaped + b'}"'
    return {**text(Raw(mirror)), "structuredContent": Raw(head + raw + b"}")}


def notification(method, **params):
    return {"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params}


def meta_of(message):
    return (message.get("params") or {}).get("_meta") or {}


class RpcError(Exception):
    """A JSON-RPC error: its code and message."""


class Upstream:
    """One server's protocol, on any transport. `emit` sends a message that belongs to the request."""

    def __init__(self, tools):
        self.tools = tools
        self.listing = Raw(encode(tools))
        self.changed = asyncio.Event()

    def add(self, name):
        self.tools = [*self.tools, tool(name, "Added later.")]
        self.listing = Raw(encode(self.tools))
        self.changed.set()
        self.changed = asyncio.Event()

    async def announce_changes(self, emit, **params):
        while True:
            await self.changed.wait()
            await emit(notification("tools/list_changed", **params))

    async def answer(self, message, emit):
        reply = {"jsonrpc": "2.0", "id": message["id"]}
        modern = META + "protocolVersion" in meta_of(message)
        try:
            result = await self.dispatch(message, modern, emit)
        except RpcError as error:
            return {**reply, "error": dict(zip(("code", "message"), error.args, strict=True))}
        if modern:
            result |= {"resultType": "complete", "_meta": {META + "serverInfo": INFO}}
        return {**reply, "result": result}

    async def dispatch(self, message, modern, emit):
        params = message.get("params") or {}
        match message["method"], modern:
            case "tools/call", _:
                token = meta_of(message).get("progressToken")
                return await self.call(params["name"], params.get("arguments") or {}, token, emit)
            case "tools/list", _:
                return {"tools": self.listing, **(CACHE if modern else {})}
            case "server/discover", True:
                return {"supportedVersions": [MODERN], "capabilities": CAPABILITIES, **CACHE}
            case "subscriptions/listen", True:
                meta, kinds = {META + "subscriptionId": message["id"]}, {"toolsListChanged": True}
                await emit(notification("subscriptions/acknowledged", notifications=kinds, _meta=meta))
                await self.announce_changes(emit, _meta=meta)
            case "initialize", False:
                agreed = params["protocolVersion"] if params["protocolVersion"] in LEGACY else LEGACY[0]
                return {"protocolVersion": agreed, "capabilities": CAPABILITIES, "serverInfo": INFO}
            case "ping", False:
                return {}
        raise RpcError(-32601, "Method not found")

    async def call(self, name, arguments, token, emit):
        if name == "echo":
            return text(arguments.get("text", ""))
        if name == "report":
            return report(arguments.get("kb", 30), arguments.get("tag", ""))
        if name == "count":
            total = len(arguments["rows"])
            for done in range(1, total + 1) if token is not None else ():
                await emit(notification("progress", progressToken=token, progress=done, total=total))
            return text(str(total))
        if any(name == item["name"] for item in self.tools):
            return text(f"{name} ok")
        raise RpcError(-32602, f"Unknown tool: {name}")


def needs_stream(message):
    asks_progress = "progressToken" in meta_of(message) and message["params"].get("name") == "count"
    return asks_progress or message["method"] == "subscriptions/listen"


async def serve_http(upstreams, port):
    from aiohttp import web  # Imported here so that the stdio mock starts quickly.

    paths = {f"/mcp/{number}": upstream for number, upstream in enumerate(upstreams)}

    async def stream(request, produce):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def emit(event):
            await response.write(b"event: message\ndata: " + encode(event) + b"\n\n")

        await emit(await produce(emit))
        return response

    async def handle(request):
        if request.path.startswith("/change/"):
            for upstream in upstreams:
                upstream.add(request.url.name)
            return web.Response()
        if (upstream := paths.get(request.path)) is None:
            return web.Response(status=404)
        if request.method != "POST":
            listening = request.method == "GET"
            return await stream(request, upstream.announce_changes) if listening else web.Response()
        message = decode(await request.read())
        if "id" not in message or "method" not in message:
            return web.Response(status=202)
        if needs_stream(message):
            return await stream(request, lambda emit: upstream.answer(message, emit))
        response = web.Response(
            body=encode(await upstream.answer(message, None)), content_type="application/json"
        )
        if message["method"] == "initialize":
            response.headers["Mcp-Session-Id"] = "one-for-all"
        return response

    runner = web.ServerRunner(web.Server(handle, access_log=None, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


async def serve_stdio(upstream):
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=2**26)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    output, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    running = {}

    async def emit(message):
        output.write(encode(message) + b"\n")

    async def reply(message):
        try:
            await emit(await upstream.answer(message, emit))
        finally:
            running.pop(message["id"], None)

    async for line in reader:
        message = decode(line)
        if "id" in message and "method" in message:
            running[message["id"]] = asyncio.create_task(reply(message))
        elif message.get("method") == "notifications/cancelled" and message["params"]["requestId"] in running:
            running.pop(message["params"]["requestId"]).cancel()


def main():
    parser = argparse.ArgumentParser(description="A cheap mock MCP upstream.")
    transport = parser.add_mutually_exclusive_group(required=True)
    transport.add_argument("--stdio", action="store_true")
    transport.add_argument("--port", type=int, help="on 127.0.0.1")
    parser.add_argument("--servers", type=int, default=1)
    parser.add_argument("--tools", type=int, default=len(WORKING_TOOLS), help="in all servers together")
    args = parser.parse_args()
    upstreams = [Upstream(tools) for tools in catalogs(args.servers, args.tools)]
    uvloop.run(serve_stdio(upstreams[0]) if args.stdio else serve_http(upstreams, args.port))


if __name__ == "__main__":
    main()
