"""An instance that serves one person, with that person's own credentials."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Literal

from msgspec import Raw

from gateway.protocol.codec import Json, encode, parse
from gateway.protocol.errors import NotConnected, RpcError
from gateway.protocol.messages import is_error
from gateway.telemetry.redaction import redact, redact_json
from gateway.upstreams.backend import Request
from gateway.upstreams.instance import Instance, make_backend
from gateway.upstreams.personal import PersonalAccess


class PersonalInstance(Instance):
    """Has a backend, a listing and a process or session that nobody but its person ever uses.

    Until the person has connected, it starts nothing and lists nothing. That is no failure of the
    upstream, so it is *idle*, and ``not_connected`` says why. When their credentials change it calls
    ``on_outdated``, and the pool closes it. Their next request then starts another.
    """

    personal: PersonalAccess

    def __init__(self, *arguments: Any, on_outdated: Callable[[Instance], None], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ended = asyncio.Event()
        self._on_outdated, self._has_secrets = on_outdated, False
        self._tasks.spawn(self._outdate_on_change())

    @property
    def state(self) -> Literal["starting", "ready", "down", "idle"]:
        return "idle" if self.not_connected else super().state

    async def _outdate_on_change(self) -> None:
        await self.personal.wait_for_change()
        self._outdate()

    def _outdate(self) -> None:
        self.outdated = True
        self._on_outdated(self)

    async def _list(self) -> bool:
        if self.settings.oauth and self.settings.oauth.exchanges and self.personal.token_expired:
            if self.listing is None:  # Only a call brings a newer token, and there is nothing to call.
                self._outdate()
            return False
        try:
            if not self._has_secrets:
                await self.personal.load(self.settings.secret_names)
                self.settings = self.personal.with_secrets(self.settings)
                self.backend, self._has_secrets = make_backend(self), True  # The first one was never used.
            changed = await super()._list()
        except NotConnected as reason:
            self._stale.clear()
            self.not_connected, self.failure = reason, None
            self.settled.set()
            return False
        except RpcError as error:
            error.message = redact(error.message, among=self.personal.hidden)
            raise
        self.not_connected = None
        return changed

    def went_down(self, reason: str) -> None:
        super().went_down(redact(reason, among=self.personal.hidden))

    async def call(self, request: Request) -> Json:
        self.personal.note_caller(request.caller.context.identity)
        try:
            result = await super().call(request)
        except RpcError as error:
            error.message, error.data = self._without_secrets([error.message, error.data])
            raise
        if is_error(result):
            return {key: self._without_secrets(value) for key, value in result.items()}
        return result

    def _without_secrets(self, value: Any) -> Any:
        text = encode(value).decode()
        if (clean := redact_json(text, among=self.personal.hidden)) == text:
            return value
        return Raw(clean.encode()) if type(value) is Raw else parse(clean)

    def close(self) -> Coroutine[None, None, None]:
        self.ended.set()
        return super().close()
