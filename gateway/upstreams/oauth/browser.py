"""The sign-in of ``toolway login``, for which the browser returns to a port on this machine."""

import secrets
from collections.abc import Awaitable, Callable, Sequence

from mcp.client.oauth import Tokens, authorize_in_browser

from gateway.upstreams.oauth.account import CALLBACK_ORIGIN, Account

# Given the page to sign in at, it returns the address that the browser was sent to afterwards.
ByHand = Callable[[str], Awaitable[str]]


async def sign_in(account: Account, more_scopes: Sequence[str], by_hand: ByHand | None) -> Tokens | None:
    """Without ``by_hand``, this machine's browser is opened, and its return is awaited on loopback."""
    await account.prepare_sign_in()
    auth, challenge = account.auth, account.asking_for(more_scopes)
    if by_hand is None:
        await authorize_in_browser(auth, challenge)
    else:
        session, settings = secrets.token_hex(16), await auth.get_settings()
        redirect_uri = settings.redirect_uri or CALLBACK_ORIGIN + "/{issuer_hash}/callback"
        request = await auth.start_authorization(challenge, session_id=session, redirect_uri=redirect_uri)
        await auth.finish_authorization(await by_hand(request.url), session_id=session)
    return await account.tokens()
