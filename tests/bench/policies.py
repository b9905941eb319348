"""What many policies and many callers cost: stalls when a list changes, memory, and processes.

    python -m tests.bench.policies

The catalog has 10,000 tools. A stall is the slowest answer of /healthz, so run it on a quiet machine.
"""

import asyncio
import resource
import signal
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
import yaml

from tests.bench.calls import echo
from tests.bench.catalogs import LARGE, mock_with, prefixes, until_found
from tests.bench.clients import HttpClient, expect, http_session
from tests.bench.contenders import STDIO_MOCK, mock, serving, upstream_settings
from tests.bench.packages import use_sentence_model
from tests.bench.processes import MOCK, cpu_seconds, rss_bytes, settle
from tests.bench.tables import print_table

POLICIES, OWN_CALLERS, FOLDER_CALLERS = 1000, 50, 25
QUERY = {"query": "list the invoices"}


def key(number):
    return f"key-of-caller-number-{number:06}"


def with_keys(config, count, grant=lambda number: {}):
    keys = {f"k{number}": {"key": key(number), **grant(number)} for number in range(count)}
    return config | {"auth": {"keys": keys}}


def own_policy(number):
    return {"deny": [f"*/secret_{number}_*"]}


async def caller(http, gateway, number):
    return await HttpClient("legacy", http, gateway.origin + "/mcp", key(number)).handshake()


async def until_listening(gateway):
    async with asyncio.timeout(60):
        while '"listening"' not in (gateway.home / "log").read_text():
            await asyncio.sleep(0.1)


async def first_caller(http, gateway):
    """Waits until all the tools are searchable, and the gateway has gone quiet."""
    await until_listening(gateway)
    client = await caller(http, gateway, 0)
    await until_found(client, [f"{name}__report" for name in prefixes(LARGE)])
    await settle(gateway.process.pid)
    return client


async def stall_and_cpu(http, gateway, event):
    """The slowest /healthz in ms, from `event` until the gateway is idle, and its CPU seconds."""

    async def run():
        await event
        await asyncio.sleep(1)  # The index is built half a second after a change.
        await settle(gateway.process.pid, below=0.1)

    longest, cpu, running = 0.0, cpu_seconds(gateway.process.pid), asyncio.create_task(run())
    while not running.done():
        began = time.perf_counter()
        async with http.get(f"{gateway.origin}/healthz", raise_for_status=True):
            longest = max(longest, time.perf_counter() - began)
        await asyncio.sleep(0.005)
    await running
    return longest * 1e3, cpu_seconds(gateway.process.pid) - cpu


async def many_policies():
    """Every key has a `deny` of its own, holds a stream open, and has searched."""
    async with AsyncExitStack() as stack:
        upstream, config = await stack.enter_async_context(mock_with(LARGE))
        single = await stack.enter_async_context(mock(1, 8).start(None))
        await single.connect(echo(), path="/mcp/0")
        config["upstreams"]["single"] = {"url": f"{single.origin}/mcp/0"}
        config = with_keys(config, POLICIES, own_policy)
        gateway = await stack.enter_async_context(serving(config))
        http = await stack.enter_async_context(http_session())
        client = await first_caller(http, gateway)
        for number in range(POLICIES):
            other = await caller(http, gateway, number)
            await stack.enter_async_context(http.get(other.url, headers=other.headers, raise_for_status=True))
            await other.call("search_tools", QUERY)

        async def change(server, tool):
            (await http.post(f"{server.origin}/change/{tool.partition('__')[2]}")).release()
            await until_found(client, [tool])

        async def reload(edit):
            before = (gateway.home / "log").read_text().count("config.reloaded")
            edit()
            while (gateway.home / "log").read_text().count("config.reloaded") == before:
                await asyncio.sleep(0.1)

        with_one_more = yaml.safe_dump(with_keys(config, POLICIES + 1, own_policy), sort_keys=False)
        events = {
            "One upstream's list changes": lambda: change(single, "single__first"),
            "All 100 lists change": lambda: change(upstream, "up99__second"),
            "A reload changes nothing": lambda: reload(lambda: gateway.process.send_signal(signal.SIGHUP)),
            "A reload adds a key": lambda: reload(
                lambda: (gateway.home / "config.yaml").write_text(with_one_more)
            ),
        }
        return [[name, *await stall_and_cpu(http, gateway, event())] for name, event in events.items()]


async def memory_per_caller():
    """The KB that a caller adds who has 8 tools of their own beside the shared ones, and has searched."""
    async with AsyncExitStack() as stack:
        _, config = await stack.enter_async_context(mock_with(LARGE))
        own = await stack.enter_async_context(mock(1, 8).start(None))
        await own.connect(echo(), path="/mcp/0")
        config["upstreams"]["own"] = {"url": own.origin + "/mcp/0?user=${caller.name}", "max_instances": 1000}
        gateway = await stack.enter_async_context(serving(with_keys(config, 4 * OWN_CALLERS)))
        http = await stack.enter_async_context(http_session())
        await first_caller(http, gateway)

        async def after(numbers):
            for number in numbers:
                await until_found(await caller(http, gateway, number), ["own__report"])
            return rss_bytes(gateway.process.pid)

        # The first callers fit in memory that the process had freed, so only the later ones are counted.
        before = await after(range(OWN_CALLERS))
        return (await after(range(OWN_CALLERS, 4 * OWN_CALLERS)) - before) / (3 * OWN_CALLERS) / 1024


async def processes_for_listing():
    """The processes that callers start by listing and searching an upstream with `${caller.dir}`."""
    files = upstream_settings(STDIO_MOCK) | {"env": {"FOLDER": "${caller.dir}"}}
    async with (
        serving(with_keys({"upstreams": {"files": files}}, FOLDER_CALLERS)) as gateway,
        http_session() as http,
    ):
        await until_listening(gateway)
        for number in range(FOLDER_CALLERS):
            client = await caller(http, gateway, number)
            await client.request("tools/list", {})
            expect(
                b"files__echo" in await client.call("search_tools", {"query": "echo"}), "echo was not found"
            )
        children = Path(f"/proc/{gateway.process.pid}/task").glob("*/children")
        commands = [
            Path(f"/proc/{pid}/cmdline").read_bytes() for each in children for pid in each.read_text().split()
        ]
        return sum(bytes(MOCK) in command for command in commands)


async def main():
    print_table([f"{POLICIES:,} policies", "Longest stall, ms", "CPU s"], await many_policies())
    rows = [
        ["KB for a caller with 8 tools of their own", await memory_per_caller()],
        [
            f"Processes after {FOLDER_CALLERS} callers with folders have searched",
            await processes_for_listing(),
        ],
    ]
    print_table(["Callers", ""], rows)


if __name__ == "__main__":
    use_sentence_model()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(main())
