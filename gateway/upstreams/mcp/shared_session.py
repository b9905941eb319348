"""A legacy upstream session that all replicas use, so that a caller's state is the same on each."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from gateway.protocol.codec import Json, digest, encode, parse
from gateway.protocol.errors import Rejected, RpcError, UpstreamError
from gateway.store import StoreError
from gateway.store.bus import EVERYONE, Topic
from gateway.upstreams.backend import Host
from gateway.upstreams.mcp.handshake import initialize
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.transports.http import HttpTransport

RENEW_INTERVAL = 30.0
RETRY_INTERVAL = 0.5


class SharedSession:
    """Keeps the id of one connection's session in the store, and passes its announcements between replicas.

    A server announces a change on only one of a session's streams, so whoever hears it tells the others.
    """

    def __init__(self, host: Host, owner: str, on_change: Callable[[str, Json], None]) -> None:
        self._host, self._store, self._on_change = host, host.store, on_change
        owner = host.personal.person if host.personal else owner
        self._key = f"upstream:{digest([host.name, host.settings.url, host.settings.headers, owner])}"
        self._topic: Topic | None = None

    async def join(self, link: Link, previous: Link | None) -> None:
        """Adopt the stored session, unless the server has just rejected it; else start one and store it."""
        stale = previous.transport.session if previous and previous.rejected else None
        with suppress(StoreError):  # Calls go on in a session of this replica's own until the store is back.
            async with self._store.lock(self._key):
                stored = parse(await self._store.get(self._key) or b"null")
                if not (stored and stored["session"] != stale and await _adopt(link, stored)):
                    await initialize(link)
                    if link.transport.session:
                        await self._save(link)
        if not link.version:
            await initialize(link)
        if link.transport.session:
            link.share(link.transport.session)
            link.tasks.spawn(self._keep(link))

    def tell_replicas(self, method: str, params: Json) -> None:
        if self._topic:
            self._topic.post(EVERYONE, {"method": method, "params": params})

    async def _save(self, link: Link) -> None:
        agreed = {
            "version": link.version,
            "capabilities": link.capabilities,
            "instructions": link.instructions,
            "cookies": _transport(link).session_cookies(),
            "serverInfo": link.server_info,
        }
        record = encode({"session": link.transport.session, **agreed})
        await self._store.put(self._key, record, self._host.settings.idle_timeout)

    async def _keep(self, link: Link) -> None:
        """Listen to the other replicas, and renew the stored record, for as long as the link lasts."""
        topic = self._store.bus.topic(
            self._key, lambda heard: self._on_change(heard["method"], heard["params"])
        )
        self._topic = topic
        try:
            while not link.failure:
                pause = RETRY_INTERVAL
                with suppress(StoreError):  # The store logs its own outages.
                    async with self._store.lock(self._key):
                        stored = await self._store.get(self._key)
                        if stored and parse(stored)["session"] != link.transport.session:
                            link.reject("another replica replaced its session")
                        else:
                            await self._save(link)
                    pause = min(self._host.settings.idle_timeout / 3, RENEW_INTERVAL)
                await asyncio.sleep(pause)
        finally:
            topic.close()


def _transport(link: Link) -> HttpTransport:
    assert isinstance(link.transport, HttpTransport)  # No other transport's session can be shared.
    return link.transport


async def _adopt(link: Link, stored: Json) -> bool:
    """Whether the upstream still knows the session. It may have restarted while no replica used it."""
    link.agree(stored["version"], stored)
    link.share(stored["session"])
    _transport(link).adopt_cookies(stored.get("cookies", ""))
    try:
        await link.request("ping", {})
    except Rejected:
        link.share(None)
        _transport(link).adopt_cookies("")
        link.agree("", {})
        return False
    except UpstreamError:
        raise
    except RpcError:
        pass  # It has no `ping`, but it took the session.
    return True
