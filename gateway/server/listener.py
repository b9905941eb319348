"""The listening socket and its connections, from the bind to a drain that fails no request."""

import asyncio
import heapq
import resource
import socket
from collections import deque
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway.routing.runtime import Current
from gateway.server.http import HttpFront
from gateway.server.http_reply import SLICE_BYTES
from gateway.telemetry.activity import Activity

BACKLOG = 4096
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # Portable Pythons for Linux lack the name.
# Longer than the idle time of the usual load balancers, so that they are the ones to close.
KEEP_ALIVE_SECONDS = 620
STALLED_CLIENT_SECONDS = 120
# How long clients get to use a pooled connection once more, and be told to close it.
CLOSING_GRACE = 0.25
SPARE_CONNECTIONS = 4096  # Beyond one for each of `server.max_requests`.
_ENOUGH_FILES = 65_536


def bind(host: str, port: int) -> socket.socket:
    """Raises ``OSError``. Connections queue from here on, even before anything accepts them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listening = socket.create_server(
        (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
    )
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Drops a client that has stopped reading.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_SECONDS * 1000)
    with suppress(OSError):  # Without it, megabytes wait where no budget or drain sees them.
        listening.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, SLICE_BYTES)
    return listening


def _raise_file_limit() -> int:
    """Many systems start a program with room for only 1,024 files or fewer. Return the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    if soft == resource.RLIM_INFINITY:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class _Server(web.Server):
    """Whether a disconnect cancels depends on the client's era, so the front decides and not aiohttp."""

    def __init__(self, front: HttpFront, current: Current, activity: Activity) -> None:
        self._front, self._current, self._activity = front, current, activity
        self._max_files = _raise_file_limit()
        self.transports: dict[object, asyncio.Transport] = {}  # By connection, the oldest first.
        super().__init__(
            front.handle,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            max_field_size=32 * 1024,  # Tokens with many claims pass aiohttp's 8 KB.
        )

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self.transports[handler] = transport
        # A quarter of the files are left for upstreams, and for the connections that are being accepted.
        limit = min(
            self._current.runtime.config.server.max_requests + SPARE_CONNECTIONS, self._max_files * 3 // 4
        )
        if len(self.transports) > limit:
            self._close_idle(limit // 16, handler)

    def _close_idle(self, count: int, newest: object) -> None:
        """Close connections that wait for no answer, the oldest of whoever has the most.

        One on which no caller is known yet belongs to its address. Closing many at once keeps this cheap.
        """
        idle: dict[str, deque[object]] = {}
        for handler, transport in self.transports.items():
            if handler is not newest and handler not in self._front.replies:
                owner = self._front.last_caller.get(handler)
                address = (transport.get_extra_info("peername") or ("",))[0]
                idle.setdefault(address if owner is None else owner, deque()).append(handler)
        heaviest = sorted((-len(handlers), owner) for owner, handlers in idle.items())
        for _ in range(min(count, sum(map(len, idle.values())))):
            minus_held, owner = heaviest[0]
            heapq.heapreplace(heaviest, (minus_held + 1, owner))
            self.transports.pop(idle[owner].popleft()).abort()
            self._activity.shortage("connections", "dropped", owner)
        if not idle:
            self.transports.pop(newest).abort()
            self._activity.shortage("connections", "refused", "")

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self.transports.pop(handler, None)
        self._front.connection_lost(handler)


class HttpServer:
    """Owns the listening socket and the open connections, and hands their requests to the front."""

    def __init__(
        self, front: HttpFront, current: Current, activity: Activity, listening: socket.socket
    ) -> None:
        self._front, self._server, self._socket = front, _Server(front, current, activity), listening

    async def start(self) -> None:
        self._accepting = await asyncio.get_running_loop().create_server(
            self._server, sock=self._socket.dup(), backlog=BACKLOG
        )

    async def stop_accepting(self) -> None:
        """Closing a socket resets the connections in its queue, so those are taken first."""
        self._accepting.close()
        self._socket.setblocking(False)
        queued = []
        with self._socket, suppress(OSError):
            while True:
                queued.append(self._socket.accept()[0])
        for connection in queued:
            await asyncio.get_running_loop().connect_accepted_socket(self._server, connection)

    async def finish_writing(self) -> None:
        """Wait until every answer has been handed to the kernel."""
        transports = self._server.transports.values()
        while self._front.replies or any(each.get_write_buffer_size() for each in transports):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def linger(self) -> bool:
        """Wait briefly for the connections to close. True if some did, and so others may yet be used."""
        before = len(self._server.connections)
        for _ in range(10):
            if self._server.connections:
                await asyncio.sleep(CLOSING_GRACE / 10)
        return len(self._server.connections) < before

    async def close(self, timeout: float) -> None:
        self._server.pre_shutdown()
        await self._server.shutdown(timeout)
