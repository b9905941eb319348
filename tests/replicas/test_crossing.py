"""Any replica takes any request. A client's consecutive requests go to different replicas."""

import asyncio
import json
from dataclasses import replace

import pytest

from gateway.config import ConfigError
from gateway.server import forwarding
from gateway.store import bus
from tests.support import mock
from tests.support.client import (
    ASKABLE,
    LEGACY,
    MODERN,
    RpcFailure,
    envelope,
    listening,
    messages_in,
    text_of,
)
from tests.support.mock import tool
from tests.support.running import eventually

ACCEPT = {"action": "accept", "content": {"name": "Ada"}}
KEYS = {"keys": {"alice": "alice-key", "bob": "bob-key"}}
LONG = "".join(f"line {number}\n" for number in range(400))


async def accept(method, params):
    return ACCEPT


def batch(*names):
    return {"name": "execute_tools", "arguments": {"calls": [{"name": f"up__{name}"} for name in names]}}


def retry(request, asked):
    answers = dict.fromkeys(asked["inputRequests"], ACCEPT)
    return {**request, "requestState": asked["requestState"], "inputResponses": answers}


async def on_each(either, version=MODERN, **options):
    """One client, as each replica meets it."""
    first = await either.replicas[0].client(version, **options)
    return first, replace(first, url=f"{either.replicas[1].url}/mcp")


async def test_an_overflow_is_read_on_the_other_replica_by_its_caller_alone(either, upstream):
    await either.start(
        upstreams={"up": {"url": (await upstream()).url}}, tool_search={"max_output_bytes": 1000}, auth=KEYS
    )
    alice, bob = await either.client(key="alice-key"), await either.client(key="bob-key")
    reading = {"id": (await alice.execute(("up__echo", {"text": LONG})))["resultId"], "offset": 0}
    text = ""
    while reading["offset"] is not None:
        page = (await alice.execute(("gateway__read_result", reading)))["results"][0]["structuredContent"]
        text, reading["offset"] = text + page["text"], page["nextOffset"]
    assert text == LONG
    assert "never yours" in await bob.run("gateway__read_result", {"id": reading["id"]})


async def test_questions_are_answered_through_the_other_replica(either, upstream, version):
    ups = {era: await upstream(era) for era in ("legacy", "modern")}
    await either.start(upstreams={era: {"url": up.url} for era, up in ups.items()})
    client = await either.client(version, answer=accept)
    for era, up in ups.items():
        answer = await client.execute(*((f"{era}__{name}",) for name in ("echo", "ask", "ask", "recall")))
        assert [json.loads(text_of(each)) for each in answer["results"][1:3]] == [ACCEPT, ACCEPT]
        assert up.ran == ["echo", "ask", "ask", "recall"]


async def test_an_answer_that_its_replica_did_not_hear_is_refused_and_can_be_sent_again(
    pair, upstream, monkeypatch
):
    async def status_of_answering(question):
        async with there.post({"jsonrpc": "2.0", "id": question["id"], "result": ACCEPT}) as response:
            return response.status

    monkeypatch.setattr(bus, "SECOND_TRY_AFTER", 0)
    await pair.start(upstreams={"up": {"url": (await upstream()).url}})
    here, there = await on_each(pair, LEGACY, capabilities=ASKABLE)
    async with here.post(here.message("tools/call", batch("ask"))) as response:
        question = await anext(messages := messages_in(response))
        with monkeypatch.context() as unsubscribed:  # As just after a restart of Redis.
            unsubscribed.setattr(pair.store, "listeners", [])
            assert await status_of_answering(question) == 503
        assert await status_of_answering(question) == 202
        (reply,) = [each async for each in messages]
    assert envelope(reply["result"])["ok"]


async def test_a_forwarded_retry_streams_its_progress_and_works_once_for_its_caller(either, upstream):
    up = await upstream()
    await either.start(upstreams={"up": {"url": up.url}}, auth=KEYS)
    owner, other = await on_each(either, key="alice-key", capabilities=ASKABLE)
    asked = await owner.request_once("tools/call", request := batch("ask", "hold"))
    with pytest.raises(RpcFailure, match="unknown, used or expired"):
        await replace(other, key="bob-key").request_once("tools/call", retry(request, asked))

    again = {**retry(request, asked), "_meta": {"progressToken": "t"}}
    running = asyncio.create_task(other.request_once("tools/call", again))
    await eventually(
        lambda: any("step 1" in each["params"].get("message", "") for each in other.notifications)
    )
    up.gates[None].set()
    assert envelope(await running)["ok"]
    with pytest.raises(RpcFailure, match="unknown, used or expired"):
        await other.request_once("tools/call", again)
    assert up.ran == ["ask", "hold"]


async def test_a_legacy_cancellation_reaches_the_replica_that_runs_the_call(either, upstream, era):
    up = await upstream(era)
    await either.start(upstreams={"up": {"url": up.url}})
    client = await either.client(LEGACY)
    running = asyncio.create_task(client.request("tools/call", batch("hold", "echo"), "held"))
    await eventually(lambda: up.ran)
    await client.notify("notifications/cancelled", {"requestId": "held"})
    assert await running is None
    await eventually(lambda: up.cancelled == ["hold"])
    assert up.ran == ["hold"]


async def test_a_modern_client_that_leaves_one_replica_cancels_its_call_on_the_other(either, upstream, era):
    up = await upstream(era)
    await either.start(upstreams={"up": {"url": up.url}})
    client = await either.client(answer=accept)
    running = asyncio.create_task(client.request("tools/call", batch("ask", "hold", "echo")))
    await eventually(lambda: "hold" in up.ran)
    running.cancel()
    await eventually(lambda: up.cancelled == ["hold"])
    assert up.ran == ["ask", "hold"]


async def test_a_rate_limit_counts_the_calls_of_both(either, upstream):
    up = await upstream()
    await either.start(upstreams={"up": {"url": up.url}}, auth={**KEYS, "limits": {"calls_per_minute": 3}})
    alice, bob = await either.client(key="alice-key"), await either.client(key="bob-key")
    answers = [await client.run("up__echo", {"text": "ran"}) for client in [alice] * 5 + [bob]]
    assert ["3 calls a minute" in each for each in answers] == [False, False, False, True, True, False]
    assert len(up.ran) == 4


async def test_a_legacy_session_has_one_log_level_and_one_end(either, upstream):
    up = await upstream()
    await either.start(upstreams={"up": {"url": up.url}})
    first, second = await on_each(either, LEGACY)
    logs = [{"method": "notifications/message", "params": {"level": each}} for each in ("info", "error")]
    await first.request("logging/setLevel", {"level": "warning"})
    await second.execute(("up__reply", {"notify": logs, "result": {"content": []}}))
    assert [each["params"]["level"] for each in second.notifications] == ["error"]
    # No replica may raise the level of the upstream's session over what another's client wants.
    levels = [each["params"]["level"] for each in up.received if each.get("method") == "logging/setLevel"]
    assert levels == ["debug"]

    async with first.http.get(first.url, headers=first.headers_for()) as stream:
        async with second.http.delete(second.url, headers=second.headers_for()) as ended:
            assert ended.status == 204
        assert [message async for message in messages_in(stream)] == []
    with pytest.raises(RpcFailure, match="HTTP 404"):
        await first.tools()


async def test_each_caller_has_one_upstream_session_even_after_the_upstream_restarts(either, upstream):
    up = await upstream()
    await either.start(upstreams={"up": {"url": up.url}}, auth=KEYS)
    alice, bob = await either.client(key="alice-key"), await either.client(key="bob-key")
    for value in ("before", "after"):
        await alice.run("up__remember", {"value": value})
        recalled = [await client.run("up__recall") for client in (alice, alice, bob, bob)]
        assert [text.split("\n")[0] for text in recalled] == [value, value, "nothing", "nothing"]
        up.sessions.clear()


async def test_both_number_their_requests_apart_in_a_shared_session(either, upstream):
    up = await upstream()
    await either.start(upstreams={"up": {"url": up.url}})
    client = await either.client()
    await asyncio.gather(*(client.run("up__echo") for _ in range(10)))
    ids = [message["id"] for message in up.received if message.get("method") == "tools/call"]
    assert (len(set(ids)), len(up.sessions)) == (10, 1)


async def test_a_change_announced_on_one_replicas_stream_reaches_the_others_clients(either, upstream):
    up = await upstream()
    await either.start(upstreams={"up": {"url": up.url}})
    first, second = await on_each(either)
    await first.found(), await second.found()
    await eventually(lambda: len(up.listeners) == 2)
    del up.listeners[1:]  # As the specification asks, it sends each message on one stream only.
    up.listeners.append((lambda message: None, {}))

    async with listening(first, "mock://note") as one, listening(second, "mock://note") as other:
        up.announce("resources/updated", uri="mock://note")
        for heard in (one, other):
            while (notification := await heard())[0] != "resources/updated":
                pass
            assert notification[1] == {"uri": "mock://note"}
    await first.run("up__add_tool", {"name": "fresh"})
    for client in (first, second):

        async def finds_it(client=client):
            return "up__fresh" in await client.found("fresh")

        await eventually(finds_it)


async def test_without_redis_plain_calls_go_on_and_the_rest_fails_clearly_until_it_is_back(either, upstream):
    up = await upstream()
    await either.start(
        upstreams={"up": {"url": up.url, "limits": {"calls_per_minute": 1000}}},
        tool_search={"max_output_bytes": 1000},
        auth=KEYS,
    )
    owner, other = await on_each(either, key="alice-key", capabilities=ASKABLE)
    saved = {"id": (await owner.execute(("up__echo", {"text": LONG})))["resultId"]}
    asked = await owner.request_once("tools/call", request := batch("ask"))

    either.lose_redis()
    legacy = await either.client(LEGACY, key="bob-key")
    for client in (legacy, legacy, owner, other):
        assert await client.run("up__echo", {"text": "plain"}) == "plain"
    assert (await owner.execute(("up__echo", {"text": LONG})))["notSaved"] == "Redis cannot be reached."
    assert await other.run("gateway__read_result", saved) == "Redis cannot be reached."
    with pytest.raises(RpcFailure, match="Redis cannot be reached"):
        await other.request_once("tools/call", retry(request, asked))
    with pytest.raises(RpcFailure, match="Redis cannot be reached"):
        await legacy.request("logging/setLevel", {"level": "info"})
    async with other.http.post(
        other.url,
        json={"jsonrpc": "2.0", "id": asked["requestState"], "result": ACCEPT},
        headers=legacy.headers_for(),
    ) as answered:
        assert (answered.status, (await answered.json())["error"]["message"]) == (
            503,
            "Redis cannot be reached.",
        )

    await either.regain_redis()
    assert envelope(await other.request_once("tools/call", retry(request, asked)))["ok"]
    saved = {"id": (await owner.execute(("up__echo", {"text": LONG})))["resultId"]}
    assert (await other.execute(("gateway__read_result", saved)))["ok"]


async def test_sessions_begun_without_redis_become_one_and_the_caller_is_told(either, upstream):
    await either.start(upstreams={"up": {"url": (await upstream()).url}}, auth=KEYS)
    clients = await on_each(either, key="alice-key")
    either.lose_redis()
    for number, client in enumerate(clients):
        await client.run("up__remember", {"value": f"value {number}"})
    await either.regain_redis()

    async def agreed():
        recalled = [await client.run("up__recall") for client in clients]
        return len({text.split("\n")[0] for text in recalled}) == 1 and recalled

    assert sum("its state was reset" in text for text in await eventually(agreed)) == 1


async def test_a_stored_session_that_the_upstream_forgot_is_replaced_at_once(pair, serve, upstream):
    up = await upstream()
    await pair.start(upstreams={"up": {"url": up.url}})
    await (await pair.client()).run("up__echo")
    up.sessions.clear()
    joining = await serve(upstreams={"up": {"url": up.url}}, redis="redis://127.0.0.1")
    assert await (await joining.client()).run("up__echo", {"text": "first try"}) == "first try"


async def test_a_flood_of_notifications_does_not_displace_a_forwarded_result(pair, upstream, monkeypatch):
    monkeypatch.setattr(bus, "MAX_QUEUED", 0)
    await pair.start(upstreams={"up": {"url": (await upstream()).url}})
    client = await pair.client(answer=accept)
    assert (await client.execute(("up__ask",), ("up__progress", {"steps": 20})))["ok"]


async def test_a_forwarded_call_is_awaited_while_its_owner_answers_and_no_longer(pair, upstream, monkeypatch):
    monkeypatch.setattr(forwarding, "CHECK_INTERVAL", 0.01)
    monkeypatch.setattr(forwarding, "MAX_UNANSWERED_CHECKS", 20)
    up = await upstream()
    await pair.start(upstreams={"up": {"url": up.url}})
    client = await pair.client(answer=accept)
    assert (await client.execute(("up__ask",), ("up__progress", {"steps": 1, "pause": 0.4})))["ok"]

    running = asyncio.create_task(client.execute(("up__ask",), ("up__hold",)))
    await eventually(lambda: "hold" in up.ran)
    pair.lose_redis()
    with pytest.raises(RpcFailure, match=r"cannot be reached.*outcome .* is unknown"):
        await running
    up.gates[None].set()


async def test_a_stdio_upstream_is_refused_with_the_fix_unless_it_is_stateless(pair):
    with pytest.raises(ConfigError, match=r"say `stateless: true` .* one-replica Toolway"):
        await pair.start(upstreams={"up": mock.stdio()})
    await pair.start(upstreams={"up": mock.stdio(stateless=True)})
    client = await pair.client()
    assert len({json.loads(await client.run("up__whoami"))["pid"] for _ in range(4)}) == 2


@pytest.mark.parametrize("rest", [":port", "?unknown=1", "?socket_timeout=soon"])
async def test_a_malformed_redis_url_is_a_config_error(serve, rest):
    with pytest.raises(ConfigError, match="redis: The URL's port or one of its options is not valid"):
        await serve(upstreams={}, redis=f"redis://127.0.0.1{rest}")


async def test_always_for_a_destructive_tool_holds_on_every_replica(either, upstream):
    up = await upstream("modern", [tool("drop", annotations={"destructiveHint": True})])
    await either.start(upstreams={"up": {"url": up.url}}, auth=KEYS)
    answers = [{"action": "accept", "content": {"allow": "always"}}]

    async def answer(method, params):
        return answers.pop()

    for client in await on_each(either, key="alice-key", answer=answer):
        assert await client.run("up__drop") == "drop ok"
    assert not answers


async def test_replicas_share_the_session_of_a_server_that_is_slow_to_refuse_the_probe(
    pair, upstream, monkeypatch
):
    monkeypatch.setattr("gateway.upstreams.mcp.handshake.PROBE_TIMEOUT", 0.01)
    up, finished = await upstream("legacy"), asyncio.Event()

    async def hold_the_probe(request, message):
        if message and message.get("method") == "server/discover":
            await finished.wait()

    up.intercept = hold_the_probe
    await pair.start(upstreams={"up": {"url": up.url}})
    client = await pair.client()
    await client.run("up__remember", {"value": "kept"})
    recalled = [await client.run("up__recall") for _ in pair.replicas]
    finished.set()
    assert recalled == ["kept", "kept"]
