"""Sign-ins and secrets outlive a restart, and are the same on every replica."""

import asyncio

import pytest

from gateway.store import MemoryStore
from tests.signin.rig import App
from tests.signin.test_personal import HI, SECRET, link_in, token_of
from tests.support.programs import Valkey
from tests.support.running import as_process, eventually, free_port
from tests.support.teams import KEYWORD, knock, whoami

KEY = "0123456789abcdef" * 4


@pytest.fixture
async def config(provider, upstream, authorities):
    authority = await authorities()
    mock = authority.protect(await upstream("modern"))
    up = {"url": mock.url, "oauth": True, "identity": "caller", "headers": {"X-Key": SECRET}}
    return {"upstreams": {"up": up}, "auth": provider.login(), "tool_search": KEYWORD}


async def set_up(client, browser):
    await browser.open(link_in(await client.run("up__echo", HI)))
    await browser.press("Connect up")
    await browser.press("Save up", {"secret.TOKEN": "her-own-secret"})


@pytest.mark.external
async def test_everything_survives_a_restart_without_redis(config, browser, http, tmp_path):
    port = free_port()
    with as_process(tmp_path, config, http, port=port) as gateway:
        app = await App(gateway).register()
        tokens = await app.sign_in(browser)
        await set_up(client := await gateway.client(key=tokens["access_token"]), browser)
        before = await token_of(client)
    with as_process(tmp_path, config, http, port=port) as gateway:
        await asyncio.sleep(0.1)  # Lets this process notice that its pooled connections were closed.
        sent = (await whoami(client))["headers"]
        assert (sent["Authorization"], sent["X-Key"]) == (f"Bearer {before}", "her-own-secret")
        assert (await app.refresh(tokens))[0] == 200
        assert "Revoke Editor" in (await browser.open(f"{gateway.url}/account")).buttons


async def two_replicas(serve, config):
    first = await serve({**config, "server": {"encryption_key": KEY}})
    return first, await serve({**config, "server": {"encryption_key": KEY, "public_url": first.url}})


async def refused(gateway, tokens):
    return (await knock(gateway, key=tokens["access_token"]))[0] == 401


@pytest.mark.external
async def test_replicas_share_sign_ins_and_hear_of_changes(serve, config, browser, tmp_path):
    with Valkey(tmp_path) as valkey:
        first, second = await two_replicas(serve, {**config, "redis": valkey.url})
        app = await App(second).register()
        at_first = App(first, app.client_id, verifier=app.verifier)
        _, tokens = await app.redeem(await at_first.code(browser))

        async def answer(method, params):
            await browser.open(params["url"])
            await browser.press("Connect up")
            await browser.press("Save up", {"secret.TOKEN": "her-own-secret"})
            return {"action": "accept"}

        client = await second.client(key=tokens["access_token"], answer=answer)
        assert await token_of(client) == await token_of(await first.client(key=client.key))
        for key in valkey.ask("KEYS", "*:vault:*").split():
            assert valkey.ask("GET", key).count(".") in (0, 4)  # Each is a JWE, or has been deleted.
        assert (await at_first.refresh(tokens))[0] == 200

        await browser.press("Disconnect up")
        plain = await second.client(key=client.key)

        async def disconnected():
            return "/account/connect/" in await plain.run("up__echo", HI)

        await eventually(disconnected)
        assert not await refused(second, tokens)
        await browser.press("Revoke Editor")
        await eventually(lambda: refused(second, tokens))


async def test_a_replica_that_missed_the_news_catches_up(serve, config, browser, monkeypatch, skip_ahead):
    class Deaf(MemoryStore):
        shared = True

    store = Deaf()
    monkeypatch.setattr("gateway.app.open_store", lambda *_: store)
    monkeypatch.setattr("gateway.upstreams.personal.RECHECK_SECONDS", 0.05)
    first, second = await two_replicas(serve, config)
    tokens = await (await App(first).register()).sign_in(browser)
    await set_up(client := await second.client(key=tokens["access_token"]), browser)
    await eventually(lambda: client.found("echo"))
    await browser.press("Revoke Editor")
    assert not await refused(second, tokens)
    skip_ahead(61)
    assert await refused(second, tokens)
