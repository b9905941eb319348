"""The issuer's keys: discovery, rotation and outages."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.support.running import eventually
from tests.support.teams import keys, knock

DISCOVERY = "/realm/.well-known/openid-configuration"


@pytest.fixture
def clock(monkeypatch):
    """Add to `clock.ahead`, and that many seconds have passed for the keys."""
    clock = SimpleNamespace(ahead=0)
    clock.monotonic = lambda: time.monotonic() + clock.ahead
    clock.time = lambda: time.time() + clock.ahead
    for module in ("issuer", "tokens"):
        monkeypatch.setattr(f"gateway.access.{module}.time", clock)
    return clock


async def status(gateway, token):
    return (await knock(gateway, key=token))[0]


async def test_a_new_key_is_fetched_when_it_is_met_and_a_withdrawn_one_lapses(serve, issuer, clock):
    gateway, second = await serve(upstreams={}, auth=issuer.auth()), issuer.new_key("second")
    old, new = (issuer.token(f"{gateway.url}/mcp", key) for key in (issuer.key, second))
    assert [await status(gateway, each) for each in (old, new)] == [200, 401]

    issuer.publish(issuer.key, second)
    clock.ahead += 6
    assert [await status(gateway, each) for each in (new, old)] == [200, 200]

    issuer.publish(second)
    clock.ahead += 301
    assert [await status(gateway, each) for each in (old, new)] == [401, 200]


async def test_unknown_keys_share_one_fetch_and_other_issuers_cause_none(serve, issuer, monkeypatch):
    monkeypatch.setattr("gateway.access.issuer.REFETCH_PAUSE", 100)
    gateway = await serve(upstreams={}, auth=issuer.auth())
    here = f"{gateway.url}/mcp"
    assert await status(gateway, issuer.token(here, iss=issuer.origin)) == 401
    assert issuer.fetched == []
    strangers = [issuer.token(here, issuer.new_key(f"k{number}")) for number in range(10)]
    assert set(await asyncio.gather(*(status(gateway, each) for each in strangers))) == {401}
    assert issuer.fetched == [DISCOVERY, "/keys"]


async def test_known_keys_outlast_an_outage_by_a_day(serve, issuer, clock):
    gateway = await serve(upstreams={}, auth={**issuer.auth(), **keys("ops")})
    known, unknown = (issuer.token(f"{gateway.url}/mcp", key) for key in (None, issuer.new_key("next")))
    assert await status(gateway, known) == 200

    issuer.documents["/keys"] = lambda: web.Response(status=500)
    clock.ahead += 301
    assert [await status(gateway, each) for each in (known, unknown)] == [200, 503]
    clock.ahead += 24 * 3600
    assert [await status(gateway, each) for each in (known, "ops-key")] == [503, 200]

    issuer.publish(issuer.key)
    clock.ahead += 6
    assert await status(gateway, known) == 200


async def test_keys_are_found_through_oauth_metadata_or_the_config_among_unusable_ones(serve, issuer):
    issuer.documents["/.well-known/oauth-authorization-server/realm"] = issuer.documents.pop(DISCOVERY)
    issuer.documents["/keys"]["keys"][:0] = [
        {"kty": "future"},
        {"kty": "oct", "k": "AAAA"},
        {"kty": "RSA"},
        5,
    ]
    for settings, fetches in [({}, 3), ({"jwks_url": f"{issuer.origin}/keys"}, 1)]:
        issuer.fetched.clear()
        gateway = await serve(upstreams={}, auth=issuer.auth(**settings))
        assert await status(gateway, issuer.token(f"{gateway.url}/mcp")) == 200
        assert len(issuer.fetched) == fetches


@pytest.mark.parametrize(
    ("path", "change", "logged"),
    [
        (DISCOVERY, None, "publishes no metadata"),
        (DISCOVERY, {"issuer": "another"}, "it calls itself another"),
        (DISCOVERY, {"jwks_uri": None}, "no `jwks_uri`"),
        ("/keys", {"keys": []}, "holds no public key"),
        ("/keys", lambda: web.Response(status=302, headers={"Location": "/login"}), "redirects"),
        ("/keys", lambda: web.Response(text="<html>"), "did not send a JSON object"),
        ("/keys", lambda: web.Response(text=" " * (2**20 + 1)), "sent more than"),
    ],
)
async def test_an_unusable_issuer_is_the_gateways_fault_and_the_log_says_why(
    capfd, serve, issuer, path, change, logged
):
    issuer.documents[path] = issuer.documents[path] | change if isinstance(change, dict) else change
    gateway = await serve(upstreams={}, auth=issuer.auth())
    assert await status(gateway, issuer.token(f"{gateway.url}/mcp")) == 503
    assert await eventually(lambda: logged in capfd.readouterr().err)
