"""The listening socket and its connections, from the bind to a drain that fails no request."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway.server.http import HttpFront

BACKLOG = 4096
# Longer than the idle time of the usual load balancers, so that they are the ones to close.
KEEP_ALIVE_SECONDS = 620
STALLED_CLIENT_SECONDS = 120
# How long clients get to use a pooled connection once more, and be told to close it.
CLOSING_GRACE = 0.25


def bind(host: str, port: int) -> socket.socket:
    """Raises ``OSError``. Connections queue from here on, even before anything accepts them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listening = socket.create_server(
        (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
    )
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Drops a client that has stopped reading.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_SECONDS * 1000)
    return listening


class _Server(web.Server):
    """Whether a disconnect cancels depends on the client's era, so the front decides and not aiohttp."""

    def __init__(self, front: HttpFront) -> None:
        self._front = front
        super().__init__(
            front.handle,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            max_field_size=32 * 1024,  # Tokens with many claims pass aiohttp's 8 KB.
        )

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._front.connection_lost(handler)


class HttpServer:
    """Owns the listening socket and the open connections, and hands their requests to the front."""

    def __init__(self, front: HttpFront, listening: socket.socket) -> None:
        self._server, self._socket = _Server(front), listening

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
