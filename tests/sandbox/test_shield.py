"""With auth on and no setting, a stdio server cannot read what is private to the gateway."""

from pathlib import Path

import pytest

from gateway.sandbox import mechanisms
from tests.sandbox.conftest import fails, probe, works
from tests.support.teams import KEYWORD, callers, keys


@pytest.mark.external
async def test_a_server_cannot_read_the_gateways_files_and_does_all_else_as_before(system, site):
    port, _ = await site()
    dotenv, notes = system.file("gateway/.env", "TOKEN=secret"), system.file("gateway/data/notes", "notes")
    tokens, own_file = system.file("gateway/.toolway/tokens.json", "{}"), system.file("home/.rc", "rc")
    upstreams = {
        "up": probe(env={"MINE": "${caller.dir}"}),
        "free": probe(False, env={"A": "${file:../keys/a}"}),
    }
    key_file = system.file("keys/a", "a-secret-of-another-server")
    gateway = system.serve(
        {"TOOLWAY_KEY": "admin-key-of-the-tests"}, upstreams=upstreams, auth=keys("alice", "bob")
    )
    alice, bob = await callers(gateway, "alice", "bob")

    await works(alice, "write", path="$MINE/hers")
    (hers,) = system.folder.glob("gateway/.toolway/callers/*/hers")
    her_process, his_process = await works(alice, "pid"), await works(bob, "pid")
    through_proc = [
        f"/proc/{pid}/{name}"
        for pid in (gateway.process.pid, her_process)
        for name in ("environ", f"root{hers}", "cwd/config.yaml")
    ]
    for path in (
        gateway.config,
        "config.yaml",
        dotenv,
        key_file,
        tokens,
        hers,
        f"$MINE/../{hers.parent.name}/hers",
    ):
        await fails(bob, "read", path=str(path))
        await fails(bob, "write", path=str(path))
    for path in through_proc:
        await fails(bob, "read", path=path)
    await fails(
        bob, "run", script="ln config.yaml data/linked || mv config.yaml data/linked; cat data/linked"
    )

    assert [await works(bob, "read", path=each) for each in (notes, own_file)] == ["notes", "rc"]
    await works(
        bob, "run", script="f=$(mktemp); echo x >$f; mkdir data/new; mv $f data/new; cp -r data ~; ls . /"
    )
    assert await works(bob, "get", url=f"http://127.0.0.1:{port}/") == "the page at 127.0.0.1"
    if system.namespaces == "open":
        await works(bob, "write", path="beside-the-config")

    # An editor replaces the file. The new one is hidden too, and the server keeps running.
    for _ in range(2):
        Path(system.file("gateway/new.yaml", gateway.config.read_text())).replace(gateway.config)
        await fails(bob, "read", path=str(gateway.config))
    assert await works(bob, "pid") == his_process

    assert "alice" in await works(bob, "free__read", path=str(gateway.config))
    if system.user == "plain":
        await fails(bob, "free__read", path=f"/proc/{gateway.process.pid}/environ")


async def test_turning_auth_on_hides_the_config_from_a_server_that_was_running(serve):
    if mechanisms.shield_mechanism() is None:
        pytest.skip("this system has neither user namespaces nor Landlock")
    config = {"upstreams": {"up": probe(isolation="shared")}, "tool_search": KEYWORD}
    gateway = await serve(config)
    assert "upstreams" in await works(await gateway.client(), "read", path="config.yaml")
    await gateway.reload({**config, "auth": keys("alice")})
    (alice,) = await callers(gateway, "alice")
    assert "PermissionError" in await fails(alice, "read", path="config.yaml")


async def test_a_sandbox_that_cannot_be_enforced_keeps_its_server_from_starting(serve, monkeypatch, tmp_path):
    monkeypatch.setattr(mechanisms, "sandbox_mechanism", lambda: None)
    up = {"command": "touch", "args": [str(tmp_path / "started")], "sandbox": True}
    gateway = await serve(upstreams={"up": up}, tool_search=KEYWORD)
    assert "cannot enforce its `sandbox`" in await (await gateway.client()).run("up__anything")
    assert not (tmp_path / "started").exists()
