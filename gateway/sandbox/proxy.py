"""The only way out of a sandbox: an HTTP proxy and TCP relay that admits the listed hosts."""

import asyncio
import base64
import re
import socket
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import structlog

from gateway.config.models import is_loopback
from gateway.sandbox.hosts import AllowList, as_address, entry_for
from gateway.tasks import Tasks

log = structlog.get_logger()

# Where a server finds the proxy. Nothing listens there outside the sandbox.
PROXY_ADDRESS = ("127.77.0.1", 3128)
MAX_CONNECTIONS = 256
CONNECT_TIMEOUT = 30

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Registries = asyncio.Future[frozenset[tuple[str, int]]]

_HOST = re.compile(r"[a-z0-9_.:-]{1,253}")
_FOR_THIS_HOP = re.compile(rb"(proxy-[\w-]+|connection|keep-alive|host):", re.IGNORECASE)


class _NotAdmitted(Exception):
    """The rules do not admit a connection."""


class Proxy:
    """Serves the connections of one sandboxed process, and remembers the hosts that it refused.

    It resolves a name once and connects to the address that it checked, so a name cannot change its
    meaning in between. It does not look inside TLS. While a server is being installed, the installer's
    ``registries`` are admitted too. ``outer`` holds the proxies that the gateway itself must use, by scheme.
    """

    def __init__(
        self, upstream: str, allowed: AllowList, outer: Mapping[str, str], registries: Registries | None
    ) -> None:
        self._upstream, self._allowed, self._outer, self._registries = upstream, allowed, outer, registries
        self._tasks = Tasks()
        self._clients: set[socket.socket] = set()
        self._to_registries: set[asyncio.StreamWriter] = set()
        self._refused: deque[tuple[float, str]] = deque(maxlen=20)

    def refused_since(self, moment: float) -> list[str]:
        """The entries that ``sandbox.network`` lacked, since this reading of ``time.monotonic``."""
        return list(dict.fromkeys(entry for when, entry in self._refused if when >= moment))

    def end_installation(self) -> None:
        self._registries = None
        for connection in self._to_registries:
            connection.transport.abort()
        self._to_registries.clear()

    def admits_direct(self, address: str, port: int) -> bool:
        """Whether a server may connect to this address itself, instead of asking the proxy for a host."""
        if (address, port) == PROXY_ADDRESS or self._direct_host(address, port):
            return True
        self._refuse(address, port)
        return False

    def _direct_host(self, address: str, port: int) -> str | None:
        hosts = (address, "localhost") if address in ("127.0.0.1", "::1") else (address,)
        return next((host for host in hosts if self._allowed.admits_host(host, port)), None)

    def serve(self, client: socket.socket, host: str, port: int) -> None:
        """Take over a connection that the server made to this host, which may be the proxy's address."""
        if len(self._clients) >= MAX_CONNECTIONS:
            client.close()
            return
        self._clients.add(client)
        self._tasks.spawn(self._serve(client, host, port))

    async def close(self) -> None:
        await self._tasks.cancel()
        for client in self._clients:  # Those whose task was cancelled before it began.
            client.close()

    async def _serve(self, connection: socket.socket, host: str, port: int) -> None:
        client = remote = None
        try:
            client = await asyncio.open_connection(sock=connection)
            async with asyncio.timeout(CONNECT_TIMEOUT):
                if (host, port) == PROXY_ADDRESS:
                    remote = await self._answer_request(client)
                else:
                    remote = await self._connect(self._direct_host(host, port) or host, port, "https")
            if remote:
                await asyncio.gather(_copy(client[0], remote[1]), _copy(remote[0], client[1]))
        except (OSError, EOFError, asyncio.LimitOverrunError, _NotAdmitted) as error:
            log.debug("sandbox.connection_failed", upstream=self._upstream, error=repr(error))
        finally:
            self._clients.discard(connection)
            for _, writer in filter(None, (client, remote)):
                self._to_registries.discard(writer)
                writer.close()

    async def _answer_request(self, client: Streams) -> Streams | None:
        """Read a ``CONNECT`` or a plain HTTP request, and connect to its host or say why not."""
        reader, writer = client
        first, *headers = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")[:-2]
        try:
            method, target, version = first.decode("ascii").split(" ")
            tunnel = method == "CONNECT"
            url = urlsplit(f"//{target}" if tunnel else target)
            host, port = (url.hostname or "").removesuffix("."), url.port or 80
            if not _HOST.fullmatch(host) or not (tunnel or url.scheme == "http"):
                raise ValueError("expected CONNECT or an http:// URL")
            remote = await self._connect(host, port, "https" if tunnel else "http")
        except _NotAdmitted as error:
            writer.write(_response("403 Forbidden", f"The sandbox does not allow {error}."))
        except ValueError:
            writer.write(_response("400 Bad Request", "This is not a request for a proxy."))
        except OSError as error:
            writer.write(_response("502 Bad Gateway", f"{host} cannot be reached: {error}"))
        else:
            if tunnel:
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                # The connection leads to one host, so the client must not use it again for another.
                path = (url.path or "/") + (f"?{url.query}" if url.query else "")
                ours = (
                    f"{method} {path} {version}\r\nHost: {url.netloc.rpartition('@')[2]}\r\nConnection: close"
                )
                theirs = [header for header in headers if not _FOR_THIS_HOP.match(header)]
                remote[1].write(b"\r\n".join([ours.encode(), *theirs, b"", b""]))
            return remote
        return None

    async def _connect(self, host: str, port: int, scheme: str) -> Streams:
        if await self._is_registry(host, port):
            # The administrator chose the registry, and a company's mirror has a private address.
            remote = await self._open(host, port, scheme, check_addresses=False)
            if not self._allowed.admits_host(host, port):
                self._to_registries.add(remote[1])
            if self._registries is None:  # The installation ended while this was connecting.
                self.end_installation()
            return remote
        if not self._allowed.admits_host(host, port):
            raise self._refuse(host, port)
        return await self._open(host, port, scheme, check_addresses=True)

    async def _is_registry(self, host: str, port: int) -> bool:
        return self._registries is not None and (host, port) in await asyncio.shield(self._registries)

    async def _open(self, host: str, port: int, scheme: str, check_addresses: bool) -> Streams:
        outer = self._outer.get(scheme)
        if outer and (is_loopback(host) or proxy_bypass_environment(host, self._outer)):
            outer = None
        addresses = admitted = await self._resolve(host)
        # Behind a company's proxy, often only that proxy can resolve public names.
        if not addresses and not outer:
            raise OSError("its name does not resolve")
        if check_addresses:
            admitted = [
                each
                for each in addresses
                if (address := as_address(each)) and self._allowed.admits_address(host, address, port)
            ]
        if addresses and not admitted:
            raise self._refuse(addresses[0], port)
        if outer:
            return await _tunnel_through(outer, host, port)
        for address_text in admitted[:-1]:
            with suppress(OSError):
                async with asyncio.timeout(CONNECT_TIMEOUT / 10):
                    return await asyncio.open_connection(address_text, port)
        return await asyncio.open_connection(admitted[-1], port)

    async def _resolve(self, host: str) -> list[str]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except socket.gaierror:
            return []
        return [str(each[4][0]) for each in found]

    def _refuse(self, host: str, port: int) -> _NotAdmitted:
        entry, now = entry_for(host, port), time.monotonic()
        # A server that tries without pause must not flood the log.
        recent = self.refused_since(now - 60)
        if entry not in recent and len(recent) < 10:
            log.warning("sandbox.refused", upstream=self._upstream, host=entry)
        self._refused.append((now, entry))
        return _NotAdmitted(entry)


async def _tunnel_through(proxy: str, host: str, port: int) -> Streams:
    url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    secure = url.scheme == "https"
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
    if url.username:
        credentials = unquote(f"{url.username}:{url.password or ''}").encode()
        request += f"Proxy-Authorization: Basic {base64.b64encode(credentials).decode()}\r\n"
    reader, writer = await asyncio.open_connection(
        url.hostname, url.port or (443 if secure else 80), ssl=secure or None
    )
    try:
        writer.write(f"{request}\r\n".encode())
        if (await reader.readuntil(b"\r\n\r\n")).split()[1:2] != [b"200"]:
            raise ConnectionRefusedError("the gateway's own proxy refused the connection")
    except BaseException:
        writer.close()
        raise
    return reader, writer


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while (data := await reader.read(2**16)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof() and not writer.is_closing():
            writer.write_eof()
            return
    except OSError:
        pass  # One side has gone. Closing the other is how it learns of that.
    writer.close()


def _response(status: str, text: str) -> bytes:
    body = f"{text}\n".encode()
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
    )
    return f"{head}\r\n\r\n".encode() + body
