"""The sign-in that needs a person."""

import secrets
from collections.abc import Awaitable, Callable, Sequence

from mcp.client.oauth import Challenge, Tokens, authorize_in_browser

from gateway.upstreams.oauth.account import CALLBACK_ORIGIN, Account

# Given the page to sign in at, it returns the address that the browser was sent to afterwards.
ByHand = Callable[[str], Awaitable[str]]


async def sign_in(account: Account, more_scopes: Sequence[str], by_hand: ByHand | None) -> Tokens | None:
    """Without ``by_hand``, this machine's browser is opened, and its return is awaited on loopback."""
    auth = account.auth
    await account.check_vault()
    settings = await auth.get_settings()
    if account.oauth.client_id and settings.client is None:
        account.issuer = (await auth.discover()).authorization_server.issuer
    # To the SDK, more scopes are a step up, which keeps those that were granted before.
    wanted = {"error": "insufficient_scope", "scope": " ".join(more_scopes)}
    challenge = Challenge(server_url=auth.server_url, params=wanted) if more_scopes else None
    if by_hand is None:
        await authorize_in_browser(auth, challenge)
    else:
        session = secrets.token_hex(16)
        redirect_uri = settings.redirect_uri or CALLBACK_ORIGIN + "/{issuer_hash}/callback"
        request = await auth.start_authorization(challenge, session_id=session, redirect_uri=redirect_uri)
        await auth.finish_authorization(await by_hand(request.url), session_id=session)
    return await account.tokens()
