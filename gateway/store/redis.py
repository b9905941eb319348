"""The store that replicas share, on Redis or Valkey. Every key carries the format's version."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import structlog
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.client import PubSub
from redis.asyncio.lock import Lock
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, LockError, RedisError, ResponseError
from redis.exceptions import ConnectionError as Disconnected

from gateway.protocol.errors import StoreError
from gateway.store.base import Quota, Store

log = structlog.get_logger()

PREFIX = "toolway:1:"
TIMEOUT = 2.0
SLOWEST_BYTES_PER_SECOND = 10 * 2**20
# After a failure, fail at once for this long, so that calls do not each wait for a dead server. The
# subscription keeps trying meanwhile: each of its failures extends the time, and an answer ends it.
COOLDOWN = 5.0
RECONNECT_PAUSE = 0.2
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
for _, room in ipairs({{KEYS[3], ARGV[3]}, {KEYS[2], ARGV[4]}}) do
    while (redis.call('HGET', KEYS[4], room[1]) or 0) + size > tonumber(room[2]) do
        local oldest = redis.call('ZRANGE', room[1], 0, 0)[1]
        if oldest then drop(oldest) else redis.call('HDEL', KEYS[4], room[1]) end
    end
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


def _pool(url: str) -> BlockingConnectionPool:
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=64,
            timeout=None,
            # The library times a write with `wait_for`, which on Python 3.11 can swallow a cancellation.
            socket_timeout=None,
            socket_connect_timeout=TIMEOUT,
            # One retry replaces a pooled connection that a restart of Redis closed.
            retry=Retry(NoBackoff(), 1, (Disconnected,)),
        )
        pool.connection_class(**pool.connection_kwargs)  # Checks the URL's options, without connecting.
    except (ValueError, TypeError, RedisError):  # Their messages may quote a piece of the password.
        raise StoreError(
            "The URL's port or one of its options is not valid. A password must be percent-encoded."
        ) from None
    return pool


class RedisStore(Store):
    """Owns the connections to Redis. Each operation has a deadline, and any failure is a ``StoreError``."""

    shared = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self._redis = Redis.from_pool(_pool(url))
        self._count = self._redis.register_script(_COUNT)
        self._save = self._redis.register_script(_SAVE)
        self._down_until, self._why_down = 0.0, UNREACHABLE

    @asynccontextmanager
    async def _exchange(self, size: int = 0) -> AsyncIterator[None]:
        """Time one exchange of about ``size`` bytes with the server, and translate its errors."""
        if time.monotonic() < self._down_until:
            raise StoreError(self._why_down)
        try:
            async with asyncio.timeout(TIMEOUT + size / SLOWEST_BYTES_PER_SECOND):
                yield
        except (ResponseError, LockError) as error:
            raise StoreError(f"Redis refused: {error}") from None
        except (RedisError, OSError) as error:
            self._went_down(error)
            raise StoreError(self._why_down) from None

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
        async with self._exchange():
            value = await self._redis.get(PREFIX + key)
        return value if isinstance(value, bytes) else None

    async def put(self, key: str, value: bytes, ttl: float | None) -> None:
        async with self._exchange():
            await self._redis.set(PREFIX + key, value, px=None if ttl is None else _milliseconds(ttl))

    @asynccontextmanager
    async def lock(self, key: str) -> AsyncIterator[None]:
        lock = self._redis.lock(f"{PREFIX}lock:{key}", timeout=LOCK_LEASE, blocking=False, thread_local=False)
        while True:
            async with self._exchange():
                if await lock.acquire():
                    break
            await asyncio.sleep(LOCK_PAUSE)
        renewing = asyncio.create_task(self._renew(lock))
        try:
            yield
        finally:
            renewing.cancel()
            with suppress(StoreError):  # The lease ends a lock that cannot be released.
                async with self._exchange():
                    await lock.release()

    async def _renew(self, lock: Lock) -> None:
        while True:
            await asyncio.sleep(LOCK_LEASE / 4)
            with suppress(StoreError):
                async with self._exchange():
                    await lock.reacquire()

    async def count(self, key: str, window: float) -> tuple[int, float]:
        async with self._exchange():
            events, left = await self._count([PREFIX + key], [_milliseconds(window)])
        return events, left / 1000

    async def save_blob(self, owner: str, key: str, blob: bytes, quota: Quota) -> None:
        quota.check(len(blob))
        keys = [f"blob:{key}", "blobs", f"blobs:{owner.encode().hex()}", "blob-sizes"]
        async with self._exchange(len(blob)):
            await self._save(
                [PREFIX + each for each in keys],
                [blob, _milliseconds(quota.ttl), quota.owner_bytes, quota.total_bytes],
            )

    async def read_blob(self, key: str, start: int, end: int) -> bytes | None:
        key = f"{PREFIX}blob:{key}"
        both = self._redis.pipeline()
        both.exists(key)
        both.getrange(key, start, end - 1)
        async with self._exchange(length := max(end - start, 0)):
            exists, data = await both.execute()
        # GETRANGE includes its end, and reads -1 as "to the last byte".
        return bytes(data[:length]) if exists else None

    async def publish(self, channel: str, message: bytes) -> int:
        async with self._exchange(len(message)):
            return int(await self._redis.publish(PREFIX + channel, message))

    async def listen(self, channels: Sequence[str], receive: Callable[[str, bytes], None]) -> None:
        while True:
            try:
                async with self._redis.pubsub() as subscription:
                    async with asyncio.timeout(TIMEOUT):
                        await subscription.subscribe(*(PREFIX + channel for channel in channels))
                    await self._read(subscription, receive)
            except (RedisError, OSError) as error:
                self._went_down(error)
            await asyncio.sleep(RECONNECT_PAUSE)

    async def _read(self, subscription: PubSub, receive: Callable[[str, bytes], None]) -> None:
        pinged = False
        while True:
            async with asyncio.timeout(TIMEOUT * 2):  # The library may be reconnecting inside either call.
                message = await subscription.get_message(timeout=TIMEOUT)
                if message is None and pinged:
                    raise Disconnected("no answer to a ping")
                if pinged := message is None:
                    await subscription.ping()
                    continue
            self._answered()
            if message["type"] == "message":
                try:
                    receive(message["channel"].decode().removeprefix(PREFIX), message["data"])
                except Exception:
                    log.exception("replica.message_failed")

    async def close(self) -> None:
        await self._redis.aclose()
