"""The heavy caller's inputs, one for each row. Each checks that the heavy caller's own answers are right."""

import asyncio
import signal
import time
from contextlib import suppress

import aiohttp
from msgspec import Raw

from tests.bench.calls import echo
from tests.bench.catalogs import mock_with, prefixes, until_found
from tests.bench.clients import HttpClient, expect
from tests.bench.contenders import STDIO_MOCK, mock, upstream_settings
from tests.bench.neighbours.stage import key_of, keys
from tests.bench.processes import rss_bytes, scratch_folder, settle
from tests.support.programs import Valkey

READ = "gateway__read_result"
ONE_ROW = "rows[?id == `7`].name | [0]"
LOADS, FOR_PEERS = {}, set()


def load(*, peers=False):
    def register(function):
        LOADS[function.__name__] = function
        FOR_PEERS.update([function.__name__] if peers else [])
        return function

    return register


def named(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def expect_one_row(envelope, calls=1):
    found = [each.get("structuredContent") for each in envelope.get("results", ())]
    expect(found == ["item-00007"] * calls, f"a select gave {str(envelope)[:400]}")


async def saved(client, arguments, tool="hidden__large"):
    envelope = await client.execute((tool, arguments))
    expect("resultId" in envelope, f"nothing was saved: {str(envelope)[:400]}")
    return envelope["resultId"]


async def call_directly(stage, heavy, tool, arguments):
    answer = await heavy.call(tool, **arguments)
    if answer.size < arguments["kb"] * 1024:
        expect(stage.contender.package, f"a short answer: {answer.start[:400]}")
        return "the heavy call failed"
    return None


@load(peers=True)
async def idle(stage):
    """No neighbour"""
    await stage.start()
    await stage.measure(lambda: asyncio.sleep(3))


async def start_with_catalog(stage, more_keys, upstreams=None):
    tools = max(stage.scaled(10_000), 100)
    upstream, config = await stage.exits.enter_async_context(mock_with(tools))
    shared = {f"many-{name}": {"url": each["url"]} for name, each in config["upstreams"].items()}
    await stage.start(lambda _: shared | (upstreams or {}), more_keys)
    searcher = HttpClient("modern", stage.http, stage.url, key_of("light"))

    def until_all_have(tool):
        return until_found(searcher, [f"many-{name}__{tool}" for name in prefixes(tools)])

    await until_all_have("report")
    return upstream, until_all_have


@load()
async def policies(stage):
    """1,000 listening keys with a policy each, 10,000 tools: all lists change, then an empty reload"""
    names = named("user", stage.scaled(1000))
    policies = {name: {"key": key_of(name), "deny": [f"*/{name}_*"]} for name in names}
    upstream, until_all_have = await start_with_catalog(stage, policies)
    for name in names:
        expect(await (await stage.client(name)).open_stream(), "a stream was refused")

    async def change():
        (await stage.http.post(f"{upstream.origin}/change/added")).release()
        await until_all_have("added")
        await settle(stage.pid, below=0.4)
        stage.gateway.process.send_signal(signal.SIGHUP)
        await settle(stage.pid, below=0.4)

    await stage.measure(change, repeat=False)


@load()
async def own_tools(stage):
    """60 callers search 10,000 shared tools and 8 of their own"""
    own = await stage.exits.enter_async_context(mock(1, 8).start(None))
    await own.connect(echo(), path="/mcp/0")
    upstream = {"url": f"{own.origin}/mcp/0", "headers": {"X-User": "${caller.name}"}}
    names = named("user", stage.scaled(60))
    await start_with_catalog(stage, keys(names), {"own": upstream})

    async def search():
        before = rss_bytes(stage.pid)
        for name in names:
            await until_found(HttpClient("modern", stage.http, stage.url, key_of(name)), ["own__report"])
        return f"{(rss_bytes(stage.pid) - before) / len(names) / 2**20:.2f} MB a caller"

    await stage.measure(search, repeat=False)


@load()
async def own_folders(stage):
    """25 callers list the tools of a `${caller.dir}` upstream"""
    upstream = {**upstream_settings(STDIO_MOCK), "env": {"DATA": "${caller.dir}"}, "expose": ["echo"]}
    names = named("user", stage.scaled(25))
    await stage.start(lambda _: {"own": {**upstream, "sandbox": False}}, keys(names))

    async def list_tools():
        for name in names:
            answer = await (await stage.client(name)).request("tools/list", {})
            expect(b"own__echo" in answer.start, "a caller's tool was not listed")
        listed = (stage.gateway.home / "log").read_text().count('"upstream.ready"')
        return f"{listed - 2} of its servers started"

    await stage.measure(list_tools, repeat=False)


@load()
async def selects(stage):
    """A key limited to one call at a time sends 12 selects on 10 MB"""
    heavy = await stage.start(more_keys=keys(["heavy"], limits={"concurrent_calls": 1}))
    call = ("hidden__large", await stage.rows(10, "remark"), ONE_ROW)

    async def until_it_runs():
        while "at the limit" in str(envelope := await heavy.execute(call)):
            await asyncio.sleep(0.1)
        expect_one_row(envelope)

    async def send():
        await asyncio.gather(*(until_it_runs() for _ in range(12)))

    await stage.measure(send)


@load(peers=True)
async def streams(stage):
    """One key opens 10,000 idle streams"""
    heavy = await stage.start()

    async def open_some(count):
        accepted = 0
        for _ in range(count):
            accepted += await heavy.open_stream()
        return accepted

    async def open_all():
        accepted = await asyncio.gather(*(open_some(stage.scaled(1000)) for _ in range(10)))
        await asyncio.sleep(1)
        return f"{sum(accepted):,} accepted"

    await stage.measure(open_all, repeat=False)


@load(peers=True)
async def silent(stage):
    """1,100 silent connections, with a limit of 1,024 files"""
    await stage.start(prefix=["prlimit", "--nofile=1024"])

    async def connect():
        for _ in range(stage.scaled(1100)):
            await stage.open_socket()
        await asyncio.sleep(1)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(5), aiohttp.ClientSession() as new, new.get(stage.gateway.origin):
                return "a new client is served"
        expect(stage.contender.package, "a new client was not served")
        return "a new client is not served"

    await stage.measure(connect, repeat=False)


@load(peers=True)
async def unread(stage):
    """100 answers of 10 MB are left unread"""
    heavy = await stage.start()
    params = {"name": stage.contender.prefix + "large", "arguments": await stage.rows(10, "text")}

    async def ask():
        stage.exits.callback((await heavy.send("tools/call", params)).close)

    async def ask_all():
        async with asyncio.TaskGroup() as asking:
            for _ in range(100):
                await asyncio.wait([asking.create_task(ask())], timeout=0.1)
        await asyncio.sleep(2)

    await stage.measure(ask_all, repeat=False)


@load(peers=True)
async def nan(stage):
    """53 MB of rows with one `NaN`"""
    heavy = await stage.start()
    arguments = await stage.rows(53, "nan")
    await stage.measure(lambda: call_directly(stage, heavy, stage.contender.prefix + "large", arguments))


@load()
async def remark(stage):
    """53 MB of rows and a line of text, in a batch"""
    heavy = await stage.start(saved_results={"max_caller_bytes": 2**28})
    arguments = await stage.rows(53, "remark")

    async def save():
        await saved(heavy, arguments)

    await stage.measure(save)


def many_numbers(stage):
    return Raw(b"[" + b"1.50," * stage.scaled(6_700_000) + b"1]")


@load(peers=True)
async def numbers(stage):
    """A request of 32 MiB, all numbers like `1.50`"""
    heavy, numbers = await stage.start(), many_numbers(stage)

    async def send():
        answer = await heavy.call(stage.contender.prefix + "swallow", numbers=numbers)
        if b'"text"' not in answer.start or b'"isError":true' in answer.start:
            expect(stage.contender.package, f"the call failed: {answer.start[:400]}")
            await asyncio.sleep(1)
            return "the heavy call failed"
        return None

    await stage.measure(send)


@load()
async def numbers_batch(stage):
    """The same in a batch"""
    heavy, numbers = await stage.start(), many_numbers(stage)

    async def send():
        envelope = await heavy.execute(("hidden__swallow", {"numbers": numbers}))
        expect(envelope["ok"], f"the call failed: {str(envelope)[:400]}")

    await stage.measure(send)


@load()
async def finds(stage):
    """25 `find`s in 60 MB, which is 24 MB of rows once they are indented"""
    heavy = await stage.start()
    reading = {"id": await saved(heavy, await stage.rows(24, "remark")), "find": "no such text"}

    async def find():
        envelope = await heavy.execute(*[(READ, reading)] * 25)
        expect(envelope["ok"] and len(envelope["results"]) == 25, f"a find gave {str(envelope)[:400]}")

    await stage.measure(find)


@load()
async def batch(stage):
    """A batch of 25 results of 50 MB, each with a small select"""
    heavy = await stage.start(tool_search={"wait": "never"})
    call = ("hidden__large", await stage.rows(50, "remark"), "rows[7].name")

    async def run():
        expect_one_row(await heavy.execute(*[call] * 25), 25)

    await stage.measure(run)


@load(peers=True)
async def direct(stage):
    """20 MB and its mirror, called directly"""
    heavy = await stage.start()
    arguments = await stage.rows(20, "mirror")
    await stage.measure(lambda: call_directly(stage, heavy, stage.contender.prefix + "large", arguments))


@load()
async def direct_events(stage):
    """The same from an upstream that answers in events"""
    heavy = await stage.start(lambda origin: {"events": {"url": f"{origin}/sse", "expose": ["large"]}})
    arguments = await stage.rows(20, "mirror")
    await stage.measure(lambda: call_directly(stage, heavy, "events__large", arguments))


@load()
async def direct_stdio(stage):
    """The same from a stdio upstream"""
    upstream = {**upstream_settings(STDIO_MOCK), "expose": ["report"], "sandbox": False}
    heavy, arguments = await stage.start(lambda _: {"child": upstream}), {"kb": stage.scaled(20 * 1024)}
    await call_directly(stage, heavy, "child__report", arguments)
    await stage.measure(lambda: call_directly(stage, heavy, "child__report", arguments))


@load()
async def save(stage):
    """20 MB and its mirror, saved"""
    heavy = await stage.start()
    arguments = await stage.rows(20, "mirror")

    async def save_once():
        await saved(heavy, arguments)

    await stage.measure(save_once, repeat=False)


@load()
async def select(stage):
    """20 MB and its mirror, with a filter as the select"""
    heavy = await stage.start()
    call = ("hidden__large", await stage.rows(20, "mirror"), ONE_ROW)

    async def select_once():
        expect_one_row(await heavy.execute(call))

    await stage.measure(select_once, repeat=False)


@load()
async def eviction(stage):
    """Five callers each save 120 MB, after a light caller has saved one result"""
    await stage.start(more_keys=keys(names := named("user", 5)))
    light, arguments = await stage.client("light"), await stage.rows(20, "text")
    reading = {"id": await saved(light, {"kb": 100, "form": "text"}), "limit": 1}

    async def fill(name):
        client = await stage.client(name)
        for _ in range(6):
            await saved(client, arguments)

    async def fill_all():
        await asyncio.gather(*map(fill, names))
        expect((await light.execute((READ, reading)))["ok"], "the light caller's result is gone")
        return "the light result is kept"

    await stage.measure(fill_all, repeat=False)


@load()
async def everything(stage):
    """Eight keys at once each select from, save, leave unread and send the largest messages"""
    await stage.start(more_keys=keys(names := named("user", 8)), tool_search={"wait": "never"})
    arguments, numbers = await stage.rows(28, "mirror"), many_numbers(stage)

    async def leave_unread(client):
        stage.exits.callback(
            (await client.send("tools/call", {"name": "up__large", "arguments": arguments})).close
        )

    async def do_all(name):
        client = await stage.client(name)
        envelopes = await asyncio.gather(
            client.execute(("hidden__large", arguments, ONE_ROW)),
            client.execute(("hidden__large", arguments)),
            client.call("up__swallow", numbers=numbers),
            leave_unread(client),
        )
        return ("item-00007" in str(envelopes[0])) + ("resultId" in envelopes[1])

    async def run():
        return f"{sum(await asyncio.gather(*map(do_all, names)))} of 16 batches served"

    await stage.measure(run, repeat=False)


@load()
async def sessions(stage):
    """200 legacy clients, each with a session of their own on an HTTP upstream"""
    names = named("user", stage.scaled(200))
    await stage.start(lambda origin: {"own": {"url": f"{origin}/mcp", "protocol": "legacy"}}, keys(names))

    async def call_as_each():
        for name in names:
            envelope = await (await stage.client(name)).execute(("own__echo", {"text": name}))
            expect(envelope["ok"], f"{name} was refused: {envelope}")

    await stage.measure(call_as_each, repeat=False)


@load()
async def drain(stage):
    """SIGTERM while a client reads 16 MB at 2 MB/s; the second client stops at the signal"""
    heavy = await stage.start()
    params = {"name": "up__large", "arguments": await stage.rows(16, "text")}

    async def read_slowly():
        async with heavy.send("tools/call", params) as response:
            size = 0
            while chunk := await response.content.read(2**17):
                size += len(chunk)
                await asyncio.sleep(len(chunk) / 2**21)
        expect(size > params["arguments"]["kb"] * 1024, "the answer was cut off")

    reading = []

    async def begin():
        reading.append(asyncio.create_task(read_slowly()))

    await stage.measure(begin, repeat=False)
    stage.gateway.process.terminate()
    began = time.monotonic()
    await reading[0]
    stage.figures["Note"] = f"read whole, {time.monotonic() - began:.1f} s after the signal"


@load()
async def redis(stage):
    """Valkey is at `maxmemory`, and is then replaced, while a caller saves results"""
    valkey = stage.exits.enter_context(Valkey(stage.exits.enter_context(scratch_folder())))
    heavy = await stage.start(redis=valkey.url)
    call = ("hidden__large", await stage.rows(1, "text"))

    async def fail_and_recover():
        await asyncio.to_thread(valkey.ask, "CONFIG", "SET", "maxmemory", 1)
        expect("maxmemory" in (await heavy.execute(call)).get("notSaved", ""), "a full Valkey was not named")
        await asyncio.to_thread(valkey.kill)
        await asyncio.to_thread(valkey.start)
        began = time.monotonic()
        while "resultId" not in await heavy.execute(call):
            await asyncio.sleep(0.1)
        return f"saves again after {time.monotonic() - began:.1f} s"

    await stage.measure(fail_and_recover, repeat=False)
