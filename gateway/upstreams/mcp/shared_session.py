"""A legacy upstream session that all replicas use, so that a caller's state is the same on each."""

import asyncio
from contextlib import suppress

from gateway.protocol.codec import Json, encode, parse
from gateway.protocol.errors import Rejected, RpcError, UpstreamError
from gateway.store import Store, StoreError
from gateway.store.bus import EVERYONE
from gateway.upstreams.mcp.handshake import agree, initialize
from gateway.upstreams.mcp.link import Link

RENEW_INTERVAL = 30.0
RETRY_INTERVAL = 0.5


async def join_session(link: Link, store: Store, key: str, stale: str | None) -> None:
    """Adopt the stored session, unless it is the ``stale`` one; else start one and store it."""
    with suppress(StoreError):  # Calls go on in a session of this replica's own until the store is back.
        async with store.lock(key):
            stored = parse(await store.get(key) or b"null")
            if not (stored and stored["session"] != stale and await _adopt(link, stored)):
                await initialize(link)
                if link.transport.session:
                    await _save(link, store, key)
    if not link.version:
        await initialize(link)
    if link.transport.session:
        link.share()
        link.tasks.spawn(_keep(link, store, key))
        link.tasks.spawn(_exchange_changes(link, store, key))


async def _adopt(link: Link, stored: Json) -> bool:
    """Whether the upstream still knows the session. It may have restarted while no replica used it."""
    link.transport.session = stored["session"]
    agree(link, stored["version"], stored)
    link.share()
    try:
        await link.request("ping", {})
    except Rejected:
        link.transport.session, link.shared = None, False
        agree(link, "", {})
        return False
    except UpstreamError:
        raise
    except RpcError:
        pass  # It has no `ping`, but it took the session.
    return True


async def _save(link: Link, store: Store, key: str) -> None:
    agreed = {"version": link.version, "capabilities": link.capabilities, "instructions": link.instructions}
    await store.put(key, encode({"session": link.transport.session, **agreed}), link.settings.idle_timeout)


async def _keep(link: Link, store: Store, key: str) -> None:
    while not link.failure:
        pause = RETRY_INTERVAL
        with suppress(StoreError):
            async with store.lock(key):
                stored = await store.get(key)
                if stored and parse(stored)["session"] != link.transport.session:
                    link.reject("another replica replaced its session")
                else:
                    await _save(link, store, key)
            pause = min(link.settings.idle_timeout / 3, RENEW_INTERVAL)
        await asyncio.sleep(pause)


async def _exchange_changes(link: Link, store: Store, key: str) -> None:
    """A server announces a change on one of the session's streams, so whoever hears it tells the others."""
    topic = store.bus.topic(key, lambda change: link.changed(change["method"], change["params"]))
    link.tell_replicas = lambda method, params: topic.post(EVERYONE, {"method": method, "params": params})
    try:
        await asyncio.Event().wait()
    finally:
        topic.close()
