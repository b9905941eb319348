"""Route parameters: each value has its own tools and state, and is only ever data."""

import asyncio
import json
from urllib.parse import quote

import pytest
from aiohttp import web
from yarl import URL

from gateway.config import ConfigError
from tests.support import mock
from tests.support.client import Client, listening
from tests.support.running import eventually, write_config
from tests.support.teams import KEYWORD, RESET, command, is_running, keys, knock, whoami

ORG = {"org": {"path": "/mcp/{org}"}}
REFUSED = [
    *("..", "%2e%2e", ".", "a..b", ".hidden", "a%2Fb", "%2Fetc", "a%5Cb"),
    *("a%0Ab", "a%0D%0AX-Admin:%201", "a%00", "a%09b", "a%E2%80%A8b", "%FF", "%20a", "a%20"),
    *("-rf", "--help", "%2Dx", "~root", "@file", "x" * 257),
]
DATA = ["a b", "a?b=c&d#e", "%2e%2e", "a%2Fb", "x@y:80", "$(id);'\"|*", "${HOME}", "Zürich+東京", "x" * 256]


def at(gateway, value, **options):
    return Client(gateway.http, URL(f"{gateway.url}/mcp/{quote(value, safe='')}", encoded=True), **options)


async def test_two_organisations_over_http_see_neither_the_others_tools_nor_state(serve, upstream, version):
    up = await upstream()

    async def list_by_path(request, message):
        if message.get("method") == "tools/list":
            tools = [*mock.TOOLS, mock.tool(f"only_{request.path.split('/')[-1]}")]
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": {"tools": tools}})
        return None

    up.intercept = list_by_path
    gateway = await serve(
        upstreams={"up": {"url": up.url + "/${route.org}"}}, endpoints=ORG, tool_search=KEYWORD
    )
    assert (await knock(gateway, "/healthz"))[0] == 200
    assert up.requests == []
    acme, globex = [await gateway.client(version, f"/mcp/{org}") for org in ("acme", "globex")]
    assert [await each.found("only") for each in (acme, globex)] == [["up__only_acme"], ["up__only_globex"]]
    assert "was not found" in await globex.run("up__only_acme")
    await acme.run("up__remember", {"value": "private " * 10_000})
    assert await globex.run("up__recall") == "nothing"
    reading = ("gateway__read_result", {"id": (await acme.execute(("up__recall",)))["resultId"]})
    assert [(await each.execute(reading))["ok"] for each in (acme, globex)] == [True, False]


async def test_two_organisations_over_stdio_see_neither_the_others_tools_nor_state(serve):
    settings = mock.stdio("legacy", "${route.org}", expose=["new_*"])
    gateway = await serve(upstreams={"up": settings}, endpoints=ORG)
    acme, globex = at(gateway, "acme"), at(gateway, "globex")
    await acme.run("up__remember", {"value": "hers"})
    assert [await each.run("up__recall") for each in (acme, globex)] == ["hers", "nothing"]
    async with listening(acme) as heard:
        await acme.run("up__add_tool", {"name": "new_tool"})
        assert await heard() == ("tools/list_changed", {})
    assert ["up__new_tool" in await each.tools() for each in (acme, globex)] == [True, False]


async def test_a_value_is_refused_or_arrives_unchanged_over_http(serve, upstream):
    up = await upstream("modern")
    settings = {"url": up.url + "/${route.org}/v1?org=${route.org}", "headers": {"X-Org": "is ${route.org}"}}
    gateway = await serve(upstreams={"up": settings}, endpoints=ORG)
    for value in REFUSED:
        status, _, message = await knock(gateway, f"/mcp/{value}")
        assert (status, message.startswith("The [org] route value")) == (400, True), value
    assert up.requests == []
    for value in DATA:
        headers = (await whoami(at(gateway, value)))["headers"]
        url = URL(headers["path"], encoded=True)
        assert (url.parts, dict(url.query)) == (("/", "mcp", value, "v1"), {"org": value})
        assert headers["X-Org"] == f"is {value}"


async def test_a_value_arrives_unchanged_in_a_variable_and_a_harmless_one_in_an_argument(serve):
    in_args = mock.stdio("legacy", "${route.org}", "--org=${route.org}")
    upstreams = {"up": mock.stdio(env={"ORG": "${route.org}"}), "args": in_args}
    gateway, value = await serve(upstreams=upstreams, endpoints=ORG), " ".join([*DATA[:-1], "--flag"])
    assert (await whoami(at(gateway, value)))["env"]["ORG"] == value
    assert (await whoami(at(gateway, "a.b@é"), "args"))["argv"] == ["a.b@é", "--org=a.b@é"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"url": "http://${route.org}.localhost/mcp"}, "never the host"),
        ({"url": "http://localhost${route.org}"}, "never the host"),
        ({"command": "true", "args": ["http://${route.org}.localhost/mcp"]}, "never its host"),
        ({"command": "true", "env": {"DB": "postgres://${caller.name}@localhost/db"}}, "never its host"),
        ({"command": "${route.org}"}, "can only be used in"),
        ({"command": "sh", "args": ["-c", "echo ${route.org}"]}, "as code"),
        ({"command": "true", "args": ["${route.other}"]}, "no endpoint supplies"),
    ],
)
async def test_a_place_where_a_value_would_be_more_than_data_is_a_config_error(serve, settings, said):
    with pytest.raises(ConfigError, match=said):
        await serve(upstreams={"up": settings}, endpoints=ORG)


async def test_with_auth_a_value_must_be_among_the_callers_claims_unless_it_is_open(serve, upstream):
    up = await upstream()
    config = {
        "upstreams": {"up": {"url": up.url + "/${route.org}/${route.project}"}},
        "endpoints": {"org": {"path": "/{org}/{project}", "open_params": "project"}},
    }
    claims = {"alice": {"claims": {"org": ["acme", "globex"]}}, "bob": {"claims": {"org": "acme"}}}
    gateway = await serve({**config, "auth": keys(**claims, ops={"admin": True})})
    said = "Your [org] claim does not allow this route value."
    for name, org in [("bob", "globex"), ("bob", "ACME"), ("bob", "acm"), ("ops", "acme")]:
        assert await knock(gateway, f"/{org}/any", f"{name}-key") == (403, None, said)
    assert (await knock(gateway, "/acme/any"))[0] == 401
    assert up.requests == []

    alice, bob = [await gateway.client(path="/acme/any", key=f"{name}-key") for name in claims]
    await alice.run("up__remember", {"value": "hers"})
    assert await bob.run("up__recall") == "nothing"
    elsewhere = await gateway.client(path="/globex/x", key="alice-key")
    assert (await whoami(elsewhere))["headers"]["path"] == "/mcp/globex/x"

    batch = asyncio.create_task(elsewhere.execute(("up__hold",), ("up__echo",)))
    await eventually(lambda: up.gates)
    await gateway.reload({**config, "auth": keys(alice=claims["bob"])})
    up.gates[None].set()
    assert not (await batch)["ok"]
    assert "echo" not in up.ran


async def test_a_values_process_stops_when_idle_and_starts_again_when_called(serve, monkeypatch):
    monkeypatch.setattr("gateway.upstreams.pool.SWEEP_INTERVAL", 0.02)
    settings = mock.stdio("legacy", "${route.org}")
    gateway = await serve(upstreams={"up": settings}, endpoints=ORG)
    pid = (await whoami(acme := at(gateway, "acme")))["pid"]
    await gateway.reload({"upstreams": {"up": {**settings, "idle_timeout": "50ms"}}, "endpoints": ORG})
    await eventually(lambda: not is_running(pid))
    assert await acme.found(limit=1) == ["up__echo"]
    assert RESET in await acme.run("up__recall")


async def test_check_names_what_it_could_not_try_and_tries_it_when_told_how(upstream, tmp_path):
    url = (await upstream()).url
    upstreams = {
        "plain": {"url": url},
        "crm": {"url": url + "/${route.org}"},
        "own": {"url": url + "/${caller.team}"},
    }
    config = {"upstreams": upstreams, "endpoints": ORG, "auth": keys(alice={"claims": {"team": "red"}})}
    check = ["check", "-c", write_config(tmp_path, config)]

    result = await command(*check)
    assert result.exit_code == 0
    assert "warning: crm was not tried: it needs --param org=VALUE" in result.stdout
    assert (
        "own was not tried: It needs one value for ${caller.team}, and this caller has none. Try --key"
        in result.stdout
    )
    report = json.loads((await command(*check, "--param", "org=acme", "--key", "alice", "--json")).stdout)
    assert ([each["state"] for each in report["upstreams"]], report["warnings"]) == (["ready"] * 3, [])
    for param, said in [("org=-x", "cannot start with -"), ("typo=a", "belongs to no endpoint")]:
        result = await command(*check, "--param", param)
        assert (result.exit_code, said in result.stderr) == (1, True)
