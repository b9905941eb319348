"""Two callers on the reference memory and everything servers."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.support.client import text_of
from tests.support.running import eventually
from tests.support.teams import KEYWORD, callers, keys, refusal

pytestmark = pytest.mark.external

PROGRAMS = Path(__file__).parents[1] / "node" / "node_modules" / ".bin"


def entity(name):
    return {"entities": [{"name": name, "entityType": "note", "observations": ["private " * 100]}]}


async def names_in_graph(client):
    answer = await client.execute(("memory__read_graph", {}, "{names: entities[].name}"))
    return answer["results"][0]["structuredContent"]["names"]


async def test_each_caller_has_their_own_memory_which_outlasts_the_process(serve, version):
    memory = {
        "command": str(PROGRAMS / "mcp-server-memory"),
        "env": {"MEMORY_FILE_PATH": "${caller.dir}/memory.jsonl"},
    }
    config = {
        "upstreams": {"memory": memory},
        "auth": keys("alice", bob={"deny": "memory/delete_*"}),
        "tool_search": KEYWORD,
    }
    gateway = await serve(config)
    alice, bob = await callers(gateway, "alice", "bob", version=version, path="/mcp?max_output_bytes=600")
    saved = [await each.execute(("memory__create_entities", entity(each.key))) for each in (alice, bob)]
    assert [await names_in_graph(each) for each in (alice, bob)] == [["alice-key"], ["bob-key"]]

    reading = ("gateway__read_result", {"id": saved[0]["resultId"]})
    assert "alice-key" in json.dumps(await alice.execute(reading))
    assert not (await bob.execute(reading))["ok"]
    assert await alice.found("delete_entities", detail="brief", limit=1) == ["memory__delete_entities"]
    assert "delete" not in (await bob.found("delete_entities", detail="brief", limit=1))[0]

    await gateway.reload({**config, "upstreams": {"memory": {**memory, "timeout": "1m"}}})
    assert await names_in_graph(bob) == ["bob-key"]


async def test_on_everything_state_resources_progress_and_questions_stay_with_their_caller(serve, version):
    everything = {"command": str(PROGRAMS / "mcp-server-everything"), "args": ["stdio"], "prefix": "e"}
    gateway = await serve(
        upstreams={"everything": everything}, auth=keys("alice", "bob"), tool_search=KEYWORD
    )
    both_asked = asyncio.Barrier(2)

    async def join(name):
        async def answer(method, params):
            await both_asked.wait()
            return {"action": "accept", "content": {"name": name}}

        return await gateway.client(version, key=f"{name}-key", answer=answer)

    pair = alice, bob = await join("alice"), await join("bob")
    await eventually(lambda: alice.found("elicitation"), timeout=60)
    toggled = [await each.run("e__toggle-subscriber-updates") for each in (alice, bob, alice, bob)]
    assert [each.split()[0] for each in toggled] == ["Started", "Started", "Stopped", "Stopped"]

    file = {"name": "hers.gz", "data": "data:text/plain,private", "outputType": "resourceLink"}
    (link,) = (await alice.execute(("e__gzip-file-as-resource", file)))["results"][0]["content"]
    assert (await alice.request("resources/read", {"uri": link["uri"]}))["contents"][0]["blob"]
    assert (await refusal(bob, "resources/read", {"uri": link["uri"]})).message == "Resource not found"
    assert "hers.gz" not in json.dumps(await bob.request("resources/list"))

    async def work(client, steps):
        (entry,) = (await client.execute(("e__trigger-elicitation-request",)))["results"]
        client.notifications.clear()
        await client.execute(
            ("e__trigger-long-running-operation", {"duration": 0.6, "steps": steps}), progressToken=1
        )
        progress = [
            each["params"] for each in client.notifications if each["method"] == "notifications/progress"
        ]
        return [name for name in ("alice", "bob") if name in text_of(entry)], [
            each["total"] for each in progress
        ]

    assert await asyncio.gather(*map(work, pair, [2, 3])) == [(["alice"], [2, 2]), (["bob"], [3, 3, 3])]
