"""Legacy sessions without a session table, request ids, cancellation and older revisions."""

import asyncio
import gc
import json
import tracemalloc

import pytest

from gateway.telemetry.logs import flush_logs
from tests.support.client import LEGACY, MODERN, Client, RpcFailure, text_of
from tests.support.running import eventually


@pytest.fixture
async def up(upstream):
    return await upstream("legacy")


@pytest.fixture
async def gateway(serve, up):
    return await serve(upstreams={"up": {"url": up.url}, "direct": {"url": up.url, "expose": ["*"]}})


async def test_a_session_survives_a_restart_and_an_unknown_one_is_404(serve, gateway, up, http):
    client = await gateway.client(LEGACY)
    client.url = (await serve(upstreams={"up": {"url": up.url}})).url + "/mcp"
    assert await client.run("up__echo", {"text": "still here"}) == "still here"

    client.session = "made-up"
    with pytest.raises(RpcFailure) as unknown:
        await client.tools()
    assert unknown.value.status == 404
    assert (await client.connect()).session != "made-up"


async def test_delete_ends_a_session_and_its_stream(gateway, http):
    client = await gateway.client(LEGACY)
    async with http.get(client.url, headers=client.headers_for()) as stream:
        async with http.delete(client.url, headers=client.headers_for()) as response:
            assert response.status == 204
        assert b"data:" not in await stream.read()
    with pytest.raises(RpcFailure, match="HTTP 404"):
        await client.tools()


async def test_sessions_that_are_never_deleted_keep_no_memory(gateway):
    async def initialize(times):
        for _ in range(times):
            await gateway.client(LEGACY)
        gc.collect()
        return tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, f"*/gateway/{part}/*") for part in ("server", "protocol", "store")]
        )

    # Python 3.11 can crash if tracing stops while a thread runs, so the search index is built first.
    await (await gateway.client(LEGACY)).search("echo")
    tracemalloc.start()
    try:
        before, after = await initialize(10), await initialize(200)
    finally:
        flush_logs()
        tracemalloc.stop()
    assert sum(change.count_diff for change in after.compare_to(before, "filename")) < 100


@pytest.mark.parametrize(
    ("asked", "agreed"), [("2024-11-05",) * 2, ("2025-06-18",) * 2, ("2099-01-01", LEGACY)]
)
async def test_the_version_is_echoed_if_it_is_supported(gateway, http, asked, agreed):
    params = {"protocolVersion": asked, "capabilities": {}}
    async with http.post(
        gateway.url + "/mcp", json={"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}
    ) as response:
        answer = await response.json()
    assert (answer["id"], answer["result"]["protocolVersion"]) == (0, agreed)


async def test_two_calls_with_one_id_are_both_served_and_neither_is_cancelled(gateway, up):
    client = await gateway.client(LEGACY)
    calls = [
        asyncio.create_task(
            client.request("tools/call", {"name": "direct__hold", "arguments": {"gate": gate}}, 1)
        )
        for gate in "ab"
    ]
    await eventually(lambda: len(up.gates) == 2)
    await client.notify("notifications/cancelled", {"requestId": 1})
    for gate, call in zip("ab", calls, strict=True):
        up.gates[gate].set()
        assert text_of(await call) == "hold ok"


async def test_two_clients_with_one_token_each_get_their_own_progress(gateway):
    clients = [await gateway.client(version) for version in (LEGACY, MODERN)]
    await asyncio.gather(
        *(
            c.call("direct__progress", {"steps": n, "pause": 0.005}, progressToken=1)
            for c, n in zip(clients, (2, 3), strict=True)
        )
    )
    for client, steps in zip(clients, (2, 3), strict=True):
        expected = [
            {"progressToken": 1, "progress": n, "total": steps, "message": f"step {n}"}
            for n in range(1, steps + 1)
        ]
        assert [message["params"] for message in client.notifications] == expected
    quiet = await gateway.client()
    await quiet.call("direct__progress")
    assert quiet.notifications == []


def batch(*names):
    return {"name": "execute_tools", "arguments": {"calls": [{"name": f"up__{name}"} for name in names]}}


async def test_only_its_own_session_cancels_a_batch_and_no_further_call_starts(gateway, up):
    client, other = await gateway.client(LEGACY), await gateway.client(LEGACY)
    running = asyncio.create_task(client.request("tools/call", batch("echo", "hold", "recall"), 7))
    await eventually(lambda: up.gates)
    await other.notify("notifications/cancelled", {"requestId": 7})
    await client.notify("notifications/cancelled", {"requestId": "7"})
    await other.run("up__echo")
    assert not up.cancelled
    await client.notify("notifications/cancelled", {"requestId": 7})
    assert await running is None
    await eventually(lambda: up.cancelled == ["hold"])
    assert "recall" not in up.ran


async def test_a_disconnect_cancels_a_modern_call_and_lets_a_legacy_one_finish(gateway, up, version, http):
    client = await gateway.client(version)
    params = {**batch("hold", "recall"), "_meta": {"progressToken": 1}}
    async with client.post(client.message("tools/call", params)) as response:
        response.close()
    if version == LEGACY:
        await client.run("up__echo")
        up.gates[None].set()

    async def settled():
        async with http.get(gateway.url + "/metrics") as metrics:
            return "toolway_open_requests 0.0" in await metrics.text()

    await eventually(settled)
    await eventually(lambda: up.cancelled == (["hold"] if version == MODERN else []))
    assert "recall" not in up.ran


async def test_arrays_are_served_in_the_one_revision_that_has_them(gateway, http):
    client = await gateway.client("2025-03-26")
    echo = client.message("tools/call", {"name": "direct__echo", "arguments": {"text": "a"}}, "x")
    note = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    async with http.post(
        client.url, json=[echo, note, client.message("nope", {}, 2)], headers=client.headers_for()
    ) as response:
        first, second = await response.json()
    assert (first["id"], text_of(first["result"]), second["error"]["code"]) == ("x", "a", -32601)
    async with http.post(client.url, json=[note], headers=client.headers_for()) as response:
        assert response.status == 202
    newer = await gateway.client(LEGACY)
    async with http.post(client.url, json=[echo], headers=newer.headers_for()) as response:
        assert (response.status, (await response.json())["error"]["code"]) == (400, -32600)


async def test_newer_features_of_a_result_are_converted_for_older_clients(serve, upstream, http):
    up = await upstream("modern")
    up.tools[1] = {**up.tools[1], "outputSchema": {"type": "array"}}
    gateway = await serve(upstreams={"up": {"url": up.url, "expose": ["*"]}})
    link = {"type": "resource_link", "uri": "mock://note", "name": "note"}
    audio = {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}
    result = {"content": [link, audio], "structuredContent": [1, 2]}

    async def seen_by(version):
        client = await gateway.client(version)
        return await client.call("up__reply", {"result": result}), (await client.tools())["up__reply"]

    answer, tool = await seen_by(MODERN)
    assert (answer["content"], answer["structuredContent"], tool["outputSchema"]) == (
        [link, audio],
        [1, 2],
        {"type": "array"},
    )
    answer, tool = await seen_by(LEGACY)
    assert answer == {"content": [link, audio, {"type": "text", "text": "[1,2]"}]}
    assert "outputSchema" not in tool
    first, second, _ = (await seen_by("2024-11-05"))[0]["content"]
    assert json.loads(first["text"]) == link
    assert second["resource"]["blob"] == "AAAA"


async def test_a_client_that_never_initialized_is_still_served(gateway, http):
    client = Client(http, gateway.url + "/mcp", LEGACY)
    assert await client.run("up__echo", {"text": "hi"}) == "hi"
    with pytest.raises(RpcFailure, match="needs a session"):
        await client.request("logging/setLevel", {"level": "info"})
