"""State that outlives a request: in this process, or in Redis when there are several replicas."""

from gateway.protocol.errors import StoreError
from gateway.store.base import Quota, Store
from gateway.store.memory import MemoryStore

__all__ = ["MemoryStore", "Quota", "Store", "StoreError", "open_store"]


def open_store(redis_url: str | None) -> Store:
    if redis_url is None:
        return MemoryStore()
    from gateway.store.redis import RedisStore

    return RedisStore(redis_url)
