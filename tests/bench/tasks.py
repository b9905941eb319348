"""What four tasks cost a model, in bytes of context and round trips: connected directly, and through Toolway.

    python -m tests.bench.tasks

It runs the real filesystem, git and memory servers, so it needs git, and `npm ci` in `tests/node`.
The calls are scripted, the fewest that each way allows, and every outcome is verified.
"""

import json
import random
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
from msgspec.json import decode, encode

from tests.bench.clients import expect, over_stdio
from tests.bench.contenders import serving, upstream_settings
from tests.bench.model import Model, step
from tests.bench.packages import GIT_SERVER
from tests.bench.processes import bare_environment, scratch_folder
from tests.bench.tables import print_table

NODE_PROGRAMS = Path(__file__).parents[1] / "node/node_modules/.bin"
NEEDLE = "ERROR the disk is full"
READ = "files__read_text_file"
# What a model would ask before these tasks, and the tool that it has to find.
QUERIES = {
    "read a text file": READ,
    "search for files": "files__search_files",
    "write a file": "files__write_file",
}


def servers(folder):
    return {
        "files": [str(NODE_PROGRAMS / "mcp-server-filesystem"), str(folder)],
        "git": [str(GIT_SERVER.program("mcp-server-git")), "--repository", str(folder)],
        "memory": [str(NODE_PROGRAMS / "mcp-server-memory")],
    }


def fill(folder):
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    seeded = random.Random(0)
    lines = [f'{n:06} INFO "GET /orders/{seeded.getrandbits(64):016x}" 200 OK\n' for n in range(20_000)]
    lines[13_579] = f"013579 {NEEDLE}\n"
    (folder / "server.log").write_text("".join(lines))
    for n in range(40):
        (folder / f"meeting-{n:02}.md").write_text(f"# Meeting {n}\n" + f"- Point of meeting {n}.\n" * 80)
    # Tabs, escapes, 1.0 and long integers would not survive being parsed and written again.
    orders = [{"id": seeded.getrandbits(80), "city": "Zürich", "weight": 1.0} for _ in range(400)]
    (folder / "orders.json").write_text(json.dumps({"orders": orders}, indent="\t") + "\n")


class Directly(Model):
    async def read(self, path):
        return await self.call("read_text_file", {"path": str(path)})

    async def find_line(self, path, text):
        return [line for line in (await self.read(path)).split("\n") if text in line]

    async def pick_and_read(self, folder, pattern, text):
        found = await self.call("search_files", {"path": str(folder), "pattern": pattern})
        return await self.read(next(path for path in found.split("\n") if text in path))

    async def copy(self, source, target):
        await self.call("write_file", {"path": str(target), "content": await self.read(source)})


def lines_with(text):
    return f"split(@, `\"\\n\"`)[?contains(@, '{text}')]"


class ThroughToolway(Model):
    async def read(self, path):
        return await self.read_to_the_end(await self.overflow(step(READ, path=str(path))))

    async def find_line(self, path, text):
        return await self.data(step(READ, lines_with(text), path=str(path)))

    async def pick_and_read(self, folder, pattern, text):
        pick = lines_with(text) + " | [0]"
        search = step("files__search_files", pick, path=str(folder), pattern=pattern)
        return (await self.data(search, step(READ, path={"$result": 0, "select": pick})))["content"]

    async def copy(self, source, target):
        write = step("files__write_file", path=str(target), content={"$result": 0})
        await self.execute(step(READ, "keys(@)", path=str(source)), write)


async def read_log(model, folder):
    return await model.read(folder / "server.log") == (folder / "server.log").read_text()


async def find_line(model, folder):
    return await model.find_line(folder / "server.log", NEEDLE) == [f"013579 {NEEDLE}"]


async def pick_and_read(model, folder):
    return await model.pick_and_read(folder, "*.md", "meeting-27") == (folder / "meeting-27.md").read_text()


async def copy_json(model, folder):
    source, target = folder / "orders.json", folder / f"{type(model).__name__}.json"
    await model.copy(source, target)
    return target.read_bytes() == source.read_bytes()


TASKS = {
    "Read a 1 MB log to its end": read_log,
    "Find one line in it": find_line,
    "Search 40 files, pick one and read it": pick_and_read,
    "Copy a 35 KB JSON file unchanged": copy_json,
}


def cost(model):
    return [model.round_trips, model.context_bytes, model.largest_answer]


async def listed(client):
    return decode(await client.request("tools/list", {}))["result"]["tools"]


async def look_up_tools(client):
    model = Model(client)
    for query, tool in QUERIES.items():
        found = await model.call("search_tools", {"query": query, "limit": 3})
        expect(f'"{tool}"' in found, f"[{query}] did not find {tool}: {found}")
    return model


async def compare(folder, direct, gateway):
    own = [tool for client in direct.values() for tool in await listed(client)]
    listings = {"Direct": own, "Toolway": await listed(gateway)}
    print_table(
        ["tools/list", "Tools", "Bytes"], [[way, len(t), len(encode(t))] for way, t in listings.items()]
    )

    rows = [["Look up the three tools, once", "Toolway", *cost(await look_up_tools(gateway))]]
    for label, task in TASKS.items():
        for way, model in {"Direct": Directly(direct["files"]), "Toolway": ThroughToolway(gateway)}.items():
            expect(await task(model, folder), f"{label}: the outcome is wrong ({way})")
            rows.append([label, way, *cost(model)])
    print_table(["Task", "Way", "Round trips", "Bytes into the context", "Largest answer"], rows)


async def main():
    GIT_SERVER.install()
    async with AsyncExitStack() as stack:
        fill(folder := stack.enter_context(scratch_folder()))
        options = {"env": bare_environment(folder), "stderr": subprocess.DEVNULL}
        direct, upstreams = {}, {}
        for name, command in servers(folder).items():
            direct[name] = await stack.enter_async_context(over_stdio(command, "legacy", **options))
            upstreams[name] = upstream_settings(command)
        gateway = await stack.enter_async_context(serving({"upstreams": upstreams}))
        one_call_each = [
            step("files__list_allowed_directories"),
            step("git__git_status", repo_path=str(folder)),
            step("memory__read_graph"),
        ]
        client = await gateway.connect(lambda client: Model(client).execute(*one_call_each))
        await compare(folder, direct, client)


if __name__ == "__main__":
    uvloop.run(main())
