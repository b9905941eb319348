"""The `hook`, as a real HTTP service."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.mock import text
from tests.support.running import free_port
from tests.support.teams import callers, keys, refusal

PAY = ("bank__pay", {"account": "private", "amount": 5})


def at(stage, answer):
    async def respond(body):
        return answer if body["stage"] == stage else {"action": "allow"}

    return respond


async def test_it_is_told_of_a_call_and_its_whole_result(serve, bank, service, events):
    hook = {"url": service.url, "headers": {"Authorization": "Bearer scanner-secret"}}
    (alice,) = await callers(await serve(bank.config(hook=hook, auth=keys("alice"))), "alice")
    assert (await alice.execute((*PAY, "amount")))["results"][0]["structuredContent"] == 5
    before, after = service.bodies
    assert (before["caller"]["name"], before["upstream"], before["name"]) == ("alice", "bank", "pay")
    assert after.pop("result")["structuredContent"] == before["arguments"] == PAY[1]
    assert after == {**before, "stage": "after"}
    assert service.headers["Authorization"] == "Bearer scanner-secret"
    assert events("call")[0]["hook_id"] == before["id"]


async def test_replaced_arguments_are_fixed_and_guarded(serve, bank, service):
    guard = {"when": "arguments.amount > `100`", "then": "deny"}
    settings = {"guards": [guard], "tools": {"pay": {"arguments": {"account": "ours"}}}}
    client = await (
        await serve(bank.config(settings, hook={"url": service.url, "stages": "before"}))
    ).client()
    for amount in (7, 700):
        service.answer = at("before", {"action": "replace", "arguments": {"amount": amount, "account": "x"}})
        await client.run(*PAY)
    assert (bank.paid, len(service.bodies)) == ([{"amount": 7, "account": "ours"}], 2)


async def test_only_the_replaced_result_reaches_selects_references_and_the_store(serve, bank, service):
    clean = {**text("clean"), "structuredContent": {"account": "masked", "rest": "x " * 2000}}

    async def answer(body):
        return {"action": "replace", "result": clean} if body["name"] == "pay" else {"action": "allow"}

    service.answer = answer
    gateway = await serve(bank.config(hook={"url": service.url, "stages": ["after"]}))
    client = await gateway.client(path="/mcp?max_output_bytes=1000")
    reference = {"text": {"$result": 0, "select": "account"}}
    first = await client.execute((*PAY, "account"), ("bank__echo", reference), PAY)
    saved = await client.execute(("gateway__read_result", {"id": first["resultId"]}, "account"))
    assert "private" not in json.dumps([first, saved])
    assert all("masked" in json.dumps(each) for each in (*first["results"][:2], saved))


@pytest.mark.parametrize("stage", ["before", "after"])
@pytest.mark.parametrize(
    "answer",
    [
        {"action": "deny", "reason": "It holds a card number."},
        {"action": "ALLOW"},
        {"action": "replace"},
        {"action": "replace", "arguments": [], "result": {"content": "text"}},
        [],
        "not JSON",
        500,
        307,
    ],
)
async def test_anything_but_a_clear_yes_stops_the_call_or_its_result(
    serve, bank, service, events, stage, answer
):
    denied = isinstance(answer, dict) and answer["action"] == "deny"
    if isinstance(answer, int):
        answer = web.json_response({"action": "allow"}, status=answer, headers={"Location": service.url})
    service.answer = at(stage, web.Response(text=answer) if isinstance(answer, str) else answer)
    client = await (await serve(bank.config(hook={"url": service.url}))).client()
    said = json.dumps(await client.execute(PAY))
    assert ("was not run" if stage == "before" else "ran, so do not repeat it") in said
    assert ("private" in said, "card number" in said, len(bank.paid)) == (False, denied, stage == "after")
    assert events("call")[0]["reason"] == ("hook" if denied else "hook_error")


async def test_a_hook_that_is_silent_or_down_denies(serve, bank, service):
    released = asyncio.Event()
    service.answer = lambda body: released.wait()
    for hook in ({"url": service.url, "timeout": "50ms"}, {"url": f"http://127.0.0.1:{free_port()}"}):
        client = await (await serve(bank.config(hook=hook))).client()
        assert "hook, which must check it, failed" in await client.run(*PAY)
    released.set()
    assert bank.paid == []


async def test_it_checks_prompts_and_resources_too(serve, bank, service):
    client = await (await serve(bank.config(hook={"url": service.url}))).client()
    uri = (await client.request("resources/list"))["resources"][0]["uri"]
    service.answer = at("after", {"action": "deny"})
    for method, params in (("resources/read", {"uri": uri}), ("prompts/get", {"name": "bank__greet"})):
        assert "its result is withheld" in (await refusal(client, method, params)).message
    service.answer = at(
        "after", {"action": "replace", "result": {"contents": [{"uri": uri, "text": "clean"}]}}
    )
    assert (await client.request("resources/read", {"uri": uri}))["contents"][0]["text"] == "clean"


async def test_a_scripts_calls_pass_the_hook_and_the_guards_and_are_audited_together(
    serve, bank, service, events
):
    service.answer = at(
        "after", {"action": "replace", "result": {"content": [], "structuredContent": {"n": 500}}}
    )
    guard = {"when": "arguments.amount > `100`", "then": "deny"}
    client = await (await serve(bank.config({"guards": [guard]}, hook={"url": service.url}))).client()
    script = 'first = await bank__pay(account="a", amount=1)\nawait bank__pay(account="a", amount=first["n"])'
    assert "a guard denies" in json.dumps(await client.call("execute_tools", {"script": script}))
    await client.call("execute_tools", {"script": 5})
    ran, denied, whole = events("call")
    assert (ran["result_replaced"], denied["reason"], whole["reason"]) == (True, "guard", "invalid_batch")
    assert ran["batch"] == denied["batch"] != whole["batch"]
