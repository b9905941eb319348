"""`toolway login`, and what a gateway does before and after it."""

import asyncio
import json
import sys
from subprocess import PIPE

import pytest
from tenacity import wait_fixed

from gateway.config import ConfigError
from gateway.telemetry.redaction import redact
from tests.oauth.authority import CLIENT
from tests.support.login import command_in
from tests.support.running import TOOLWAY, environment, eventually, free_port, toolway, write_config

HI = {"text": "hi"}
BROWSER = "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1])"


async def token_sent(client):
    """From a result, which is passed on as it is."""
    return json.loads(await client.run("up__whoami"))["headers"]["Authorization"].removeprefix("Bearer ")


async def test_a_running_gateway_asks_for_a_login_and_picks_it_up(site, attentive, monkeypatch):
    # Only noticing the sign-in can bring the upstream back.
    monkeypatch.setattr("gateway.upstreams.backend.wait_exponential_jitter", lambda **_: wait_fixed(3600))
    served = await site.start()
    client, (source,) = await served.client(), served.gateway.pool.instances()
    assert source.failure == "it needs a sign-in; run `toolway login up`"
    assert (await client.search("echo"))["unavailable"] == ["up"]

    browser = {"BROWSER": f"{sys.executable} -S -c '{BROWSER}' %s"}
    done = await toolway("login", "up", "-c", served.config, environ=browser)

    assert (done.returncode, done.stdout) == (0, f"Signed in to up at {site.authority.url}.\nScopes: read\n")
    assert f"{site.authority.url}/authorize?" in done.stderr
    await eventually(lambda: client.found("echo"))
    assert await client.run("up__echo", HI) == "hi"


async def test_a_legacy_upstream_gets_the_token_on_every_request(site, upstream):
    mock = site.authority.protect(await upstream("legacy"))
    site.up["url"] = mock.url
    await site.login()
    mock.requests.clear()
    assert await (await site.client()).run("up__echo", HI) == "hi"
    (token,) = site.authority.access
    assert {(each.method, each.headers["Authorization"]) for each in mock.requests} == {
        ("POST", f"Bearer {token}"),
        ("GET", f"Bearer {token}"),
    }


async def test_a_new_login_replaces_a_token_that_still_works_and_a_logout_ends_it(site, attentive, capsys):
    await site.login()
    client = await site.client()
    first = await token_sent(client)
    await site.login()

    async def replaced():
        return await token_sent(client) != first

    async def signed_out():
        return command_in(await client.run("up__echo", HI))

    await eventually(replaced)
    assert await site.login("toolway login up --logout") == 0
    assert await eventually(signed_out) == "toolway login up"
    assert "its tokens were revoked" in capsys.readouterr().out
    assert len(site.authority.refresh) == 1
    assert "access-" not in site.stored()


async def test_a_call_that_needs_more_access_names_the_scope_and_earlier_ones_are_kept(site):
    await site.login()
    client = await site.client()
    command = command_in(await client.run("up__remember", {"value": "x"}))
    assert command == "toolway login up --scope write"
    assert await client.run("up__echo", HI) == "hi"

    await site.login(command)

    assert [asked["scope"] for asked in site.authority.asked] == ["read", "read write"]
    assert await client.run("up__remember", {"value": "x"}) == "remember ok"


async def test_each_route_has_its_own_sign_in(site, capsys):
    site.up.update(url=site.mock.url + "/${route.team}", headers={"X-User": "${caller.name}"})
    site.config["endpoints"] = {"team": {"path": "/mcp/{team}"}}
    assert await site.login() == 1
    assert "up needs --param team=VALUE" in capsys.readouterr().err
    await site.login("toolway login up --param team=red")
    served = await site.start()

    assert await (await served.client(path="/mcp/red")).run("up__echo", HI) == "hi"
    await (await served.client(path="/mcp/blue")).search()
    commands = [command_in(source.failure) for source in served.gateway.pool.instances()]
    assert commands == [None, "toolway login up --param team=blue"]


async def test_a_browser_on_another_machine_is_answered_by_pasting(site, http):
    site.up["oauth"], site.authority.refreshes = CLIENT, False
    command = [*TOOLWAY, "login", "up", "--paste", "-c", write_config(site.folder, site.config)]
    login = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, env=environment())
    await login.stdout.readuntil(b"sign in:\n\n")
    async with http.get((await login.stdout.readline()).decode().strip(), allow_redirects=False) as page:
        address = page.headers["Location"]
    said, _ = await login.communicate(f"{address} \n".encode())

    assert address.startswith("http://127.0.0.1:8765/callback?")
    assert b"this sign-in ends in 60 minutes" in said
    assert await site.failure() is None


async def test_a_registered_clients_secret_stays_with_its_first_issuer(site, authorities, skip_ahead, capsys):
    site.authority.registers = False
    assert await site.login() == 1
    assert "register one there, and give it as `oauth.client_id`" in capsys.readouterr().err
    callback = f"http://127.0.0.1:{free_port()}/back"
    site.up["oauth"] = {**CLIENT, "redirect_uri": callback, "scopes": "read write"}
    assert await site.login() == 0
    assert (site.authority.asked[0]["redirect_uri"], site.authority.asked[0]["scope"]) == (
        callback,
        "read write",
    )
    assert CLIENT["client_secret"] not in site.stored()
    skip_ahead(4000)
    assert await site.failure() is None

    (other := await authorities()).protect(site.mock)
    assert await site.login() == 1
    assert "name that in `oauth.issuer`" in capsys.readouterr().err
    assert other.grants == []
    site.up["oauth"]["issuer"] = other.url
    assert await site.login() == 0


async def test_declining_keeps_the_earlier_sign_in(site, capsys):
    await site.login()
    site.authority.consents = False
    assert await site.login() == 1
    assert (
        "up: signing in failed: the authorization request failed: 'access_denied'" in capsys.readouterr().err
    )
    assert await site.failure() is None


async def test_configured_headers_reach_the_upstream_but_not_its_authorization_server(site):
    site.up["headers"] = {"X-Door": "the-door-key"}
    await site.login()
    assert {request.headers["X-Door"] for request in site.mock.requests} == {"the-door-key"}
    assert site.authority.headers_seen
    assert "the-door-key" not in site.authority.headers_seen


async def test_tokens_that_an_upstream_quotes_are_hidden(site, skip_ahead):
    await site.login()
    client = await site.client()
    skip_ahead(4000)
    token = await token_sent(client)  # One that only the gateway has seen.
    assert (
        await client.run("up__reply", {"error": {"code": -1, "message": f"Bad: {token}"}})
        == "Bad: [redacted]"
    )
    others = [*site.authority.refresh, list(site.authority.clients.values())[-1]]
    assert list(map(redact, others)) == ["[redacted]", "[redacted]"]


async def test_an_upstream_without_oauth_that_offers_a_sign_in_says_how(site):
    del site.up["oauth"]
    assert await site.failure() == "it needs a sign-in; add `oauth: true`, and run `toolway login up`"
    site.up["headers"] = {"Authorization": "Bearer a-wrong-secret"}
    assert "check its credentials" in await site.failure()


async def test_with_auth_on_one_persons_sign_in_has_to_be_shared_on_purpose(site):
    await site.login()
    site.config["auth"] = {"keys": {"alice": "alices-key"}}
    with pytest.raises(ConfigError, match="say `identity: shared`"):
        await site.start()
    site.up["identity"] = "shared"
    assert await token_sent(await site.client(key="alices-key")) in site.authority.access


URL = {"url": "http://HOST/mcp"}
MACHINE = {"grant": "client_credentials", "issuer": "http://HOST", **CLIENT}


@pytest.mark.parametrize(
    ("upstreams", "message"),
    [
        ({"other": URL}, "No upstream is named [up]; there are: other"),
        ({"up": {"command": "x"}}, "takes its credentials from `env`"),
        ({"up": URL}, "add `oauth: true`"),
        ({"up": {**URL, "oauth": MACHINE}}, "signs in by itself"),
        (
            {"up": {**URL, "oauth": {**MACHINE, "issuer": None}}},
            "need `client_id`, `client_secret` and `issuer`",
        ),
        ({"up": {**URL, "oauth": {**MACHINE, "redirect_uri": "http://localhost:1/"}}}, "does not go with"),
        ({"up": {**URL, "oauth": {"client_secret": "s"}}}, "`client_secret` needs `client_id`"),
        (
            {"up": {**URL, "oauth": {"redirect_uri": "https://HOST/"}}},
            "a loopback address with a port",
        ),
        ({"up": {**URL, "oauth": {"client_metadata_url": "http://HOST/c"}}}, "must be HTTPS"),
        (
            {"up": {**URL, "oauth": True, "headers": {"authorization": "x"}}},
            "either `oauth` or an Authorization",
        ),
        ({"up": {"url": "http://me:pw@HOST/", "oauth": True}}, "either `oauth` or a user in the `url`"),
        ({"up": {"url": "http://HOST/${caller.name}", "oauth": True}}, "cannot hold a caller's value"),
    ],
)
async def test_a_login_that_cannot_work_says_why(site, capsys, upstreams, message):
    site.config["upstreams"] = json.loads(
        json.dumps(upstreams).replace("HOST", f"127.0.0.1:{site.mock.port}")
    )
    assert await site.login() == 1
    assert message in capsys.readouterr().err
    assert site.mock.requests == []
