"""A missing, half-written or unreadable config never opens the gateway, and never fails in silence."""

import asyncio
import errno
import json
import sys
from pathlib import Path

import pytest

from gateway.config import ConfigError, load_config, watch
from tests.support.client import strong
from tests.support.running import as_process, eventually, toolway, write_config
from tests.support.teams import keys, knock


@pytest.mark.parametrize(
    "server",
    [
        {"public_url": "https://mcp.example.com"},
        {"allowed_hosts": "mcp.example.com"},
        {"allowed_origins": "*"},
    ],
)
def test_only_auth_none_lets_strangers_in(tmp_path, server):
    config = {"upstreams": {}, "server": server}
    with pytest.raises(ConfigError, match=rf"server.{next(iter(server))}: .* or say `auth: none`"):
        load_config(write_config(tmp_path, config), environ={})
    assert load_config(write_config(tmp_path, config | {"auth": "none"}), environ={}).access is None


async def test_a_reload_takes_auth_off_only_for_auth_none(serve):
    gateway = await serve(upstreams={}, auth=keys("alice"))
    for half_written in ("upstreams:\n", "upstreams:\nauth:\n", "upstreams:\nauth:\n  keys:\n", ""):
        await gateway.reload(half_written)
        assert gateway.gateway.rejected
        assert (await knock(gateway))[0] == 401
    await gateway.reload("upstreams:\nauth: none\n")
    assert (await knock(gateway))[0] == 200


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells that a file is being written.")
async def test_a_file_is_not_read_while_its_writer_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "INTERVAL", 0.005)
    path = write_config(tmp_path, "old")
    change = asyncio.create_task(watch.Watch(path).change())
    with path.open("w") as file:
        print("the first half", file=file, flush=True)
        assert not (await asyncio.wait([change], timeout=0.2))[0]
    await asyncio.wait_for(change, 10)


async def test_a_reload_that_ran_out_of_descriptors_is_tried_again(serve, monkeypatch):
    gateway = await serve(upstreams={}, auth=keys("alice", "bob"))
    following = asyncio.create_task(gateway.gateway.follow(watch.Watch(gateway.config), gateway.load))
    write_config(gateway.config.parent, {"upstreams": {}, "auth": keys("bob")})
    real_open = Path.open

    def no_descriptor(path, *arguments, **options):
        if path == gateway.config:
            raise OSError(errno.EMFILE, "Too many open files")
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", no_descriptor)
        await eventually(lambda: gateway.gateway.rejected)
    await eventually(lambda: not gateway.gateway.rejected)
    following.cancel()
    assert (await knock(gateway, key="alice-key"))[0] == 401


async def test_an_unset_variable_blocks_no_revocation_and_a_rejected_file_shows_everywhere(tmp_path, http):
    headers = {"Authorization": f"Bearer {strong('ops-key')}"}

    async def page(path):
        async with http.get(gateway.url + path, headers=headers) as response:
            return await response.text()

    async def measured(line):
        return line in await page("/metrics")

    auth = keys("alice", ops={"admin": True})
    with as_process(tmp_path, {"upstreams": {}, "auth": auth}, http) as gateway:
        del auth["keys"]["alice"]
        write_config(tmp_path, {"upstreams": {}, "auth": {"keys": {**auth["keys"], "bob": "${BOB_KEY}"}}})
        await eventually(lambda: measured("toolway_config_disabled 1.0"))
        assert (await knock(gateway, key="alice-key"))[0] == 401

        write_config(tmp_path, {"upstreams": {}})  # By itself this file is valid, so `check` has to ask.
        await eventually(lambda: measured("toolway_config_rejected 1.0"))
        assert "`auth: none`" in json.loads(await page("/console/api/status"))["config"]["rejected"]
        done = await toolway("check", "-c", gateway.config)
        assert (done.returncode, "The running gateway: The last edit was rejected" in done.stdout) == (
            1,
            True,
        )

        write_config(tmp_path, {"upstreams": {}, "auth": auth})
        await eventually(lambda: measured("toolway_config_rejected 0.0"))
