"""The second client. It runs in a process of its own, so that the heavy client's work cannot delay it.

It starts a small call every 10 ms whether or not the last one has ended, so a stall counts for every call
that it delays. Through Toolway, each tenth call is a batch with a select. It also samples the memory.
"""

import asyncio
import itertools
import json
import os
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import uvloop

from tests.bench.clients import BenchError, over_http, over_sse
from tests.bench.processes import MOCK

INTERVAL = 0.01
PATIENCE = 30
ROOT = Path(__file__).parents[3]


def resident_bytes(pid):
    """Of a process and its descendants, but for mock upstreams. Pages that they share count several times."""
    with suppress(OSError):
        if bytes(MOCK) in Path(f"/proc/{pid}/cmdline").read_bytes():
            return 0
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = " ".join(map(Path.read_text, Path(f"/proc/{pid}/task").glob("*/children"))).split()
        # Until it has loaded its own program, a new child shows its parent's memory.
        program = Path(f"/proc/{pid}/cmdline").read_bytes()
        return own + sum(
            resident_bytes(each) for each in children if Path(f"/proc/{each}/cmdline").read_bytes() != program
        )
    return 0


async def watch(url, key, prefix, old_sse, selects, pid):
    waits, failures, peak = [], [], 0

    async def call(number):
        began, text = time.perf_counter(), f"call {number}"
        try:
            async with asyncio.timeout(PATIENCE):
                if selects and number % 10 == 0:
                    item = {"name": "hidden__report", "arguments": {"kb": 1, "tag": text}, "select": "tag"}
                    answer = await client.call("execute_tools", {"calls": [item]})
                else:
                    answer = await client.call(prefix + "echo", {"text": text})
            if text.encode() not in answer:
                raise BenchError(f"another call's answer: {answer[:200]!r}")
        except (BenchError, aiohttp.ClientError, OSError) as error:
            failures.append(f"{type(error).__name__} {error}"[:300])
        waits.append(time.perf_counter() - began)

    async with over_sse(url) if old_sse else over_http(url, "modern", key) as client:
        for number in range(20):
            await call(number)
        waits.clear()
        print(flush=True)
        told_to_stop = asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))
        async with asyncio.TaskGroup() as calls:
            for number in itertools.count():
                calls.create_task(call(number))
                await asyncio.sleep(INTERVAL / 2)
                peak = max(peak, resident_bytes(pid))
                await asyncio.sleep(INTERVAL / 2)
                if told_to_stop.done():
                    break
    print(json.dumps({"waits": sorted(waits), "failures": failures, "peak": peak}))


@asynccontextmanager
async def watching(**options):
    """Yields a dict that gets the `waits`, the `failures` and the `peak` of memory when the block ends."""
    pipe, seen = asyncio.subprocess.PIPE, {}
    command = [sys.executable, "-m", __name__, json.dumps(options)]
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, cwd=ROOT)
    try:
        await process.stdout.readline()
        yield seen
    finally:
        process.stdin.close()
        output = await process.stdout.read()
        await process.wait()
    if process.returncode:
        raise BenchError("the second client failed")
    seen |= json.loads(output)


if __name__ == "__main__":
    uvloop.run(watch(**json.loads(sys.argv[1])))
