"""Refreshing a sign-in, and getting tokens with client credentials."""

import asyncio

import pytest
from aiohttp import web

from tests.oauth.authority import CLIENT
from tests.support.login import command_in
from tests.support.running import eventually

HI = {"text": "hi"}


def ten_calls_each(*clients):
    return asyncio.gather(*(client.run("up__echo", HI) for client in clients for _ in range(10)))


@pytest.fixture
def machine(site):
    site.up["oauth"] = {"grant": "client_credentials", "issuer": site.authority.url, **CLIENT}
    return site.up["oauth"]


@pytest.mark.parametrize("how", ["expired", "revoked"])
async def test_calls_on_two_gateways_share_one_refresh(site, skip_ahead, how):
    await site.login()
    clients = await site.client(), await site.client()
    skip_ahead(4000) if how == "expired" else site.authority.access.clear()

    assert await ten_calls_each(*clients) == ["hi"] * 20

    assert site.authority.grants == ["authorization_code", "refresh_token"]
    assert site.mock.ran == ["echo"] * 20
    (newest,) = site.authority.refresh
    assert newest in site.stored()


async def busy(request):
    return web.Response(status=503)


async def hang_up(request):
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize(
    ("outage", "reason"), [(busy, "HTTP 503"), (hang_up, "a request to http://127.0.0.1")]
)
async def test_a_sign_in_outlives_an_outage_of_its_authorization_server(site, skip_ahead, outage, reason):
    await site.login()
    client = await site.client()
    site.authority.intercept = outage
    skip_ahead(4000)
    for failure in await ten_calls_each(client):
        assert reason in failure
        assert not command_in(failure)
    assert site.authority.grants.count("refresh_token") < 3

    site.authority.intercept = None
    skip_ahead(61)
    assert await client.run("up__echo", HI) == "hi"


async def test_a_token_that_is_about_to_expire_is_used_while_it_cannot_be_refreshed(site, skip_ahead):
    await site.login()
    site.authority.intercept = busy
    skip_ahead(3571)
    assert await (await site.client()).run("up__echo", HI) == "hi"
    assert site.authority.grants[1] == "refresh_token"


async def test_a_refresh_is_saved_even_if_the_call_that_began_it_is_cancelled(site, skip_ahead):
    await site.login()
    served = await site.start()
    client, arrived, go_on = await served.client(), asyncio.Event(), asyncio.Event()

    async def hold(request):
        arrived.set()
        await go_on.wait()

    site.authority.intercept = hold
    skip_ahead(4000)
    call = asyncio.create_task(client.run("up__echo", HI))
    await arrived.wait()
    call.cancel()
    await client.search()  # The gateway has seen the first connection close by the time it answers this.
    go_on.set()

    assert await client.run("up__echo", {"text": "again"}) == "again"
    assert site.authority.grants == ["authorization_code", "refresh_token"]
    assert site.mock.ran == ["echo"]


async def test_a_refused_refresh_asks_for_a_login_and_is_not_repeated(site, skip_ahead):
    await site.login()
    client = await site.client()
    site.authority.refresh.clear()
    skip_ahead(4000)
    for failure in await ten_calls_each(client):
        assert "its sign-in is no longer valid; run `toolway login up`" in failure
    assert site.authority.grants.count("refresh_token") == 1

    await site.login()
    assert await client.run("up__echo", HI) == "hi"


async def test_client_credentials_need_no_login_and_no_file(site, machine, skip_ahead):
    site.config["auth"] = {"keys": {"alice": "alices-key"}}
    client = await site.client(key="alices-key")
    assert await ten_calls_each(client) == ["hi"] * 10
    skip_ahead(4000)
    assert await ten_calls_each(client) == ["hi"] * 10
    assert site.authority.grants == ["client_credentials"] * 2
    assert not site.vault_file.exists()


async def test_client_credentials_ask_for_the_configured_scopes_alone(site, machine):
    assert "`oauth.scopes`" in await (await site.client()).run("up__remember", {"value": "x"})
    machine["scopes"] = ["write"]
    assert await (await site.client()).run("up__remember", {"value": "x"}) == "remember ok"


async def test_a_wrong_client_secret_is_named(site, machine):
    machine["client_secret"] = "a-wrong-secret"
    assert "'invalid_client'; check `oauth.client_id` and `oauth.client_secret`" in await site.failure()


async def test_an_upstream_that_rejects_every_token_does_not_cause_a_storm(site, machine):
    machine["resource"] = "https://another.example/mcp"
    served = await site.start()
    (source,) = served.gateway.pool.instances()
    assert source.failure == "it rejects each new token; check `oauth.resource` and `oauth.scopes`"
    sent = len(site.mock.requests)
    await eventually(lambda: len(site.mock.requests) > sent + 1)
    assert source.failure == "it rejects each new token; check `oauth.resource` and `oauth.scopes`"
    assert len(site.authority.grants) == 4


async def test_a_refusal_that_is_not_about_the_token_keeps_it(site, machine):
    client = await site.client()

    async def forbid(request, message):
        return web.Response(status=403)

    site.mock.intercept = forbid
    assert "HTTP 403" in await client.run("up__echo", HI)
    assert site.authority.grants == ["client_credentials"]
