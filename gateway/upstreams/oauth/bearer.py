"""The token that the gateway sends to an upstream. It is held in memory, so a call seldom waits for it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import httpx2
from aiohttp import ClientResponse
from mcp.client.oauth import AuthorizationRequiredError, Challenge, OAuthError, OAuthUnavailableError, Tokens

from gateway.protocol.errors import Unavailable
from gateway.tasks import Tasks
from gateway.upstreams.oauth.account import Account
from gateway.upstreams.oauth.failures import NO_TOKEN_WORKS, explain

# How soon another process's sign-in, or sign-out, takes effect.
RECHECK_SECONDS = 2.0
# The one in memory, a newer one that another process stored, and a renewed one.
MAX_TOKENS_TRIED = 3


class Bearer:
    def __init__(self, account: Account, on_login: Callable[[], None]) -> None:
        self._account, self._on_login = account, on_login
        self._held: Tokens | None = None
        self._recheck_at = 0.0
        self._tasks = Tasks()
        self._watching = False

    async def send(self, attempt: Callable[[dict[str, str]], Awaitable[ClientResponse]]) -> ClientResponse:
        """``attempt`` makes the request with one more header. It is repeated if the token is turned down."""
        token = await self._token()
        for _ in range(MAX_TOKENS_TRIED):
            response = await attempt({"Authorization": f"Bearer {token}"})
            if not (challenge := self._challenge_in(response)):
                return response
            response.release()
            token = await self._obtain(token, challenge)
        raise Unavailable(NO_TOKEN_WORKS)

    async def _token(self) -> str:
        if self._held and not self._held.expired and time.monotonic() < self._recheck_at:
            return self._held.access_token
        self._recheck_at = time.monotonic() + RECHECK_SECONDS  # Other calls go on with the one held.
        return await self._obtain(None, None)

    def _challenge_in(self, response: ClientResponse) -> Challenge | None:
        if response.status not in (401, 403):
            return None
        answer = httpx2.Response(response.status, headers=response.raw_headers)
        return Challenge.from_response(answer, self._account.auth.server_url)

    async def _obtain(self, rejected: str | None, challenge: Challenge | None) -> str:
        """The SDK renews one at a time, under a lock in the stored record that every process heeds."""
        try:
            token = await self._account.auth.get_access_token(rejected_token=rejected, challenge=challenge)
            self._held = await self._account.tokens()
        except OAuthError as error:
            if isinstance(error, OAuthUnavailableError):
                if self._held and not self._held.expired and self._held.access_token != rejected:
                    return self._held.access_token
            else:
                self._held = None
            if isinstance(error, AuthorizationRequiredError) and not self._watching:
                self._watching = True
                self._tasks.spawn(self._watch_for_login(time.time()))
            raise Unavailable(explain(error, self._account)) from None
        return self._held.access_token if self._held else token

    async def _watch_for_login(self, since: float) -> None:
        """An upstream that is down is tried ever more rarely; a new sign-in should not wait for that."""
        while self._watching:
            await asyncio.sleep(RECHECK_SECONDS)
            with suppress(OAuthError):
                tokens = await self._account.tokens()
                self._watching = tokens is None or tokens.issued_at < since
        self._on_login()

    async def close(self) -> None:
        await self._tasks.cancel()
