"""Callers never meet each other's state, and what runs for them is capped and stops when idle."""

import asyncio
import json
import stat
from pathlib import Path

import pytest
from aiohttp import web

from tests.support import mock
from tests.support.client import LEGACY, MODERN, text_of
from tests.support.running import eventually
from tests.support.teams import KEYWORD, RESET, callers, is_running, keys, whoami

TEAM = keys("alice", "bob", "carol")


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr("gateway.upstreams.pool.SWEEP_INTERVAL", 0.02)


@pytest.fixture
async def team(serve):
    """`await team(settings)` gives a gateway with that upstream as `up`, and its three callers."""

    async def start(settings, version=MODERN):
        gateway = await serve(upstreams={"up": settings}, auth=TEAM, tool_search=KEYWORD)
        return gateway, *await callers(gateway, *TEAM["keys"], version=version)

    return start


async def reconfigure(gateway, settings):
    await gateway.reload({"upstreams": {"up": settings}, "auth": TEAM, "tool_search": KEYWORD})


@pytest.mark.parametrize("kind", ["legacy stdio", "modern stdio", "legacy http", "both http"])
async def test_a_caller_keeps_their_state_across_connections_and_nobody_else_meets_it(team, upstream, kind):
    era, transport = kind.split()
    settings = mock.stdio(era) if transport == "stdio" else {"url": (await upstream(era)).url}
    gateway, alice, bob, _ = await team(settings, LEGACY)
    await alice.run("up__remember", {"value": "hers"})
    assert await bob.run("up__recall") == "nothing"
    await bob.run("up__remember", {"value": "his"})
    bob.session = alice.session  # A session id grants nothing.
    (again,) = await callers(gateway, "alice", version=LEGACY if era == "both" else MODERN)
    assert [await each.run("up__recall") for each in (again, bob)] == ["hers", "his"]


@pytest.mark.parametrize("isolation", ["caller", "shared"])
async def test_progress_and_questions_go_to_the_caller_whose_call_it_is(team, upstream, isolation, version):
    up = await upstream()
    _, *pair, _ = await team({"url": up.url, "isolation": isolation}, version)
    both_asked = asyncio.Barrier(2)

    async def work(client, name, steps):
        async def answer(method, params):
            await both_asked.wait()
            return {"action": "accept", "content": {"name": f"{name}, on {params['message']}"}}

        client.answer, client.capabilities = answer, {"elicitation": {}}
        await client.connect()
        question = {"params": {**mock.FORM, "message": f"{name}'s question"}}
        (entry,) = (await client.execute(("up__ask", question)))["results"]
        await client.execute(("up__progress", {"steps": steps, "pause": 0.005}), progressToken=1)
        totals = [each["params"]["total"] for each in client.notifications]
        return json.loads(text_of(entry))["content"]["name"], totals

    seen = await asyncio.gather(*map(work, pair, ["alice", "bob"], [2, 3]))
    assert seen == [("alice, on alice's question", [2, 2]), ("bob, on bob's question", [3, 3, 3])]


async def test_a_saved_result_and_a_tool_added_in_one_process_are_not_anothers(team):
    _, alice, bob, _ = await team(mock.stdio(env={"WHO": "${caller.name}"}))
    saved = {"id": (await alice.execute(("up__echo", {"text": "private " * 10_000})))["resultId"]}
    assert "private" in json.dumps(await alice.execute(("gateway__read_result", saved)))
    unknown = {"id": saved["id"][::-1]}
    said = [
        (await bob.run("gateway__read_result", each)).replace(each["id"], "") for each in (saved, unknown)
    ]
    assert said[0] == said[1]

    await alice.run("up__add_tool", {"name": "zebra"})
    assert await eventually(lambda: alice.found("zebra")) == ["up__zebra"]
    assert await bob.found("zebra") == []
    assert "was not found" in await bob.run("up__zebra")


async def test_clients_that_come_and_go_start_nothing_and_share_their_callers_session(team, upstream):
    up = await upstream()
    gateway, *_ = await team({"url": up.url})
    clients = await callers(gateway, *["alice", "bob"] * 100, version=LEGACY)
    await clients[0].search("echo")
    assert len(up.sessions) == 1  # The gateway's own, for the catalog.
    seen = await asyncio.gather(*map(whoami, clients[:20]))
    assert (len({each["session"] for each in seen}), len(up.sessions)) == (2, 3)


@pytest.mark.parametrize("auth", [TEAM, "none"], ids=["opted out", "no auth"])
async def test_without_isolation_everyone_has_the_same_session(serve, upstream, auth):
    up = await upstream()
    settings = {"url": up.url} | ({"isolation": "shared"} if auth is TEAM else {})
    alice, bob = await callers(await serve(upstreams={"up": settings}, auth=auth), "alice", "bob")
    await alice.run("up__remember", {"value": "ours"})
    assert (await bob.run("up__recall"), len(up.sessions)) == ("ours", 1)


@pytest.mark.parametrize("headers", [{}, {"X-User": "${caller.name}"}], ids=["one catalog", "a catalog each"])
async def test_at_the_cap_a_newcomer_is_refused_until_someone_goes_idle(team, upstream, headers):
    settings = {"url": (await upstream()).url, "max_instances": 2, "headers": headers}
    gateway, alice, bob, carol = await team(settings)
    for each in (alice, bob):
        await each.run("up__remember", {"value": each.key})
    said, _, wait = (await carol.run("up__recall")).partition(" Retry in ")
    assert said.endswith("The server [up] already serves 2 callers or routes (`max_instances`).")
    assert 1740 < int(wait.removesuffix(" s.")) <= 1800  # The first place is free after `idle_timeout`.
    assert [await each.run("up__recall") for each in (alice, bob)] == ["alice-key", "bob-key"]

    await reconfigure(gateway, {**settings, "idle_timeout": "50ms"})
    await eventually(
        lambda: (
            not any(
                s.live
                for each in gateway.gateway.pool.instances()
                for s in each.backend.connections
                if s.owner
            )
        )
    )
    await reconfigure(gateway, settings)
    assert await carol.run("up__recall") == "nothing"
    assert RESET in await alice.run("up__recall")


async def test_an_idle_process_stops_a_busy_one_does_not_and_its_owner_is_told_once(team):
    gateway, alice, bob, _ = await team(settings := mock.stdio())
    hers, his = [(await whoami(each))["pid"] for each in (alice, bob)]
    await alice.run("up__remember", {"value": "hers"})
    holding = asyncio.create_task(bob.execute(("up__hold",), progressToken=1))
    await eventually(lambda: bob.notifications)
    await reconfigure(gateway, {**settings, "idle_timeout": "50ms"})
    await eventually(lambda: not is_running(hers))
    await reconfigure(gateway, settings)

    assert await bob.run("up__release") == "release ok"
    assert ((await holding)["ok"], (await whoami(bob))["pid"]) == (True, his)
    assert await alice.run("up__recall") == f"nothing\nThe server [up] {RESET}"
    assert await alice.run("up__recall") == "nothing"


async def test_a_crash_resets_its_owners_state_alone(team):
    _, alice, bob, _ = await team(mock.stdio())
    await bob.run("up__remember", {"value": "his"})
    assert "outcome is unknown" in await alice.run("up__crash")
    assert RESET in await alice.run("up__recall")
    assert await bob.run("up__recall") == "his"


@pytest.mark.parametrize("someone_is_calling", [False, True])
async def test_a_reload_that_restarts_a_server_tells_those_who_had_state(team, upstream, someone_is_calling):
    up = await upstream()
    gateway, alice, bob, carol = await team({"url": up.url})
    await alice.run("up__remember", {"value": "hers"})
    gate = up.gates[None] = asyncio.Event()
    call = asyncio.create_task(bob.run("up__hold" if someone_is_calling else "up__echo"))
    await (eventually(lambda: "hold" in up.ran) if someone_is_calling else call)

    await reconfigure(gateway, {"url": up.url, "headers": {"X-New": "1"}})
    assert await alice.run("up__recall") == f"nothing\nThe server [up] {RESET}"
    assert await carol.run("up__recall") == "nothing"
    gate.set()
    assert await call in ("hold ok", "")
    assert await alice.run("up__recall") == "nothing"


@pytest.mark.parametrize("isolation", ["caller", "shared"])
async def test_a_lazy_server_stays_searchable_while_stopped_and_is_listed_again_when_used(
    team, upstream, isolation
):
    up, lazy = await upstream(), {"lazy": True, "isolation": isolation}
    gateway, alice, *_ = await team({"url": up.url, **lazy, "idle_timeout": "50ms"})
    assert await alice.found("echo") == ["up__echo"]
    await eventually(lambda: not up.sessions)
    await reconfigure(gateway, {"url": up.url, **lazy})
    up.tools.append(mock.tool("zebra"))
    answer = await alice.search("echo zebra")
    assert ([each["name"] for each in answer["tools"]], "unavailable" in answer) == (["up__echo"], False)
    assert not up.sessions

    assert await alice.run("up__recall") == "nothing"
    assert await eventually(lambda: alice.found("zebra")) == ["up__zebra"]


async def test_a_callers_name_folder_and_claims_fill_the_settings(serve):
    settings = mock.stdio("legacy", "${caller.dir}/db", env={"WHO": "${caller.name} of ${caller.team}"})
    auth = keys(alice={"claims": {"team": "red"}}, ALICE={"claims": {"team": "${HOME}"}})
    gateway = await serve(
        {"upstreams": {"up": {**settings, "cwd": "${caller.dir}"}}, "auth": auth}, {"HOME": "blue"}
    )
    seen = [await whoami(each) for each in await callers(gateway, "alice", "ALICE")]
    assert [each["env"]["WHO"] for each in seen] == ["alice of red", "ALICE of blue"]
    folders = [Path(each["argv"][0]).parent for each in seen]
    assert folders[0].name.lower() != folders[1].name.lower()
    for folder in folders:
        assert folder.parent == gateway.config.parent / ".toolway" / "callers"
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


async def test_a_missing_or_unusable_claim_costs_that_server_alone(serve, upstream):
    up = await upstream()
    teams = {"none": [], "two": ["a", "b"], "path": "../other", "flag": "--all"}
    gateway = await serve(
        upstreams={"up": {"url": up.url + "/${caller.team}"}, "plain": {"url": up.url}},
        auth=keys(**{name: {"claims": {"team": team}} for name, team in teams.items()}),
    )
    reasons = ["this caller has none", "this caller has 2", "cannot hold a slash", "cannot start with -"]
    for client, reason in zip(await callers(gateway, *teams), reasons, strict=True):
        assert reason in await client.run("up__echo")
        assert (await client.search())["unavailable"] == ["up"]
        assert await client.run("plain__recall") == "nothing"
    assert {request.path for request in up.requests} == {"/mcp"}


async def test_a_folder_that_cannot_be_made_is_named_as_the_cause(serve, tmp_path):
    (tmp_path / "file").touch()
    config = {"upstreams": {"up": mock.stdio("legacy", "${caller.dir}")}, "auth": TEAM}
    (alice,) = await callers(
        await serve({**config, "server": {"state_dir": str(tmp_path / "file")}}), "alice"
    )
    assert "folder cannot be made in `state_dir`" in await alice.run("up__echo")


async def test_a_cookie_that_an_upstream_sets_is_never_sent_back(team, upstream):
    up = await upstream("modern")

    async def set_cookie(request, message):
        if message.get("params", {}).get("name") != "remember":
            return None
        reply = {"jsonrpc": "2.0", "id": message["id"], "result": mock.text("set")}
        return web.json_response(reply, headers={"Set-Cookie": "user=alice; Path=/"})

    up.intercept = set_cookie
    _, alice, bob, _ = await team({"url": up.url.replace("127.0.0.1", "localhost")})  # Jars ignore addresses.
    assert await alice.run("up__remember") == "set"
    assert "Cookie" not in (await whoami(bob))["headers"]
