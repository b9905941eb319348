"""Legacy sessions: their ids, the little that they keep in the store, and their notification streams.

An id carries the session's revision and capabilities, and grants nothing. So there is no session table:
an id survives a restart and works on any replica.
"""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache

import msgspec

from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import Json, decode, decoder, digest, encode
from gateway.protocol.errors import BadRequest, InvalidParams
from gateway.protocol.messages import APPS, LIST_CHANGED, LOG_LEVELS, object_in
from gateway.protocol.revisions import LEGACY
from gateway.routing.subscriptions import MAX_SUBSCRIPTIONS, Listener, Listeners
from gateway.server.caller import ClientCaller
from gateway.store import Store, StoreError
from gateway.store.bus import EVERYONE
from gateway.tasks import Tasks

KEPT_SECONDS = 7 * 24 * 3600
MAX_URI_LENGTH = 8192


_LETTERS = {
    "e": ("elicitation", None),
    "f": ("elicitation", "form"),
    "u": ("elicitation", "url"),
    "s": ("sampling", None),
    "t": ("sampling", "tools"),
    "r": ("roots", None),
    "a": ("extensions", APPS),
}
_ID = re.compile(
    rf"((?:{'|'.join(LEGACY)})\.{''.join(f'{letter}?' for letter in _LETTERS)})\.[\w-]{{22}}", re.A
)


def new_session(version: str, capabilities: Json) -> str:
    letters = "".join(
        letter
        for letter, (name, feature) in _LETTERS.items()
        if capabilities.get(name) is not None
        and (feature is None or feature in object_in(capabilities, name))
    )
    return f"{version}.{letters}.{secrets.token_urlsafe(16)}"


def read_session(session: str) -> tuple[str, Json] | None:
    """Return the revision and the capabilities, or None if no gateway made this id."""
    match = _ID.fullmatch(session)
    return _read_terms(match[1]) if match else None


@cache
def _read_terms(terms: str) -> tuple[str, Json]:
    version, letters = terms.split(".")
    capabilities: Json = {}
    for name, feature in map(_LETTERS.__getitem__, letters):
        capabilities.setdefault(name, {}).update({feature: {}} if feature else {})
    return version, capabilities


class Record(msgspec.Struct):
    """What the store keeps for a session, once the client has set any of it."""

    log_level: str | None = None
    subscriptions: list[str] = []
    ended: bool = False


_RECORD = decoder(Record)
_NOTHING = Record()


def _key(context: RequestContext, session: str) -> str:
    """A session's id grants nothing: another caller who presents it finds a record of their own."""
    return "session:" + digest([context.owner, session])


class Sessions:
    """Owns the sessions' records, and keeps each open stream subscribed to what its record names."""

    def __init__(self, listeners: Listeners, store: Store) -> None:
        self._listeners, self._store = listeners, store
        self._streams: dict[str, list[tuple[ClientCaller, Listener]]] = {}
        self.tasks = Tasks()
        self._changes = store.bus.topic("session", self._on_changed_elsewhere)

    async def terms(self, context: RequestContext, session: str) -> tuple[str, Json, str | None]:
        """Return a session's revision, capabilities and log level."""
        terms, record = read_session(session), await self._read(_key(context, session))
        if terms is None or record.ended:
            raise BadRequest("This session is not known; send `initialize` again.", status=404)
        return *terms, record.log_level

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
            await self._store.put(key, encode(record), KEPT_SECONDS, context.identity.id)
        self._changes.post(EVERYONE, {"key": key})
        await self._apply(key)

    def _on_changed_elsewhere(self, body: Json) -> None:
        if body["key"] in self._streams:
            self.tasks.spawn(self._apply(body["key"]))

    async def _apply(self, key: str) -> None:
        record = await self._read(key)
        for caller, listener in list(self._streams.get(key, ())):
            if record.ended:
                caller.stop()
            else:
                await listener.subscribe(record.subscriptions)

    async def set_level(self, caller: ClientCaller, params: Json) -> Json:
        if params.get("level") not in LOG_LEVELS:
            raise InvalidParams(f"`level` must be one of: {', '.join(LOG_LEVELS)}.")
        async with self._editing(caller.context, caller.session) as record:
            record.log_level = params["level"]
        return {}

    async def subscribe(self, caller: ClientCaller, params: Json) -> Json:
        await self._listeners.check_subscription(caller.context, uri := params.get("uri", 0))
        async with self._editing(caller.context, caller.session) as record:
            if uri not in record.subscriptions:
                if len(record.subscriptions) >= MAX_SUBSCRIPTIONS or len(uri) > MAX_URI_LENGTH:
                    raise InvalidParams(
                        f"A session may subscribe to {MAX_SUBSCRIPTIONS} URIs of {MAX_URI_LENGTH} characters."
                    )
                record.subscriptions.append(uri)
        return {}

    async def unsubscribe(self, caller: ClientCaller, params: Json) -> Json:
        async with self._editing(caller.context, caller.session) as record:
            record.subscriptions = [uri for uri in record.subscriptions if uri != params.get("uri")]
        return {}

    async def end(self, caller: ClientCaller) -> None:
        with suppress(StoreError):
            async with self._editing(caller.context, caller.session) as record:
                record.log_level, record.subscriptions, record.ended = None, [], True

    @asynccontextmanager
    async def stream(self, caller: ClientCaller) -> AsyncIterator[None]:
        key = _key(caller.context, caller.session or "")

        def notify(method: str, params: Json) -> None:
            if streams and streams[-1][0] is caller:  # A message goes on one stream only, the newest.
                caller.notify(method, params)

        with self._listeners.listen(caller, LIST_CHANGED, notify) as listener:
            streams = self._streams.setdefault(key, [])
            streams.append((caller, listener))
            try:
                await listener.subscribe((await self._read(key)).subscriptions)
                yield
            finally:
                streams.remove((caller, listener))
                if not streams:
                    del self._streams[key]
