"""A restriction holds under every name that a person can see, and one that cannot hold is loud."""

import json
import random
from fnmatch import fnmatchcase

import pytest

from gateway.config import ConfigError
from tests.support.client import RpcFailure, text_of
from tests.support.mock import READ_ONLY, stdio, tool
from tests.support.running import eventually, write_config
from tests.support.teams import KEYWORD, command, keys, knock, refusal, whoami

TOOLS = [tool("delete.all"), tool("read_file", **READ_ONLY)]
RENAMED = {"prefix": "m", "tools": {"delete.all": {"name": "wipe"}}}


@pytest.mark.parametrize("name", ["delete.all", "wipe", "m__wipe", "M__w*", "m__delete.all", "files/delete*"])
async def test_a_restriction_matches_every_name_that_a_person_can_see(serve, upstream, name):
    up = await upstream("modern", TOOLS)
    settings, path = {"url": up.url, **RENAMED}, f"files/{name.removeprefix('files/')}"
    config = {"upstreams": {"files": settings}, "auth": keys("alice"), "tool_search": KEYWORD}
    gateway = await serve(config)
    client = await gateway.client(key="alice-key")
    for change, said in [
        ({"upstreams": {"files": {**settings, "confirm": name}}}, "needs the user's confirmation"),
        ({"upstreams": {"files": {**settings, "exclude": name}}}, "was not found"),
        ({"endpoints": {"main": {"path": "/mcp", "exclude": path}}}, "was not found"),
        ({"auth": keys(alice={"deny": path})}, "was not found"),
    ]:
        await gateway.reload(config | change)
        assert said in await client.run("m__wipe")
        assert await client.run("m__read_file") == "read_file ok"
    assert set(up.ran) == {"read_file"}


async def test_a_wildcard_does_not_match_the_prefix_and_a_new_name_gains_no_grant(serve, upstream):
    up = await upstream("modern", [*TOOLS, tool("list"), tool("move")])
    settings = {"url": up.url, "exclude": "*file*", "tools": {"move": {"name": "list_again"}}}
    auth = keys(alice={"allow": ["files/list*", "files/read*", "files/files__delete_all"]})
    gateway = await serve(upstreams={"files": settings}, auth=auth, tool_search=KEYWORD)
    assert await (await gateway.client(key="alice-key")).found() == ["files__delete_all", "files__list"]


@pytest.mark.parametrize(
    "change",
    [
        {"upstreams": {"up": stdio(exclude="delete_*, write")}},
        {"upstreams": {"up": stdio(confirm=["delete_*,write"])}},
        {"upstreams": {"up": stdio(confirm="delete_*\nwrite\n")}},
        {"endpoints": {"main": {"path": "/mcp", "exclude": "up/{a,b}"}}},
        {"auth": keys(alice={"deny": "up/db://a, up/db://b"})},
        {"auth": {"jwt": {"issuer": "http://127.0.0.1", "rules": [{"claims": {"groups": "a, b"}}]}}},
    ],
)
async def test_a_list_written_as_one_string_is_an_error(serve, change):
    with pytest.raises(ConfigError, match="as a list"):
        await serve({"upstreams": {"up": stdio()}} | change)


async def test_a_restriction_that_matches_nothing_is_logged_shown_and_fails_check(
    serve, upstream, http, events, tmp_path
):
    up = await upstream("modern")
    config = {
        "upstreams": {"up": {"url": up.url, "confirm": ["up__echo", "delte"], "include": ["*", "idle"]}},
        "auth": keys(ops={"admin": True, "deny": ["*/drop*", "up/greet", "up/mock://item/7"]}),
        "tool_search": KEYWORD,
    }
    expected = ['up: "delte" in `confirm` matches no tool', 'auth.keys.ops: "*/drop*" matches nothing']
    gateway = await serve(config)
    await eventually(lambda: gateway.gateway.unmatched)
    assert [each["reason"] for each in events("restriction.unmatched")] == expected
    headers = (await gateway.client(key="ops-key")).headers_for()
    async with http.get(f"{gateway.url}/console/api/status", headers=headers) as response:
        assert (await response.json())["config"]["unmatched"] == expected
    done = await command("check", "-c", write_config(tmp_path, config), "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["problems"]) == (1, expected)
    assert report["warnings"] == ['up: "idle" in `include` matches no tool']


@pytest.mark.parametrize(
    ("grant", "listed", "readable"),
    [
        ({"allow": "up/db://report?tenant=acme"}, ["acme"], ["?tenant=acme"]),
        ({"allow": "up/acme"}, ["acme"], ["?tenant=acme"]),
        ({"allow": "up/db://report"}, [], [""]),
        ({"allow": "up/db://*=acme"}, [], []),
        (
            {"allow": "up/db://report*"},
            ["acme", "globex"],
            ["", "?tenant=acme", "?tenant=globex", "?x=1&tenant=acme"],
        ),
        ({"deny": "up/db://report?tenant=acme"}, [], []),
    ],
)
async def test_allow_matches_only_the_query_that_it_names(serve, upstream, grant, listed, readable):
    up = await upstream("modern")
    up.resources = [{"uri": f"db://report?tenant={name}", "name": name} for name in ("acme", "globex")]
    gateway = await serve(upstreams={"up": {"url": up.url}}, auth=keys(alice=grant))
    client = await gateway.client(key="alice-key")
    assert [each["name"] for each in (await client.request("resources/list"))["resources"]] == listed
    for query in ("", "?tenant=acme", "?tenant=globex", "?x=1&tenant=acme"):
        params = {"uri": f"db://report{query}"}
        if query in readable:
            assert (await client.request("resources/read", params))["contents"]
        else:
            await refusal(client, "resources/read", params)


async def test_a_read_only_key_or_rule_holds_on_every_endpoint(serve, upstream, issuer):
    up = await upstream("modern")
    rules = [{"allow": "*"}, {"claims": {"groups": "auditors"}, "read_only": True}]
    gateway = await serve(
        upstreams={"up": {"url": up.url}},
        endpoints={"main": {"path": "/mcp"}, "safe": {"path": "/safe", "read_only": True}},
        auth=keys("writer", reader={"read_only": True}) | issuer.auth(*rules),
    )
    writer = await gateway.client(key="writer-key")
    assert await writer.run("up__remember", {"value": 1}) == "remember ok"
    for key in ("reader-key", issuer.token(f"{gateway.url}/mcp", groups=["auditors"])):
        reader = await gateway.client(key=key)
        assert "was not found" in await reader.run("up__remember", {"value": 2})
        assert await reader.run("up__recall") == "1"
        assert (await reader.tools())["execute_tools"]["annotations"]["readOnlyHint"] is True


@pytest.mark.parametrize("evidence", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}])
async def test_a_token_whose_groups_were_left_out_escapes_no_deny(serve, issuer, evidence):
    config = {"upstreams": {}, "auth": issuer.auth({"allow": "*"}, {"claims": {"groups": "a"}, "deny": "*"})}
    gateway = await serve(config)
    token = issuer.token(f"{gateway.url}/mcp", **evidence)
    status, _, message = await knock(gateway, key=token)
    assert (status, "left the [groups] claim out" in message) == (403, True)
    await gateway.reload(config | {"auth": issuer.auth({"allow": "*"})})
    assert (await knock(gateway, key=token))[0] == 200


async def test_a_token_is_never_named_like_a_key(serve, upstream, issuer):
    up = await upstream("modern")
    settings = {"url": up.url, "headers": {"X-User": "${caller.name}"}}
    gateway = await serve(upstreams={"up": settings}, auth=keys("alice") | issuer.auth())
    tokens = [issuer.token(f"{gateway.url}/mcp", sub=sub) for sub in ("alice", "jwt+alice", "bob")]
    names = [
        (await whoami(await gateway.client(key=key)))["headers"]["X-User"] for key in ["alice-key", *tokens]
    ]
    assert names == ["alice", "jwt+alice", "jwt+jwt+alice", "bob"]
    assert [call.caller for call in gateway.gateway.activity.recent] == names


async def test_a_value_in_a_command_holds_only_harmless_characters(serve, tmp_path):
    mock = stdio()
    script = f"touch {tmp_path}/${{route.name}}; exec {mock['command']} {' '.join(mock['args'])}"
    gateway = await serve(
        upstreams={
            "up": {"command": "env", "args": ["sh", "-c", script]},
            "by_env": stdio(env={"NAME": "${route.name}"}),
        },
        endpoints={"main": {"path": "/mcp/{name}"}},
    )
    for value in ("$(echo%20ran)", "a;b", "a%20b", "a'b", "a,b=c"):
        client = await gateway.client(path=f"/mcp/{value}")
        assert "goes into a command" in await client.run("up__echo")
    assert (await whoami(client, "by_env"))["env"]["NAME"] == "a,b=c"
    assert await (await gateway.client(path="/mcp/josé.a-1")).run("up__echo", {"text": "x"}) == "x"
    assert [each.name for each in tmp_path.iterdir() if each.is_file()] == ["josé.a-1"]


VERBS, NOUNS = ["get", "drop", "Send", "list"], ["user", "file.v2", "mail", "row"]


def random_glob(chance, upstream, name):
    """Return a glob as a person might write it, and the same as a plain pattern on the original name."""
    start = chance.choice([upstream, upstream.upper(), "*"])
    if chance.random() < 0.4:
        return f"{start}/{upstream}__{name.replace('.', '_')}", f"{upstream}/{name}"
    glob = f"{start}/{chance.choice([name, name[:3] + '*', '*' + name[-3:], name.upper()])}"
    return glob, glob


@pytest.mark.parametrize("seed", range(4))
async def test_nothing_denied_is_listed_found_suggested_completed_or_run(serve, upstream, seed):
    chance, mocks, names = random.Random(seed), {}, {}
    for each in ("one", "two"):
        names[each] = chance.sample([f"{verb}_{noun}" for verb in VERBS for noun in NOUNS], 5)
        tools = [tool(name, "Does a thing.", **(READ_ONLY if "t" in name else {})) for name in names[each]]
        mocks[each] = mock = await upstream("modern", tools)
        mock.prompts, mock.templates = [{"name": name} for name in names[each]], []
        mock.resources = [
            {"uri": f"{each}://{number}", "name": name} for number, name in enumerate(names[each])
        ]
    everything = [(each, name) for each in names for name in names[each]]
    grants, patterns = {}, {}
    for caller in ("a", "b", "c"):
        allow, deny = ([random_glob(chance, *pair) for pair in chance.sample(everything, n)] for n in (6, 2))
        grants[caller] = {"allow": [each[0] for each in allow], "deny": [each[0] for each in deny]}
        grants[caller]["read_only"], patterns[caller] = chance.random() < 0.3, (allow, deny)
    exposed = {each: names[each][0] for each in names}
    gateway = await serve(
        upstreams={each: {"url": mock.url, "expose": exposed[each]} for each, mock in mocks.items()},
        auth=keys(**grants),
        tool_search={**KEYWORD, "read_tools": True},
    )

    async def attempt(client, method, params):
        try:
            return json.dumps(await client.request(method, params))
        except RpcFailure as failure:
            return failure.message

    for caller, (allow, deny) in patterns.items():
        client = await gateway.client(key=f"{caller}-key")
        listed = [*await client.tools(), *await client.found(limit=50)]
        prompts = [each["name"] for each in (await client.request("prompts/list"))["prompts"]]
        resources = [each["uri"] for each in (await client.request("resources/list"))["resources"]]
        for each, name in everything:
            mock, path, published = mocks[each], f"{each}/{name}".lower(), f"{each}__{name.replace('.', '_')}"
            uri = f"{each}://{names[each].index(name)}"

            def permitted(form, path=path, allow=allow, deny=deny):
                allowed, denied = (
                    any(fnmatchcase(path, g[form].lower()) for g in gs) for gs in (allow, deny)
                )
                return allowed and not denied

            may_run = permitted(1) and ("t" in name or not grants[caller]["read_only"])
            assert (published in listed, published in prompts) == (may_run, permitted(1)), (caller, path)
            assert (uri in resources) == permitted(0), (caller, path)

            mock.received.clear()
            calls = {"calls": [{"name": published}]}
            for params in (
                {"name": published},
                {"name": "execute_tools", "arguments": calls},
                {"name": "read_tools", "arguments": calls},
            ):
                await attempt(client, "tools/call", params)
            await attempt(client, "prompts/get", {"name": published})
            await attempt(client, "resources/read", {"uri": uri})
            argument = {"name": "who", "value": ""}
            for ref in ({"type": "ref/prompt", "name": published}, {"type": "ref/resource", "uri": uri}):
                await attempt(client, "completion/complete", {"ref": ref, "argument": argument})
            reached = {
                message["params"].get("ref", {}).get("type", message["method"])
                for message in mock.received
                if message["method"] in ("tools/call", "prompts/get", "resources/read", "completion/complete")
            }
            assert reached == {
                *["tools/call"] * may_run,
                *["prompts/get", "ref/prompt"] * permitted(1),
                *["resources/read", "ref/resource"] * permitted(0),
            }, (caller, path)
            if not may_run:
                found = text_of(await client.call("search_tools", {"query": name.replace("_", " ")}))
                assert published not in found + await client.run(published[:-1]), (caller, path)
