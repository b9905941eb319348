"""A first and a second start in front of twelve real lazy servers: the time to a search, and the memory.

python -m tests.bench.lazy_start [--program TOOLWAY]

`--program` measures another installation, such as an older release.
"""

import argparse
import asyncio
import shutil
import statistics
import sys
import time
from typing import NamedTuple

import aiohttp

from tests.bench import packages, processes
from tests.metatools.everyday_calls import SERVERS
from tests.support.client import MODERN, Client
from tests.support.running import write_config

QUERY, WANTED = "show the staged changes", "git__git_diff_staged"
ROUNDS = 5


class Start(NamedTuple):
    seconds: float  # From the launch until a search finds the tool, with no server still missing.
    cpu_seconds: float
    children: int
    megabytes: float


def write_lazy_config(home):
    values = {
        "DIR": str(home),
        "CHROMIUM": shutil.which("chromium") or "",
        "PORT": str(processes.free_port()),
        "DB": "0",
    }
    upstreams = {}
    for name, (package, words) in SERVERS.items():
        if package:
            package.install()
        command, *args = (values.get(word) or str(word).replace("DIR/", f"{home}/") for word in words)
        upstreams[name] = {"command": command, "args": args, "lazy": True}
    write_config(home, {"upstreams": upstreams})


async def start(program, home, http):
    port, began = processes.free_port(), time.perf_counter()
    with processes.running([*program, "serve", "--port", port], home) as process:
        client = Client(http, f"http://127.0.0.1:{port}/mcp", MODERN)
        async with asyncio.timeout(150):
            while not await _finds_it(client):
                await asyncio.sleep(0.01)
        seconds, cpu = time.perf_counter() - began, processes.cpu_seconds(process.pid)
        await processes.settle(process.pid)
        return Start(
            seconds, cpu, len(processes.family(process.pid)) - 1, processes.rss_bytes(process.pid) / 1e6
        )


async def _finds_it(client):
    try:
        answer = await client.search(QUERY)
    except aiohttp.ClientConnectorError:
        return False
    return "unavailable" not in answer and WANTED in str(answer)


async def measure(program, rounds):
    """The first start, and then each later one."""
    with processes.scratch_folder() as home:
        write_lazy_config(home)
        async with aiohttp.ClientSession() as http:
            return [await start(program, home, http) for _ in range(1 + rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    chosen = parser.parse_args()
    packages.use_sentence_model()
    program = [chosen.program] if chosen.program else [sys.executable, "-m", "gateway"]
    first, *later = asyncio.run(measure(program, chosen.rounds))
    median = Start(*map(statistics.median, zip(*later, strict=True)))
    for label, (seconds, cpu, children, megabytes) in (("First start", first), ("Later starts", median)):
        print(f"{label}: {seconds:.2f} s, {cpu:.2f} s of CPU, {children:g} children, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
