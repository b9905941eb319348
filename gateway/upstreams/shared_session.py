"""A legacy upstream session that all replicas use, so that a caller's state is the same on each."""

import asyncio
from contextlib import suppress

from gateway.protocol.codec import encode, parse
from gateway.store import Store, StoreError
from gateway.upstreams.handshake import agree, initialize
from gateway.upstreams.link import Link


async def join_session(link: Link, store: Store, key: str, stale: str | None) -> None:
    """Adopt the stored session, unless it is the ``stale`` one; else start one and store it."""
    ttl = link.settings.idle_timeout
    with suppress(StoreError):  # Calls go on in a session of this replica's own until the store is back.
        async with store.lock(key):
            stored = parse(await store.get(key) or b"null")
            if stored and stored["session"] != stale:
                link.transport.session = stored["session"]
                agree(link, stored["version"], stored)
            else:
                await initialize(link)
                if link.transport.session:
                    await store.put(key, _record(link), ttl)
    if not link.version:
        await initialize(link)
    if link.transport.session:
        link.share()
        link.tasks.spawn(_keep(link, store, key, ttl))


def _record(link: Link) -> bytes:
    agreed = {"version": link.version, "capabilities": link.capabilities, "instructions": link.instructions}
    return encode({"session": link.transport.session, **agreed})


async def _keep(link: Link, store: Store, key: str, ttl: float) -> None:
    while not link.failure:
        await asyncio.sleep(min(ttl / 3, 30))
        with suppress(StoreError):
            async with store.lock(key):
                stored = await store.get(key)
                if stored and parse(stored)["session"] != link.transport.session:
                    link.retire("another replica replaced its session")
                else:
                    await store.put(key, _record(link), ttl)
