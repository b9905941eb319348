"""What only the shared store does: its format, messages between replicas, and outages."""

import asyncio
import json
import signal
from contextlib import AsyncExitStack, suppress

import pytest

from gateway.store import Quota, StoreError, open_store, redis
from gateway.store.bus import EVERYONE
from gateway.tasks import Tasks
from tests.support.programs import Valkey
from tests.support.running import eventually

pytestmark = pytest.mark.external

QUOTA = Quota(60, 1000, 1000)


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as valkey:
        yield valkey


@pytest.fixture
async def connect(valkey):
    """`await connect()` is a store. With a channel it listens, and `received` holds what came."""
    async with AsyncExitStack() as stack:

        async def start(channel=None, url=valkey.url):
            store, tasks = open_store(url), Tasks()
            stack.push_async_callback(store.close)
            stack.push_async_callback(tasks.cancel)
            if channel:
                store.received = asyncio.Queue()
                tasks.spawn(store.listen([channel], lambda _, data: store.received.put_nowait(data)))
                await is_heard(store, channel)
            return store

        yield start


async def is_heard(store, channel):
    async def publish():
        with suppress(StoreError):
            return await store.publish(channel, b"hello")

    await eventually(publish)
    assert await store.received.get() == b"hello"


def every_use(store):
    async def lock():
        async with store.lock("lock"):
            pass

    return [
        lambda: store.put("value", b"1", 60),
        lambda: store.get("value"),
        lambda: store.count("count", 60),
        lambda: store.save_blob("alice", "blob", b"12345", QUOTA),
        lambda: store.read_blob("blob", 0, 1),
        lambda: store.publish("channel", b"1"),
        lock,
    ]


async def test_every_key_and_channel_carries_the_formats_version(valkey, connect):
    """Replicas of two releases meet in a rolling update. If this layout changes, so must the version."""
    store = await connect("mine")
    for use in every_use(store):
        await use()
    async with store.lock("held"):
        keys = valkey.ask("KEYS", "*").split()
    names = ["blob-sizes", "blob:blob", "blobs", "blobs:616c696365", "count", "lock:held", "value"]
    assert sorted(keys) == [f"toolway:1:{name}" for name in names]
    assert (
        valkey.ask("ZRANGE", "toolway:1:blobs", 0, -1) == "5 toolway:1:blobs:616c696365 toolway:1:blob:blob"
    )
    assert sorted(valkey.ask("PUBSUB", "CHANNELS").split()) == ["toolway:1:mine"]


async def test_messages_arrive_in_order_and_the_sender_learns_if_nobody_listens(connect):
    listener, sender = await connect("mine"), await connect()
    assert await sender.publish("nobodys", b"lost") == 0
    for number in range(50):
        assert await sender.publish("mine", b"%d" % number) == 1
    assert [int(await listener.received.get()) for _ in range(50)] == list(range(50))


async def test_a_message_reaches_the_others_who_subscribe_to_its_topic_in_format_1(valkey, connect):
    first, second, heard, tasks = (await connect()).bus, (await connect()).bus, [], Tasks()
    on_all, on_broadcasts = await connect("replica:all"), await connect("broadcasts")
    change = {"method": "with some spaces", "params": {}}

    def fail(message):
        raise ValueError

    second.topic("broken", fail)
    second.topic("ended", heard.append).close()
    second.topic("upstream:key", heard.append)
    for bus in (first, second):
        tasks.spawn(bus.run())
    await eventually(lambda: valkey.ask("PUBSUB", "NUMSUB", "toolway:1:broadcasts").endswith("\n3"))
    for name in ("broken", "ended", "upstream:key"):
        first.topic(name, heard.append).post(EVERYONE, change)
    await eventually(lambda: heard)
    channels = valkey.ask("PUBSUB", "CHANNELS").split()
    await tasks.cancel()
    assert heard == [{**change, "sender": first.name}]
    assert f"toolway:1:replica:{first.name}" in channels
    assert json.loads(await on_all.received.get()) == [first.name, "broken", change]
    assert (
        await on_broadcasts.received.get() == f'{first.name} upstream:key ["with some spaces",{{}}]'.encode()
    )


async def test_a_lock_is_held_past_its_lease_but_not_past_its_holder(valkey, connect, monkeypatch):
    monkeypatch.setattr(redis, "LOCK_LEASE", 2)
    first, second = await connect(), await connect()
    async with first.lock("key"):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(3), second.lock("key"):
                pass
        assert 0 < int(valkey.ask("PTTL", "toolway:1:lock:key")) <= 2000


async def test_an_outage_is_a_clear_error_and_all_works_afterwards(valkey, connect):
    store = await connect("mine")
    for use in every_use(store):
        await use()
    valkey.kill()
    for use in every_use(store):
        with pytest.raises(StoreError, match=r"^Redis cannot be reached\.$"):
            await use()
    valkey.start()
    await is_heard(store, "mine")
    for use in every_use(store):
        await use()
    assert await store.read_blob("blob", 0, 9) == b"12345"


async def test_a_restart_between_two_uses_goes_unnoticed(valkey, connect):
    store = await connect()
    for use in every_use(store):
        await store.put("value", b"1", None)
        valkey.kill()
        valkey.start()
        await use()
    assert await store.get("value") is None


async def test_only_the_first_use_waits_for_a_server_that_hangs(valkey, connect):
    store = await connect("mine")
    valkey.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreError):
        await store.get("value")
    with pytest.raises(StoreError):
        store.get("value").send(None)  # It fails before its first wait.
    valkey.process.send_signal(signal.SIGCONT)
    await is_heard(store, "mine")


async def test_a_cancellation_is_never_swallowed(connect):
    store = await connect()
    await store.get("value")

    async def use_then_wait():
        await store.get("value")
        await asyncio.sleep(5)

    for turns in range(30):
        using = asyncio.create_task(use_then_wait())
        for _ in range(turns):
            await asyncio.sleep(0)
        using.cancel()
        await asyncio.wait([using])
        assert using.cancelled(), turns
        assert (await store.count("count", 60))[0] == turns + 1, "it read another command's answer"


async def test_a_full_server_refuses_writes_and_still_answers_reads(valkey, connect):
    store = await connect()
    await store.put("value", b"1", None)
    valkey.ask("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreError, match=r"Redis refused: .*maxmemory"):
        await store.save_blob("alice", "blob", b"1", QUOTA)
    assert await store.get("value") == b"1"


@pytest.mark.parametrize("evicted", ["blobs", "blobs:616c696365", "blob:old"])
async def test_the_quota_holds_after_the_server_evicts_a_key(valkey, connect, evicted):
    store = await connect()
    await store.save_blob("alice", "old", b"x" * 600, QUOTA)
    assert valkey.ask("DEL", f"toolway:1:{evicted}") == "1"
    for key in ("new", "newer"):
        await store.save_blob("alice", key, b"x" * 600, QUOTA)
    assert [await store.read_blob(key, 0, 1) for key in ("new", "newer")] == [None, b"x"]


async def test_the_password_comes_from_the_url_and_a_wrong_one_is_named(valkey, connect):
    valkey.ask("CONFIG", "SET", "requirepass", "p@ss word")
    right = await connect("mine", url=valkey.url.replace("//", "//:p%40ss%20word@") + "/3")
    assert await right.get("value") is None
    for url in (valkey.url, valkey.url.replace("//", "//:wrong@")):
        with pytest.raises(StoreError, match="password"):
            await (await connect(url=url)).get("value")
