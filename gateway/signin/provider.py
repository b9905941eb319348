"""The company's OpenID provider, at which the gateway is one registered app."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
import msgspec
import structlog
from mcp.client.oauth import (
    AuthorizationRequiredError,
    AuthorizationServerMetadata,
    Discovery,
    OAuthError,
    OAuthSteps,
    PendingAuthorization,
    RegisteredClient,
    ServerSettings,
    StepContext,
    Tokens,
)
from pydantic import ValidationError
from yarl import URL

from gateway.access.issuer import Issuer, IssuerError, fetch_document
from gateway.access.sign_ins import ProviderSession
from gateway.access.tokens import verify_id_token
from gateway.config.auth import LoginSettings
from gateway.config.oauth import request_params
from gateway.network import proxy_for, trust
from gateway.protocol.codec import Json
from gateway.protocol.errors import IssuerUnavailable, Unauthorized

log = structlog.get_logger()

CHECK_INTERVAL = 600  # How long the provider's word holds, and so how long a leaver can keep access.
# A provider that gives no refresh token cannot be asked again, so the person signs in anew after this.
UNRENEWABLE_SECONDS = 3600
SHORTEST_SECONDS = 60
TOKEN_TIMEOUT = 10
MAX_CLAIMS_BYTES = 256 * 1024

_USUAL_SCOPES = ("profile", "email", "groups", "offline_access")
# These describe one token, and not the person.
_TOKEN_CLAIMS = {"aud", "azp", "exp", "iat", "nbf", "jti", "nonce", "at_hash", "c_hash", "scope", "scp"}
# The SDK's reasons for which the person has to start again, while nothing is wrong with the provider.
_PERSONS_FAULT = {"access_denied", "unknown_state", "invalid_callback", "iss_missing", "iss_mismatch"}


class Attempt(msgspec.Struct, array_like=True):
    """The secrets of one visit to the provider. The browser keeps them, sealed, until it returns."""

    state: str
    code_verifier: str
    nonce: str


class Provider:
    """Signs people in at the provider, and asks it again about those who have signed in.

    It raises ``Unauthorized`` when the provider says no, and ``IssuerUnavailable`` when it gives no
    usable answer. The SDK makes the OAuth requests; this class adds what OpenID Connect requires.
    """

    def __init__(self, settings: LoginSettings, issuer: Issuer, redirect_uri: str) -> None:
        assert settings.client_id
        self._settings, self._issuer, self._redirect_uri = settings, issuer, redirect_uri
        self._client = RegisteredClient(
            issuer=issuer.url, client_id=settings.client_id, client_secret=settings.client_secret
        )
        self._steps, self.app = OAuthSteps(), settings.app
        self._context = StepContext(
            server_url=issuer.url,
            settings=ServerSettings(
                client=self._client,
                redirect_uri=redirect_uri,
                allow_fixed_redirect_uri=True,  # There is one provider, so there is none to mix it up with.
                allow_insecure_http=True,
                assume_pkce_support=True,
                # Entra refuses MCP's `resource`, and the gateway is no resource of the provider's.
                authorization_params={**request_params(settings.params), "resource": None},
                token_params={"resource": None},
                token_timeout=TOKEN_TIMEOUT,
            ),
            http_client_factory=lambda: httpx2.AsyncClient(
                verify=trust(issuer.ca_file), proxy=proxy_for(URL(issuer.url)), trust_env=False
            ),
        )

    async def start(self) -> tuple[str, Attempt]:
        """Return the provider's page to send the browser to."""
        nonce = secrets.token_urlsafe(24)
        with self._asking():
            discovery = await self._discovery()
            pending = await self._steps.start_authorization(
                self._context, discovery, self._client, self._scopes(discovery), nonce=nonce
            )
        return pending.url, Attempt(pending.state, pending.code_verifier, nonce)

    async def finish(self, attempt: Attempt, query: str) -> ProviderSession:
        """Redeem the code in the query with which the browser came back."""
        with self._asking():
            discovery = await self._discovery()
            pending = PendingAuthorization(
                url="",
                state=attempt.state,
                code_verifier=attempt.code_verifier,
                discovery=discovery,
                client=self._client,
                redirect_uri=self._redirect_uri,
                scopes=tuple(self._scopes(discovery)),
                expires_at=time.time() + TOKEN_TIMEOUT,  # The cookie that held the attempt has its own.
            )
            callback = f"{self._redirect_uri}?{query}"
            tokens = await self._steps.finish_authorization(self._context, pending, callback)
            claims = await self._id_token_claims(tokens)
            if claims is None or claims.get("nonce") != attempt.nonce:
                raise Unauthorized("The provider sent no ID token for this sign-in.")
            if not tokens.refresh_token:
                log.warning("login.no_refresh_token", issuer=self._issuer.url, fix="see `auth.login.scopes`")
            return await self._session(tokens, claims)

    async def refresh(self, session: ProviderSession) -> ProviderSession:
        """Redeem the refresh token. Save the result before ``confirm``: the old token may be spent."""
        with self._asking():
            tokens = await self._steps.refresh(self._context, Tokens.model_validate_json(session.tokens))
        return msgspec.structs.replace(session, tokens=tokens.model_dump_json())

    async def confirm(self, session: ProviderSession) -> ProviderSession:
        """Read the person's claims anew, with the tokens that ``refresh`` got."""
        tokens = Tokens.model_validate_json(session.tokens)
        with self._asking():
            # A provider need not repeat the ID token on a refresh (OpenID Connect Core, 12.2).
            earlier = {name: session.claims[name] for name in ("iss", "sub", *session.id_token_only)}
            claims = await self._id_token_claims(tokens) or earlier
            if claims["sub"] != earlier["sub"]:
                raise Unauthorized("The provider answered about another person.")
            return await self._session(tokens, claims)

    async def _id_token_claims(self, tokens: Tokens) -> Json | None:
        if not isinstance(id_token := tokens.extra.get("id_token"), str):
            return None
        return await verify_id_token(id_token, self._issuer, self._client.client_id)

    async def _session(self, tokens: Tokens, id_claims: Json) -> ProviderSession:
        userinfo = await self._userinfo(tokens, id_claims["sub"])
        claims = {name: value for name, value in (id_claims | userinfo).items() if name not in _TOKEN_CLAIMS}
        if len(msgspec.json.encode(claims)) > MAX_CLAIMS_BYTES:
            raise IssuerError(f"its claims about one person exceed {MAX_CLAIMS_BYTES} bytes")
        now = time.time()
        lifetime = CHECK_INTERVAL if tokens.refresh_token else UNRENEWABLE_SECONDS
        if tokens.expires_at:  # A token exchange needs the provider's token to be valid for as long.
            lifetime = max(SHORTEST_SECONDS, min(lifetime, int(tokens.expires_at - now)))
        return ProviderSession(
            app=self.app,
            claims={**claims, "iss": self._issuer.url, "scope": " ".join(tokens.scopes)},
            id_token_only=[name for name in claims if name not in userinfo],
            tokens=tokens.model_copy(update={"extra": {}}).model_dump_json(),
            access_token=tokens.access_token,
            renewable=bool(tokens.refresh_token),
            checked_at=now,
            valid_until=now + lifetime,
        )

    async def _userinfo(self, tokens: Tokens, subject: str) -> Json:
        """Some providers give groups only here, so a failure is an error: a `deny` might be missed.

        Entra's and Google's endpoint is another service, and their ID tokens are complete without it.
        """
        endpoint = str((await self._issuer.metadata()).get("userinfo_endpoint"))
        if not endpoint.startswith(f"{URL(self._issuer.url).origin()}/"):
            return {}
        claims = await fetch_document(endpoint, self._issuer.ca_file, tokens.access_token)
        if claims is None or claims.get("sub") != subject:
            raise Unauthorized("The provider does not confirm who this is.")
        return claims

    async def _discovery(self) -> Discovery:
        metadata = {name: value for name, value in (await self._issuer.metadata()).items() if value}
        try:
            server = AuthorizationServerMetadata.model_validate(metadata)
        except ValidationError:
            raise IssuerError("its metadata is not that of an OpenID provider") from None
        if not all(map(self._issuer.is_as_secure, (server.authorization_endpoint, server.token_endpoint))):
            raise IssuerError("its endpoints are missing, or less secure than the issuer")
        return Discovery(authorization_server=server, resource=self._redirect_uri)

    def _scopes(self, discovery: Discovery) -> list[str]:
        offered = discovery.authorization_server.scopes_supported
        scopes = self._settings.scopes or [scope for scope in _USUAL_SCOPES if scope in offered]
        of_rules = [rule.scope for rule in self._settings.rules if rule.scope]
        return list(dict.fromkeys(["openid", *scopes, *of_rules]))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except AuthorizationRequiredError:
            raise Unauthorized("The provider no longer accepts this sign-in.") from None
        except (OAuthError, IssuerError) as error:
            reason = str(error).partition(". ")[0]  # What follows is advice for the SDK's programmers.
            if isinstance(error, OAuthError) and error.reason in _PERSONS_FAULT:
                raise Unauthorized(f"{reason}.") from None
            detail = error.description if isinstance(error, OAuthError) else None
            log.warning("issuer.unavailable", issuer=self._issuer.url, reason=reason, detail=detail)
            raise IssuerUnavailable(f"The provider cannot be used: {reason}.") from None
