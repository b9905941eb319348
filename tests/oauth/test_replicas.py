"""With `redis`, tokens are in the store that replicas share."""

import asyncio
import hashlib
import json

import pytest

from gateway.store import MemoryStore, StoreError, open_store
from tests.oauth.test_records import version_1
from tests.support.login import command_in
from tests.support.programs import Valkey
from tests.support.running import eventually

HI = {"text": "hi"}


class OneForAll(MemoryStore):
    """Stands in for Redis in the default suite."""

    shared, alive = True, True

    async def get(self, key):
        if not self.alive:
            raise StoreError("Redis cannot be reached.")
        return await super().get(key)

    def kill(self):
        self.alive = False


@pytest.fixture(params=["memory", pytest.param("valkey", marks=pytest.mark.external)])
def redis(request, site, tmp_path, monkeypatch):
    site.config["server"]["encryption_key"] = "0123456789abcdef" * 4
    if request.param == "valkey":
        with Valkey(tmp_path) as valkey:
            site.config["redis"] = valkey.url
            yield valkey
    else:
        store = OneForAll()
        for module in ("gateway.app", "gateway.cli.login"):
            monkeypatch.setattr(f"{module}.open_store", lambda url: store)
        yield store


async def test_replicas_share_one_login_one_refresh_and_one_logout(redis, site, attentive, skip_ahead):
    clients = await site.client(), await site.client()
    assert await site.login() == 0
    for client in clients:
        await eventually(lambda: client.found("echo"))  # noqa: B023

    skip_ahead(4000)
    calls = (client.run("up__echo", HI) for client in clients for _ in range(10))
    assert await asyncio.gather(*calls) == ["hi"] * 20
    assert site.authority.grants == ["authorization_code", "refresh_token"]
    assert not site.vault_file.exists()

    async def all_signed_out():
        return all([command_in(await client.run("up__echo", HI)) for client in clients])

    await site.login("toolway login up --logout")
    await eventually(all_signed_out)


async def test_an_entry_of_version_1_opens_and_is_then_encrypted(redis, site):
    (record,) = json.loads(version_1(site))["owners"]["shared"]["up"].values()
    # The name under which version 1 stored it, spelled out so that a change in the SDK shows here.
    owner, whose = (
        hashlib.sha256(json.dumps(each).encode()).hexdigest()
        for each in (["shared"], ["", "shared", site.mock.url, "up"])
    )
    name = f"oauth:{owner[:32]}/tokens/{whose}"
    store = redis if isinstance(redis, OneForAll) else open_store(redis.url)
    await store.put(name, json.dumps(record).encode(), None)

    assert [await site.failure(), await site.failure()] == [None, None]
    assert site.authority.grants == ["refresh_token"]
    assert not await store.get(name)
    if store is not redis:
        await store.close()
        values = [redis.ask("GET", key) for key in redis.ask("KEYS", "*:vault:*").split()]
        assert [each.count(".") for each in values] == [4]
        assert "access-" not in values[0]


async def test_without_redis_a_token_is_used_until_it_expires(redis, site, monkeypatch, skip_ahead):
    monkeypatch.setattr("gateway.upstreams.oauth.bearer.RECHECK_SECONDS", 0)
    await site.login()
    client = await site.client()
    redis.kill()
    assert await client.run("up__echo", HI) == "hi"
    skip_ahead(4000)
    assert "Redis cannot be reached" in await client.run("up__echo", HI)
    assert site.authority.grants == ["authorization_code"]
