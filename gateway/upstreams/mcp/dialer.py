"""Making new links to one source, and remembering which transport and era worked."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from gateway.config.upstream import UpstreamSettings
from gateway.protocol.codec import MalformedJson, digest
from gateway.protocol.errors import Rejected, RpcError, Unavailable, UpstreamError
from gateway.store import Store
from gateway.upstreams.mcp.changes import follow_changes
from gateway.upstreams.mcp.handshake import ProbeFailed, discover, initialize, speaks_modern
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.shared_session import join_session
from gateway.upstreams.transports.base import MakeTransport, Receiver, Transport
from gateway.upstreams.transports.client import HttpClient
from gateway.upstreams.transports.http import HttpTransport
from gateway.upstreams.transports.sse import SseTransport
from gateway.upstreams.transports.stdio import StdioTransport

Handshake = Callable[[Link], Awaitable[None]]


class Dialer:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        store: Store,
        state_dir: Path,
        on_change: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.version: str | None = None  # What the last link that could choose agreed on.
        self._name, self._store, self._on_change = name, store, on_change
        self._client = HttpClient(name, settings, store, state_dir, on_change) if settings.url else None
        self._known_legacy = False

    async def dial(self, owner: str, legacy: bool, previous: Link | None) -> Link:
        """``legacy`` asks a server of both eras for the older one. ``owner`` is whose session it is."""

        async def begin_legacy(link: Link) -> None:
            if not (self._store.shared and link.transport.has_streams):
                return await initialize(link)
            key = digest([self._name, self.settings.url, self.settings.headers, owner])
            stale = previous.transport.session if previous and previous.rejected else None
            return await join_session(link, self._store, f"upstream:{key}", stale)

        try:
            async with asyncio.timeout(self.settings.connect_timeout):
                if legacy:
                    return await self._open(self._transport, begin_legacy)
                link = await self._detect(begin_legacy)
        except TimeoutError:
            raise Unavailable(f"it did not answer within {self.settings.connect_timeout:g} s") from None
        except Unavailable:
            raise
        except RpcError as error:  # No call was sent, whatever became of the handshake.
            raise Unavailable(error.message) from None
        except MalformedJson as error:
            raise Unavailable(f"its greeting cannot be read: {error}") from None
        self.version, self._known_legacy = link.version, not link.modern
        return link

    async def _detect(self, begin_legacy: Handshake) -> Link:
        async def begin_either(link: Link) -> None:
            if not await speaks_modern(link) and not link.version:
                await begin_legacy(link)

        settings = self.settings
        if settings.transport == "sse":
            return await self._open(self._old_transport, initialize)
        if settings.protocol == "modern":
            return await self._open(self._transport, discover)
        skip_probe, self._known_legacy = self._known_legacy, False
        try:
            if skip_probe:
                with suppress(Rejected):
                    return await self._open(self._transport, begin_legacy)
            if settings.protocol == "auto":
                with suppress(ProbeFailed):
                    return await self._open(self._transport, begin_either)
            return await self._open(self._transport, begin_legacy)
        except Rejected:
            if self._client and settings.transport == "auto":
                with suppress(Rejected):  # The first refusal says more.
                    return await self._open(self._old_transport, initialize)
            raise

    def _transport(self, receiver: Receiver) -> Transport:
        if self._client is None:
            return StdioTransport(self._name, self.settings, receiver)
        return HttpTransport(self._client, self.settings.max_message_bytes, receiver)

    def _old_transport(self, receiver: Receiver) -> Transport:
        assert self._client
        return SseTransport(self._client, self.settings.max_message_bytes, receiver)

    async def _open(self, make: MakeTransport, begin: Handshake) -> Link:
        link = Link(self._name, self.settings, make, self._on_change)
        try:
            await link.transport.open()
            if (
                self._store.shared
                and isinstance(link.transport, SseTransport)
                and not self.settings.stateless
            ):
                raise UpstreamError(
                    "replicas cannot share an HTTP+SSE session; say `stateless: true` if it keeps no state, "
                    "or run it behind a one-replica Toolway"
                )
            await begin(link)
            await follow_changes(link)
        except BaseException:
            await link.close()
            raise
        return link

    async def close(self) -> None:
        if self._client:
            await self._client.close()
