"""Each caller's own accounts and secrets at upstreams, and the page on which they manage them."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from gateway.config import ConfigError, load_config
from tests.oauth.authority import CLIENT
from tests.signin.rig import App
from tests.support.client import LEGACY, envelope, listening
from tests.support.mock import stdio
from tests.support.running import eventually, write_config
from tests.support.teams import KEYWORD, callers, is_running, keys, knock, whoami

HI = {"text": "hi"}
SECRET = "${caller.secret.TOKEN}"


def link_in(text):
    assert "was not run" in text, text
    return re.search(r"http://\S+/account/connect/\S+", text)[0]


async def token_of(client):
    return (await whoami(client))["headers"]["Authorization"].removeprefix("Bearer ")


@pytest.fixture
async def team(serve, upstream, authorities):
    """Alice and Bob have keys, and `up` wants each one's own sign-in."""
    authority = await authorities()
    mock = authority.protect(await upstream("modern"))
    config = {
        "upstreams": {"up": {"url": mock.url, "oauth": True, "identity": "caller"}},
        "auth": keys("alice", "bob", carol={"deny": "up/*"}),
        "tool_search": KEYWORD,
    }
    gateway = await serve(config)
    gateway.authority, gateway.mock, gateway.settings = authority, mock, config
    return gateway


async def connect(client, browser):
    await browser.sign_in(link_in(await client.run("up__echo", HI)), client.key)
    assert "Connected." in (await browser.press("Connect up")).text


async def test_the_first_call_asks_and_then_carries_on(team, browser, version):
    asked, visits = [], []

    async def visit(url):
        await browser.sign_in(url, "alice-key")
        await browser.press("Connect up")

    async def answer(method, params):
        asked.append(params)
        visits.append(asyncio.create_task(visit(params["url"])))  # A client accepts before the page is used.
        return {"action": "accept"}

    client = await team.client(version, key="alice-key", answer=answer)
    results = (await client.execute(("up__echo", HI), ("up__echo", {"text": "again"})))["results"]
    await asyncio.gather(*visits)
    assert [each["content"][0]["text"] for each in results] == ["hi", "again"]
    assert ([each["mode"] for each in asked], team.mock.ran) == (["url"], ["echo", "echo"])
    completed = [each["params"] for each in client.notifications if each["method"].endswith("/complete")]
    assert completed == ([{"elicitationId": asked[0]["elicitationId"]}] if version == LEGACY else [])


async def test_a_scripts_parallel_calls_ask_once_and_a_long_wait_says_why(team, browser, version):
    await team.reload({**team.settings, "tool_search": {**KEYWORD, "wait": 0.2}})
    asked = []

    async def answer(method, params):
        asked.append(params["url"])
        return {"action": "accept"}

    async def execute(**arguments):
        return envelope(await client.call("execute_tools", arguments))

    async def collect():
        return await execute(calls=[{"name": "gateway__read_result", "arguments": {"id": first["resultId"]}}])

    async def waits_at_the_link():
        message = (await collect())["error"]["message"]
        return asked and f"The user has to finish at {asked[0]} " in message

    async def value():
        return (await collect()).get("value")

    client = await team.client(version, key="alice-key", answer=answer)
    first = await execute(script="return await asyncio.gather(*[up__echo(text=each) for each in 'abc'])")
    await eventually(waits_at_the_link)
    await browser.sign_in(asked[0], "alice-key")
    await browser.press("Connect up")
    assert (await eventually(value), len(asked)) == (["a", "b", "c"], 1)


async def test_a_call_that_waited_is_still_checked_against_the_policy(team, browser):
    team.settings["auth"]["keys"]["alice"]["deny"] = "up/echo"
    await team.reload(team.settings)

    async def answer(method, params):
        await browser.sign_in(params["url"], "alice-key")
        await browser.press("Connect up")
        return {"action": "accept"}

    client = await team.client(key="alice-key", answer=answer)
    assert "was not found" in await client.run("up__echo", HI)
    assert team.mock.ran == []


@pytest.mark.parametrize("action", ["decline", "accept"])
async def test_declining_or_never_finishing_gives_the_link(team, action):
    await team.reload({**team.settings, "questions": {"timeout": 1 if action == "accept" else 60}})

    async def answer(method, params):
        return {"action": action}

    assert link_in(await (await team.client(key="alice-key", answer=answer)).run("up__echo", HI))
    assert team.mock.requests == []


async def test_each_caller_has_their_own_token_and_listing(team, browsers, http):
    alice, bob, carol = await callers(team, "alice", "bob", "carol")
    await connect(alice, browsers())
    first = await token_of(alice)

    found = await bob.search("echo")
    assert (found["tools"], found["connect"]) == ([], {"up": link_in(await bob.run("up__echo", HI))})
    assert "unavailable" not in found
    assert "up" not in json.dumps(await carol.search("echo"))
    assert team.gateway._upstreams_up() == {"up": True}  # That Bob has not connected is no outage.

    guard = team.mock.intercept

    async def private_listing(request, message):
        if message.get("method") == "tools/list" and first not in request.headers["Authorization"]:
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("whoami", "bobs_own")]
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": {"tools": tools}})
        return await guard(request, message)

    team.mock.intercept = private_listing
    await connect(bob, browsers())
    assert [await token_of(alice), await token_of(bob)] == list(team.authority.access)
    assert ("up__bobs_own" in await bob.found(), "up__bobs_own" in await alice.found()) == (True, False)
    stored = b"".join(path.read_bytes() for path in team.gateway.config.server.state_dir.iterdir())
    assert [each for each in (first, *team.authority.refresh, "key:alice") if each.encode() in stored] == []


async def test_a_listing_that_two_people_have_alike_changes_for_each_alone(team, browsers):
    alice, bob = await callers(team, "alice", "bob")
    his = browsers()
    await connect(alice, browsers())
    await connect(bob, his)
    assert await alice.found() == await bob.found()
    first, second = team.gateway.pool.instances()
    assert first.listing is second.listing
    await his.press("Disconnect up")
    assert (await bob.found(), await alice.run("up__echo", HI)) == ([], "hi")


async def test_a_client_in_a_loop_does_not_flood_the_provider(serve, provider, browser):
    app = await App(await serve(upstreams={}, auth=provider.login())).register()
    status, tokens = 200, await app.sign_in(browser)
    for _ in range(20):
        assert status == 200
        status, tokens = await app.refresh(tokens)
    assert (status, len(provider.grants)) == (429, 20)


async def test_a_forwarded_link_or_answer_connects_nobody(team, browsers):
    alice, bob = await callers(team, "alice", "bob")
    link, hers, his = link_in(await alice.run("up__echo", HI)), browsers(), browsers()
    page = await his.sign_in(link, "bob-key")
    assert (page.status, "made for someone else" in page.text) == (403, True)

    await hers.sign_in(link, "alice-key")
    at_upstream = (await hers.press("Connect up", stop_at="/authorize")).url
    assert (await his.open(at_upstream)).status == 403  # Bob's account must not become Alice's.
    assert (await browsers().sign_in(at_upstream, "alice-key")).url.path == "/account"
    assert team.authority.grants == []
    for client in (alice, bob):
        assert link_in(await client.run("up__echo", HI))
    carol = browsers()
    assert "Connect up" not in (await carol.sign_in(f"{team.url}/account", "carol-key")).buttons
    form = {"form_token": carol.page.buttons["Sign out"][1]["form_token"]}
    denied = await carol.open(
        f"{team.url}/account/connect/up", "POST", data=form, headers={"Origin": team.url}
    )
    assert denied.status == 404


async def test_a_lapsed_or_narrow_sign_in_asks_again_and_disconnecting_ends_it(team, browser, skip_ahead):
    (alice,) = await callers(team, "alice")
    await connect(alice, browser)
    assert (
        "It asks for more access: write"
        in (await browser.open(link_in(await alice.run("up__remember", {"value": "x"})))).text
    )
    await browser.press("Reconnect up")
    assert await alice.run("up__remember", {"value": "x"}) == "remember ok"

    skip_ahead(4000)
    assert await alice.run("up__echo", HI) == "hi"
    token = await token_of(alice)
    assert (
        await alice.run("up__reply", {"error": {"code": -1, "message": f"Bad: {token}"}}) == "Bad: [redacted]"
    )
    team.authority.refresh.clear()
    skip_ahead(4000)
    assert "Needs reconnecting" in (await browser.open(link_in(await alice.run("up__echo", HI)))).text
    await browser.press("Reconnect up")
    assert await alice.run("up__echo", HI) == "hi"

    await browser.press("Disconnect up")
    assert link_in(await alice.run("up__echo", HI))
    assert (team.authority.refresh, await alice.found()) == ({}, [])


async def test_a_listed_upstream_gives_its_link_and_announces_its_tools(team, browser, version):
    team.settings["upstreams"]["up"]["expose"] = "*"
    await team.reload(team.settings)
    (alice,) = await callers(team, "alice", version=version)
    hello = alice.hello if version == LEGACY else await alice.request("server/discover")
    link = re.search(r"http://\S+", hello["instructions"])[0]
    async with listening(alice) as heard:
        await browser.sign_in(link, "alice-key")
        await browser.press("Connect up")
        assert (await heard())[0] == "tools/list_changed"
        assert "up__echo" in await alice.tools()
        await browser.press("Disconnect up")
        await eventually(lambda: no_tools(alice))


async def no_tools(client):
    return not await client.tools()


async def test_each_route_has_its_own_sign_in_and_only_the_persons_routes(team, browser):
    team.settings["upstreams"]["up"]["url"] += "/${route.team}"
    team.settings["endpoints"] = {"team": {"path": "/mcp/{team}"}}
    team.settings["auth"] = keys(alice={"claims": {"team": ["red", "blue"]}})
    await team.reload(team.settings)
    red, blue = [await team.client(path=f"/mcp/{name}", key="alice-key") for name in ("red", "blue")]
    await connect(red, browser)
    assert ("team: red" in browser.page.text, await red.run("up__echo", HI)) == (True, "hi")
    link = link_in(await blue.run("up__echo", HI))
    assert (await browser.open(link.replace("blue", "green"))).status == 404


async def test_a_key_s_name_does_not_pass_on_its_accounts(team, browser):
    await connect((await callers(team, "alice"))[0], browser)
    team.settings["auth"]["keys"]["alice"]["key"] = "the-key-of-another-alice"
    await team.reload(team.settings)
    assert link_in(await (await team.client(key="the-key-of-another-alice")).run("up__echo", HI))


async def test_a_stdio_server_gets_each_persons_own_secret(serve, browsers, capfd):
    up = {**stdio(), "env": {"API_TOKEN": SECRET}}
    gateway = await serve(upstreams={"up": up}, auth=keys("alice", "bob"), tool_search=KEYWORD)
    alice, bob = await callers(gateway, "alice", "bob")
    hers = browsers()
    for client, browser, value in [(alice, hers, "alices-$(secret)"), (bob, browsers(), "bobs-secret")]:
        await browser.sign_in(link_in(await client.run("up__echo", HI)), client.key)
        page = await browser.press("Save up", {"secret.TOKEN": f" {value}\n"})
        assert ("Saved." in page.text, value in page.html) == (True, False)
    before = await whoami(alice)
    assert [before["env"]["API_TOKEN"], (await whoami(bob))["env"]["API_TOKEN"]] == [
        "alices-$(secret)",
        "bobs-secret",
    ]
    quoting = {"error": {"code": -1, "message": "Bad: bobs-secret"}}
    assert await bob.run("up__reply", quoting) == "Bad: [redacted]"
    assert await alice.run("up__reply", quoting) == "Bad: bobs-secret"  # Nobody can probe for another's.

    await hers.press("Save up", {"secret.TOKEN": "a-new-secret"})
    assert (await whoami(alice))["env"]["API_TOKEN"] == "a-new-secret"
    await eventually(lambda: not is_running(before["pid"]))
    await hers.press("Disconnect up")
    assert link_in(await alice.run("up__echo", HI))
    assert "bobs-secret" not in capfd.readouterr().err


async def test_a_secret_in_a_header_stays_one_value(serve, upstream, browser):
    up = {"url": (await upstream()).url, "headers": {"Authorization": f"Bearer {SECRET}"}}
    gateway = await serve(upstreams={"up": up}, auth=keys("alice"), tool_search=KEYWORD)
    (alice,) = await callers(gateway, "alice")
    form = await browser.sign_in(link_in(await alice.run("up__echo", HI)), "alice-key")
    for wrong in ("", "one\r\nX-Admin: 1", "\0caller.name\0", "x" * 9000):
        assert "Nothing was saved" in (await browser.press("Save up", {"secret.TOKEN": wrong})).text
        browser.page = form
    await browser.press("Save up", {"secret.TOKEN": "${HOME}/../x"})
    assert await token_of(alice) == "${HOME}/../x"


async def test_a_person_sees_and_revokes_their_own_clients_alone(serve, browsers):
    gateway = await serve(upstreams={}, auth={"login": True, **keys("alice", "bob")})
    hers, his = browsers(), browsers()
    tokens = await (await App(gateway).register()).sign_in(hers, "alice-key")
    assert "No client" in (await his.sign_in(f"{gateway.url}/account", "bob-key")).text
    action, form = (await hers.open(f"{gateway.url}/account")).buttons["Revoke Editor"]
    his.page.buttons["Revoke"] = action, {**form, "form_token": his.page.buttons["Sign out"][1]["form_token"]}
    await his.press("Revoke")
    assert (await knock(gateway, key=tokens["access_token"]))[0] == 200
    assert "No client" in (await hers.press("Revoke Editor")).text
    assert (await knock(gateway, key=tokens["access_token"]))[2] == "The token has been revoked."

    cookies = {cookie.key: cookie.value for cookie in hers.http.cookie_jar}
    await hers.press("Sign out")
    assert "Your clients" not in (await browsers().open(f"{gateway.url}/account", cookies=cookies)).text


@pytest.mark.parametrize("grant", ["token_exchange", "on_behalf_of"])
async def test_a_callers_token_is_traded_for_the_upstreams(
    serve, upstream, authorities, provider, browser, skip_ahead, grant
):
    authority, forms = await authorities(), []
    mock = authority.protect(await upstream("modern"))

    async def exchange(request):
        forms.append(dict(await request.post()))
        return web.json_response(authority.issue({"resource": mock.url}, refreshable=False))

    authority.intercept = exchange
    oauth = {
        "grant": grant,
        "issuer": authority.url,
        **CLIENT,
        "scopes": "read",
        "params": {"audience": "crm"},
    }
    auth = {**provider.login(), **provider.auth(), **keys("ci")}
    gateway = await serve(upstreams={"up": {"url": mock.url, "oauth": oauth}}, auth=auth, tool_search=KEYWORD)
    app = await App(gateway).register()
    tokens, bobs = await app.sign_in(browser), provider.token(f"{gateway.url}/mcp", sub="bob")
    alice, bob, ci = [await gateway.client(key=key) for key in (tokens["access_token"], bobs, "ci-key")]

    assert [await token_of(each) for each in (alice, bob, alice, bob)] == list(authority.access) * 2
    assert "needs a token from the company's provider" in await ci.run("up__echo", HI)
    skip_ahead(4000)
    alice.key = (await app.refresh(tokens))[1]["access_token"]
    assert await token_of(alice) == list(authority.access)[2]

    subject = "subject_token" if grant == "token_exchange" else "assertion"
    first, renewed = provider.access
    assert [form.pop(subject) for form in forms] == [first, bobs, renewed]
    particular = {
        "token_exchange": {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "resource": mock.url,
        },
        "on_behalf_of": {
            "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
            "requested_token_use": "on_behalf_of",
        },
    }
    assert forms[0] == {**particular[grant], **CLIENT, "scope": "read", "audience": "crm"}


URL = {"url": "https://up.example/mcp"}
OWN = {**URL, "oauth": True, "identity": "caller"}
EXCHANGE = {"grant": "token_exchange", "issuer": "https://id.example", **CLIENT}


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"up": OWN, "auth": "none"}, "personal credentials need `auth`"),
        (
            {"up": OWN, "auth": {"jwt": {"issuer": "https://id.example"}}},
            "add `auth.login` with the same issuer",
        ),
        ({"up": {**URL, "identity": "caller"}}, "needs `oauth: true`"),
        ({"up": {**OWN, "oauth": CLIENT}}, "give `oauth.issuer`"),
        ({"up": {**OWN, "oauth": {"params": {"state": "x"}}}}, "sets `state` itself"),
        ({"up": {**OWN, "oauth": {"params": {"resource": None}}}}, "has no value"),
        ({"up": {**URL, "oauth": EXCHANGE}}, "needs `auth.login` or `auth.jwt`"),
        ({"up": {**URL, "oauth": EXCHANGE, "identity": "shared"}}, "cannot have `identity: shared`"),
        ({"up": {"url": f"https://up.example/?key={SECRET}"}}, "goes in `headers` or `env`"),
        ({"up": {"command": "x", "args": [SECRET]}}, "goes in `headers` or `env`"),
        ({"up": OWN, "redis": "redis://127.0.0.1:1"}, "the same `server.encryption_key`"),
        ({"up": OWN, "server": {"encryption_key": "hunter2"}}, "openssl rand -hex 32"),
        ({"up": OWN, "server": {"public_url": "http://mcp.example"}}, "to an https:// address"),
        ({"up": OWN, "endpoints": {"main": {"path": "/oauth/mcp"}}}, "/oauth is the gateway's own path"),
        ({"up": URL, "auth": {"login": True}}, "give `keys`, or a provider"),
        ({"up": URL, "auth": {"login": {"issuer": "https://id.example"}}}, "needs `issuer` and `client_id`"),
    ],
)
def test_a_config_that_cannot_work_says_why(tmp_path, config, said):
    others = {key: value for key, value in config.items() if key != "up"}
    path = write_config(tmp_path, {"upstreams": {"up": config["up"]}, "auth": keys("alice"), **others})
    with pytest.raises(ConfigError, match=re.escape(said)):
        load_config(path, environ={})
