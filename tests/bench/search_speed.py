"""Search at 10,000 tools: the index's build, ranking alone, and a whole request beside FastMCP's.

    python -m tests.bench.search_speed FOLDER

FOLDER holds the sets of `tests.bench.quality`, whose tools and queries time the build and the ranking.
The requests are those of `tests.bench.compare`. It needs Linux with `unshare` and `ip`.
"""

import argparse
import itertools
import os
import time
from pathlib import Path

import uvloop
from msgspec.json import encode
from rich.console import Console
from rich.table import Table

from gateway.catalog.names import published_name
from gateway.search.cache import ranker
from gateway.search.interface import Part, ToolText
from tests.bench import namespace
from tests.bench.catalogs import LARGE, measure_large
from tests.bench.contenders import FASTMCP_PROXY, TOOLWAY
from tests.bench.packages import use_sentence_model
from tests.bench.quality import DEPTH, read_sets
from tests.bench.rounds import Run


def large_catalog(tool_sets):
    """The sets' servers, again and again under new names, as documents."""
    servers = itertools.cycle([pair for tool_set in tool_sets for pair in tool_set.servers.items()])
    segments, room = [], LARGE
    while room:
        name, tools = next(servers)
        segments.append([document(f"{name}-{len(segments)}", tool) for tool in tools[:room]])
        room -= len(segments[-1])
    return segments


def document(server, tool):
    texts = tool.get("title") or "", tool.get("description") or ""
    name = published_name(server, tool["name"])
    return ToolText(name, tool["name"], server, "", *texts, encode(tool["inputSchema"]))


def ranker_rows(tool_sets):
    """CPU time, from cold: the build includes the word vectors, and each query is asked once.

    The sentence model is not part of these rows. It is part of a request.
    """
    segments, hybrid = large_catalog(tool_sets), ranker("hybrid")
    began = time.process_time()
    index = hybrid.combine([hybrid.prepare(documents) for documents in segments])
    yield "Full build: CPU s", time.process_time() - began
    everything = [Part(index, b"\1" * LARGE)]
    for tool_set in tool_sets:
        times = []
        for query, _ in tool_set.queries:
            began = time.process_time()
            hybrid.rank(query, everything, DEPTH + 1)
            times.append(1e3 * (time.process_time() - began))
        times.sort()
        for percent in 50, 95:
            yield (
                f"Ranking, queries of {tool_set.name}: p{percent} CPU ms",
                times[len(times) * percent // 100],
            )


def request_rows():
    run = Run({"search"}, [TOOLWAY, FASTMCP_PROXY], rounds=7, seconds=0.25)
    uvloop.run(measure_large(run))
    run.failures.exit_if_any()
    medians = run.medians()["10,000 tools, search: p50 ms"]
    for who in TOOLWAY.name, FASTMCP_PROXY.name:
        yield f"search_tools request, {who}: p50 ms", medians[who]
    yield "FastMCP's time / Toolway's", medians[FASTMCP_PROXY.name] / medians[TOOLWAY.name]


def main():
    FASTMCP_PROXY.package.install()
    use_sentence_model()
    namespace.enter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    tool_sets = read_sets(parser.parse_args().folder)
    table = Table(f"{LARGE:,} tools", "", caption=f"Load {os.getloadavg()[0]:.1f} before the run.")
    for label, figure in itertools.chain(ranker_rows(tool_sets), request_rows()):
        table.add_row(label, f"{figure:.2f}")
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
