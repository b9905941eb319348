"""The rows about one call: its CPU time and latency through each contender, and the time to the first."""

import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from tests.bench.clients import ELICITING, over_http, over_stdio
from tests.bench.contenders import STDIO_MOCK, TOOLWAYS, mock
from tests.bench.load import CONCURRENCY, WORK, drive
from tests.bench.processes import settle
from tests.bench.rounds import Case

DIRECT = "no gateway"
LATENCY = {"concurrency": 1, "kept": ("p50_ms", "p99_ms")}


def echo(prefix=""):
    return partial(WORK["echo"], prefix=prefix)


@asynccontextmanager
async def mock_target(upstream):
    """The mock, as a contender's target. Each contender starts its own copy of the stdio one."""
    if upstream == "stdio":
        yield STDIO_MOCK
        return
    async with mock().start(None) as server:
        await server.connect(echo(), path="/mcp/0")
        yield [server.origin + "/mcp/0"]


def direct(target):
    return over_stdio(target, "modern") if target is STDIO_MOCK else over_http(target[0], "modern")


def plan(rows, contender, upstream):
    """What these rows need of one contender: the label, the work, the client's era and the options."""
    ours, newest = contender in TOOLWAYS, contender.eras[0]
    for era in contender.eras:
        if upstream.lower() in rows or ("batch" in rows and ours and era == newest):
            yield f"echo, {era} client", "echo", era, {}
    if upstream.lower() in rows and ours:
        yield f"echo, {ELICITING} client", "echo", ELICITING, {}
    if "batch" in rows and ours:
        yield "batch of 1", "batch of 1", newest, {}
        yield "batch of 10", "batch of 10", newest, {}
    if "report" in rows:
        yield "report", "report", newest, {}
    if "report" in rows and ours:
        yield "report in a batch", "report in a batch", newest, {}
    if "latency" in rows:
        yield "one client", "echo", newest, LATENCY


async def cases_of(instance, upstream, steps):
    contender, pid = instance.contender, instance.process.pid
    eras = {*contender.eras, *(era for _, _, era, _ in steps)}
    clients = {era: await instance.connect(echo(contender.prefix), era) for era in eras}
    await settle(pid)
    await drive(partial(echo(contender.prefix), clients["legacy"]), CONCURRENCY, contender.warm_up)
    cases = []
    for label, name, era, options in steps:
        call = partial(WORK[name], clients[era], "hidden__" if WORK[name].batch else contender.prefix)
        cases.append(Case(f"{upstream}, {label}", contender.name, call, pid, **options))
    return cases


async def measure_calls(run, upstream):
    async with AsyncExitStack() as stack:
        target, cases = await stack.enter_async_context(mock_target(upstream)), []
        for contender in run.contenders:
            if upstream in contender.upstreams and (steps := list(plan(run.rows, contender, upstream))):
                with run.failures.attempt(f"{contender.name}: starting before the {upstream} upstream"):
                    instance = await stack.enter_async_context(contender.start(target))
                    cases += await cases_of(instance, upstream, steps)
        if "latency" in run.rows:
            client = await stack.enter_async_context(direct(target))
            cases.append(Case(f"{upstream}, one client", DIRECT, partial(echo(), client), **LATENCY))
        await run.interleave(cases)


async def measure_start(run, upstream):
    label = f"{upstream}, start to the first good call: ms"
    async with mock_target(upstream) as target:
        for _ in range(run.long_rounds):
            began = time.perf_counter()
            async with direct(target) as client:
                await echo()(client)
                run.record(label, DIRECT, (time.perf_counter() - began) * 1e3)
            for contender in TOOLWAYS:
                began = time.perf_counter()
                async with contender.start(target) as instance:
                    await instance.connect(echo(contender.prefix))
                    run.record(label, contender.name, (time.perf_counter() - began) * 1e3)
