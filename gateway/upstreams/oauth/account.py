"""One sign-in to one upstream URL: the SDK's client, set up from the config."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import httpx2
from mcp.client.oauth import (
    AuthContext,
    OAuthApp,
    RegisteredClient,
    ServerSettings,
    StoredTokens,
    StoreKey,
    Tokens,
    client_credentials,
)
from yarl import URL

from gateway import __version__
from gateway.config.upstream import UpstreamSettings
from gateway.network import proxy_for, trust
from gateway.protocol.errors import Unavailable
from gateway.store import Store
from gateway.telemetry.redaction import hide
from gateway.upstreams.oauth.vault import open_vault

# Records are keyed by their owner. Today every caller uses the same sign-in.
OWNER = "shared"
# A client that is registered by hand needs an address that is known beforehand.
CALLBACK_ORIGIN = "http://127.0.0.1:8765"


class Account:
    def __init__(self, name: str, settings: UpstreamSettings, store: Store, state_dir: Path) -> None:
        assert settings.oauth
        assert settings.url
        self.name, self.oauth = name, settings.oauth
        self.issuer = self.oauth.issuer
        self._vault = open_vault(store, state_dir)
        self._key = StoreKey(
            kind="tokens", context=AuthContext(server_url=settings.url, user_id=OWNER, account=name)
        )
        try:
            self._settings = self._server_settings()
            app = OAuthApp(
                "Toolway",
                store=self._vault,
                client_metadata_url=self.oauth.client_metadata_url,
                server_settings=self._current_settings,
                http_client_factory=lambda: httpx2.AsyncClient(
                    transport=_Connection(settings), headers={"User-Agent": f"toolway/{__version__}"}
                ),
            )
        except ValueError as error:
            raise Unavailable(f"its `oauth` settings cannot be used: {error}") from None
        self.auth = app.auth(settings.url, user_id=OWNER, account=name)

    def _server_settings(self) -> ServerSettings:
        oauth = self.oauth
        redirect_uri = oauth.redirect_uri or (f"{CALLBACK_ORIGIN}/callback" if oauth.client_id else None)
        return ServerSettings(
            issuer=oauth.issuer,
            resource=oauth.resource,
            grant=None if oauth.in_browser else client_credentials,
            scopes=oauth.scopes or (None if oauth.in_browser else ()),
            redirect_uri=redirect_uri,
            allow_fixed_redirect_uri=bool(redirect_uri),
            allow_insecure_http=True,  # Only at the URLs that the operator wrote, as with `headers`.
        )

    async def _current_settings(self, _: AuthContext) -> ServerSettings:
        """A configured client belongs to one issuer, so no upstream can have its secret sent elsewhere."""
        oauth = self.oauth
        if not oauth.client_id or not (issuer := self.issuer or await self._issuer_signed_in_at()):
            return self._settings
        client = RegisteredClient(issuer=issuer, client_id=oauth.client_id, client_secret=oauth.client_secret)
        return replace(self._settings, client=client)

    async def _issuer_signed_in_at(self) -> str | None:
        record = await self._vault.get(self._key)
        tokens = StoredTokens.model_validate_json(record).tokens if record else None
        same_client = tokens and tokens.client and tokens.client.client_id == self.oauth.client_id
        return tokens.authorization_server.issuer if tokens and same_client else None

    async def tokens(self) -> Tokens | None:
        """The stored tokens, which no log will show from now on."""
        if tokens := await self.auth.get_tokens():
            secrets = [tokens.access_token, tokens.refresh_token, tokens.extra.get("id_token")]
            secrets.append(tokens.client and tokens.client.client_secret)
            hide(each for each in secrets if isinstance(each, str))
        return tokens

    async def check_vault(self) -> None:
        """Raise if tokens could not be saved. No record is empty, so this changes none."""
        await self._vault.compare_and_set(self._key, "", None, None)

    def login_command(self, scopes: Sequence[str] = ()) -> str:
        words = ["toolway", "login", self.name]
        for param, value in self.oauth.route.items():
            words += ["--param", f"{param}={value}"]
        for scope in scopes:
            words += ["--scope", scope]
        return shlex.join(words)


class _Connection(httpx2.AsyncBaseTransport):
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
