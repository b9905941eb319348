"""Makes a Redis client from the config's URL: for one server, or for the primary that Sentinel names."""

import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as Disconnected
from redis.exceptions import RedisError

from gateway.protocol.errors import StoreError

TIMEOUT = 2.0
SENTINEL_TIMEOUT = 0.5  # A dead sentinel must leave time to ask the next.
SENTINEL_PORT = 26379


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Finds the primary through Sentinel, and makes a caller wait when every connection is in use."""


def open_client(url: str) -> tuple[Redis, Sentinel | None]:
    """Check the URL, without connecting."""
    options: dict[str, Any] = {
        "max_connections": 64,
        "timeout": None,
        # The library times a write with `wait_for`, which on Python 3.11 can swallow a cancellation.
        "socket_timeout": None,
        "socket_connect_timeout": TIMEOUT,
        # One retry replaces a pooled connection that a restart of Redis closed.
        "retry": Retry(NoBackoff(), 1, (Disconnected,)),
    }
    if url.startswith("rediss"):  # Accept the same certificates on every Python, as for HTTP.
        options["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
        options["ssl_include_verify_flags"] = [ssl.VERIFY_X509_PARTIAL_CHAIN]
    try:
        if url.partition("://")[0].endswith("+sentinel"):
            pool: BlockingConnectionPool = _sentinel_pool(url, options)
        else:
            pool = BlockingConnectionPool.from_url(url, **options)
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, RedisError):  # Their messages may quote a piece of the password.
        raise StoreError(
            "The URL's port or one of its options is not valid. A password must be percent-encoded."
        ) from None
    return Redis.from_pool(pool), pool.sentinel_manager if isinstance(pool, _SentinelPool) else None


def _sentinel_pool(url: str, options: dict[str, Any]) -> _SentinelPool:
    """Read ``redis+sentinel://USER:PASSWORD@HOST:PORT,HOST:PORT/NAME/DATABASE?OPTIONS``."""
    rest, _, query = url.partition("://")[2].partition("?")
    authority, _, path = rest.partition("/")
    login, _, hosts = authority.rpartition("@")
    name, _, database = path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    if not name or not all(address.hostname for address in addresses):
        raise StoreError(
            "Name the sentinels and their primary, as in redis+sentinel://one:26379,two:26379/mymaster."
        )
    options = options | parse_url(f"redis://{login}@/{int(database or 0)}?{query}")
    options["ssl"] = url.startswith("rediss")
    for_sentinels = {
        "username": options.pop("sentinel_username", None),
        "password": options.pop("sentinel_password", None),
        "socket_timeout": SENTINEL_TIMEOUT,
        "socket_connect_timeout": SENTINEL_TIMEOUT,
        "retry": Retry(NoBackoff(), 1, (Disconnected,)),
        **{key: value for key, value in options.items() if key.startswith("ssl")},
    }
    sentinels = [(address.hostname or "", address.port or SENTINEL_PORT) for address in addresses]
    manager = Sentinel(sentinels, sentinel_kwargs=for_sentinels)
    return _SentinelPool(unquote(name), manager, **options)  # type: ignore[no-untyped-call]
