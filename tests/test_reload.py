"""Reloading the config, and stopping: nothing that is running is lost."""

import asyncio
import json
import signal

import pytest
import yaml

from tests.support import mock
from tests.support.client import ASKABLE, LEGACY, RpcFailure, envelope, listening, messages_in, text_of
from tests.support.running import as_process, eventually, in_process, write_config


async def pid_of(client, upstream):
    return json.loads(await client.run(f"{upstream}__whoami"))["pid"]


async def test_only_changed_upstreams_restart_and_running_calls_finish(serve, upstream, version):
    held = await upstream()
    config = {"upstreams": {"same": mock.stdio(), "changed": mock.stdio(), "removed": {"url": held.url}}}
    gateway = await serve(config)
    client = await gateway.client(version)
    before = [await pid_of(client, name) for name in ("same", "changed")]
    running = asyncio.create_task(client.execute(("removed__hold",), ("removed__echo",)))
    await eventually(lambda: held.gates)

    async with listening(client) as heard:
        await gateway.reload(
            {"upstreams": {"same": mock.stdio(expose=["echo"]), "changed": mock.stdio("legacy", "new")}}
        )
        assert await heard() == ("tools/list_changed", {})
    assert "same__echo" in await client.tools()
    assert await pid_of(client, "same") == before[0]
    assert "its state was reset" in await client.run("changed__echo")
    assert await pid_of(client, "changed") != before[1]
    held.gates[None].set()
    first, second = (await running)["results"]
    assert text_of(first) == "hold ok"
    assert "not found" in text_of(second)
    await eventually(lambda: not held.sessions)


async def test_a_revoked_key_stops_working_at_once(serve, upstream):
    up = await upstream("modern")
    config = {
        "upstreams": {"up": {"url": up.url}},
        "auth": {"keys": {"alice": "alice-key", "bob": "bob-key"}},
    }
    gateway = await serve(config)
    alice, bob = [await gateway.client(LEGACY, key=f"{name}-key") for name in ("alice", "bob")]
    batches = [asyncio.create_task(each.execute(("up__hold",), ("up__recall",))) for each in (alice, bob)]
    await eventually(lambda: up.ran == ["hold", "hold"])

    async with alice.http.get(alice.url, headers=alice.headers_for()) as stream:
        await gateway.reload(
            {
                **config,
                "auth": {"keys": {"alice": "rotated-key", "bob": {"key": "bob-key", "deny": "up/recall"}}},
            }
        )
        assert [message async for message in messages_in(stream)] == []
    with pytest.raises(RpcFailure, match="HTTP 401"):
        await alice.tools()
    up.gates[None].set()
    reasons = [text_of((await batch)["results"][1]) for batch in batches]
    assert "lost its access" in reasons[0]
    assert "not found" in reasons[1]
    assert "recall" not in up.ran


async def test_a_malformed_origin_is_rejected_before_any_of_the_file_applies(serve):
    gateway = await serve(upstreams={}, auth={"keys": {"a": "some-key"}})
    server = {"allowed_origins": ["http://localhost:*"]}
    await gateway.reload({"upstreams": {}, "server": server, "auth": {"keys": {"a": "new-key"}}})
    assert "search_tools" in await (await gateway.client(key="some-key")).tools()


async def test_a_parked_batch_follows_the_new_policy(serve, upstream):
    up = await upstream()
    config = {"upstreams": {"up": {"url": up.url}}, "auth": {"keys": {"a": "some-key"}}}
    gateway = await serve(config)

    async def answer(method, params):
        await gateway.reload({**config, "auth": {"keys": {"a": {"key": "some-key", "deny": "up/recall"}}}})
        return {"action": "accept"}

    client = await gateway.client(key="some-key", answer=answer, capabilities=ASKABLE)
    assert [each["isError"] for each in (await client.execute(("up__ask",), ("up__recall",)))["results"]] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    "keys", [{"a": "new-key"}, {"a": {"key": "some-key", "deny": ["up/e*", "up/g*", "up/note"]}}]
)
async def test_a_call_that_waits_for_its_upstream_follows_the_new_policy(serve, upstream, keys):
    up, started = await upstream("modern"), asyncio.Event()

    async def start_late(request, message):
        await started.wait()

    up.intercept = start_late
    settings = {"url": up.url, "protocol": "modern"}
    upstreams = {"up": {**settings, "expose": ["echo"]}}
    up.tools.append(mock.tool("erase"))
    gateway = await serve(upstreams=upstreams, auth={"keys": {"a": "some-key"}})
    client = await gateway.client(key="some-key")
    calls = asyncio.gather(
        client.call("up__echo"),
        client.run("up__erase"),
        client.request("prompts/get", {"name": "up__greet"}),
        client.request("resources/read", {"uri": "mock://note"}),
        return_exceptions=True,
    )
    await eventually(lambda: next(gateway.gateway.pool.instances()).awaited == 4)
    await gateway.reload({"upstreams": upstreams, "auth": {"keys": keys}})
    started.set()
    assert all("not found" in str(each) or "lost its access" in str(each) for each in await calls)
    assert {"tools/call", "prompts/get", "resources/read"}.isdisjoint(each["method"] for each in up.received)


async def test_a_search_that_waits_for_its_upstream_follows_the_new_policy(serve, upstream):
    up, started = await upstream("modern"), asyncio.Event()

    async def start_late(request, message):
        await started.wait()

    up.intercept = start_late
    config = {"upstreams": {"up": {"url": up.url, "include": ["echo", "recall"]}}}
    gateway = await serve({**config, "auth": {"keys": {"a": "some-key"}}})
    found = asyncio.create_task((await gateway.client(key="some-key")).found())
    await eventually(lambda: next(gateway.gateway.pool.instances()).awaited)
    await gateway.reload({**config, "auth": {"keys": {"a": {"key": "some-key", "deny": "up/echo"}}}})
    started.set()
    assert await found == ["up__recall"]


async def test_the_command_follows_its_file_and_drains_on_sigterm(tmp_path, upstream, http):
    up = await upstream("modern")

    def config(name):
        return {"upstreams": {name: {"url": up.url}}, "tool_search": {"ranking": "keyword"}}

    with as_process(tmp_path, config("first"), http) as gateway:
        client = await gateway.client()

        async def serves(name):
            return f"{name}__echo" in await client.found("echo")

        write_config(tmp_path, config("renamed"))
        await eventually(lambda: serves("renamed"))

        (tmp_path / "target.yaml").write_text(yaml.safe_dump(config("linked")))
        (tmp_path / "link").symlink_to("target.yaml")
        (tmp_path / "link").replace(gateway.config)
        await eventually(lambda: serves("linked"))

        for count, bad in enumerate(["upstreams: [", "upstreams: {}\nredis: redis://127.0.0.1:1"], 1):
            write_config(tmp_path, bad)
            gateway.process.send_signal(signal.SIGHUP)
            await eventually(lambda count=count: len(gateway.events("config.rejected")) >= count)
        assert "config.yaml:1" in gateway.events("config.rejected")[0]["reason"]
        assert "`redis` cannot change" in gateway.events("config.rejected")[-1]["reason"]
        assert await serves("linked")

        running = asyncio.create_task(
            client.call("execute_tools", {"calls": [{"name": "linked__hold"}, {"name": "linked__echo"}]})
        )
        await eventually(lambda: up.gates)
        async with client.post(client.message("subscriptions/listen", {"notifications": {}})) as stream:
            gateway.process.terminate()
            assert [("result" in message) async for message in messages_in(stream)] == [False, True]
        up.gates[None].set()
        assert envelope(await running)["ok"]
        assert await asyncio.to_thread(gateway.process.wait) == 0
    assert not gateway.events("task.failed")


async def test_a_legacy_upstream_hears_that_its_call_outlasted_the_drain(tmp_path, upstream, http):
    up = await upstream("legacy")

    async def far_away(request, message):
        if message.get("method") == "notifications/cancelled":
            await asyncio.sleep(0.1)

    up.intercept = far_away
    config = {"upstreams": {"up": {"url": up.url, "expose": "*"}}, "server": {"drain_timeout": 0.01}}
    async with in_process(tmp_path, config, http) as gateway:
        running = asyncio.create_task((await gateway.client()).call("up__hold"))
        await eventually(lambda: up.gates)
    with pytest.raises(RpcFailure, match="outcome is unknown"):
        await running
    assert await eventually(lambda: up.cancelled, timeout=5) == ["hold"]


async def test_a_drain_has_a_limit(tmp_path, upstream, http):
    up = await upstream("modern")
    with as_process(
        tmp_path,
        {"upstreams": {"up": {"url": up.url, "expose": "*"}}, "server": {"drain_timeout": 0.2}},
        http,
    ) as gateway:
        running = asyncio.create_task((await gateway.client()).call("up__hold"))
        await eventually(lambda: up.gates)
        gateway.process.terminate()
        with pytest.raises(RpcFailure, match="outcome is unknown"):
            await running
        assert await asyncio.to_thread(gateway.process.wait) == 0
    assert await eventually(lambda: up.cancelled) == ["hold"]
