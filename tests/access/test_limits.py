"""Rate and concurrency limits, per caller and per upstream."""

import asyncio
import re

import pytest

from gateway.store import StoreError
from tests.support.client import text_of
from tests.support.running import eventually
from tests.support.teams import callers, keys, refusal

ECHO = ("up__echo", {"text": "ran"})


async def test_each_call_of_a_batch_counts_against_its_caller_alone(serve, upstream):
    up = await upstream("modern")
    auth = {**keys("alice", "bob", vip={"limits": {}}), "limits": {"calls_per_minute": 2}}
    gateway = await serve(upstreams={"up": {"url": up.url, "expose": "recall"}}, auth=auth)
    alice, bob, vip = await callers(gateway, "alice", "bob", "vip")
    *ran, refused = map(text_of, (await alice.execute(*[ECHO] * 4))["results"])
    assert ran == ["ran", "ran"]
    wait = re.fullmatch(r"You are at the limit of 2 calls a minute\. Retry in (\d+) s\.", refused)[1]
    assert 1 <= int(wait) <= 60
    assert "at the limit" in text_of(await alice.call("up__recall"))
    for request in [("prompts/get", {"name": "up__greet"}), ("resources/read", {"uri": "mock://note"})]:
        assert 1 <= (await refusal(alice, *request)).data["retryAfter"] <= int(wait)
    assert await alice.found()
    assert len(up.ran) == 2
    assert (await bob.execute(ECHO, ECHO))["ok"]
    assert (await vip.execute(*[ECHO] * 4))["ok"]


async def test_an_upstreams_rate_is_shared_and_a_refused_caller_takes_none_of_it(serve, upstream):
    url = (await upstream("modern")).url
    upstreams = {"up": {"url": url, "limits": {"calls_per_minute": 2}}, "free": {"url": url}}
    gateway = await serve(upstreams=upstreams, auth=keys("bob", alice={"limits": {"calls_per_minute": 1}}))
    alice, bob = await callers(gateway, "alice", "bob")
    assert [await each.run(*ECHO) == "ran" for each in (alice, alice, alice, bob)] == [
        True,
        False,
        False,
        True,
    ]
    assert (await bob.run(*ECHO)).startswith("The server [up] is at the limit of 2 calls a minute. Retry in")
    assert await bob.run("free__recall") == "nothing"


async def test_a_rule_sets_a_tokens_limit_which_a_new_token_does_not_reset(serve, upstream, issuer):
    auth = issuer.auth({"allow": "*", "limits": {"calls_per_minute": 1}})
    gateway = await serve(upstreams={"up": {"url": (await upstream("modern")).url}}, auth=auth)
    clients = [await gateway.client(key=issuer.token(f"{gateway.url}/mcp", sub=sub)) for sub in "aab"]
    assert [await each.run(*ECHO) == "ran" for each in clients] == [True, False, True]


async def test_the_rate_holds_while_the_store_is_down_and_lifts_with_time(serve, upstream, monkeypatch):
    settings = {"url": (await upstream("modern")).url, "limits": {"calls_per_minute": 1}}
    gateway = await serve(upstreams={"up": settings, "brief": settings})
    client = await gateway.client()

    async def down(key, window):
        raise StoreError("It is down.")

    monkeypatch.setattr(gateway.gateway.store, "count", down)
    assert [await client.run(*ECHO) == "ran" for _ in range(2)] == [True, False]

    async def admitted():
        return await client.run("brief__recall") == "nothing"

    monkeypatch.setattr("gateway.access.limits.WINDOW", 0.1)
    for _ in range(2):
        assert await eventually(admitted)


@pytest.mark.parametrize("ending", ["answer", "cancellation"])
@pytest.mark.parametrize("limited", ["caller", "upstream"])
async def test_a_place_is_held_until_the_call_ends_and_waiting_for_it_costs_no_rate(
    serve, upstream, limited, ending
):
    up, one = await upstream("modern"), {"concurrent_calls": 1}
    own = {"calls_per_minute": 3, **(one if limited == "caller" else {})}
    gateway = await serve(
        upstreams={"up": {"url": up.url, "limits": one if limited == "upstream" else {}}},
        auth=keys("bob", alice={"limits": own}),
    )
    alice, bob = await callers(gateway, "alice", "bob")
    holding = asyncio.create_task(alice.run("up__hold"))
    await eventually(lambda: up.gates)
    who = "You are" if limited == "caller" else "The server [up] is"
    for _ in range(3):
        assert await alice.run(*ECHO) == f"{who} at the limit of 1 calls at once. Retry in 1 s."
    assert (await bob.run(*ECHO) == "ran") is (limited == "caller")

    if ending == "answer":
        up.gates[None].set()
        await holding
    else:
        holding.cancel()
        await eventually(lambda: up.cancelled)
    assert await alice.run("up__reply", {"error": {"code": 1, "message": "It failed."}}) != "ran"
    assert await alice.run(*ECHO) == "ran"
