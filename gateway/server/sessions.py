"""The little that a legacy session keeps in the store, and its stream of change notifications."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import Json, decode, decoder, encode
from gateway.protocol.errors import InvalidParams
from gateway.protocol.messages import LIST_CHANGED, LOG_LEVELS
from gateway.routing.listening import MAX_SUBSCRIPTIONS, Listener
from gateway.routing.router import Router
from gateway.server.caller import ClientCaller
from gateway.server.replicas import EVERYONE, Replicas
from gateway.store import Store, StoreError
from gateway.tasks import Tasks

KEPT_SECONDS = 7 * 24 * 3600
MAX_URI_LENGTH = 8192


class Record(msgspec.Struct):
    log_level: str | None = None
    subscriptions: list[str] = []
    ended: bool = False


_RECORD = decoder(Record)
_NOTHING = Record()


def _key(context: RequestContext, session: str) -> str:
    """A session's id grants nothing: another caller who presents it finds a record of their own."""
    return "session:" + hashlib.sha256(encode([context.owner, session])).hexdigest()


class Sessions:
    def __init__(self, router: Router, store: Store, replicas: Replicas) -> None:
        self._router, self._store, self._replicas = router, store, replicas
        self._streams: dict[str, list[tuple[ClientCaller, Listener]]] = {}
        self.tasks = Tasks()
        replicas.handlers["session"] = self._on_changed_elsewhere

    async def record(self, context: RequestContext, session: str) -> Record:
        return await self._read(_key(context, session))

    async def _read(self, key: str) -> Record:
        try:
            stored = await self._store.get(key)
        except StoreError:  # Plain calls go on without it.
            return _NOTHING
        return decode(stored, _RECORD) if stored else _NOTHING

    @asynccontextmanager
    async def _editing(self, context: RequestContext, session: str | None) -> AsyncIterator[Record]:
        if session is None:
            raise InvalidParams("This needs a session; send the Mcp-Session-Id that `initialize` gave.")
        async with self._store.lock(key := _key(context, session)):
            yield (record := decode(await self._store.get(key) or b"{}", _RECORD))
            await self._store.put(key, encode(record), KEPT_SECONDS)
        self._replicas.post(EVERYONE, "session", {"key": key})
        await self._apply(key)

    def _on_changed_elsewhere(self, body: Json) -> None:
        if body["key"] in self._streams:
            self.tasks.spawn(self._apply(body["key"]))

    async def _apply(self, key: str) -> None:
        record = await self._read(key)
        for exchange, listener in list(self._streams.get(key, ())):
            if record.ended:
                exchange.stop()
            else:
                await listener.subscribe(record.subscriptions)

    async def set_level(self, exchange: ClientCaller, params: Json) -> Json:
        if params.get("level") not in LOG_LEVELS:
            raise InvalidParams(f"`level` must be one of: {', '.join(LOG_LEVELS)}.")
        async with self._editing(exchange.context, exchange.session) as record:
            record.log_level = params["level"]
        return {}

    async def subscribe(self, exchange: ClientCaller, params: Json) -> Json:
        await self._router.check_subscription(exchange.context, uri := params.get("uri", 0))
        async with self._editing(exchange.context, exchange.session) as record:
            if uri not in record.subscriptions:
                if len(record.subscriptions) >= MAX_SUBSCRIPTIONS or len(uri) > MAX_URI_LENGTH:
                    raise InvalidParams(
                        f"A session may subscribe to {MAX_SUBSCRIPTIONS} URIs of {MAX_URI_LENGTH} characters."
                    )
                record.subscriptions.append(uri)
        return {}

    async def unsubscribe(self, exchange: ClientCaller, params: Json) -> Json:
        async with self._editing(exchange.context, exchange.session) as record:
            record.subscriptions = [uri for uri in record.subscriptions if uri != params.get("uri")]
        return {}

    async def end(self, exchange: ClientCaller) -> None:
        with suppress(StoreError):
            async with self._editing(exchange.context, exchange.session) as record:
                record.log_level, record.subscriptions, record.ended = None, [], True

    @asynccontextmanager
    async def stream(self, exchange: ClientCaller) -> AsyncIterator[None]:
        key = _key(exchange.context, exchange.session or "")

        def notify(method: str, params: Json) -> None:
            if streams and streams[-1][0] is exchange:  # A message goes on one stream only, the newest.
                exchange.notify(method, params)

        with self._router.listen(exchange, LIST_CHANGED, notify) as listener:
            streams = self._streams.setdefault(key, [])
            streams.append((exchange, listener))
            try:
                await listener.subscribe((await self._read(key)).subscriptions)
                yield
            finally:
                streams.remove((exchange, listener))
                if not streams:
                    del self._streams[key]
