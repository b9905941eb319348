"""The rows about size: calls, search, refreshes and memory with many tools, and memory for idle streams."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from msgspec.json import encode

from tests.bench.calls import LATENCY, echo
from tests.bench.clients import BenchError, HttpClient, http_session
from tests.bench.contenders import FASTMCP_PROXY, TOOLWAY, TOOLWAYS, fastmcp, mock, serving
from tests.bench.load import PATIENCE, Search
from tests.bench.packages import KEPT_STATE
from tests.bench.processes import rss_bytes, settle
from tests.bench.rounds import Case
from tests.bench.upstream import WORKING_TOOLS, catalogs

TOOLS_EACH = 100
LARGE = 10_000
IDLE_STREAMS = 500


def prefixes(tools):
    return ["up", *(f"up{number}" for number in range(1, tools // TOOLS_EACH))]


def searches(tools):
    return Search(among=tools - len(prefixes(tools)) * len(WORKING_TOOLS))


@asynccontextmanager
async def mock_with(tools):
    """A mock with this many tools, a hundred to a server, and the config that lists its servers."""
    names = prefixes(tools)
    async with mock(len(names), tools).start(None) as upstream:
        await upstream.connect(echo(), path="/mcp/0")
        upstreams = {name: {"url": f"{upstream.origin}/mcp/{number}"} for number, name in enumerate(names)}
        upstreams["up"]["expose"] = ["echo"]
        yield upstream, {"upstreams": upstreams, "server": KEPT_STATE}


@asynccontextmanager
async def toolway_with(tools, contender=TOOLWAY):
    """The mock, Toolway before it and a client, once all the tools are searchable."""
    async with mock_with(tools) as (upstream, config), serving(config, contender) as gateway:
        client = await gateway.connect(echo("up__"))
        await until_found(client, [f"{name}__report" for name in prefixes(tools)])
        await settle(gateway.process.pid)
        yield upstream, gateway, client


async def until_found(client, tools):
    async with asyncio.timeout(PATIENCE):
        for tool in tools:
            while tool.encode() not in await client.call("search_tools", {"query": tool, "limit": 1}):
                await asyncio.sleep(0.01)


@asynccontextmanager
async def fastmcp_with(tools):
    def command(target, port, home):
        servers = zip(prefixes(tools), catalogs(len(prefixes(tools)), tools), strict=True)
        listing = [{**tool, "name": f"{name}__{tool['name']}"} for name, own in servers for tool in own]
        (home / "tools.json").write_bytes(encode(listing))
        return fastmcp("search")(["tools.json"], port, home)

    async with replace(FASTMCP_PROXY, command=command).start(None) as server:
        yield await server.connect(partial(searches(tools), prefix=""))


async def longest_stall(upstream, gateway, client, new_tool):
    """The slowest answer of /healthz from when all upstreams announce a tool until Toolway is idle again."""

    async def refresh():
        (await http.post(f"{upstream.origin}/change/{new_tool}")).release()
        await until_found(client, [f"{name}__{new_tool}" for name in prefixes(LARGE)])
        await settle(gateway.process.pid, below=0.5)  # The probes keep it a little busy.

    longest = 0.0
    async with http_session() as http:
        refreshing = asyncio.create_task(refresh())
        while not refreshing.done():
            began = time.perf_counter()
            async with (
                asyncio.timeout(PATIENCE),
                http.get(f"{gateway.origin}/healthz", raise_for_status=True),
            ):
                longest = max(longest, time.perf_counter() - began)
            await asyncio.sleep(0.002)
        await refreshing
    return longest


async def measure_large(run):
    async with AsyncExitStack() as stack:
        cases, large = [], {}
        for contender in TOOLWAYS:
            who = contender.name
            large[who] = _, gateway, client = await stack.enter_async_context(toolway_with(LARGE, contender))
            if "memory" in run.rows:
                run.record("10,000 tools: RSS MB", who, rss_bytes(gateway.process.pid) / 2**20)
            if "search" in run.rows:
                cases.append(
                    Case("10,000 tools, search", who, partial(searches(LARGE), client, ""), **LATENCY)
                )
            if "scale" in run.rows:
                cases.append(
                    Case("10,000 tools, echo", who, partial(echo("up__"), client), gateway.process.pid)
                )
                _, gateway, client = await stack.enter_async_context(toolway_with(3, contender))
                cases.append(Case("3 tools, echo", who, partial(echo("up__"), client), gateway.process.pid))
        if "search" in run.rows and FASTMCP_PROXY in run.contenders:
            search = partial(searches(LARGE), await stack.enter_async_context(fastmcp_with(LARGE)), "")
            cases.append(Case("10,000 tools, search", FASTMCP_PROXY.name, search, **LATENCY))
        await run.interleave(cases)
        for number in range(run.long_rounds if "scale" in run.rows else 0):
            for who, parts in large.items():
                stall = await longest_stall(*parts, f"added_in_round_{number}")
                run.record("10,000 tools, refresh: longest stall ms", who, stall * 1e3)


async def bytes_per_idle_stream(gateway):
    url = gateway.origin + "/mcp"

    async def open_streams(count):
        for _ in range(count):
            client = await HttpClient("legacy", http, url, gateway.contender.key).handshake()
            stream = await stack.enter_async_context(http.get(client.url, headers=client.headers))
            if stream.content_type != "text/event-stream":
                raise BenchError(f"GET opened no stream: HTTP {stream.status}")
        await settle(gateway.process.pid)
        return rss_bytes(gateway.process.pid)

    async with asyncio.timeout(PATIENCE), http_session() as http, AsyncExitStack() as stack:
        # The first streams fit in memory that the process had freed, so only the later ones are counted.
        before = await open_streams(IDLE_STREAMS // 2)
        return (await open_streams(IDLE_STREAMS) - before) / IDLE_STREAMS


async def measure_memory(run):
    for contender in TOOLWAYS:
        async with toolway_with(500, contender) as (_, gateway, _):
            run.record("500 tools: RSS MB", contender.name, rss_bytes(gateway.process.pid) / 2**20)
            run.record("idle stream: RSS KB", contender.name, await bytes_per_idle_stream(gateway) / 1024)
