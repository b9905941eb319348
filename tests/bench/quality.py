"""How often search finds the right tool, beside FastMCP's BM25 index and the keyword ranker.

    python -m tests.bench.quality FOLDER

Each folder in FOLDER is a set. Its `tools.json` is a list of {server, name, description, inputSchema}, and
each line of its `queries.jsonl` is {query, relevant: [[server, name], ...]}, of which any one is a hit.
An optional `servers.json` holds each server's answer to `initialize`.
"""

import argparse
import asyncio
import json
import math
import random
import re
import statistics
import string
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.json import encode

from gateway.catalog.names import published_name
from tests.bench.clients import BenchError
from tests.bench.contenders import serving
from tests.bench.packages import FASTMCP, KEPT_STATE, use_sentence_model
from tests.bench.processes import QUIET, free_port, settle
from tests.bench.tables import print_table
from tests.bench.upstream import Upstream, serve_http

DEPTH = 10  # results
NONSENSE = 300

# Run in FastMCP's own environment. These are the two steps of its BM25SearchTransform.
FASTMCP_RANKING = """
import json, sys
from fastmcp.server.transforms.search.bm25 import _BM25Index, _extract_searchable_text
from fastmcp.tools import Tool
tools, queries, depth = json.load(sys.stdin)
index = _BM25Index()
index.build([_extract_searchable_text(Tool(**tool)) for tool in tools])
json.dump([index.query(query, depth) for query in queries], sys.stdout)
"""


@dataclass(frozen=True)
class ToolSet:
    name: str
    servers: dict  # Each one's tool definitions.
    queries: list  # Pairs of a query and the published names that are right.
    greetings: dict  # What each server says of itself.

    @property
    def tools(self):
        return {
            published_name(server, tool["name"]): tool for server, own in self.servers.items() for tool in own
        }


def read_set(folder):
    def upstream(server):
        return re.sub(r"[^A-Za-z0-9_-]", "-", server)

    servers = {}
    for tool in json.loads((folder / "tools.json").read_bytes()):
        servers.setdefault(upstream(tool.pop("server")), []).append(tool)
    lines = [
        json.loads(line) for line in (folder / "queries.jsonl").read_bytes().splitlines() if line.strip()
    ]
    queries = [
        (line["query"], {published_name(upstream(server), name) for server, name in line["relevant"]})
        for line in lines
    ]
    greetings = json.loads(path.read_bytes()) if (path := folder / "servers.json").exists() else {}
    return ToolSet(folder.name, servers, queries, greetings)


def mistyped(name, chance):
    """One letter is dropped, added, replaced, or swapped with the next character."""
    at = chance.choice([at for at, letter in enumerate(name) if letter.isalpha()] or [0])
    head, letter, tail = name[:at], name[at], name[at + 1 :]
    other = chance.choice(string.ascii_lowercase.replace(letter.lower(), ""))
    typos = [
        head + tail,
        head + other + letter + tail,
        head + other + tail,
        head + tail[:1] + letter + tail[1:],
    ]
    return chance.choice([typo for typo in typos if typo != name])


def trials(tool_set):
    """The queries of each kind. A bare name is right for every tool that has it; nonsense, for none."""
    chance, tools, bare = random.Random(1), tool_set.tools, {}
    for name, tool in tools.items():
        bare.setdefault(tool["name"], set()).add(name)

    def letters():
        return "".join(chance.choices(string.ascii_lowercase, k=chance.randint(4, 10)))

    return {
        "labelled": tool_set.queries,
        "exact": [*bare.items(), *((name, {name}) for name in tools)],
        "typo": [(mistyped(name, chance), right) for name, right in bare.items()],
        "nonsense": [(" ".join(letters() for _ in range(1 + n % 3)), set()) for n in range(NONSENSE)],
    }


class Recorded(Upstream):
    """A mock that says of itself what the real server said."""

    def __init__(self, tools, greeting):
        super().__init__(tools)
        self.greeting = {key: greeting[key] for key in ("serverInfo", "instructions") if key in greeting}

    async def dispatch(self, message, modern, emit):
        result = await super().dispatch(message, modern, emit)
        return result | self.greeting if message["method"] in ("initialize", "server/discover") else result


@asynccontextmanager
async def toolway(tool_set, checkout=None, **settings):
    """`search_tools` on a real gateway, once it has all the set's tools and their vectors."""
    port = free_port()
    mocks = [Recorded(tools, tool_set.greetings.get(name, {})) for name, tools in tool_set.servers.items()]
    mock = asyncio.create_task(serve_http(mocks, port))
    upstreams = {name: {"url": f"http://127.0.0.1:{port}/mcp/{n}"} for n, name in enumerate(tool_set.servers)}
    config = {"upstreams": upstreams, "tool_search": settings, "server": KEPT_STATE}

    async def answer(client, **arguments):
        return json.loads(await client.call("search_tools", arguments))["result"]["content"][0]["text"]

    async def search(client, query, **options):
        text = await answer(client, query=query, detail="brief", limit=DEPTH, **options)
        return [tool["name"] for tool in json.loads(text)["tools"]]

    async def has_all(client):
        if not await search(client, "", offset=len(tool_set.tools) - 1):
            raise BenchError(f"the gateway does not list all the tools of {tool_set.name}")

    async def ask(queries):
        return [await search(client, query) for query in queries]

    async def default_answers(queries):
        return [await answer(client, query=query) for query in queries]

    try:
        async with serving(config, checkout=checkout) as gateway:
            client = await gateway.connect(has_all)
            await search(client, "anything")
            await settle(gateway.process.pid)
            yield ask, default_answers
    finally:
        mock.cancel()
        await asyncio.gather(mock, return_exceptions=True)


@asynccontextmanager
async def fastmcp(tool_set):
    names = list(tool_set.tools)
    tools = [
        {"name": name, "description": tool.get("description"), "parameters": tool["inputSchema"]}
        for name, tool in tool_set.tools.items()
    ]

    async def ask(queries):
        command, given = [FASTMCP.program("python"), "-c", FASTMCP_RANKING], encode([tools, queries, DEPTH])
        done = subprocess.run(command, input=given, stdout=subprocess.PIPE, env=QUIET, check=True)
        return [[names[at] for at in found] for found in json.loads(done.stdout)]

    FASTMCP.install()
    yield ask, None


def figures(kinds, answers):
    """In percent: hit@1, hit@5, MRR, exact and mistyped names first, and nonsense with no results."""
    places = {
        kind: [
            next((place for place, name in enumerate(found, 1) if name in right), float("inf"))
            for (_, right), found in zip(pairs, answers[kind], strict=True)
        ]
        for kind, pairs in kinds.items()
    }
    columns = [
        [place == 1 for place in places["labelled"]],
        [place <= 5 for place in places["labelled"]],
        [1 / place for place in places["labelled"]],
        [place == 1 for place in places["exact"]],
        [place == 1 for place in places["typo"]],
        [not found for found in answers["nonsense"]],
    ]
    return [100 * statistics.fmean(column) for column in columns]


def default_figures(queries, texts):
    """Of the default answers: the percentage that name a right tool, their median bytes and whole tools."""
    answers = list(map(json.loads, texts))
    named = [
        {tool["name"] for tool in each["tools"]} | {line.partition("(")[0] for line in each.get("more", ())}
        for each in answers
    ]
    return [
        100 * statistics.fmean(bool(names & right) for names, (_, right) in zip(named, queries, strict=True)),
        statistics.median(len(text.encode()) for text in texts),
        statistics.median(len(each["tools"]) for each in answers),
        100 * statistics.fmean("weak" in each for each in answers),
    ]


RANKERS = {
    "hybrid": toolway,
    "no-model": partial(toolway, model="none"),
    "fastmcp": fastmcp,
    "keyword": partial(toolway, ranking="keyword"),
}


async def quality(tool_sets, rankers):
    rows = []
    for tool_set in tool_sets:
        kinds = trials(tool_set)
        for name, opening in rankers.items():
            async with opening(tool_set) as (ask, default_answers):
                answers = {kind: await ask([query for query, _ in pairs]) for kind, pairs in kinds.items()}
                default = [math.nan] * 4
                if default_answers:
                    texts = await default_answers([query for query, _ in tool_set.queries])
                    default = default_figures(tool_set.queries, texts)
            rows.append(
                [tool_set.name, name, *(f"{figure:.1f}" for figure in figures(kinds, answers)), *default]
            )
    headers = ["hit@1", "hit@5", "MRR", "Exact", "Typo", "Nonsense", "Named", "Bytes", "Whole", "Weak"]
    print_table(["Set", "Ranker", *headers], rows)


def read_sets(folder):
    tool_sets = [read_set(path.parent) for path in sorted(folder.glob("*/queries.jsonl"))]
    return tool_sets or sys.exit(f"No set in {folder}: each is a folder with tools.json and queries.jsonl.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rankers", nargs="+", choices=RANKERS, default=list(RANKERS))
    parser.add_argument("--earlier", type=Path, help="a checkout of another version, to score as well")
    args = parser.parse_args()
    rankers = {name: RANKERS[name] for name in args.rankers}
    if args.earlier:
        rankers["earlier"] = partial(toolway, checkout=args.earlier)
    use_sentence_model()
    asyncio.run(quality(read_sets(args.folder), rankers))


if __name__ == "__main__":
    main()
