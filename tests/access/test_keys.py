"""Named keys: who gets in, and what the door says to those who do not."""

import asyncio
import json

import pytest

from gateway.config import ConfigError
from tests.support.client import Client, strong
from tests.support.teams import callers, keys, knock


async def test_only_a_known_bearer_key_gets_in(serve):
    gateway = await serve(upstreams={}, auth=keys("alice"))
    key = strong("alice-key")
    for header in (f"Bearer {key}", f"bearer   {key}"):
        assert await knock(gateway, Authorization=header) == (200, None, None)
    for header in ("", "Bearer", key, f"Basic {key}"):
        assert (await knock(gateway, Authorization=header))[:2] == (401, 'Bearer realm="toolway"')
    for wrong in ("alice", key[:-1], key.upper(), f"{key}2", "a.b.c", "schlüssel"):
        assert await knock(gateway, key=wrong) == (
            401,
            'Bearer error="invalid_token"',
            "The key is not known.",
        )
    assert (await knock(gateway, f"/mcp?access_token={key}"))[0] == 401


async def test_a_session_id_is_no_credential(serve, http):
    gateway = await serve(upstreams={}, auth=keys("alice"))
    (alice,) = await callers(gateway, "alice", version="2025-11-25")
    alice.key = None
    for method in ("GET", "DELETE", "POST"):
        async with http.request(method, alice.url, headers=alice.headers_for(), json={}) as response:
            assert response.status == 401


async def test_keys_alone_publish_no_sign_in_metadata(serve, http):
    gateway = await serve(upstreams={}, auth=keys("alice"))
    for suffix in ("", "/mcp"):
        async with http.get(f"{gateway.url}/.well-known/oauth-protected-resource{suffix}") as response:
            assert response.status == 404


async def test_the_environments_key_turns_auth_on_even_over_none(serve):
    gateway = await serve({"upstreams": {}, "auth": "none"}, {"TOOLWAY_KEY": "a-key-from-outside"})
    assert [(await knock(gateway, key=key))[0] for key in (None, "a-key-from-outside")] == [401, 200]


async def test_the_metrics_need_their_own_key_or_an_admins(serve, http):
    auth = keys("alice", ops={"admin": True}, scraper={"metrics": True}, suspended={"allow": []})
    gateway, statuses = await serve(upstreams={}, auth=auth), {}
    for name in auth["keys"]:
        async with http.get(
            f"{gateway.url}/metrics", headers={"Authorization": "Bearer " + strong(f"{name}-key")}
        ) as got:
            statuses[name] = got.status
    assert statuses == {"alice": 403, "ops": 200, "scraper": 200, "suspended": 403}
    assert await knock(gateway, key="scraper-key") == (403, None, "This key reads /metrics and nothing else.")


async def test_a_key_revoked_while_its_request_arrives_runs_nothing(serve, upstream, http):
    up = await upstream()
    config = {"upstreams": {"up": {"url": up.url, "expose": ["echo"]}}}
    gateway = await serve({**config, "auth": keys("alice", "bob")})
    alice = Client(http, f"{gateway.url}/mcp", key="alice-key")
    message = alice.message("tools/call", {"name": "up__echo"})

    async def body():  # It is read once the gateway has checked the key and said "continue".
        await asyncio.wait_for(gateway.reload({**config, "auth": keys("bob")}), 15)
        yield json.dumps(message).encode()

    headers = {**alice.headers_for(message), "Content-Type": "application/json"}
    async with http.post(alice.url, data=body(), headers=headers, expect100=True) as response:
        assert response.status == 401
    assert up.ran == []


@pytest.mark.parametrize(
    ("auth", "said"),
    [
        ({"keys": {"a": "same-key", "b": "same-key"}}, "give each caller their own"),
        ({"keys": {"a": " "}}, "the key is empty"),
        ({"keys": {"a": "schlüssel"}}, "printable ASCII"),
        (keys(a={"deny": ["delete"]}), 'write "delete/*" or "*/delete"'),
        (keys(a={"deny": ["typo/*"]}), "names no upstream"),
        ({"jwt": {"issuer": "http://127.0.0.1", "rules": [{"scope": "read write"}]}}, "expected one scope"),
        (
            {"jwt": {"issuer": "http://127.0.0.1", "rules": [{"scope": "a", "deny": "*"}]}},
            "tie it to `claims`",
        ),
        (
            {"login": {"issuer": "https://accounts.google.com", "client_id": "a", "rules": [{"allow": "*"}]}},
            "Google account",
        ),
    ],
)
async def test_auth_that_would_not_do_what_it_says_is_a_config_error(serve, auth, said):
    with pytest.raises(ConfigError) as raised:
        await serve(upstreams={}, auth=auth)
    assert said in str(raised.value)
