"""The token that the gateway sends to an upstream. It is held in memory, so a call seldom waits for it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import httpx2
from aiohttp import ClientResponse
from mcp.client.oauth import AuthorizationRequiredError, Challenge, OAuthError, OAuthUnavailableError

from gateway.config.upstream import UpstreamSettings
from gateway.protocol.errors import NotConnected, Unavailable
from gateway.store.vault import Vault
from gateway.tasks import Tasks
from gateway.upstreams.oauth.account import Account
from gateway.upstreams.oauth.failures import NO_TOKEN_WORKS, explain, missing_scopes
from gateway.upstreams.personal import PersonalAccess

# How soon another process's sign-in, or sign-out, takes effect.
RECHECK_SECONDS = 2.0
EARLY_RENEWAL_SECONDS = 30  # The SDK renews a token this long before it expires.
# The one in memory, a newer one that another process stored, and a renewed one.
MAX_TOKENS_TRIED = 3


class Bearer:
    """Adds one account's access token to requests, and renews it when it expires or is turned down.

    A shared sign-in is made by another process, so its record is read again and again, and ``on_login``
    is called when one appears. A ``personal`` one is not: its instance is replaced when it changes.
    """

    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        vault: Vault,
        personal: PersonalAccess | None,
        on_login: Callable[[], None],
    ) -> None:
        # An upstream with personal secrets may still have one sign-in for everyone.
        own_tokens = settings.signs_in_each_caller or (settings.oauth and settings.oauth.exchanges)
        self._personal, self._on_login = personal if own_tokens else None, on_login
        if own_tokens:
            assert personal
            self._account = Account(name, settings, vault, personal.person, personal.provider_token)
        else:
            self._account = Account(name, settings, vault)
        self._token_held: str | None = None
        self._recheck_at = self._expires_at = 0.0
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
        if self._token_held and (now := time.time()) < self._expires_at and now < self._recheck_at:
            return self._token_held
        self._recheck_at = time.time() + RECHECK_SECONDS  # Other calls go on with the one held.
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
            tokens = await self._account.tokens()
        except OAuthError as error:
            if isinstance(error, OAuthUnavailableError):
                if self._token_held and self._token_held != rejected and time.time() < self._expires_at:
                    return self._token_held
            else:
                self._token_held = None
            if isinstance(error, AuthorizationRequiredError) and self._personal:
                if self._account.oauth.in_browser:
                    raise NotConnected(self._personal.refusal, missing_scopes(error)) from None
            elif isinstance(error, AuthorizationRequiredError) and not self._watching:
                self._watching = True
                self._tasks.spawn(self._watch_for_login(time.time()))
            raise Unavailable(explain(error, self._account)) from None
        if tokens is None:
            self._token_held = None
            return token
        self._token_held, self._expires_at = tokens.access_token, tokens.expires_at or math.inf
        if self._personal:
            self._personal.hide(tokens.access_token)
            self._recheck_at = max(self._recheck_at, self._expires_at - EARLY_RENEWAL_SECONDS)
        return tokens.access_token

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
