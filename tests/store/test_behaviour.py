"""What every store does alike."""

import asyncio
import random

import pytest

from gateway.store import Quota, StoreError, open_store
from tests.support.programs import Valkey
from tests.support.running import eventually

ROOMY = Quota(ttl=60, owner_bytes=2**26, total_bytes=2**26)


@pytest.fixture(params=["memory", pytest.param("valkey", marks=pytest.mark.external)])
def url(request, tmp_path):
    if request.param == "memory":
        yield None
    else:
        with Valkey(tmp_path) as valkey:
            yield valkey.url


@pytest.fixture
async def store(url):
    yield (store := open_store(url))
    await store.close()


async def kept(store, keys):
    return [key for key in keys if await store.read_blob(key, 0, 0) is not None]


async def test_a_value_is_kept_as_bytes_and_replaced(store):
    assert await store.get("key") is None
    for value in (b"\x00\xff\r\n", b"", b"12"):
        await store.put("a key, é", value, None)
        assert await store.get("a key, é") == value


async def test_a_value_expires_unless_it_is_put_again(store):
    await store.put("renewed", b"1", 0.05)
    await store.put("renewed", b"1", None)
    await store.put("brief", b"1", 0.06)

    async def is_gone():
        return await store.get("brief") is None

    await eventually(is_gone)
    assert await store.get("renewed") == b"1"


async def test_concurrent_events_are_each_counted_once(store):
    counted = await asyncio.gather(*(store.count("a", 60) for _ in range(200)))
    assert sorted(events for events, _ in counted) == list(range(1, 201))
    assert all(0 < left <= 60 for _, left in counted)
    assert (await store.count("b", 60))[0] == 1


async def test_a_window_ends_however_often_it_is_counted_in(store):
    await store.count("a", 0.1)

    async def has_begun_again():
        return (await store.count("a", 0.1))[0] == 1

    await eventually(has_begun_again)


async def test_a_lock_excludes_those_with_the_same_key(store):
    async def add_one():
        async with store.lock("sum"):
            before = int(await store.get("sum") or 0)
            await asyncio.sleep(0)
            await store.put("sum", b"%d" % (before + 1), None)

    async with store.lock("another"):
        await asyncio.gather(*(add_one() for _ in range(10)))
    assert await store.get("sum") == b"10"


async def test_a_cancelled_holder_frees_its_lock(store):
    holding = asyncio.Event()

    async def hold():
        async with store.lock("key"):
            holding.set()
            await asyncio.Event().wait()

    holder = asyncio.create_task(hold())
    await holding.wait()
    holder.cancel()
    async with asyncio.timeout(8), store.lock("key"):  # Sooner than a lease would end.
        await asyncio.wait([holder])
    assert holder.cancelled()


@pytest.mark.parametrize("blob", [b"", bytes(range(246, 256))])
async def test_a_blob_is_sliced_as_bytes_are(store, blob):
    await store.save_blob("alice", "key", blob, ROOMY)
    for start in (0, 1, 9, 10, 11):
        for end in (0, 1, 5, 10, 99):
            assert await store.read_blob("key", start, end) == blob[start:end], (start, end)
    assert await store.read_blob("other", 0, 1) is None


async def test_a_large_blob_comes_back_whole(store):
    blob = bytes(range(256)) * 2**16
    await store.save_blob("alice", "key", blob, ROOMY)
    assert await store.read_blob("key", 0, len(blob)) == blob


async def test_a_blob_past_the_quota_is_refused_and_displaces_nothing(store):
    quota = Quota(60, owner_bytes=10, total_bytes=100)
    await store.save_blob("alice", "fits", b"x" * 10, quota)
    with pytest.raises(StoreError, match="larger than the 10 bytes"):
        await store.save_blob("alice", "large", b"x" * 11, quota)
    assert await kept(store, ["fits", "large"]) == ["fits"]


async def test_an_expired_blob_gives_its_room_back(store):
    await store.save_blob("alice", "lasting", b"x" * 5, Quota(60, 10, 10))
    await store.save_blob("alice", "brief", b"x" * 5, Quota(0.02, 10, 10))

    async def is_gone():
        return not await kept(store, ["brief"])

    await eventually(is_gone)
    await store.save_blob("alice", "new", b"x" * 5, Quota(60, 10, 10))
    assert await kept(store, ["lasting", "new"]) == ["lasting", "new"]


async def test_room_is_made_from_the_owners_oldest_and_then_from_the_heaviest_owners(store):
    chance, quota, expected, keys = random.Random(1), Quota(600, 30, 70), [], []
    for number in range(80):
        owner, size = chance.choice(["alice", "bob smith", "é", "dan", "eve", "fay"]), chance.randint(1, 20)
        keys.append(f"key{number}")
        await store.save_blob(owner, keys[-1], b"x" * size, quota)
        expected.append((keys[-1], owner, size))
        while sum(each[2] for each in expected if each[1] == owner) > quota.owner_bytes:
            expected.remove(next(each for each in expected if each[1] == owner))
        while sum(each[2] for each in expected) > quota.total_bytes:
            held = {who: sum(each[2] for each in expected if each[1] == who) for _, who, _ in expected}
            expected.remove(min(expected[:-1], key=lambda each: (-held[each[1]], each[1])))
        assert await kept(store, keys) == [each[0] for each in expected]


async def test_heavy_owners_within_their_shares_do_not_evict_a_light_one(store):
    quota = Quota(600, owner_bytes=100, total_bytes=400)
    await store.save_blob("light", "only", b"x" * 5, quota)
    for number in range(50):
        await store.save_blob(f"heavy{number % 5}", f"key{number}", b"x" * 50, quota)
    assert await kept(store, ["only", "key0", "key49"]) == ["only", "key49"]
