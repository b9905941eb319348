"""Whatever a real server does for the official SDK, it does through a batch, with the same data.

Each server runs twice, in twin folders: once as the SDK's own child, and once behind a gateway.
"""

import asyncio
import base64
import json
import re
import shutil
import subprocess

import mcp
import pytest
from aiohttp import web
from mcp.client.stdio import StdioServerParameters, stdio_client

from tests.metatools.everyday_calls import CALLS, PAGE, SERVERS
from tests.metatools.rig import KEYWORD
from tests.support.client import envelope
from tests.support.programs import Valkey

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]  # The first run installs the servers.

DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
ENVIRONMENT = {"MEMORY_FILE_PATH": "DIR/memory.jsonl", "FASTMCP_CHECK_FOR_UPDATES": "off"}
# What differs between two runs of one server: the folder, times and commit hashes.
VARYING = re.compile(r"twin-[01]|\d\d?[:-]\d\d[:-]\d\d([.-]\d+Z)?|\b[0-9a-f]{40}\b")


def test_the_calls_reach_a_hundred_tools_of_twelve_servers():
    assert len(CALLS) == len(SERVERS) >= 12
    assert sum(len(dict(calls)) for calls in CALLS.values()) >= 100


@pytest.fixture
async def places(tmp_path, aiohttp_server, server):
    """For each twin, what the capitals in its command and its calls stand for."""

    async def page(request):
        return web.Response(text=PAGE, content_type="text/html")

    (app := web.Application()).router.add_get("/", page)
    shared = {"PAGE": str((await aiohttp_server(app)).make_url("/")), "CHROMIUM": shutil.which("chromium")}
    twins = []
    for number in range(2):
        (folder := tmp_path.resolve() / f"twin-{number}").mkdir()
        (folder / "notes.txt").write_text("one\r\ntwo é\n")
        (folder / "dot.png").write_bytes(base64.b64decode(DOT))
        subprocess.run(["git", "init", "--quiet", folder], check=True)
        twins.append({**shared, "DIR": str(folder), "DB": str(number)})
    if server != "redis":
        yield twins
        return
    with Valkey(tmp_path) as valkey:
        yield [{**twin, "PORT": str(valkey.port)} for twin in twins]


def filled(value, place):
    return json.loads(
        re.sub(rf"\b({'|'.join(place)})\b", lambda word: place[word[0]], json.dumps(value, default=str))
    )


def steady(value):
    return json.loads(VARYING.sub("", json.dumps(value)))


async def directly(server, place):
    command, *args = filled(SERVERS[server][1], place)
    child = StdioServerParameters(
        command=command, args=args, env=filled(ENVIRONMENT, place), cwd=place["DIR"]
    )
    async with (
        stdio_client(child, errlog=subprocess.DEVNULL) as streams,
        mcp.ClientSession(*streams) as session,
    ):
        await session.initialize()
        results = [
            await session.call_tool(name, arguments) for name, arguments in filled(CALLS[server], place)
        ]
    return [each.model_dump(mode="json", by_alias=True, exclude_unset=True) for each in results]


async def through_a_batch(server, place, serve):
    command, *args = filled(SERVERS[server][1], place)
    upstream = {"command": command, "args": args, "env": filled(ENVIRONMENT, place), "cwd": place["DIR"]}
    client = await (await serve(upstreams={"up": upstream}, tool_search=KEYWORD)).client()
    calls = [
        {"name": f"up__{name}", "arguments": arguments} for name, arguments in filled(CALLS[server], place)
    ]
    result = await client.call("execute_tools", {"calls": calls})

    def restored(value):
        if isinstance(value, list):
            return [restored(each) for each in value]
        if not isinstance(value, dict):
            return value
        return (
            result["content"][value["attachment"]]
            if "attachment" in value
            else {k: restored(v) for k, v in value.items()}
        )

    answer = envelope(result)
    assert answer["ok"], answer.get("error") or answer["results"][-1]
    return restored(answer["results"])


def repeats(block, structured):
    """Whether a block only says what the structured content does, or its only value, or one item of that."""
    if block["type"] != "text" or structured is None:
        return False
    values = [structured, *(structured.values() if len(structured) == 1 else [])]
    values += values[-1] if isinstance(values[-1], list) else []
    try:
        return block["text"] in values or json.loads(block["text"]) in values
    except ValueError:
        return False


@pytest.mark.parametrize("server", SERVERS)
async def test_a_batch_gets_what_the_sdk_gets(server, places, serve):
    if package := SERVERS[server][0]:
        package.install()
    async with asyncio.TaskGroup() as group:
        direct = group.create_task(directly(server, places[0]))
        entries = await through_a_batch(server, places[1], serve)
    results = direct.result()

    for (name, _), result, entry in zip(CALLS[server], steady(results), steady(entries), strict=True):
        assert not result.get("isError"), (name, result)
        structured = result.get("structuredContent")
        assert entry.get("structuredContent") == structured, name
        assert entry["content"] == [each for each in result["content"] if not repeats(each, structured)], name
