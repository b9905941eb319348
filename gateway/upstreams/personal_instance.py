"""An instance that serves one person, with that person's own credentials."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Literal

from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import NotConnected, RpcError
from gateway.protocol.messages import is_error
from gateway.telemetry.redaction import also_hiding, redact, redact_value
from gateway.upstreams.backend import OnUpdate, Request, Subscription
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
        with also_hiding(self._secrets):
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
                self._has_secrets = True
                if self.settings.secret_names:
                    self.settings = self.personal.with_secrets(self.settings)
                    self.backend = make_backend(self)  # The first one was never used.
            changed = await super()._list()
        except NotConnected as reason:
            self._stale.clear()
            self.not_connected, self.failure = reason, None
            self.settled.set()
            return False
        except RpcError as error:
            error.message = redact(error.message)
            raise
        self.not_connected = None
        return changed

    def _secrets(self) -> list[str]:
        return [*self.personal.hidden, self.personal.provider_token()]

    async def call(self, request: Request) -> Json:
        self.personal.note_caller(request.caller.context.identity)
        with also_hiding(self._secrets):
            try:
                result = await super().call(request)
            except RpcError as error:
                error.message, error.data = redact(error.message), redact_value(error.data)
                raise
            return {key: redact_value(value) for key, value in result.items()} if is_error(result) else result

    async def watch(self, caller: Caller, uri: str, on_update: OnUpdate) -> Subscription:
        with also_hiding(self._secrets):
            return await super().watch(caller, uri, on_update)

    def close(self) -> Coroutine[None, None, None]:
        self.ended.set()
        return super().close()
