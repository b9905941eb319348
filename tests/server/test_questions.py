"""Questions to the user in all four pairs of eras, directly and in the middle of a batch."""

import asyncio
import json

import pytest

from tests.support import mock
from tests.support.client import ASKABLE, LEGACY, RpcFailure, envelope, text_of
from tests.support.running import eventually

ACCEPT = {"action": "accept", "content": {"name": "Ada"}}
SAMPLING = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 5}}
SAMPLED = {"role": "assistant", "content": {"type": "text", "text": "Paris"}, "model": "m"}
BATCH = {
    "name": "execute_tools",
    "arguments": {"calls": [{"name": f"up__{name}"} for name in ("echo", "ask", "recall")]},
}
KEYS = {"keys": {"alice": "alice-key", "bob": "bob-key"}}


async def answer(method, params):
    return {"elicitation/create": ACCEPT, "roots/list": {"roots": [{"uri": "file:///mine"}]}}.get(
        method, SAMPLED
    )


def retry(asked, **changes):
    return {
        **BATCH,
        "requestState": asked["requestState"],
        "inputResponses": dict.fromkeys(asked["inputRequests"], ACCEPT),
        **changes,
    }


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_questions_reach_the_client_directly_and_mid_batch(serve, upstream, transport, era, version):
    settings = mock.stdio(era) if transport == "stdio" else {"url": (await upstream(era)).url}
    gateway = await serve(upstreams={"up": settings, "direct": {**settings, "expose": ["ask"]}})
    client = await gateway.client(version, answer=answer)

    results = (await client.execute(("up__echo",), ("up__ask",), ("up__ask", SAMPLING), ("up__history",)))[
        "results"
    ]
    assert [json.loads(text_of(each)) for each in results[1:]] == [
        ACCEPT,
        SAMPLED,
        {"ran": ["echo", "ask", "ask"], "cancelled": []},
    ]
    assert json.loads(text_of(await client.call("direct__ask"))) == ACCEPT
    assert json.loads(text_of(await client.call("direct__ask", SAMPLING))) == SAMPLED


async def test_a_client_that_cannot_be_asked_is_refused_at_once_inside_the_envelope(
    serve, upstream, era, version
):
    up = await upstream(era)
    client = await (await serve(upstreams={"up": {"url": up.url}})).client(version)
    first, second = (await client.execute(("up__echo", {"text": "kept"}), ("up__ask",)))["results"]
    assert text_of(first) == "kept"
    assert "does not support elicitation" in text_of(second)


async def test_a_handle_works_once_for_its_own_caller_and_request(serve, upstream, era):
    up = await upstream(era)
    gateway = await serve(upstreams={"up": {"url": up.url}}, auth=KEYS)
    alice, bob = [await gateway.client(key=f"{name}-key", capabilities=ASKABLE) for name in ("alice", "bob")]
    asked = await alice.request_once("tools/call", BATCH)
    state = asked["requestState"]

    refused = [
        (bob, retry(asked)),
        (alice, retry(asked, requestState=state[:-2] + "xx")),
        (alice, retry(asked, requestState="x" + state)),
        (alice, retry(asked, requestState=state.replace(state.split(".")[1], "elsewhere"))),
        (alice, retry(asked, arguments={"calls": [{"name": "up__echo"}]})),
        (alice, retry(asked, inputResponses=dict.fromkeys(asked["inputRequests"], 5))),
    ]
    for client, params in refused:
        with pytest.raises(RpcFailure, match="-32602"):
            await client.request_once("tools/call", params)

    again = await alice.request_once("tools/call", retry(asked, inputResponses={"extra": ACCEPT}))
    assert again["inputRequests"] == asked["inputRequests"]
    assert envelope(await alice.request_once("tools/call", retry(again)))["ok"]
    for used in (asked, again):
        with pytest.raises(RpcFailure, match="Nothing was run again"):
            await alice.request_once("tools/call", retry(used))
    assert up.ran == ["echo", "ask", "recall"]


async def test_progress_goes_on_under_the_token_of_the_retry(serve, upstream):
    client = await (await serve(upstreams={"up": {"url": (await upstream()).url}})).client(
        capabilities=ASKABLE
    )
    asked = await client.request_once("tools/call", {**BATCH, "_meta": {"progressToken": "first"}})
    await client.request_once("tools/call", retry(asked, _meta={"progressToken": "second"}))
    seen = [(each["params"]["progressToken"], each["params"]["progress"]) for each in client.notifications]
    assert seen == [("first", 1), ("second", 2), ("second", 3)]


async def test_parked_requests_are_capped_and_expire(serve, upstream):
    up = await upstream()
    gateway = await serve(upstreams={"up": {"url": up.url}}, questions={"max_parked": 1, "timeout": 0.5})
    client = await gateway.client(capabilities=ASKABLE)
    asked = await client.request_once("tools/call", BATCH)
    assert "already wait for answers" in await client.run("up__ask")

    await eventually(lambda: not up.running)
    with pytest.raises(RpcFailure, match="expired"):
        await client.request_once("tools/call", retry(asked))
    assert "recall" not in up.ran
    assert (await client.request_once("tools/call", BATCH))["resultType"] == "input_required"


async def test_a_legacy_question_times_out_and_takes_no_answer_from_another_session(serve, upstream):
    gateway = await serve(
        upstreams={"up": {"url": (await upstream("modern")).url}}, questions={"timeout": 0.3}
    )
    client, other = [await gateway.client(LEGACY, capabilities=ASKABLE) for _ in range(2)]
    async with client.post(client.message("tools/call", BATCH)) as response:
        await response.content.readline()
        question = json.loads((await response.content.readline())[6:])
        async with other.post({"jsonrpc": "2.0", "id": question["id"], "result": ACCEPT}):
            rest = await response.text()
    assert "notifications/cancelled" in rest
    assert "did not answer within 0.3 s" in rest


async def test_the_users_time_does_not_count_against_the_upstreams_timeout(serve, upstream, version):
    async def slowly(method, params):
        await asyncio.sleep(0.7)
        return ACCEPT

    gateway = await serve(upstreams={"up": {"url": (await upstream()).url, "timeout": 0.5}})
    assert json.loads(await (await gateway.client(version, answer=slowly)).run("up__ask")) == ACCEPT


async def test_roots_come_from_the_config_unless_it_says_client(serve, upstream, era, version, tmp_path):
    url = (await upstream(era)).url
    gateway = await serve(
        upstreams={
            "fixed": {"url": url, "roots": [str(tmp_path)], "expose": ["ask"]},
            "theirs": {"url": url, "roots": "client"},
            "none": {"url": url},
        }
    )
    client, roots = await gateway.client(version, answer=answer), {"method": "roots/list", "params": {}}
    assert json.loads(text_of(await client.call("fixed__ask", roots))) == {
        "roots": [{"uri": tmp_path.as_uri()}]
    }
    assert json.loads(await client.run("theirs__ask", roots)) == {"roots": [{"uri": "file:///mine"}]}
    assert json.loads(await client.run("none__ask", roots)) == {"roots": []}


async def test_a_legacy_demand_to_visit_a_page_becomes_a_question_or_a_clear_entry(serve, upstream):
    up, visited = await upstream(), []
    visit = {"mode": "url", "url": "https://login.example/x", "message": "Sign in.", "elicitationId": "e1"}

    async def guarded(params, emit):
        if not visited:
            raise mock.Failure(
                {"code": -32042, "message": "Not signed in.", "data": {"elicitations": [visit]}}
            )
        return mock.text("welcome")

    async def go(method, params):
        visited.append(params)
        return {"action": "accept"}

    up.handlers["echo"] = guarded
    gateway = await serve(upstreams={"up": {"url": up.url}, "direct": {"url": up.url, "expose": ["*"]}})
    assert "https://login.example/x" in await (await gateway.client()).run("up__echo")
    with pytest.raises(RpcFailure, match="-32042"):
        await (await gateway.client(LEGACY, answer=go)).call("direct__echo")
    assert text_of(await (await gateway.client(answer=go)).call("direct__echo")) == "welcome"
    assert visited == [{"mode": "url", "url": "https://login.example/x", "message": "Sign in."}]


async def test_a_question_passes_through_two_gateways(serve, upstream):
    async def answer(method, params):
        return {"action": "accept"}

    exposed = {"expose": "*", "prefix": ""}
    host = await serve(upstreams={"up": {"url": (up := await upstream()).url, **exposed}})
    front = await serve(upstreams={"host": {"url": host.url + "/mcp", **exposed}})
    assert text_of(await (await front.client(answer=answer)).call("ask")) == '{"action": "accept"}'
    assert up.ran == ["ask"]
