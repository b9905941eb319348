"""A closed-loop load driver that verifies every reply, and the kinds of work that it sends.

To load a running gateway while you profile it:

    python -m tests.bench.load http://127.0.0.1:8000/mcp --work echo --seconds 5 --pid GATEWAY_PID
"""

import argparse
import asyncio
import itertools
import math
import os
import random
import secrets
import time
from dataclasses import asdict, dataclass

import uvloop

from tests.bench.clients import BenchError, over_http
from tests.bench.commands import above_zero
from tests.bench.processes import cpu_seconds
from tests.bench.upstream import topics

CONCURRENCY = 32
MAX_CALLS = 1_000_000
PATIENCE = 30
REPORT_KB = 30


@dataclass(frozen=True)
class Work:
    """A call to the mock's `echo` or `report`: direct, or `batch` times in one `execute_tools`."""

    tool: str
    batch: int = 0

    async def __call__(self, client, prefix):
        nonce = "n" + secrets.token_hex(8)
        arguments = {"text": nonce} if self.tool == "echo" else {"kb": REPORT_KB, "tag": nonce}
        if self.batch:
            calls = [{"name": prefix + self.tool, "arguments": arguments}] * self.batch
            raw = await client.call("execute_tools", {"calls": calls})
        else:
            raw = await client.call(prefix + self.tool, arguments)
        # A direct report must keep its mirror, and one in a batch must lose it.
        copies = self.batch or (2 if self.tool == "report" else 1)
        least = copies * REPORT_KB * 1024 if self.tool == "report" else 0
        if raw.count(nonce.encode()) != copies or len(raw) < least:
            raise BenchError(f"wrong content ({len(raw)} bytes): {raw[:300]!r}")


class Search:
    """A `search_tools` request for one of the first `among` filler tools, each time another."""

    def __init__(self, among):
        self.topics = itertools.cycle(random.Random(0).sample(list(topics())[:among], among))

    async def __call__(self, client, prefix):
        verb, noun, service = next(self.topics)
        raw = await client.call("search_tools", {"query": f"{verb} a {noun} in {service}"})
        if f"{service}_{verb}_{noun}".encode() not in raw:
            raise BenchError(f"search missed {service}_{verb}_{noun}: {raw[:300]!r}")


WORK = {
    "echo": Work("echo"),
    "report": Work("report"),
    "batch of 1": Work("echo", batch=1),
    "batch of 10": Work("echo", batch=10),
    "report in a batch": Work("report", batch=1),
}


@dataclass(frozen=True)
class Round:
    requests: int
    cpu_us: float
    p50_ms: float
    p99_ms: float


async def drive(call, concurrency, seconds):
    """Keep `concurrency` calls in flight for `seconds`, each worker making at least one; give their times."""
    latencies, deadline = [], time.perf_counter() + seconds

    async def worker():
        while True:
            began = time.perf_counter()
            await call()
            latencies.append((ended := time.perf_counter()) - began)
            if ended >= deadline or len(latencies) >= MAX_CALLS:
                return

    try:
        async with asyncio.timeout(seconds + PATIENCE), asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return sorted(latencies)


async def measure(call, concurrency, seconds, pid=None):
    await drive(call, concurrency, 0)  # Reopens the connections that closed while others were measured.
    before = cpu_seconds(pid) if pid else math.nan
    latencies = await drive(call, concurrency, seconds)
    cpu = cpu_seconds(pid) - before if pid else math.nan
    p50, p99 = (latencies[math.ceil(share * len(latencies)) - 1] * 1e3 for share in (0.5, 0.99))
    return Round(len(latencies), cpu / len(latencies) * 1e6, p50, p99)


async def main():
    parser = argparse.ArgumentParser(description="Load a gateway that stands in front of the mock upstream.")
    parser.add_argument("url", help="on loopback; $TOOLWAY_KEY is sent if it is set")
    parser.add_argument("--work", choices=WORK, default="echo")
    parser.add_argument("--prefix", default="up__", help="of the mock's tools")
    parser.add_argument("--era", choices=("modern", "legacy"), default="modern")
    parser.add_argument("-c", "--concurrency", type=above_zero(int, 10_000), default=CONCURRENCY)
    parser.add_argument("-s", "--seconds", type=above_zero(float, 600), default=3)
    parser.add_argument("--pid", type=int, help="the process whose CPU time is read")
    args = parser.parse_args()
    async with over_http(args.url, args.era, os.environ.get("TOOLWAY_KEY")) as client:
        work = WORK[args.work]
        figures = await measure(lambda: work(client, args.prefix), args.concurrency, args.seconds, args.pid)
    print(", ".join(f"{name} {value:g}" for name, value in asdict(figures).items()))


if __name__ == "__main__":
    uvloop.run(main())
