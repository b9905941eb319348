"""`sandbox:` under both mechanisms, against files and loopback servers that each test makes."""

import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from gateway.sandbox import mechanisms
from gateway.sandbox.proxy import PROXY_ADDRESS
from tests.sandbox.conftest import SYSTEMS, attempt, fails, probe, processes_with, works
from tests.support.running import eventually
from tests.support.teams import KEYWORD, callers, keys

pytestmark = pytest.mark.external


async def test_a_server_gets_the_listed_folders_and_a_home_of_its_own_and_no_other_file(system):
    secret, page = system.file("home/.secret", "secret"), system.file("docs/page", "page")
    notes = system.file("gateway/notes", "beside the config")
    (system.folder / "docs/link").symlink_to(secret)
    sandbox = {"read": ["../docs", "."], "write": ["../out", "${caller.dir}/files"]}
    up = probe(sandbox, env={"MINE": "${caller.dir}"})
    gateway = system.serve(
        {"TOOLWAY_KEY": "admin-key-of-the-tests"}, upstreams={"up": up}, auth=keys("alice", "bob")
    )
    alice, bob = await callers(gateway, "alice", "bob")

    assert [await works(alice, "read", path=each) for each in (page, "notes")] == [
        "page",
        "beside the config",
    ]
    for path in ("../out/new", "$HOME/mine", "$TMPDIR/mine", "$MINE/files/mine"):
        assert await works(alice, "write", path=path) == "written"
    assert (system.folder / "out/new").read_text() == "written"
    await works(
        alice, "run", script="mkdir ../out/a; mv ../out/new ../out/a; rm -r ../out/a; echo >/dev/null"
    )

    hers = [next(system.folder.glob(f"gateway/.toolway/{each}/mine")) for each in ("*/*/home", "*/*/files")]
    private = [secret, "../docs/link", gateway.config, *hers, "$HOME/mine", "$TMPDIR/mine"]
    for path in [*private, f"/proc/{gateway.process.pid}/environ"]:
        await fails(bob, "read", path=str(path))
    for path in (page, notes, "new", "../docs/new", gateway.config):
        await fails(bob, "write", path=str(path))
    await attempt(bob, "write", path=secret)  # Under bubblewrap, this path lies in a private /tmp.
    assert Path(secret).read_text() == "secret"
    await fails(bob, "signal_to", pid=gateway.process.pid)

    # An editor replaces the file, and the new one must be as hidden as the old.
    Path(system.file("gateway/new.yaml", gateway.config.read_text())).replace(gateway.config)
    await fails(bob, "read", path=str(gateway.config))


async def test_a_server_reaches_the_listed_hosts_and_nothing_else(system, site):
    (port, _), (named, _) = await site("127.0.0.2"), await site()
    (other_port, to_other_port), (_, to_other_host) = await site("127.0.0.2"), await site("127.0.0.3", port)
    _, to_proxys_port = await site("127.0.0.4", PROXY_ADDRESS[1])
    network = [f"127.0.0.2:{port}", f"localhost:{named}", "never-contacted.example"]
    gateway = system.serve(upstreams={"up": probe({"network": network}), "none": probe({})})
    client = await gateway.client()

    for host, its_port, page in (("127.0.0.2", port, "127.0.0.2"), ("localhost", named, "127.0.0.1")):
        assert await works(client, "get", url=f"http://{host}:{its_port}/") == f"the page at {page}"
        assert (await works(client, "connect", host=host, port=its_port)).endswith(page)
    for host, its_port in (("127.0.0.2", other_port), ("127.0.0.3", port), ("127.0.0.4", PROXY_ADDRESS[1])):
        refusal = await fails(client, "get", url=f"http://{host}:{its_port}/")
        assert f"refused a connection to {host}:{its_port}, which `sandbox.network`" in refusal
        await fails(client, "connect", host=host, port=its_port)
        await fails(client, "send", family=2, kind=1, address=[host, its_port], flags=socket.MSG_FASTOPEN)
    assert to_other_port == to_other_host == to_proxys_port == []
    assert "sandbox" not in await fails(client, "read", path="/missing")
    assert f"127.0.0.2:{port}" in await fails(client, "none__get", url=f"http://127.0.0.2:{port}/")
    await eventually(
        lambda: f"127.0.0.3:{port}" in [each["host"] for each in gateway.events("sandbox.refused")]
    )

    path, abstract = str(system.folder / "socket"), f"\0{system.folder}"
    with ExitStack() as stack:
        for family, kind, address in [
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.2", port)),
            (socket.AF_UNIX, socket.SOCK_DGRAM, path),
            (socket.AF_UNIX, socket.SOCK_DGRAM, abstract),
        ]:
            receiver = stack.enter_context(socket.socket(family, kind))
            receiver.bind(address)
            system.give_to_user()
            await attempt(client, "send", family=family, kind=kind, address=address)
            with pytest.raises(BlockingIOError):
                receiver.recv(10, socket.MSG_DONTWAIT)


@pytest.mark.parametrize(
    ("system", "ending"),
    [*((each, "terminate") for each in SYSTEMS), ("plain-open", "kill"), ("plain-closed", "kill")],
    indirect=["system"],
)
async def test_stopping_is_graceful_and_leaves_no_process(system, ending):
    mark = f"mark-{system.folder.name}"
    up = probe({"write": ["../out"]})
    gateway = system.serve(upstreams={"up": {**up, "args": [*up["args"], mark]}})
    client = await gateway.client()
    await works(client, "note_sigterm", path="../out/stopped")
    await works(client, "leave_daemon", mark=f"{mark}-daemon")
    assert processes_with(f"{mark}-daemon")

    getattr(gateway.process, ending)()
    await eventually(lambda: not processes_with(mark))
    assert (system.folder / "out/stopped").exists()


@pytest.mark.parametrize("system", ["plain-open", "plain-closed"], indirect=True)
def test_check_names_the_mechanism_and_each_policy_that_cannot_be_enforced(system):
    system.file("out/file", "")
    (system.folder / "out/link").symlink_to(system.folder / "home")
    checked = system.check(
        upstreams={
            "up": probe({}),
            "missing": probe({"read": ["nowhere"]}),
            "state": probe({"write": [".toolway/callers"]}),
            "widened": probe(
                {"read": [str(system.folder / "out/link")], "write": [str(system.folder / "out")]}
            ),
        }
    )
    said = " ".join(checked.stdout.split())
    assert checked.returncode == 1
    assert f"sandbox: {'bubblewrap' if system.namespaces == 'open' else 'Landlock'}" in said
    for problem in ("that does not exist", "private to the gateway", "a link that leads out"):
        assert problem in said


async def test_the_oldest_supported_landlock_confines_files_and_hosts(serve, site, monkeypatch, tmp_path):
    monkeypatch.setattr(mechanisms, "sandbox_mechanism", lambda: "Landlock")
    monkeypatch.setattr(mechanisms, "landlock_version", lambda: 3)
    (port, _), (_, requests) = await site(), await site("127.0.0.2", PROXY_ADDRESS[1])
    gateway = await serve(upstreams={"up": probe({"network": [f"127.0.0.1:{port}"]})}, tool_search=KEYWORD)
    client = await gateway.client()
    await works(client, "get", url=f"http://127.0.0.1:{port}/")
    await fails(client, "connect", host="127.0.0.2", port=PROXY_ADDRESS[1])
    await fails(client, "read", path=str(gateway.config))
    await fails(client, "write", path=str(tmp_path / "new"))
    assert requests == []
