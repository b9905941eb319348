"""One owner's sign-in to one upstream URL: the SDK's client, set up from the config."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import httpx2
from mcp.client.oauth import (
    AuthContext,
    Challenge,
    Discovery,
    GrantContext,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    PendingAuthorization,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoredTokens,
    StoreKey,
    Tokens,
)
from yarl import URL

from gateway import __version__
from gateway.config.oauth import request_params
from gateway.config.upstream import UpstreamSettings
from gateway.config.variables import blanks
from gateway.network import proxy_for, trust
from gateway.protocol.caller import RequestContext
from gateway.protocol.errors import Unavailable
from gateway.store.vault import Vault
from gateway.telemetry.redaction import hide
from gateway.upstreams.filling import filled, values_for
from gateway.upstreams.oauth.records import SHARED, Records

# A client that is registered by hand needs an address that is known beforehand.
CALLBACK_ORIGIN = "http://127.0.0.1:8765"

_ISSUER_DIFFERS = "toolway_issuer_differs"


def sign_in_settings(
    settings: UpstreamSettings, context: RequestContext, state_dir: Path
) -> UpstreamSettings:
    """Keep what a sign-in outside any call needs, and fill in its URL. Raises ``Refused``."""
    headers = {header: value for header, value in settings.headers.items() if not blanks(value)}
    settings = UpstreamSettings.model_construct(
        **settings.model_dump(include={"url", "ca_file", "proxy"}), oauth=settings.oauth, headers=headers
    )
    return filled(settings, values_for(settings, context, state_dir))


class Account:
    """Gets, stores and renews the tokens that one owner has for one upstream URL.

    The owner is ``SHARED``, or a person. ``provider_token`` gives the token that an exchange trades.
    """

    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        vault: Vault,
        owner: str = SHARED,
        provider_token: Callable[[], str] = str,
    ) -> None:
        assert settings.oauth
        assert settings.url
        self.name, self.oauth, self._provider_token = name, settings.oauth, provider_token
        self._issuer, self._records, self._shared = self.oauth.issuer, Records(vault), owner == SHARED
        whose = AuthContext(server_url=settings.url, user_id=owner, account=name)
        self._key = StoreKey(kind="tokens", context=whose)
        try:
            self._settings = self._server_settings()
            app = OAuthApp(
                "Toolway",
                store=self._records,
                client_metadata_url=self.oauth.client_metadata_url,
                server_settings=self._current_settings,
                steps=_Steps(self._token_params()),
                http_client_factory=lambda: httpx2.AsyncClient(
                    transport=_Transport(settings), headers={"User-Agent": f"toolway/{__version__}"}
                ),
            )
        except ValueError as error:
            raise Unavailable(f"its `oauth` settings cannot be used: {error}") from None
        self.auth = app.auth(settings.url, user_id=owner, account=name)

    def _server_settings(self) -> ServerSettings:
        oauth = self.oauth
        redirect_uri = oauth.redirect_uri or (f"{CALLBACK_ORIGIN}/callback" if oauth.client_id else None)
        return ServerSettings(
            issuer=oauth.issuer,
            resource=oauth.resource,
            grant=None if oauth.in_browser else self._grant,
            scopes=oauth.scopes or (None if oauth.in_browser else ()),
            redirect_uri=redirect_uri,
            # The account page has a path for each upstream, which tells their servers apart as well.
            allow_fixed_redirect_uri=bool(redirect_uri) or not self._shared,
            authorization_params=request_params(oauth.params),
            # Entra does S256 and does not say so. Only a server that the operator chose is taken on trust.
            assume_pkce_support=bool(oauth.issuer or oauth.client_id),
            allow_insecure_http=True,  # Only at the URLs that the operator wrote, as with `headers`.
        )

    def _token_params(self) -> dict[str, str | None]:
        # Entra names the audience in the scope, and refuses `resource`.
        defaults = {"resource": None} if self.oauth.grant == "on_behalf_of" else {}
        return {**defaults, **request_params(self.oauth.params)}

    async def _grant(self, _: GrantContext) -> Mapping[str, str]:
        if self.oauth.grant == "token_exchange":  # RFC 8693.
            return {
                "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
                "subject_token": self._provider_token(),
                "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
            }
        if self.oauth.grant == "on_behalf_of":
            return {
                "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
                "assertion": self._provider_token(),
                "requested_token_use": "on_behalf_of",
            }
        return {"grant_type": "client_credentials"}

    async def _current_settings(self, _: AuthContext) -> ServerSettings:
        """A configured client belongs to one issuer, so no upstream can have its secret sent elsewhere."""
        oauth = self.oauth
        if not oauth.client_id or not (issuer := self._issuer or await self._issuer_signed_in_at()):
            return self._settings
        client = RegisteredClient(issuer=issuer, client_id=oauth.client_id, client_secret=oauth.client_secret)
        return replace(self._settings, client=client)

    async def _issuer_signed_in_at(self) -> str | None:
        record = await self._records.get(self._key)
        tokens = StoredTokens.model_validate_json(record).tokens if record else None
        same_client = tokens and tokens.client and tokens.client.client_id == self.oauth.client_id
        return tokens.authorization_server.issuer if tokens and same_client else None

    async def prepare_sign_in(self) -> None:
        """Raise if tokens could not be saved, and tie a configured client to its issuer."""
        await self._records.get(self._key)
        # Writing a record that expires at once tries the key, the file and its folder.
        await self._records.compare_and_set(StoreKey(kind="trial"), None, "", 1)
        if self.oauth.client_id and (await self.auth.get_settings()).client is None:
            self._issuer = (await self.auth.discover()).authorization_server.issuer

    def asking_for(self, more_scopes: Sequence[str]) -> Challenge | None:
        """To the SDK, more scopes are a step up, which keeps those that were granted before."""
        wanted = {"error": "insufficient_scope", "scope": " ".join(more_scopes)}
        return Challenge(server_url=self.auth.server_url, params=wanted) if more_scopes else None

    async def tokens(self) -> Tokens | None:
        """Return the stored tokens. Shared ones are hidden everywhere; a person's, by their instance."""
        if (tokens := await self.auth.get_tokens()) and self._shared:
            secrets = [tokens.access_token, tokens.refresh_token, tokens.extra.get("id_token")]
            secrets.append(tokens.client and tokens.client.client_secret)
            hide(each for each in secrets if isinstance(each, str))
        return tokens

    def login_command(self, scopes: Sequence[str] = ()) -> str:
        words = ["toolway", "login", self.name]
        for param, value in self.oauth.route.items():
            words += ["--param", f"{param}={value}"]
        for scope in scopes:
            words += ["--scope", scope]
        return shlex.join(words)


class _Steps(OAuthSteps):
    """Adds `oauth.params` to token requests, and accepts a configured issuer that goes by another name.

    The SDK's own ``token_params`` would need `oauth.issuer`, and would end a sign-in when they change.
    """

    def __init__(self, params: Mapping[str, str | None]) -> None:
        self._params = dict(params)

    async def discover(self, ctx: StepContext, /) -> Discovery:
        try:
            return await super().discover(ctx)
        except OAuthError as error:
            if error.reason != "issuer_mismatch" or not ctx.settings.issuer:
                raise
        trusting = replace(ctx.settings, skip_issuer_metadata_validation=True)
        found = await super().discover(replace(ctx, settings=trusting))
        changes = {_ISSUER_DIFFERS: True, "authorization_response_iss_parameter_supported": False}
        server = found.authorization_server.model_copy(update=changes)
        return found.model_copy(update={"authorization_server": server})

    async def finish_authorization(
        self, ctx: StepContext, pending: PendingAuthorization, callback_url: str, /, **params: str | None
    ) -> Tokens:
        if getattr(pending.discovery.authorization_server, _ISSUER_DIFFERS, False):
            callback_url = str(URL(callback_url).without_query_params("iss"))  # It holds the other name.
        return await super().finish_authorization(ctx, pending, callback_url, **params | self._params)

    async def refresh(self, ctx: StepContext, tokens: Tokens, /, **params: str | None) -> Tokens:
        return await super().refresh(ctx, tokens, **params | self._params)

    async def request_tokens(
        self,
        ctx: StepContext,
        discovery: Discovery,
        client: RegisteredClient | None,
        scopes: Sequence[str],
        /,
        **params: str | None,
    ) -> Tokens:
        return await super().request_tokens(ctx, discovery, client, scopes, **params | self._params)


class _Transport(httpx2.AsyncBaseTransport):
    """Gives the SDK's requests the upstream's trust and proxy. The SDK uses one for a single origin."""

    def __init__(self, settings: UpstreamSettings) -> None:
        self._settings = settings
        self._inner: httpx2.AsyncHTTPTransport | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        settings, url = self._settings, URL(str(request.url))
        if url.origin() == URL(settings.url or "").origin():  # A proxy in front of it may want them.
            for name, value in settings.headers.items():
                request.headers.setdefault(name, value)
        self._inner = self._inner or httpx2.AsyncHTTPTransport(
            verify=trust(settings.ca_file), proxy=proxy_for(url, settings.proxy)
        )
        return await self._inner.handle_async_request(request)

    async def aclose(self) -> None:
        if self._inner:
            await self._inner.aclose()
