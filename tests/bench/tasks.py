"""What ten everyday tasks cost a model, in bytes of context and round trips, with its searches counted.

    python -m tests.bench.tasks [--earlier CHECKOUT]

The ways are Toolway, FastMCP's search and call, a direct connection and, if given, a checkout of Toolway
0.1. It runs the real filesystem, git, memory and time servers, so it needs git, `npm ci` in `tests/node`,
and Linux with `unshare` and `ip`. Each task is a new conversation. Its calls are scripted, the cheapest that
each way allows, and every outcome is verified.
"""

import argparse
import json
import random
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvloop
from msgspec.json import decode, encode

from tests.bench import namespace
from tests.bench.clients import expect
from tests.bench.contenders import FASTMCP_PROXY, fastmcp, serving, upstream_settings
from tests.bench.model import Model, step
from tests.bench.packages import FASTMCP, GIT_SERVER, TIME_SERVER, use_sentence_model
from tests.bench.processes import scratch_folder, settle
from tests.bench.tables import print_table

NODE_PROGRAMS = Path(__file__).parents[1] / "node/node_modules/.bin"
NEEDLE, NEEDLE_LINE = "ERROR the disk is full", 13_579
READ = "files__read_text_file"


def servers(folder):
    return {
        "files": [str(NODE_PROGRAMS / "mcp-server-filesystem"), str(folder)],
        "git": [str(GIT_SERVER.program("mcp-server-git")), "--repository", str(folder)],
        "memory": ["env", f"MEMORY_FILE_PATH={folder}/.git/memory", str(NODE_PROGRAMS / "mcp-server-memory")],
    }


def all_servers(folder):
    return servers(folder) | {
        "time": [str(TIME_SERVER.program("mcp-server-time")), "--local-timezone", "UTC"]
    }


def git(folder, *arguments):
    return subprocess.run(
        ["git", "-C", folder, *arguments], check=True, capture_output=True, text=True
    ).stdout


def fill(folder):
    seeded = random.Random(0)
    lines = [f'{n:06} INFO "GET /orders/{seeded.getrandbits(64):016x}" 200 OK\n' for n in range(20_000)]
    lines[NEEDLE_LINE] = f"{NEEDLE_LINE:06} {NEEDLE}\n"
    (folder / "server.log").write_text("".join(lines))
    for n in range(40):
        (folder / f"meeting-{n:02}.md").write_text(f"# Meeting {n}\n" + f"- Point of meeting {n}.\n" * 80)
    # Tabs, escapes, 1.0 and long integers would not survive being parsed and written again.
    orders = [{"id": seeded.getrandbits(80), "city": "Zürich", "weight": 1.0} for _ in range(400)]
    (folder / "orders.json").write_text(json.dumps({"orders": orders}, indent="\t") + "\n")
    (folder / "app.ini").write_text("[server]\nport = 8000\nworkers = 2\n")
    git(folder, "init")
    git(folder, "config", "user.name", "Example")
    git(folder, "config", "user.email", "example@example.test")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Add the first files")


class Searching(Model):
    """A model that must find a tool before it calls it. It asks only for what it has not yet been shown."""

    def __init__(self, client):
        super().__init__(client)
        self.known, self.lines, self.search_bytes = set(), {}, 0

    async def need(self, query, tool, *arguments):
        """If its own words do not bring the tool, it asks by name: a kindness to any way that misses."""
        for words in query, tool:
            if not self.can_call(tool, arguments):
                before = self.context_bytes
                await self.search(words)
                self.search_bytes += self.context_bytes - before
        expect(self.can_call(tool, arguments), f"[{query}] did not find {tool}")

    def can_call(self, tool, arguments):
        """A line is enough for a tool that takes plain values. `arguments` is ("*",) for any other."""
        return tool in self.known or (tool in self.lines and self.lines[tool].issuperset(arguments))

    async def do(self, *calls):
        """Each call is a query, a tool and its arguments. They do not depend on each other's results."""
        for query, tool, arguments in calls:
            is_plain = all(isinstance(value, str | int) for value in arguments.values())
            await self.need(query, tool, *(arguments if is_plain else "*"))
        return await self.run([(tool, arguments) for _, tool, arguments in calls])

    async def need_to_read(self):
        await self.need("read a text file", READ, "path")


class OneCallAtATime(Searching):
    """Every result passes through the model."""

    async def run(self, calls):
        return "\n".join([await self.call_tool(tool, arguments) for tool, arguments in calls])

    async def read(self, path):
        await self.need_to_read()
        return await self.call_tool(READ, {"path": str(path)})

    async def lines_around(self, path, text, context):
        lines = (await self.read(path)).split("\n")
        at = next(number for number, line in enumerate(lines) if text in line)
        return "\n".join(lines[at - context : at + context + 1])

    async def pick_and_read(self, folder, pattern, text):
        found = await self.do(
            ("search for files", "files__search_files", {"path": str(folder), "pattern": pattern})
        )
        return await self.read(next(path for path in found.split("\n") if text in path))

    async def copy(self, source, target):
        await self.do(
            ("write a file", "files__write_file", {"path": str(target), "content": await self.read(source)})
        )


class Directly(OneCallAtATime):
    """It has every tool's definition from the start, which `tools/list` counts."""

    def can_call(self, tool, arguments):
        return True

    async def call_tool(self, tool, arguments):
        return await self.call(tool, arguments)


class ThroughFastMcp(OneCallAtATime):
    async def search(self, query):
        self.known |= {
            tool["name"] for tool in json.loads(await self.call("search_tools", {"query": query}) or "[]")
        }

    async def call_tool(self, tool, arguments):
        return await self.call("call_tool", {"name": tool, "arguments": arguments})


def lines_with(text):
    return f"split(@, `\"\\n\"`)[?contains(@, '{text}')]"


class ThroughToolway(Searching):
    async def search(self, query):
        answer = json.loads(await self.call("search_tools", {"query": query}))
        self.known |= {tool["name"] for tool in answer["tools"] if "shortened" not in tool}
        for name, parenthesis, rest in (line.partition("(") for line in answer.get("more", ())):
            if parenthesis:
                self.lines[name] = set(rest.partition(")")[0].replace("?", "").split(", "))

    async def run(self, calls):
        return json.dumps(
            (await self.execute(*(step(tool, **arguments) for tool, arguments in calls)))["results"]
        )

    async def read(self, path):
        await self.need_to_read()
        return await self.read_to_the_end(await self.overflow(step(READ, path=str(path))))

    async def lines_around(self, path, text, context):
        await self.need_to_read()
        if not context:
            return (await self.data(step(READ, lines_with(text), path=str(path))))[0]
        return await self.saved_lines_around(await self.overflow(step(READ, path=str(path))), text, context)

    async def saved_lines_around(self, saved, text, context):
        return (await self.read_result(saved, find=text, context=context))["matches"][0]["text"]

    async def pick_and_read(self, folder, pattern, text):
        await self.need("search for files", "files__search_files", "path", "pattern")
        await self.need_to_read()
        pick = lines_with(text) + " | [0]"
        search = step("files__search_files", pick, path=str(folder), pattern=pattern)
        return (await self.data(search, step(READ, path={"$result": 0, "select": pick})))["content"]

    async def copy(self, source, target):
        await self.need_to_read()
        await self.need("write a file", "files__write_file", "path", "content")
        write = step("files__write_file", path=str(target), content={"$result": 0})
        await self.execute(step(READ, "keys(@)", path=str(source)), write)


class ThroughEarlierToolway(ThroughToolway):
    async def saved_lines_around(self, saved, text, context):
        """Its `find` gives a line's offset, but neither its number nor its context. So it takes a page."""
        (match,) = (await self.read_result(saved, find=text))["matches"]
        return (await self.read_result(saved, offset=match["offset"] - 200 * context))["text"]


async def find_line(model, folder):
    return await model.lines_around(folder / "server.log", NEEDLE, 0) == f"{NEEDLE_LINE:06} {NEEDLE}"


async def lines_around(model, folder):
    shown = await model.lines_around(folder / "server.log", NEEDLE, 2)
    return all(
        line in shown for line in (folder / "server.log").read_text().split("\n")[NEEDLE_LINE - 2 :][:5]
    )


async def pick_and_read(model, folder):
    return await model.pick_and_read(folder, "*.md", "meeting-27") == (folder / "meeting-27.md").read_text()


async def copy_json(model, folder):
    await model.copy(folder / "orders.json", folder / "copy.json")
    return (folder / "copy.json").read_bytes() == (folder / "orders.json").read_bytes()


async def change_setting(model, folder):
    edit = {"path": str(folder / "app.ini"), "edits": [{"oldText": "workers = 2", "newText": "workers = 8"}]}
    await model.do(("replace text in a file", "files__edit_file", edit))
    return "workers = 8" in (folder / "app.ini").read_text()


async def commit(model, folder):
    repository = {"repo_path": str(folder)}
    await model.do(("which files have changed in git", "git__git_status", repository))
    await model.do(
        ("stage files", "git__git_add", {**repository, "files": ["app.ini"]}),
        ("commit changes", "git__git_commit", {**repository, "message": "Use more workers"}),
    )
    return "app.ini" in git(folder, "show", "--stat", "--grep=Use more workers")


async def recent_history(model, folder):
    log = await model.do(("show recent commits", "git__git_log", {"repo_path": str(folder), "max_count": 5}))
    return "Use more workers" in log


async def remember(model, folder):
    entity = {"name": "Billing", "entityType": "service", "observations": ["Is deployed on Fridays"]}
    await model.do(("remember a fact about a service", "memory__create_entities", {"entities": [entity]}))
    return "Fridays" in await model.do(("recall what is known", "memory__search_nodes", {"query": "Billing"}))


async def convert_time(model, folder):
    meeting = {"source_timezone": "Asia/Kolkata", "time": "14:00", "target_timezone": "Asia/Tokyo"}
    return "17:30" in await model.do(("what is 2 pm in India in Tokyo time", "time__convert_time", meeting))


async def archive(model, folder):
    move = {"source": str(folder / "meeting-00.md"), "destination": str(folder / "old/meeting-00.md")}
    await model.do(
        ("make a folder", "files__create_directory", {"path": str(folder / "old")}),
        ("move a file", "files__move_file", move),
    )
    return (folder / "old/meeting-00.md").exists()


async def read_log(model, folder):
    return await model.read(folder / "server.log") == (folder / "server.log").read_text()


TASKS = {
    "Find one line in a 1 MB log": find_line,
    "Read the five lines around it": lines_around,
    "Search 40 files, pick one and read it": pick_and_read,
    "Copy a 35 KB JSON file unchanged": copy_json,
    "Change a setting in a file": change_setting,
    "See what changed, and commit it": commit,
    "Read the recent commits": recent_history,
    "Store a fact, and recall it": remember,
    "Convert a meeting's time": convert_time,
    "Move a file to a new folder": archive,
}


@asynccontextmanager
async def toolway(folder, checkout=None, **settings):
    upstreams = {name: upstream_settings(command) | settings for name, command in all_servers(folder).items()}
    async with serving({"upstreams": upstreams}, checkout=checkout) as gateway:
        yield gateway


def fastmcp_proxy(folder):
    def command(target, port, home):
        (home / "servers.json").write_text(json.dumps(all_servers(folder)))
        return fastmcp("search-proxy")(["servers.json"], port, home)

    return replace(FASTMCP_PROXY, command=command).start(None)


async def measure(opening, kind):
    """The bytes of `tools/list`, a model for each task, and one that has read the whole log."""
    async with AsyncExitStack() as stack:
        fill(folder := stack.enter_context(scratch_folder()))
        server = await stack.enter_async_context(opening(folder))
        client = await server.connect(lambda client: client.request("tools/list", {}))
        for name in "files__read_file", "git__git_status", "memory__read_graph", "time__convert_time":
            await kind(client).need(name, name)  # Every server has started.
        await settle(server.process.pid)
        models = []
        for label, task in {**TASKS, "Read the log": read_log}.items():
            models.append(model := kind(client))
            expect(await task(model, folder), f"{label}: the outcome is wrong ({kind.__name__})")
        listed = decode(await client.request("tools/list", {}))["result"]["tools"]
        return len(encode(listed)), models[:-1], models[-1]


WAYS = {
    "Toolway": (toolway, ThroughToolway),
    "FastMCP": (fastmcp_proxy, ThroughFastMcp),
    "Direct": (partial(toolway, expose=["*"]), Directly),  # Exposed tools and their results pass untouched.
}


async def compare(ways):
    for package in GIT_SERVER, TIME_SERVER:
        package.install()
    listed, models, whole_log = zip(*[await measure(*way) for way in ways.values()], strict=True)

    def total(field):
        return [sum(getattr(model, field) for model in own) for own in models]

    rows = [[label, *(own[at].context_bytes for own in models)] for at, label in enumerate(TASKS)]
    rows += [
        ["All ten", *total("context_bytes")],
        ["Of which searches", *total("search_bytes")],
        ["Round trips", *total("round_trips")],
        ["`tools/list`, on every turn", *listed],
        ["Read the 1 MB log to its end", *(model.context_bytes for model in whole_log)],
    ]
    print_table(["Bytes into the context", *ways], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--earlier", type=Path, help="a checkout of Toolway 0.1")
    earlier = parser.parse_args().earlier
    for package in GIT_SERVER, TIME_SERVER, FASTMCP:
        package.install()
    use_sentence_model()
    namespace.enter()
    uvloop.run(
        compare(
            WAYS
            | ({"Earlier": (partial(toolway, checkout=earlier), ThroughEarlierToolway)} if earlier else {})
        )
    )


if __name__ == "__main__":
    main()
