"""`allow` and `deny` on every path, and the ways to offer reads alone."""

import json

import pytest

from tests.support import mock
from tests.support.client import LEGACY, RpcFailure, envelope, text_of
from tests.support.running import eventually
from tests.support.teams import KEYWORD, callers, keys, refusal

READS = ["up__echo", "up__recall", "up__whoami", "up__history"]


async def outcome(client, method, params):
    try:
        return await client.request(method, params)
    except RpcFailure as failure:
        return failure.status, failure.code, failure.message, failure.data


def call(tool, **arguments):
    return "tools/call", {"name": tool, "arguments": arguments}


async def test_what_is_denied_reads_exactly_like_what_does_not_exist(serve, upstream, version):
    full, bare, hidden = await upstream(), await upstream(), await upstream()
    full.tools += [mock.tool("secret_plan", "Read the secret plan."), mock.tool("secret_door")]
    full.prompts.append({"name": "secret_prompt"})
    full.resources.append({"uri": "mock://plan", "name": "secret_file"})
    full.templates.append({"uriTemplate": "mock://vault/{id}", "name": "secret_vault"})
    other = {"url": (await upstream(tools=[])).url}

    async def alice_of(grant, up, **more):
        upstreams = {"up": {"url": up.url, "expose": ["echo", "*door"]}, "other": other, **more}
        gateway = await serve(upstreams=upstreams, auth=keys(alice=grant), tool_search=KEYWORD)
        await eventually(lambda: all(each.listing for each in gateway.gateway.pool.instances()))
        return (await callers(gateway, "alice", version=version))[0]

    denied = await alice_of(
        {"deny": ["up/secret*", "hr/*"]}, full, hr={"url": hidden.url, "description": "Pay"}
    )
    unknowing = await alice_of({}, bare)
    names = [
        "up__secret_plan",
        "up__secret_pla",
        "UP__SECRET_PLAN",
        "secret_plan",
        "up__secret_door",
        "hr__echo",
    ]
    uris = ["mock://plan", "mock://vault/1", "toolway://hr/mock://note"]
    requests = [
        *((f"{kind}/list", {}) for kind in ("tools", "prompts", "resources", "resources/templates")),
        *(call("search_tools", query=query, limit=50) for query in ("", "secret plan", "echo")),
        call("search_tools", server="hr"),
        *(call(name) for name in names),
        *(call("execute_tools", calls=[{"name": name}]) for name in names),
        *(("prompts/get", {"name": name}) for name in ("up__secret_prompt", "hr__greet")),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "up__secret_prompt"}}),
        ("completion/complete", {"ref": {"type": "ref/resource", "uri": "mock://vault/{id}"}}),
        *(("resources/read", {"uri": uri}) for uri in uris),
        *(("resources/subscribe", {"uri": uri}) for uri in uris),
        ("initialize", {"protocolVersion": LEGACY}) if version == LEGACY else ("server/discover", {}),
    ]
    for request in requests:
        assert await outcome(denied, *request) == await outcome(unknowing, *request), request
    assert await denied.run("up__recall") == "nothing"
    assert (full.ran, hidden.ran) == (["recall"], [])
    assert "secret" not in json.dumps(full.received)


async def test_each_key_finds_and_runs_its_own_tools_and_deny_wins(serve, upstream):
    auth = keys("all", some={"allow": ["a/re*", "*/echo"], "deny": ["A/REPLY", "b/*"]}, none={"allow": []})
    up = {"url": (await upstream()).url}
    gateway = await serve(upstreams={"a": up, "b": up}, auth=auth, tool_search=KEYWORD)
    everyone, some, none = await callers(gateway, "all", "some", "none")
    assert len(await everyone.found(limit=50)) == 2 * len(mock.TOOLS)
    assert await some.found() == ["a__echo", "a__release", "a__remember", "a__recall"]
    assert (await everyone.found("echo"), await some.found("echo")) == (["a__echo", "b__echo"], ["a__echo"])
    assert await some.run("a__echo", {"text": "hi"}) == "hi"
    assert "a__reply" in await everyone.run("a__repl")
    assert "a__reply" not in await some.run("a__repl")
    assert (await none.found(), (await none.request("prompts/list"))["prompts"]) == ([], [])
    assert (await none.tools())["search_tools"]["description"].endswith("Servers: none.")


async def test_a_hidden_upstream_that_is_down_stays_hidden(serve, upstream):
    up, down = await upstream(), await upstream()
    await down.stop()
    auth = keys("all", some={"allow": "up/*"})
    gateway = await serve(upstreams={"up": {"url": up.url}, "hr": {"url": down.url}}, auth=auth)
    everyone, some = await callers(gateway, "all", "some")
    assert (await everyone.search())["unavailable"] == ["hr"]
    assert "unavailable" not in await some.search()
    assert (await some.run("hr__salaries")).startswith("Tool [hr__salaries] was not found in the catalog.")


@pytest.mark.parametrize("deny", ["up/Delete_All", "UP/delete_all", "*/*delete*", "up/tidy"])
async def test_a_rename_a_prefix_or_another_letter_case_does_not_get_round_a_deny(serve, upstream, deny):
    up = await upstream(tools=[mock.tool("Delete_All"), mock.tool("list")])
    settings = {"url": up.url, "prefix": "x", "tools": {"Delete_All": {"name": "tidy"}}}
    gateway = await serve(upstreams={"up": settings}, auth=keys("ops", alice={"deny": deny}))
    ops, alice = await callers(gateway, "ops", "alice")
    assert await alice.found() == ["x__list"]
    for name in ("x__tidy", "X__TIDY", "x__Delete_All", "x__delete_all", "up__Delete_All", "Delete_All"):
        assert "was not found" in await alice.run(name)
    assert up.ran == []
    assert await ops.run("x__tidy") == "Delete_All ok"


async def test_a_rename_grants_nothing(serve, upstream):
    up = await upstream(tools=[mock.tool("delete"), mock.tool("get_one")])
    settings = {"url": up.url, "tools": {"delete": {"name": "get_rid"}}}
    gateway = await serve(upstreams={"up": settings}, auth=keys(alice={"allow": "up/get_*"}))
    assert await (await gateway.client(key="alice-key")).found() == ["up__get_one"]


SPELLINGS = [
    "file:///data/secret/plan",
    "FILE:///DATA/Secret/plan",
    "file:///data/%73ecret/plan",
    "file:///data/public/../secret/plan",
    "file:///data/public/%2e%2e/secret/plan",
    "file:///data/public%2F..%2Fsecret/plan",
    "file:///data//secret/./plan",
    "file:///data\\secret\\plan",
    "file:///data/sec\tret/plan",
    " file:///data/secret/plan",
    "file:/data/secret/plan",
    "file://localhost/data/secret/plan",
    "file:///data/secret/plan?v=1#top",
    "toolway://up/file:///data/secret/plan",
]


@pytest.mark.parametrize(
    "grant",
    [
        {"deny": "up/file:///data/secret/*"},
        {"deny": "up/file:///data/secret/plan"},
        {"deny": "up/plan"},
        {"deny": "up/secrets"},
        {"deny": "up/file:///data/secret/{name}"},
        {"allow": "up/file:///data/public/*"},
    ],
    ids=str,
)
async def test_no_spelling_of_a_uri_gets_round_the_policy(serve, upstream, grant):
    up = await upstream()
    up.resources = [
        {"uri": SPELLINGS[0], "name": "plan"},
        {"uri": "file:///data/public/menu", "name": "menu"},
    ]
    up.templates = [{"uriTemplate": "file:///data/secret/{name}", "name": "secrets"}]
    gateway = await serve(upstreams={"up": {"url": up.url}}, auth=keys(alice=grant))
    alice = await gateway.client(LEGACY, key="alice-key")
    assert [each["name"] for each in (await alice.request("resources/list"))["resources"]] == ["menu"]
    for uri in SPELLINGS:
        assert (await outcome(alice, "resources/read", {"uri": uri}))[2:] == (
            "Resource not found",
            {"uri": uri},
        )
    await alice.request("resources/read", {"uri": "file:///data/public/menu"})
    assert [each.get("method") for each in up.received].count("resources/read") == 1


async def test_a_read_only_endpoint_has_no_tool_that_is_not_known_to_read(serve, upstream):
    up = await upstream()
    endpoints = {"main": {"path": "/mcp"}, "reads": {"path": "/reads", "read_only": True}}
    gateway = await serve(upstreams={"up": {"url": up.url, "expose": ["crash"]}}, endpoints=endpoints)
    main, reads = await gateway.client(), await gateway.client(path="/reads")
    assert await reads.found() == READS
    assert "was not found" in await reads.run("up__remember", {"value": 1})
    assert "was not found" in (await refusal(reads, *call("up__crash"))).message
    assert up.ran == []
    assert (await reads.tools())["execute_tools"]["annotations"]["readOnlyHint"] is True
    assert "readOnlyHint" not in (await main.tools())["execute_tools"]["annotations"]
    assert "was not found" in (await refusal(main, *call("read_tools", calls=[{"name": "up__echo"}]))).message


async def test_read_tools_stops_at_the_first_write_as_the_config_defines_one(serve, upstream):
    up = await upstream()
    upstreams = {"up": {"url": up.url}, "told": {"url": up.url, "read_only_tools": ["release"]}}
    client = await (await serve(upstreams=upstreams, tool_search={"read_tools": True})).client()
    assert (await client.tools())["read_tools"]["annotations"]["readOnlyHint"] is True
    for read, write in [("up__echo", "up__release"), ("told__release", "told__echo")]:
        answer = envelope(
            await client.call("read_tools", {"calls": [{"name": n} for n in (read, write, read)]})
        )
        assert [entry["isError"] for entry in answer["results"]] == [False, True]
        assert text_of(answer["results"][1]).startswith(f"Tool [{write}] is not read-only")
    assert up.ran == ["echo", "release"]
