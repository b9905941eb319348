"""MCP as a backend: chooses the connection for each request."""

import asyncio
from contextlib import suppress

from gateway.catalog.listing import RawListing
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import Rejected, RpcError, Unavailable
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.tasks import Tasks
from gateway.upstreams.backend import Backend, Host, OnUpdate, Request, Subscription, at_capacity
from gateway.upstreams.mcp.connection import Connection
from gateway.upstreams.mcp.handshake import first_attempt
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.listing import fetch_listing
from gateway.upstreams.transports.client import HttpClient


class McpBackend(Backend):
    """Owns an instance's connections to its MCP server.

    The main connection fetches the listing, and carries every call that needs no other. An isolated
    caller gets a process or session of their own, except on modern HTTP, which keeps no state. An HTTP
    server of both eras is called in the client's era, so legacy clients get a session beside it.
    """

    def __init__(self, host: Host) -> None:
        self._host, self._tasks = host, Tasks()
        self._client: HttpClient | None = None
        if host.settings.url:
            self._client = HttpClient(
                host.name, host.settings, host.vault, host.personal, host.listing_changed
            )
        self._main = Connection(host, self._client, self._tasks, host.owner, on_end=self._main_link_ended)
        self._others: dict[
            tuple[str, bool], Connection
        ] = {}  # By owner, and whether it is for legacy clients.
        self._of_ended_callers: list[Connection] = []
        self._speaks_legacy_too = host.settings.protocol == "auto"

    @property
    def connections(self) -> tuple[Connection, ...]:
        return (self._main, *self._others.values(), *self._of_ended_callers)

    @property
    def version(self) -> str | None:
        return self._main.version

    @property
    def open_connections(self) -> int:
        return sum(each.live for each in self.connections)

    @property
    def watching(self) -> bool:
        return any(each.watches for each in self.connections)

    @property
    def _modern_http(self) -> bool:
        return self._client is not None and self._main.version == MODERN

    async def list(self, previous: RawListing | None) -> RawListing:
        if previous:
            with suppress(Rejected):  # A session that has merely expired does not make the server down.
                return await self._list_on(self._main, previous)
        return await self._list_on(self._main, previous)

    async def list_for(self, owner: str, previous: RawListing) -> RawListing | None:
        connection = self._others.get((owner, self._modern_http))
        if connection is None or connection.link is None or connection.link.failure:
            return None
        return await self._list_on(connection, previous)

    async def _list_on(self, connection: Connection, previous: RawListing | None) -> RawListing:
        link, seconds = await connection.connect(patient=True), self._host.settings.connect_timeout
        try:
            async with asyncio.timeout(seconds):
                return await fetch_listing(link, previous)
        except Rejected as error:
            link.reject(error.message)
            raise
        except TimeoutError:
            reason = f"it did not list its tools within {seconds:g} s"
            # A server that takes one request at a time may only be busy, and a caller's session has state.
            if connection is self._main and not connection.calls:
                link.retire(reason)
            raise Unavailable(reason) from None

    def _main_link_ended(self, link: Link) -> None:
        if not (link.rejected or link.shared):
            self._host.went_down(link.failure or "")
        self._host.listing_changed()

    async def call(self, request: Request) -> Json:
        connection = self._connection_for(request.caller)
        try:
            return await connection.call(request)
        except Rejected:  # The request did not run, and a new link may take it.
            self._note_refused_era(connection)
        return await self._connection_for(request.caller).call(request)

    async def watch(self, caller: Caller, uri: str, on_update: OnUpdate) -> Subscription:
        # A subscription stays on its connection, so first learn whether the server speaks the caller's era.
        connection = self._connection_for(caller)
        if connection.link is None and self._modern_http and self._main.live:
            with suppress(RpcError):
                await connection.connect()
            self._note_refused_era(connection)
        return self._connection_for(caller).subscribe(uri, on_update)

    def _note_refused_era(self, connection: Connection) -> None:
        if isinstance(connection.failure, Rejected) and self._modern_http and connection is not self._main:
            self._speaks_legacy_too = False

    def _connection_for(self, caller: Caller) -> Connection:
        host, modern_http = self._host, self._modern_http
        if host.closed:
            raise Unavailable("its settings have just changed; try again")
        legacy = modern_http and self._speaks_legacy_too and not caller.modern
        owner = caller.context.identity.id if host.isolates_callers and (legacy or not modern_http) else ""
        if not (owner or legacy):
            return self._main
        if (connection := self._others.get((owner, legacy))) is None:
            if len(self._others) >= host.settings.capacity:
                self._forget_closed()
            if len(self._others) >= host.settings.capacity:
                last_uses = (each.last_used for each in self._others.values() if not each.busy)
                raise at_capacity(host.name, host.settings, last_uses)
            first = "legacy too" if legacy else first_attempt(host.settings, self.version in LEGACY)
            connection = Connection(host, self._client, self._tasks, owner or host.owner, first_attempt=first)
            self._others[owner, legacy] = connection
        return connection

    def _forget_closed(self) -> None:
        self._others = {key: each for key, each in self._others.items() if each.live}

    def has_state_to_lose(self, ready: bool) -> bool:
        if self._host.settings.stateless:
            return False
        if self._modern_http:
            return any(each.served for each in self._others.values())
        return ready or any(each.served for each in self.connections)

    def stop_idle(self, since: float, *, everything: bool) -> None:
        self._forget_closed()
        self._stop_ended_callers()
        for each in self.connections:
            on_demand = everything or (each.owner and each is not self._main)
            if on_demand and not each.busy and each.last_used < since:
                each.stop("it was idle")

    def end_caller(self, owner: str) -> None:
        self._of_ended_callers += [self._others.pop(key) for key in list(self._others) if key[0] == owner]
        self._stop_ended_callers()

    def _stop_ended_callers(self) -> None:
        for each in self._of_ended_callers:
            if not each.calls:
                each.stop("its caller's key was removed")
        self._of_ended_callers = [each for each in self._of_ended_callers if each.calls]

    def drain(self) -> None:
        for each in self._others.values():  # The listing loop would only open the main one again.
            if not each.calls:
                each.stop("its settings changed")

    async def close(self) -> None:
        for each in self.connections:
            each.stop("it was stopped")
        await self._tasks.finish()
        if self._client:
            await self._client.close()
