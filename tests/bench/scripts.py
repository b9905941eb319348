"""What four tasks cost a model as direct calls and as one script, and how long an empty script takes.

    python -m tests.bench.scripts

It runs the real filesystem, memory, SQLite and Redis servers, so it needs `valkey-server`, and `npm ci` in
`tests/node`. The calls are scripted, and both ways must reach the same outcome.
"""

import sqlite3
import statistics
import subprocess
import time
from ast import literal_eval
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, closing

import uvloop
from msgspec.json import decode, encode

from tests.bench.clients import expect, over_stdio
from tests.bench.contenders import HERE, Contender, serving, upstream_settings
from tests.bench.model import Model
from tests.bench.packages import FASTMCP, Package
from tests.bench.processes import bare_environment, scratch_folder
from tests.bench.tables import print_table
from tests.metatools.everyday_calls import REDIS, SQLITE
from tests.support.programs import NODE_PROGRAMS, Valkey

CODE_MODE = Package("pypi", "pydantic-monty", "1.7.0", (f"fastmcp=={FASTMCP.version}", *FASTMCP.extras))
NAMES = ["a.md", "b.md", "c.md", "gone.md", "e.md", "f.md"]


async def edit_directly(model, folder):
    for path in (
        await model("files").call("search_files", {"path": f"{folder}/direct", "pattern": "*.md"})
    ).split("\n"):
        await model("files").call(
            "edit_file", {"path": path, "edits": [{"oldText": "draft", "newText": "final"}]}
        )
    return sum("final" in each.read_text() for each in (folder / "direct").iterdir())


EDIT = """\
paths = (await files__search_files(path="DIR/script", pattern="*.md")).split("\\n")
for path in paths:
    await files__edit_file(path=path, edits=[{"oldText": "draft", "newText": "final"}])
return len(paths)"""


async def join_directly(model, folder):
    graph = decode(await model("memory").call("search_nodes", {"query": "key account"}))
    rows = await model("sql").call("read_query", {"query": "SELECT id, customer FROM orders WHERE late"})
    names = {each["name"] for each in graph["entities"]}
    return [row["id"] for row in literal_eval(rows) if row["customer"] in names]


JOIN = """\
graph, rows = await asyncio.gather(
    memory__search_nodes(query="key account"),
    sql__read_query(query="SELECT id, customer FROM orders WHERE late"))
names = {e["name"] for e in graph["entities"]}
return [int(id) for id, name in re.findall(r"'id': (\\d+), 'customer': '(.*?)'", rows) if name in names]"""


async def page_directly(model, folder):
    counts, cursor = Counter(), 0
    while True:
        page = decode(await model("redis").call("scan_keys", {"cursor": cursor}))
        counts.update(key.split(":")[0] for key in page["keys"])
        if not (cursor := page["cursor"]):
            return counts


PAGE = """\
counts, cursor = collections.Counter(), 0
while True:
    page = await redis__scan_keys(cursor=cursor)
    counts.update(key.split(":")[0] for key in page["keys"])
    if not (cursor := page["cursor"]):
        return counts"""


async def stat_directly(model, folder):
    sizes = {}
    for name in NAMES:
        info = await model("files").call(
            "get_file_info", {"path": f"{folder}/{name}"}, fails=name == "gone.md"
        )
        sizes[name] = None if name == "gone.md" else int(info.split()[1])
    return list(sizes.values())


STAT = (
    f'infos = await asyncio.gather(*[files__get_file_info(path="DIR/" + n) for n in {NAMES}], '
    "return_exceptions=True)\n"
    "[int(i.split()[1]) if isinstance(i, str) else None for i in infos]"
)

TASKS = {
    "Edit each of 30 files": (edit_directly, EDIT),
    "Join two servers' data": (join_directly, JOIN),
    "Page through 500 keys": (page_directly, PAGE),
    "Stat six files, one missing": (stat_directly, STAT),
}


def fill(folder, valkey):
    for way in ("direct", "script"):
        (folder / way).mkdir()
        for n in range(30):
            (folder / way / f"meeting-{n:02}.md").write_text(
                f"# Meeting {n}\nStatus: draft\n\n- One point.\n"
            )
    for size, name in enumerate(set(NAMES) - {"gone.md"}):
        (folder / name).write_text("x" * 100 * size)
    with closing(sqlite3.connect(folder / "shop.db")) as database, database:
        database.execute("CREATE TABLE orders (id, customer, late)")
        database.executemany(
            "INSERT INTO orders VALUES (?, ?, ?)", [(n, f"Firm {n % 97}", n % 5 == 0) for n in range(500)]
        )
    firms = [
        {
            "type": "entity",
            "name": f"Firm {n}",
            "entityType": "customer",
            "observations": ["key account"] * (n % 6 == 0),
        }
        for n in range(97)
    ]
    (folder / "memory.jsonl").write_bytes(b"\n".join(map(encode, firms)))
    valkey.ask("MSET", *(word for n in range(500) for word in (f"{('cart', 'order', 'user')[n % 3]}:{n}", n)))


@asynccontextmanager
async def shop():
    """A folder, a client of each server, and a client of a gateway in front of the same servers."""
    for package in (REDIS, SQLITE):
        package.install()
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        fill(folder, valkey := stack.enter_context(Valkey(folder)))
        commands = {
            "files": [NODE_PROGRAMS / "mcp-server-filesystem", folder],
            "memory": ["env", f"MEMORY_FILE_PATH={folder}/memory.jsonl", NODE_PROGRAMS / "mcp-server-memory"],
            "sql": [SQLITE.program("mcp-server-sqlite"), "--db-path", folder / "shop.db"],
            "redis": [REDIS.program("redis-mcp-server"), "--url", valkey.url],
        }
        options = {"env": bare_environment(folder), "stderr": subprocess.DEVNULL}
        direct, upstreams = {}, {}
        for name, command in commands.items():
            upstreams[name] = upstream_settings(command := list(map(str, command)))
            direct[name] = await stack.enter_async_context(over_stdio(command, "legacy", **options))
        gateway = await stack.enter_async_context(
            serving({"upstreams": upstreams, "tool_search": {"ranking": "keyword"}})
        )
        yield (
            folder,
            direct,
            await gateway.connect(lambda client: client.call("execute_tools", {"script": "1"})),
        )


async def costs(folder, direct, client):
    """For each task: its name, the round trips and bytes of direct calls, and the same for a script."""
    rows = []
    for name, (directly, script) in TASKS.items():
        models, scripted = {server: Model(each) for server, each in direct.items()}, Model(client)
        outcome = await directly(models.get, folder)
        answer = decode(await scripted.call("execute_tools", {"script": script.replace("DIR", str(folder))}))
        expect(outcome and answer["value"] == outcome, f"{name}: {answer} is not {outcome}")
        trips, size = (
            sum(getattr(each, key) for each in models.values()) for key in ("round_trips", "context_bytes")
        )
        rows.append([name, trips, size, scripted.round_trips, scripted.context_bytes])
    expect(
        all("final" in each.read_text() for each in (folder / "script").iterdir()), "a file was not edited"
    )
    return rows


async def empty_scripts(client):
    """Median milliseconds from request to answer, in turns, so that both see the same machine."""
    CODE_MODE.install()
    command = [CODE_MODE.program("python"), HERE / "fastmcp_server.py", "code"]
    async with Contender("FastMCP", lambda target, port, home: [*command, port]).start([]) as peer:
        other = await peer.connect(lambda client: client.call("execute", {"code": "return 1"}))
        runs = {
            "Toolway": lambda: client.call("execute_tools", {"script": "return 1"}),
            "FastMCP": lambda: other.call("execute", {"code": "return 1"}),
        }
        times = {name: [] for name in runs}
        for _ in range(10):
            for name, run in runs.items():
                for _ in range(30):
                    started = time.perf_counter()
                    await run()
                    times[name].append(1000 * (time.perf_counter() - started))
    return [
        [name, statistics.median(each), statistics.quantiles(each, n=100)[98]] for name, each in times.items()
    ]


async def main():
    async with shop() as (folder, direct, client):
        rows = [[*row, f"{row[4] / row[2]:.0%}"] for row in await costs(folder, direct, client)]
        print_table(["Task", "Direct: round trips", "Bytes", "Script: round trips", "Bytes", "Share"], rows)
        print_table(["An empty script", "p50 ms", "p99 ms"], await empty_scripts(client))


if __name__ == "__main__":
    uvloop.run(main())
