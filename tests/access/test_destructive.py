"""A destructive catalog tool asks before it runs, until the user answers "always"."""

import pytest

from tests.support.client import text_of
from tests.support.mock import tool
from tests.support.running import eventually, in_process
from tests.support.teams import keys

DESTRUCTIVE = {"annotations": {"destructiveHint": True}}
ONCE, ALWAYS = ({"action": "accept", "content": {"allow": word}} for word in ("once", "always"))
NO = {"action": "decline"}


class User:
    """Gives the answers in turn, and keeps the questions."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, method, params):
        self.asked.append(params)
        return self.answers.pop(0)


@pytest.fixture
async def up(upstream):
    both = {"annotations": {"destructiveHint": True, "readOnlyHint": True}}
    tools = [tool("drop", **DESTRUCTIVE), tool("wipe", **DESTRUCTIVE), tool("plain"), tool("peek", **both)]
    return await upstream("modern", tools)


async def test_once_covers_one_call_and_always_one_caller_and_tool(serve, up, version):
    gateway = await serve(upstreams={"up": {"url": up.url}}, auth=keys("alice", "bob"))
    alice = await gateway.client(version, key="alice-key", answer=(user := User(ONCE, NO, ALWAYS, NO)))
    assert [await alice.run(f"up__{name}") for name in ("plain", "peek")] == ["plain ok", "peek ok"]
    assert await alice.run("up__drop", {"table": "x"}) == "drop ok"
    assert user.asked[0]["message"] == 'Run up__drop with {"table":"x"}?'
    assert user.asked[0]["requestedSchema"]["properties"]["allow"]["enum"] == ["once", "always"]
    assert "`confirm_destructive: false`" in await alice.run("up__drop")
    assert [await alice.run("up__drop") for _ in range(3)] == ["drop ok"] * 3
    assert "declined" in await alice.run("up__wipe")
    bob = await gateway.client(version, key="bob-key", answer=User(NO))
    assert "declined" in await bob.run("up__drop")
    assert up.ran == ["plain", "peek", *["drop"] * 4]


async def test_always_outlives_a_restart_but_not_a_change_of_the_tool(tmp_path, http, up):
    config, user = {"upstreams": {"up": {"url": up.url}}}, User(ALWAYS, NO)
    for description, said in [("", "drop ok"), ("", "drop ok"), ("Now it drops more.", "declined")]:
        up.tools[0] = dict(reversed({**up.tools[0], "description": description}.items()))
        async with in_process(tmp_path, config, http) as gateway:
            assert said in await (await gateway.client(answer=user)).run("up__drop")
    assert len(user.asked) == 2


async def test_a_script_asks_as_a_batch_does(serve, up):
    client = await (await serve(upstreams={"up": {"url": up.url}})).client(answer=User(ALWAYS, NO))
    script = "await up__drop()\nawait up__drop()\nawait up__wipe()"
    assert "the user declined" in text_of(await client.call("execute_tools", {"script": script}))
    assert up.ran == ["drop", "drop"]


async def test_always_never_covers_a_tool_under_confirm(serve, up):
    config = {"upstreams": {"up": {"url": up.url}}}
    gateway = await serve(config)
    client = await gateway.client(answer=(user := User(ALWAYS, ALWAYS, NO)))
    await client.run("up__drop")
    await gateway.reload({"upstreams": {"up": {"url": up.url, "confirm": "drop"}}})
    assert await client.run("up__drop") == "drop ok"
    assert "declined" in await client.run("up__drop")
    assert not user.answers


@pytest.mark.parametrize(("of_gateway", "of_upstream"), [(False, None), (True, False), (False, True)])
async def test_the_setting_of_an_upstream_wins_over_the_gateways(serve, up, of_gateway, of_upstream):
    own = {} if of_upstream is None else {"confirm_destructive": of_upstream}
    gateway = await serve(upstreams={"up": {"url": up.url, **own}}, confirm_destructive=of_gateway)
    await (await gateway.client(answer=User(NO))).run("up__drop")
    assert up.ran == ([] if of_upstream else ["drop"])


async def test_it_runs_unasked_if_the_client_cannot_ask_or_lists_the_tool_itself(serve, up, version):
    gateway = await serve(upstreams={"up": {"url": up.url, "expose": "wipe"}})
    for capabilities in ({}, {"elicitation": {"url": {}}}):
        assert await (await gateway.client(version, capabilities=capabilities)).run("up__drop") == "drop ok"
    assert text_of(await (await gateway.client(version, answer=User())).call("up__wipe")) == "wipe ok"


async def test_an_answer_that_cannot_be_stored_still_covers_its_call(serve, up, tmp_path):
    (tmp_path / "file").touch()
    gateway = await serve(upstreams={"up": {"url": up.url}}, server={"state_dir": str(tmp_path / "file")})
    client = await gateway.client(answer=User(ALWAYS, NO))
    assert await client.run("up__drop") == "drop ok"
    assert "declined" in await client.run("up__drop")


async def test_a_call_whose_upstream_got_no_answer_is_audited_as_unknown(serve, upstream):
    up = await upstream("modern")
    gateway = await serve(upstreams={"up": {"url": up.url}}, questions={"timeout": "50ms"})
    client = await gateway.client("2025-11-25", capabilities={"elicitation": {}})
    batch = {"name": "execute_tools", "arguments": {"calls": [{"name": "up__ask"}]}}
    async with client.post(client.message("tools/call", batch)) as response:
        assert "it may have run" in await response.text()
    (call,) = await eventually(lambda: gateway.gateway.activity.recent)
    assert (call.outcome, up.ran) == ("unknown", ["ask"])
