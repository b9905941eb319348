"""The store that replicas share, on Redis or Valkey. Every key carries the format's version."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import structlog
from redis.asyncio.client import PubSub
from redis.asyncio.lock import Lock
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.exceptions import AuthenticationError, LockError, ReadOnlyError, RedisError, ResponseError
from redis.exceptions import ConnectionError as Disconnected

from gateway.protocol.errors import StoreError
from gateway.store.base import Quota, Store
from gateway.store.redis_client import TIMEOUT, open_client

log = structlog.get_logger()

T = TypeVar("T")

PREFIX = "toolway:1:"
SLOWEST_BYTES_PER_SECOND = 10 * 2**20
# After a failure, fail at once for this long, so that calls do not each wait for a dead server. The
# subscription keeps trying meanwhile: each of its failures extends the time, and an answer ends it.
COOLDOWN = 5.0
RECONNECT_PAUSE = 0.2
RECONNECT_INTERVAL = 2.0  # A server that stays read-only must not cost a reconnect for each write.
PROBE_INTERVAL = 5.0
REFUSAL_LOG_INTERVAL = 60.0
# Its holder renews a lock, so this is only how long a dead replica's lock stands in the way.
LOCK_LEASE = 10.0
LOCK_PAUSE = 0.02
UNREACHABLE = "Redis cannot be reached."
WRONG_PASSWORD = "Redis refuses the gateway's user or password."

_COUNT = """
local events = redis.call('INCR', KEYS[1])
if events == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return {events, redis.call('PTTL', KEYS[1])}
"""
# KEYS: the blob, everyone's queue, the owner's queue, the sizes. A queue is scored by expiry, and its
# members are "size owner-queue blob". The sizes hash holds each queue's total.
_SAVE = """
local function drop(member)
    local size, queue, blob = string.match(member, '^(%d+) (%S+) (%S+)$')
    redis.call('UNLINK', blob)
    for _, each in ipairs({KEYS[2], queue}) do
        redis.call('ZREM', each, member)
        if redis.call('HINCRBY', KEYS[4], each, -size) <= 0 then redis.call('HDEL', KEYS[4], each) end
    end
end
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
local size, ttl = #ARGV[1], tonumber(ARGV[2])
for _, member in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], 0, now)) do drop(member) end
local function held(queue) return tonumber(redis.call('HGET', KEYS[4], queue) or 0) end
local function drop_oldest(queue)
    local oldest = redis.call('ZRANGE', queue, 0, 0)[1]
    if oldest then drop(oldest) else redis.call('HDEL', KEYS[4], queue) end
    return oldest
end
local function full() return held(KEYS[2]) + size > tonumber(ARGV[4]) end
while held(KEYS[3]) + size > tonumber(ARGV[3]) do drop_oldest(KEYS[3]) end
if full() then
    -- A heap of the owners' queues, with the heaviest first. The new blob counts for its owner.
    local heap, weights, sizes = {}, {}, redis.call('HGETALL', KEYS[4])
    local function weigh(queue, bytes) weights[queue] = bytes + (queue == KEYS[3] and size or 0) end
    local function heavier(a, b) return weights[a] > weights[b] or (weights[a] == weights[b] and a < b) end
    for i = 1, #sizes, 2 do
        if sizes[i] ~= KEYS[2] then heap[#heap + 1] = sizes[i]; weigh(sizes[i], sizes[i + 1]) end
    end
    table.sort(heap, heavier)
    while full() and heap[1] and weights[heap[1]] >= 0 do
        if drop_oldest(heap[1]) then weigh(heap[1], held(heap[1])) else weights[heap[1]] = -1 end
        local parent, child = 1, 2
        while heap[child] do
            if heap[child + 1] and heavier(heap[child + 1], heap[child]) then child = child + 1 end
            if not heavier(heap[child], heap[parent]) then break end
            heap[parent], heap[child] = heap[child], heap[parent]
            parent, child = child, child * 2
        end
    end
    while full() do drop_oldest(KEYS[2]) end  -- The server has evicted some of the bookkeeping.
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ttl)
for _, queue in ipairs({KEYS[2], KEYS[3]}) do
    if redis.call('ZADD', queue, now + ttl, size .. ' ' .. KEYS[3] .. ' ' .. KEYS[1]) == 1 then
        redis.call('HINCRBY', KEYS[4], queue, size)
    end
end
"""


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


class RedisStore(Store):
    """Owns the connections to Redis. Each operation has a deadline, and any failure is a ``StoreError``.

    After a failover, open connections may still lead to the old primary. It refuses writes, and worse, it
    takes messages that nobody will receive. So a refused write, or the probe that runs beside ``listen``,
    drops every connection, and new ones find the new primary by its address or through Sentinel.
    """

    shared = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self._redis, self._sentinel = open_client(url)
        self._count = self._redis.register_script(_COUNT)
        self._save = self._redis.register_script(_SAVE)
        self._down_until, self._why_down = 0.0, UNREACHABLE
        self._reconnected_at = self._refusal_logged_at = -math.inf
        self._subscription_is_stale = False

    async def _run(self, command: Callable[[], Awaitable[T]], size: int = 0) -> T:
        """Time one exchange of about ``size`` bytes with the server, and translate its errors."""
        if time.monotonic() < self._down_until:
            raise StoreError(self._why_down)
        try:
            async with asyncio.timeout(TIMEOUT + size / SLOWEST_BYTES_PER_SECOND):
                try:
                    return await command()
                except ReadOnlyError:  # Nothing was written, so it is safe to try again.
                    await self._reconnect()
                    return await command()
        except LockError as error:
            raise StoreError(f"Redis refused: {error}") from None
        except ResponseError as error:
            self._was_refused(error)
            raise StoreError(f"Redis refused: {error}") from None
        except (RedisError, OSError) as error:
            self._went_down(error)
            raise StoreError(self._why_down) from None

    async def _reconnect(self) -> None:
        """Replace every connection: idle ones now, and busy ones when their commands have ended."""
        if time.monotonic() - self._reconnected_at < RECONNECT_INTERVAL:
            return
        self._reconnected_at = time.monotonic()
        pool, self._subscription_is_stale = self._redis.connection_pool, True
        await pool.update_active_connections_for_reconnect()  # type: ignore[no-untyped-call]
        await pool.disconnect(inuse_connections=False)

    def _was_refused(self, error: ResponseError) -> None:
        if time.monotonic() - self._refusal_logged_at > REFUSAL_LOG_INTERVAL:
            self._refusal_logged_at = time.monotonic()
            log.warning("redis.refused", reason=str(error))

    def _went_down(self, error: Exception) -> None:
        if not self._down_until:
            log.warning("redis.unreachable", reason=str(error) or "it did not answer in time")
        self._down_until = time.monotonic() + COOLDOWN
        self._why_down = WRONG_PASSWORD if isinstance(error, AuthenticationError) else UNREACHABLE

    def _answered(self) -> None:
        if self._down_until:
            log.info("redis.reachable")
        self._down_until = 0.0

    async def get(self, key: str) -> bytes | None:
        value = await self._run(lambda: self._redis.get(PREFIX + key))
        return value if isinstance(value, bytes) else None

    async def put(self, key: str, value: bytes, ttl: float | None, owner: str = "") -> None:
        expiry = None if ttl is None else _milliseconds(ttl)
        await self._run(lambda: self._redis.set(PREFIX + key, value, px=expiry), len(value))

    @asynccontextmanager
    async def lock(self, key: str) -> AsyncIterator[None]:
        lock = self._redis.lock(f"{PREFIX}lock:{key}", timeout=LOCK_LEASE, blocking=False, thread_local=False)
        while not await self._run(lock.acquire):  # noqa: ASYNC110 (nothing announces a release)
            await asyncio.sleep(LOCK_PAUSE)
        renewing = asyncio.create_task(self._renew(lock))
        try:
            yield
        finally:
            renewing.cancel()
            with suppress(StoreError):  # The lease ends a lock that cannot be released.
                await self._run(lock.release)

    async def _renew(self, lock: Lock) -> None:
        while True:
            await asyncio.sleep(LOCK_LEASE / 4)
            with suppress(StoreError):
                await self._run(lock.reacquire)

    async def count(self, key: str, window: float) -> tuple[int, float]:
        events, left = await self._run(lambda: self._count([PREFIX + key], [_milliseconds(window)]))
        return events, left / 1000

    async def save_blob(self, owner: str, key: str, blob: bytes, quota: Quota) -> None:
        quota.check(len(blob))
        keys = [f"blob:{key}", "blobs", f"blobs:{owner.encode().hex()}", "blob-sizes"]
        arguments: list[bytes | int] = [blob, _milliseconds(quota.ttl), quota.owner_bytes, quota.total_bytes]
        await self._run(lambda: self._save([PREFIX + each for each in keys], arguments), len(blob))

    async def read_blob(self, key: str, start: int, end: int) -> bytes | None:
        key = f"{PREFIX}blob:{key}"
        both = self._redis.pipeline()
        both.exists(key)
        both.getrange(key, start, end - 1)
        exists, data = await self._run(both.execute, length := max(end - start, 0))
        # GETRANGE includes its end, and reads -1 as "to the last byte".
        return bytes(data[:length]) if exists else None

    async def publish(self, channel: str, message: bytes) -> int:
        return int(await self._run(lambda: self._redis.publish(PREFIX + channel, message), len(message)))

    async def listen(self, channels: Sequence[str], receive: Callable[[str, bytes], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._probe(channels[0]))
            while True:
                self._subscription_is_stale = False
                try:
                    async with self._redis.pubsub() as subscription:
                        async with asyncio.timeout(TIMEOUT):
                            await subscription.subscribe(*(PREFIX + channel for channel in channels))
                        await self._read(subscription, receive)
                except ResponseError as error:
                    self._was_refused(error)
                    await asyncio.sleep(TIMEOUT)
                except (RedisError, OSError) as error:
                    self._went_down(error)
                    await asyncio.sleep(RECONNECT_PAUSE)

    async def _probe(self, own_channel: str) -> None:
        """Notice a failover, and the beginning and end of refused writes, even while no caller writes."""
        can_write, pool = True, self._redis.connection_pool
        while True:
            await asyncio.sleep(PROBE_INTERVAL)
            if isinstance(pool, SentinelConnectionPool):
                with suppress(RedisError, OSError):  # Open connections go on working without the sentinels.
                    # This drops the idle connections to any other server.
                    await pool.get_master_address()  # type: ignore[no-untyped-call]
            with suppress(StoreError):  # ``_run`` has logged why.
                if not await self.publish(own_channel, b""):  # The subscription is on another server.
                    await self._reconnect()
                could_write, can_write = can_write, False
                await self._run(lambda: self._redis.set(f"{PREFIX}probe", b"", xx=True))  # It stores nothing.
                can_write = True
                if not could_write:
                    self._refusal_logged_at = -math.inf
                    log.info("redis.writable")

    async def _read(self, subscription: PubSub, receive: Callable[[str, bytes], None]) -> None:
        pinged = False
        while not self._subscription_is_stale:
            async with asyncio.timeout(TIMEOUT * 2):  # The library may be reconnecting inside either call.
                message = await subscription.get_message(timeout=TIMEOUT)
                if message is None and pinged:
                    raise Disconnected("no answer to a ping")
                if pinged := message is None:
                    await subscription.ping()
                    continue
            self._answered()
            if message["type"] == "message" and message["data"]:  # An empty one is the probe's.
                try:
                    receive(message["channel"].decode().removeprefix(PREFIX), message["data"])
                except Exception:
                    log.exception("replica.message_failed")

    async def check(self) -> None:
        await self.publish(channel := f"replica:{self.bus.name}", b"")
        in_cluster = False
        with suppress(StoreError):  # A user need not be allowed to ask.
            in_cluster = (await self._run(lambda: self._redis.info("cluster"))).get("cluster_enabled") == 1
        if in_cluster:
            raise StoreError("Redis is in cluster mode; use one primary, with or without Sentinel.")
        async with self.lock(channel):
            await self.count(channel, 0.001)
            await self.get(channel)
            await self.save_blob("", channel, b"", Quota(0.001, 2**53, 2**53))
            await self.read_blob(channel, 0, 1)
        async with self._redis.pubsub() as subscription:
            await self._run(lambda: subscription.subscribe(*(PREFIX + each for each in self.bus.channels)))
            await self._run(lambda: subscription.get_message(timeout=None))

    async def close(self) -> None:
        await self._redis.aclose()
        if self._sentinel:
            await self._sentinel.aclose()
