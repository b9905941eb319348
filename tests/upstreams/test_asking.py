"""An upstream's own requests: roots, and questions past the limits."""

import asyncio
import json

import pytest

from tests.support.client import ASKABLE, LEGACY, RpcFailure
from tests.support.mock import FORM
from tests.support.running import eventually

CLIENTS_ROOTS = {"roots": [{"uri": "file:///of/the/client"}]}
ASK_FOR_ROOTS = {"method": "roots/list", "params": {}}


async def answer(method, params):
    return CLIENTS_ROOTS if method == "roots/list" else {"action": "accept"}


def declared(upstream):
    """The capabilities that the gateway last told the upstream."""
    told = [
        params.get("capabilities")
        or params.get("_meta", {}).get("io.modelcontextprotocol/clientCapabilities")
        for message in upstream.received
        if (params := message.get("params"))
    ]
    return [each for each in told if each is not None][-1]


async def test_roots_come_from_the_config_and_not_from_the_client(front, kind, tmp_path):
    up = await front(kind, client={"answer": answer}, roots=[str(tmp_path / "a b"), "file:///srv"])
    uris = [root["uri"] for root in (await up.json("ask", **ASK_FOR_ROOTS))["roots"]]
    assert uris == [f"{tmp_path.resolve().as_uri()}/a%20b", "file:///srv"]
    assert not up.mock or "roots" in declared(up.mock)


async def test_without_roots_none_are_declared_or_given(front, era):
    up = await front(f"http-{era}", client={"answer": answer})
    assert await up.json("ask", **ASK_FOR_ROOTS) == {"roots": []}
    assert "roots" not in declared(up.mock)


async def test_the_clients_roots_are_forwarded_when_the_config_says_so(front, era, version):
    up = await front(f"http-{era}", version, client={"answer": answer}, roots="client", expose=[])
    assert json.loads(await up.client.run("ask", ASK_FOR_ROOTS)) == CLIENTS_ROOTS
    assert "roots" in declared(up.mock)


async def test_a_server_that_asked_for_roots_too_early_is_told_to_ask_again(front):
    up = await front("sse-legacy", client={"answer": answer}, roots="client")
    await up.client.tools()
    up.mock.listeners[0][0]({"jsonrpc": "2.0", "id": "early", "method": "roots/list"})
    refusal = await eventually(lambda: [each for each in up.mock.received if each.get("id") == "early"])
    assert "cannot tell whose call" in refusal[0]["error"]["message"]
    await up.text("echo")
    assert "notifications/roots/list_changed" in [each.get("method") for each in up.mock.received]


async def test_one_session_carries_questions_for_many_calls_at_once(front):
    everyone = asyncio.Barrier(120)

    async def answer_together(method, params):
        await everyone.wait()
        return {"action": "accept"}

    up = await front("http-legacy", LEGACY, client={"answer": answer_together})
    answers = await asyncio.gather(*(up.json("ask") for _ in range(120)))
    assert answers == [{"action": "accept"}] * 120


async def test_a_flood_of_questions_fails_its_call(front, era):
    question = {"method": "elicitation/create", "params": FORM}

    async def flood(params, emit):
        if era == "modern":
            return {"resultType": "input_required", "inputRequests": {str(n): question for n in range(101)}}
        for number in range(101):
            emit({"jsonrpc": "2.0", "id": number, **question})
        return await asyncio.Event().wait()

    up = await front(f"http-{era}", LEGACY, client={"capabilities": ASKABLE})
    up.mock.handlers["echo"] = flood
    async with up.client.post(up.client.message("tools/call", {"name": "echo"})) as response:
        assert "too many questions" in await response.text()


async def test_a_modern_server_that_never_stops_asking_is_given_up(front):
    up = await front("http-modern", LEGACY)
    said = await up.text("reply", result={"resultType": "input_required", "requestState": "again"})
    assert "still asking questions after 20 rounds" in said


async def test_state_that_the_gateway_did_not_relay_never_reaches_an_upstream(front):
    up = await front("http-legacy")
    with pytest.raises(RpcFailure, match="requestState"):
        await up.client.request("tools/call", {"name": "echo", "requestState": "made up"})
    assert up.mock.ran == []
