"""The rule by which callers share, and the workers that follow it."""

import asyncio
import os
import signal
import time

import pytest

from gateway.capacity.shares import Shares
from gateway.capacity.workers import Workers
from gateway.store import MemoryStore, memory
from tests.support.running import eventually

ROOM = 64 * 2**20


def test_each_greedy_caller_leaves_room_for_the_next():
    shares, held = Shares(lambda: 1000), {}
    for owner in "abcd":
        while shares.fits(owner, 1):
            shares.add(owner, 1)
            held[owner] = held.get(owner, 0) + 1
    assert held == {"a": 500, "b": 250, "c": 125, "d": 63}
    assert [shares.must_give_way(owner) for owner in "ae"] == [True, False]


async def test_waiting_callers_take_turns_and_a_cancelled_one_holds_nothing():
    shares, order = Shares(lambda: 1), []

    async def work(owner):
        await shares.take(owner, 1)
        order.append(owner)
        await asyncio.sleep(0)
        shares.give_back(owner, 1)

    tasks = [asyncio.create_task(work(owner)) for owner in "aaaabxc"]
    await asyncio.sleep(0)
    tasks[5].cancel()
    await asyncio.wait(tasks)
    assert ("".join(order), shares.used) == ("aabcaa", 0)


async def test_what_was_granted_to_a_task_as_it_was_cancelled_is_given_back():
    shares = Shares(lambda: 1)
    await shares.take("a", 1)
    waiting = asyncio.create_task(shares.take("b", 1))
    await asyncio.sleep(0)
    shares.give_back("a", 1)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert shares.used == 0


@pytest.fixture
async def workers():
    yield (made := Workers())
    await made.close()


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


async def test_a_worker_is_reused_has_no_secrets_and_is_killed_with_its_request(workers, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    pid = await workers.in_process("a", ROOM, os.getpid, ())
    assert await workers.in_process("a", ROOM, os.getenv, ("SECRET",)) is None
    assert await workers.in_process("b", ROOM, os.getpid, ()) == pid != os.getpid()
    sleeping = asyncio.create_task(workers.in_process("a", ROOM, time.sleep, (600,)))
    await asyncio.sleep(0.01)
    sleeping.cancel()
    await eventually(lambda: has_ended(pid))


async def test_one_callers_long_jobs_leave_a_worker_for_another(workers):
    sleeping = [asyncio.create_task(workers.in_process("a", ROOM, time.sleep, (600,))) for _ in range(12)]
    await asyncio.sleep(0)
    assert await workers.in_process("b", ROOM, abs, (-1,)) == 1
    for task in sleeping:
        task.cancel()
    await asyncio.wait(sleeping)


async def test_a_job_past_its_memory_and_a_killed_worker_fail_alone(workers):
    with pytest.raises(MemoryError, match="max_memory_bytes"):
        await workers.in_process("a", ROOM, bytearray, (2 * ROOM,))
    with pytest.raises(MemoryError, match="was killed"):
        await workers.in_process("a", ROOM, signal.raise_signal, (signal.SIGKILL,))
    assert await workers.in_process("a", ROOM, abs, (-1,)) == 1


@pytest.mark.parametrize(("limit", "size"), [("MAX_KEYS", 1), ("MAX_LARGE_BYTES", 1000)])
async def test_one_callers_records_push_out_only_their_own(monkeypatch, limit, size):
    monkeypatch.setattr(memory, limit, 10 * size)
    store = MemoryStore()
    await store.put("light", b"x" * size, None, "light")
    for number in range(50):
        await store.put(str(number), b"x" * size, None, "heavy")
    assert [bool(await store.get(key)) for key in ("light", "0", "49")] == [True, False, True]
    await store.close()
