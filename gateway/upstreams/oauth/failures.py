"""The SDK's errors, as reasons that tell the operator what to do."""

import ssl

from mcp.client.oauth import AuthorizationRequiredError, OAuthError, PreRegistrationRequiredError

from gateway.network import UNTRUSTED
from gateway.upstreams.oauth import records
from gateway.upstreams.oauth.account import Account

NO_TOKEN_WORKS = "it rejects each new token; check `oauth.resource` and `oauth.scopes`"

_MAX_SCOPES_SHOWN = 20
_NAME_THE_ISSUER = "if you trust its authorization server, name that in `oauth.issuer`"
_ADVICE = {
    "client_rejected": "check `oauth.client_id` and `oauth.client_secret`",
    "issuer_not_listed": _NAME_THE_ISSUER,
    "issuer_mismatch": "if you trust the first of these, name it in `oauth.issuer`",
    "pkce_not_advertised": "if it supports that, name it in `oauth.issuer`",
    "unsafe_url": _NAME_THE_ISSUER,
    "resource_mismatch": "if you trust it, name the tokens' audience in `oauth.resource`",
    "port_unavailable": "free that port, or use --paste",
}


def missing_scopes(error: AuthorizationRequiredError) -> tuple[str, ...]:
    if error.reason == "insufficient_scope" and error.challenge:
        return error.challenge.scopes[:_MAX_SCOPES_SHOWN]
    return ()


def explain(error: OAuthError, account: Account) -> str:
    if isinstance(error, AuthorizationRequiredError):
        if scopes := missing_scopes(error):
            return f"its sign-in does not allow this; run `{account.login_command(scopes)}`"
        state = "it needs a sign-in" if error.reason == "no_tokens" else "its sign-in is no longer valid"
        return f"{state}; run `{account.login_command()}`"
    if isinstance(error, PreRegistrationRequiredError):
        return (
            f"{error.issuer} does not register clients by itself; register one there, "
            "and give it as `oauth.client_id`"
        )
    if error.error_code == "insufficient_scope":
        return "its token does not allow this; add the scope that it needs to `oauth.scopes`"
    if error.reason == "new_token_rejected":
        return NO_TOKEN_WORKS
    if error.reason == records.FAILED:
        return str(error)
    what = str(error).partition(". ")[0]  # What follows is advice for those who program the SDK.
    advice = UNTRUSTED if _distrusted(error) else _ADVICE.get(error.reason)
    return f"signing in failed: {what[:1].lower()}{what[1:]}" + (f"; {advice}" if advice else "")


def _distrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
