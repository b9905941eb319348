"""Real Valkey when its primary moves, when it refuses writes, and as `toolway check` finds it."""

import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, suppress

import pytest
from structlog.testing import capture_logs

from gateway.store import Quota, StoreError, open_store, redis
from gateway.tasks import Tasks
from tests.support.programs import Valkey, started
from tests.support.running import eventually, free_port, write_config

pytestmark = pytest.mark.external

QUOTA = Quota(60, 1000, 1000)
PASSWORD = ["--requirepass", "p@ss", "--masterauth", "p@ss"]


@pytest.fixture
def programs():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def valkey(programs, tmp_path_factory):
    def start(*options):
        folder = tmp_path_factory.mktemp("valkey")
        return programs.enter_context(Valkey(folder, "--repl-diskless-sync-delay", 0, *options))

    return start


@pytest.fixture
async def listening(programs, monkeypatch):
    """`await listening(url)` is a store that subscribes to the channel `mine`."""
    monkeypatch.setattr(redis, "PROBE_INTERVAL", 0.1)
    async with AsyncExitStack() as stack:

        async def start(url):
            store, tasks = open_store(url), Tasks()
            stack.push_async_callback(store.close)
            stack.push_async_callback(tasks.cancel)
            tasks.spawn(store.listen(["mine"], lambda channel, data: None))
            await eventually(lambda: works(store))
            return store

        yield start


async def works(store):
    with suppress(StoreError):
        await store.save_blob("alice", "probe", b"1", QUOTA)
        return await store.publish("mine", b"hello")


def ask(server, *command, password=None):
    return server.ask(*(["--no-auth-warning", "-a", password] if password else []), *command)


def subscribers(server, password=None):
    return int(ask(server, "PUBSUB", "NUMSUB", "toolway:1:mine", password=password).split()[-1])


@pytest.fixture
async def address():
    """Stands in for a name or a virtual address: new connections go to `address.port`, and old ones stay."""

    async def copy(reader, writer):
        with suppress(OSError, RuntimeError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", connect.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    tasks = Tasks()
    server = await asyncio.start_server(lambda *ends: tasks.spawn(connect(*ends)) and None, "127.0.0.1", 0)
    connect.url = f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield connect
    server.close()
    await tasks.cancel()


@pytest.mark.parametrize("noticed_by", ["a write", "the probe"])
async def test_a_store_follows_the_address_when_its_primary_is_demoted(
    address, valkey, listening, monkeypatch, noticed_by
):
    if noticed_by == "a write":
        monkeypatch.setattr(redis, "PROBE_INTERVAL", 3600)
    old, new = valkey(), valkey()
    address.port = old.port
    store = await listening(address.url)
    await asyncio.gather(*(store.get("many connections") for _ in range(10)))
    address.port = new.port
    old.ask("REPLICAOF", "127.0.0.1", new.port)
    if noticed_by == "a write":
        await asyncio.gather(*(store.save_blob("alice", f"key{n}", b"1", QUOTA) for n in range(10)))
        assert new.ask("EXISTS", *(f"toolway:1:blob:key{n}" for n in range(10))) == "10"
    await eventually(lambda: subscribers(new) == 1)
    assert await asyncio.gather(*(store.publish("mine", b"hello") for _ in range(10))) == [1] * 10


@pytest.mark.parametrize("cause", ["a crash", "an order"])
async def test_a_store_follows_sentinel_to_the_new_primary(valkey, listening, programs, tmp_path, cause):
    old = valkey(*PASSWORD)
    new = valkey(*PASSWORD, "--replicaof", "127.0.0.1", old.port)
    await eventually(lambda: "state=online" in ask(old, "INFO", "replication", password="p@ss"))
    sentinel = Valkey(tmp_path)
    (conf := tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {sentinel.port}\ndir {tmp_path}\nrequirepass guard\n"
        f"sentinel monitor main 127.0.0.1 {old.port} 1\nsentinel auth-pass main p@ss\n"
        "sentinel down-after-milliseconds main 1500\n"
    )
    sentinel.process = started(["valkey-sentinel", conf], sentinel.port, tmp_path / "log")
    programs.callback(sentinel.kill)
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # The first sentinel is dead.
    store = await listening(f"redis+sentinel://:p%40ss@{hosts}/main/2?sentinel_password=guard")
    counted = await asyncio.gather(
        *(store.count("calls", 60) for _ in range(200))
    )  # More than the pool holds.
    assert max(counted)[0] == 200
    await store.put("value", b"kept", None)
    await eventually(lambda: ask(new, "-n", 2, "GET", "toolway:1:value", password="p@ss") == "kept")
    if cause == "a crash":
        old.kill()
    else:
        await eventually(lambda: ask(sentinel, "SENTINEL", "FAILOVER", "main", password="guard") == "OK")
    await eventually(lambda: subscribers(new, "p@ss") == 1, timeout=40)
    await eventually(lambda: works(store))
    await store.put("after", await store.get("value"), None)
    assert ask(new, "-n", 2, "GET", "toolway:1:after", password="p@ss") == "kept"


@pytest.mark.parametrize(
    ("refuse", "accept", "reason"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "maxmemory"),
        ("REPLICAOF 127.0.0.1 {}", "REPLICAOF NO ONE", "read only"),
    ],
)
async def test_refused_writes_are_logged_once_and_so_is_their_end(
    valkey, listening, monkeypatch, refuse, accept, reason
):
    server, primary = valkey(), valkey()
    store = await listening(server.url)
    with capture_logs() as events:
        monkeypatch.setattr(
            redis,
            "log",
            redis.structlog.wrap_logger(None, wrapper_class=redis.structlog.make_filtering_bound_logger(0)),
        )
        server.ask(*refuse.format(primary.port).split())
        await eventually(lambda: events)
        for _ in range(5):
            with pytest.raises(StoreError, match=reason):
                await store.count("calls", 60)
        server.ask(*accept.split())
        await eventually(lambda: events[-1]["event"] == "redis.writable")
    assert [each["event"] for each in events] == ["redis.refused", "redis.writable"]
    assert reason in events[0]["reason"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ([], None),
        (None, "cannot be reached"),
        (["--requirepass", "other"], "password"),
        (["--cluster-enabled", "yes", "--cluster-port", "{}"], "cluster mode"),
        (["--maxmemory", "1"], "maxmemory"),
        (["--user", "default", "on", "nopass", "~*", "resetchannels", "+@all"], "channel"),
        (["--user", "default", "on", "nopass", "~*", "&*", "+@all", "-@scripting"], "evalsha"),
    ],
)
def test_check_tries_redis(valkey, tmp_path, options, problem):
    server = valkey(*(each.format(free_port()) for each in options or ()))
    if options is None:
        server.kill()
    config = write_config(tmp_path, {"upstreams": {}, "redis": server.url})
    done = subprocess.run(
        [sys.executable, "-m", "gateway", "check", "--json", "-c", config], capture_output=True
    )
    problems = json.loads(done.stdout)["problems"]
    assert done.returncode == len(problems) == bool(problem)
    assert all(each.startswith("redis: ") and problem in each for each in problems)
