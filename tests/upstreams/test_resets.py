"""A caller always hears that a server lost its state, and a reload restarts only what it must."""

import asyncio
import os
import signal

import pytest

from tests.support import mock
from tests.support.client import LEGACY, RpcFailure, text_of
from tests.support.running import eventually
from tests.support.teams import KEYWORD, RESET, callers, keys, whoami

TEAM = keys("alice", "bob")
APPS = "io.modelcontextprotocol/ui"


@pytest.mark.parametrize("auth", ["none", TEAM], ids=["no auth", "shared"])
async def test_everyone_who_shared_a_crashed_process_is_told_once(serve, auth):
    gateway = await serve(upstreams={"up": mock.stdio(isolation="shared")}, auth=auth, tool_search=KEYWORD)
    alice, bob = await callers(gateway, "alice", "bob", version=LEGACY)
    for each in (alice, bob):
        await each.run("up__remember", {"value": "ours"})
    assert "outcome is unknown" in await alice.run("up__crash")
    for each in (alice, bob):
        assert await each.run("up__recall") == f"nothing\nThe server [up] {RESET}"
        assert await each.run("up__recall") == "nothing"


async def test_an_error_after_a_reset_carries_the_notice(front):
    up = await front("stdio-legacy")
    await up.text("crash")
    with pytest.raises(RpcFailure, match=RESET):
        await up.text("reply", error={"code": 1, "message": "No page is open."})


@pytest.mark.parametrize("kind", ["http-legacy", "sse-legacy"])
async def test_a_reset_between_two_calls_stops_the_batch(front, kind):
    async def forget(params, emit):
        up.mock.sessions.clear()
        return mock.text("done")

    up = await front(kind, expose=[])
    up.mock.handlers["echo"] = forget
    batch = await up.client.execute(("echo",), ("remember", {"value": "late"}), ("recall",))
    assert not batch["ok"]
    assert "restarted during this batch" in text_of(batch["results"][-1])
    assert up.mock.ran == []
    assert await up.client.run("recall") == "nothing"


async def test_a_stateless_server_has_no_resets(front):
    up = await front("stdio-legacy", stateless=True)
    os.kill((await up.json("whoami"))["pid"], signal.SIGKILL)
    await eventually(lambda: up.source.last_failure)
    assert await up.text("recall") == "nothing"


async def test_only_an_edit_of_the_connection_restarts_a_server_and_that_is_told(serve):
    gateway = await serve(upstreams={"up": mock.stdio()}, tool_search=KEYWORD)
    client = await gateway.client()
    pid = (await whoami(client))["pid"]
    edits = {"timeout": 0.5, "connect_timeout": 99, "refresh": 99, "isolation": "shared", "lazy": True}
    await gateway.reload({"upstreams": {"up": mock.stdio(**edits)}, "tool_search": KEYWORD})
    assert (await whoami(client))["pid"] == pid
    assert "timed out after 0.5 s" in await client.run("up__hold")

    await gateway.reload({"upstreams": {"up": mock.stdio(env={"A": "1"})}, "tool_search": KEYWORD})
    assert RESET in await client.run("up__recall")


async def test_apps_are_declared_to_a_server_before_any_reload_exposes_its_tools(serve, upstream, era):
    up = await upstream(era)
    await (await (await serve(upstreams={"up": {"url": up.url}})).client()).search()
    assert APPS in str(up.received)


async def test_a_url_that_the_http_client_refuses_rejects_the_whole_reload(serve, upstream):
    good = {"up": {"url": (await upstream()).url}}
    gateway = await serve(upstreams=good, auth=keys("alice"))
    (alice,) = await callers(gateway, "alice")
    await alice.run("up__remember", {"value": "kept"})
    bad = {"url": good["up"]["url"].replace("//", "//CORP\\bob:pw@")}
    await gateway.reload({"upstreams": {"bad": bad, **good}, "auth": keys("bob")})
    assert await alice.run("up__recall") == "kept"


async def test_more_than_64_callers_get_an_http_session(serve, upstream):
    up, names = await upstream("both"), [f"user{number}" for number in range(70)]
    gateway = await serve(upstreams={"up": {"url": up.url}}, auth=keys(*names), tool_search=KEYWORD)
    clients = await callers(gateway, *names, version=LEGACY)
    assert len({each["session"] for each in await asyncio.gather(*map(whoami, clients))}) == 70


async def test_a_tool_added_in_one_callers_session_is_theirs_alone_until_it_ends(serve):
    gateway = await serve(upstreams={"up": mock.stdio()}, auth=TEAM, tool_search=KEYWORD)
    alice, bob = await callers(gateway, "alice", "bob")
    batch = await alice.execute(("up__add_tool", {"name": "zebra"}), ("up__zebra",))
    assert text_of(batch["results"][1]) == "zebra ok"
    assert (await alice.found("zebra"), await bob.found("zebra")) == (["up__zebra"], [])
    assert "was not found" in await bob.run("up__zebra")

    await gateway.reload(
        {"upstreams": {"up": mock.stdio(exclude=["zebra"])}, "auth": TEAM, "tool_search": KEYWORD}
    )
    assert await alice.found("zebra") == []
    await gateway.reload({"upstreams": {"up": mock.stdio()}, "auth": TEAM, "tool_search": KEYWORD})
    assert await alice.found("zebra") == ["up__zebra"]
    await alice.run("up__crash")
    assert await alice.found("zebra") == []
