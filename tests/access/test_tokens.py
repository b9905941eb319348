"""JWTs: which are believed, what the rules give them, and how a client learns where to get one."""

import asyncio
import base64
import json
import time

import pytest
from joserfc.jwk import OctKey, OKPKey, RSAKey

from tests.support.client import listening
from tests.support.running import eventually
from tests.support.teams import KEYWORD, keys, knock, whoami

METADATA = "/.well-known/oauth-protected-resource"


def segment(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


async def test_a_token_is_refused_for_its_own_fault(serve, issuer):
    gateway = await serve(upstreams={}, auth=issuer.auth())
    here, now = f"{gateway.url}/mcp", int(time.time())
    header, claims, signature = (good := issuer.token(here)).split(".")
    as_secret = OctKey.import_key(json.dumps(issuer.documents["/keys"]), {"kid": "first"})
    assert await knock(gateway, key=good) == (200, None, None)
    for token, said in [
        (issuer.token(here, exp=now - 31), "has expired"),
        (issuer.token(here, exp=None), "[exp]"),
        (issuer.token(here, exp="never"), "[exp]"),
        (issuer.token(here, nbf=now + 600), "[nbf]"),
        (issuer.token(here, sub=None), "[sub]"),
        (issuer.token(here, sub=""), "[sub]"),
        (issuer.token(None), "[aud]"),
        (issuer.token([5]), "[aud]"),
        (issuer.token("https://other.example.com/mcp"), f"audience is not {here}"),
        (issuer.token(gateway.url), "audience is not"),
        (issuer.token(f"{here}/more"), "audience is not"),
        (issuer.token(here, iss=f"{issuer.url}2"), "not from the issuer"),
        (issuer.token(here, issuer.new_key("first")), "not signed by"),
        (f"{header}.{issuer.token(here, sub='bob').split('.')[1]}.{signature}", "not signed by"),
        (f"{header}.{claims}.", "not signed by"),
        (f"{segment({'alg': 'none'})}.{claims}.", "public-key algorithm"),
        (issuer.token(here, as_secret, "HS256"), "public-key algorithm"),
        (f"{header}.{segment([])}.{signature}", "well-formed"),
        ("ä.ö.ü", "well-formed"),
    ]:
        status, challenge, message = await knock(gateway, key=token)
        assert (status, said in message) == (401, True), (said, message)
        assert challenge == f'Bearer error="invalid_token", resource_metadata="{gateway.url}{METADATA}/mcp"'


async def test_a_header_of_any_shape_is_a_refusal_and_never_a_failure(serve, issuer):
    gateway = await serve(upstreams={}, auth=issuer.auth())
    _, claims, signature = issuer.token(f"{gateway.url}/mcp").split(".")
    odd = [None, 1, False, "alg", ["alg"], ["alg", "b64"], [[]], {"a": {}}]
    fields = ("alg", "kid", "crit", "b64", "jwk", "typ")
    for header in [*odd, *({"alg": "ES256", field: value} for field in fields for value in odd)]:
        assert (await knock(gateway, key=f"{segment(header)}.{claims}.{signature}"))[0] == 401, header


@pytest.mark.filterwarnings("ignore:EdDSA is deprecated")  # For signing, which is the issuer's part.
async def test_the_usual_algorithms_and_spellings_of_the_audience_are_accepted(serve, issuer):
    rsa, edwards = RSAKey.generate_key(2048, {"kid": "r"}), OKPKey.generate_key("Ed25519", {"kid": "e"})
    issuer.publish(issuer.key, rsa, edwards)
    gateway = await serve(upstreams={}, auth={**issuer.auth(audience="api://toolway"), **keys("ops")})
    here = f"{gateway.url}/mcp"
    for token in [
        *(issuer.token(here, key, alg) for key, alg in [(rsa, "RS256"), (rsa, "PS256"), (edwards, "EdDSA")]),
        *map(issuer.token, [f"{here}/", ["other", here], "api://toolway"]),
        issuer.token(here, exp=10**400),
        issuer.token(here, iat=int(time.time()) + 20),
        "ops-key",
    ]:
        assert await knock(gateway, key=token) == (200, None, None)


async def test_a_token_for_one_endpoint_or_route_value_opens_no_other(serve, issuer):
    endpoints = {"main": {"path": "/mcp"}, "org": {"path": "/mcp/{org}"}}
    gateway = await serve(upstreams={}, endpoints=endpoints, auth=issuer.auth())
    token = issuer.token(f"{gateway.url}/mcp/acme", org=["acme", "globex"])
    statuses = [(await knock(gateway, path, token))[0] for path in ("/mcp/acme", "/mcp/globex", "/mcp")]
    assert statuses == [200, 401, 401]
    assert (await knock(gateway, "/mcp/initech", issuer.token(f"{gateway.url}/mcp/initech", org="acme")))[
        0
    ] == 403


async def test_a_token_that_was_accepted_ends_with_its_streams_when_it_expires(serve, issuer, monkeypatch):
    monkeypatch.setattr("gateway.access.tokens.LEEWAY", 0)
    gateway = await serve(upstreams={}, auth=issuer.auth())
    assert (await knock(gateway, key=issuer.token(f"{gateway.url}/mcp")))[0] == 200
    client = await gateway.client(key=issuer.token(f"{gateway.url}/mcp", exp=int(time.time()) + 2))
    answer = await asyncio.wait_for(client.request("subscriptions/listen", {"notifications": {}}), 15)
    assert answer["resultType"] == "complete"

    async def refused():
        return (await knock(gateway, key=client.key))[2]

    assert await eventually(refused) == "The token has expired."


async def test_a_token_gets_what_its_matching_rules_give_and_nothing_else(serve, upstream, issuer):
    auth = issuer.auth(
        {"scope": "read", "allow": ["up/echo", "up/recall"]},
        {
            "scope": "write",
            "claims": {"realm.roles": ["dev", "ops"], "verified": "true"},
            "allow": "up/remember",
        },
        {"claims": {"groups": "interns"}, "deny": "up/recall"},
    )
    gateway = await serve(upstreams={"up": {"url": (await upstream()).url}}, auth=auth)

    async def tools_of(**claims):
        return await (await gateway.client(key=issuer.token(f"{gateway.url}/mcp", **claims))).found()

    developer = {"realm": {"roles": ["dev"]}, "verified": True}
    assert await tools_of(scope="openid read write") == ["up__echo", "up__recall"]
    assert await tools_of(scp=["read", "write"], **developer) == ["up__echo", "up__remember", "up__recall"]
    assert await tools_of(scope="read", groups=["interns"]) == ["up__echo"]
    for claims, wanted in [({"scope": "reader"}, "read"), (developer, "read write")]:
        status, challenge, _ = await knock(gateway, key=issuer.token(f"{gateway.url}/mcp", **claims))
        assert (status, challenge.split(", ")[:2]) == (
            403,
            ['Bearer error="insufficient_scope"', f'scope="{wanted}"'],
        )


async def test_without_rules_a_valid_token_gets_nothing(serve, issuer):
    gateway = await serve(upstreams={}, auth={"jwt": {"issuer": issuer.url}})
    said = "No rule in `auth.jwt.rules` gives this token anything."
    assert await knock(gateway, key=issuer.token(f"{gateway.url}/mcp")) == (403, None, said)


async def test_state_follows_the_subject_whatever_the_name_or_the_token(serve, upstream, issuer):
    up = {"url": (await upstream()).url, "headers": {"X-User": "${caller.name}"}}
    auth = {**issuer.auth(name_claim="nickname"), **keys("alice")}
    gateway = await serve(upstreams={"up": up}, auth=auth, tool_search=KEYWORD)
    tokens = [issuer.token(f"{gateway.url}/mcp", sub=sub, nickname="alice") for sub in ("1", "1", "alice")]
    first, again, *namesakes = [await gateway.client(key=key) for key in (*tokens, "alice-key")]
    await first.run("up__remember", {"value": "mine"})
    assert await again.run("up__recall") == "mine"
    for namesake, name in zip(namesakes, ("jwt+alice", "alice"), strict=True):
        assert (await whoami(namesake))["headers"]["X-User"] == name
        assert await namesake.run("up__recall") == "nothing"


async def test_a_reload_ends_the_streams_of_the_tokens_that_lose_their_rule(serve, upstream, issuer):
    up = await upstream()
    config = {"upstreams": {"up": {"url": up.url, "expose": ["*"]}}}
    gateway = await serve({**config, "auth": issuer.auth()})
    staff, guest = [
        await gateway.client(key=issuer.token(f"{gateway.url}/mcp", sub=each, group=each))
        for each in ("staff", "guest")
    ]
    await staff.tools()
    async with listening(staff) as heard:
        acknowledged = asyncio.Event()
        guest.on_notification = lambda _: acknowledged.set()
        stream = asyncio.create_task(guest.request("subscriptions/listen", {"notifications": {}}))
        await acknowledged.wait()
        await gateway.reload(
            {**config, "auth": issuer.auth({"claims": {"group": "staff"}, "allow": "up/e*"})}
        )
        assert await heard() == ("tools/list_changed", {})
        await asyncio.wait_for(stream, 15)
    assert list(await staff.tools()) == ["up__echo"]
    assert (await knock(gateway, key=guest.key))[0] == 403
    assert issuer.fetched.count("/keys") == 1


async def test_each_endpoint_has_its_own_metadata_under_the_public_url(serve, issuer, http):
    public = "https://mcp.example.com"
    gateway = await serve(
        upstreams={},
        server={"public_url": f"{public}/"},
        endpoints={"main": {"path": "/team/mcp"}, "org": {"path": "/orgs/{org}"}},
        auth=issuer.auth({"scope": "tools", "allow": "*"}, {"scope": "console", "admin": True}),
    )
    for path in ("/team/mcp", "/team/mcp/", "/orgs/a%20b"):
        address = METADATA + path.rstrip("/")
        status, challenge, _ = await knock(
            gateway, path, Host="internal:8000", **{"X-Forwarded-Host": "other"}
        )
        assert (status, challenge) == (401, f'Bearer resource_metadata="{public}{address}", scope="tools"')
        async with http.get(gateway.url + address) as response:
            assert await response.json() == {
                "resource": public + path.rstrip("/"),
                "authorization_servers": [issuer.url],
                "bearer_methods_supported": ["header"],
                "scopes_supported": ["tools"],
            }
    async with http.get(gateway.url + METADATA) as response:
        assert (await response.json())["resource"] == f"{public}/team/mcp"
    for path in (f"{METADATA}/nowhere", "/.well-known/oauth-authorization-server"):
        async with http.get(gateway.url + path) as response:
            assert response.status == 404
    for audience, status in [(public, 200), (gateway.url, 401)]:
        assert (await knock(gateway, "/team/mcp", issuer.token(f"{audience}/team/mcp", scope="tools")))[
            0
        ] == status
