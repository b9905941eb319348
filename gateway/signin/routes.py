"""The paths under ``/oauth`` and ``/account``, and the form that an error takes on each."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog
from aiohttp import web

from gateway.protocol.caller import Identity
from gateway.protocol.codec import Json, encode
from gateway.protocol.errors import Forbidden, IssuerUnavailable, StoreError, Unauthorized
from gateway.routing.runtime import Runtime
from gateway.signin.account import AccountPage
from gateway.signin.authorization import AuthorizationServer
from gateway.signin.browser import Browsers, SignInFirst
from gateway.signin.clients import Refusal
from gateway.signin.pages import HEADERS, Problem, dialog, tag
from gateway.store.vault import Vault

log = structlog.get_logger()

_STYLE = Path(__file__).with_name("account.css").read_bytes()
_METADATA = "/.well-known/oauth-authorization-server"
_STATUSES = {"invalid_client": 401, "temporarily_unavailable": 429}
_NO_RECORDS = "The gateway cannot use its records just now. Its log says why."
# These end in an upstream's name.
_PER_UPSTREAM = re.compile(r"(/account/(?:connect|callback|secrets|disconnect)/)[\w-]+", re.ASCII)

PageHandler = Callable[[web.BaseRequest], Awaitable[web.Response]]
ApiHandler = Callable[[web.BaseRequest], Awaitable[Json]]


class SignInRoutes:
    """Serves the sign-in paths of one runtime. People get pages, and clients get OAuth's JSON."""

    def __init__(self, runtime: Runtime, vault: Vault) -> None:
        self.runtime, self._base_url = runtime, runtime.config.server.base_url
        self._browsers = browsers = Browsers(runtime.config, runtime.gatekeeper, vault)
        account = AccountPage(runtime, vault, browsers)
        self._api: dict[tuple[str, str], ApiHandler] = {}
        self._pages: dict[tuple[str, str], PageHandler] = {
            ("GET", "/account"): account.show,
            ("GET", "/account/account.css"): _style,
            ("GET", "/account/sign-in"): browsers.show_sign_in,
            ("POST", "/account/sign-in"): browsers.sign_in,
            ("POST", "/account/sign-out"): browsers.sign_out,
            ("POST", "/account/revoke"): account.revoke_client,
            ("GET", "/account/connect/"): account.show_link,
            ("POST", "/account/connect/"): account.connect,
            ("GET", "/account/callback/"): account.return_from_upstream,
            ("POST", "/account/secrets/"): account.save_secrets,
            ("POST", "/account/disconnect/"): account.disconnect,
        }
        if runtime.config.access and runtime.config.access.login:
            server = AuthorizationServer(runtime, vault, browsers)
            self._pages |= {
                ("GET", "/oauth/authorize"): server.ask_consent,
                ("POST", "/oauth/authorize"): server.answer_consent,
                ("GET", "/oauth/callback"): browsers.return_from_provider,
            }
            self._api = {
                ("GET", _METADATA): server.metadata,
                # RFC 8414 puts the issuer's own path last.
                ("GET", _METADATA + runtime.config.server.base_path): server.metadata,
                ("POST", "/oauth/register"): server.register,
                ("POST", "/oauth/token"): server.token,
                ("POST", "/oauth/revoke"): server.revoke,
            }

    async def handle(self, request: web.BaseRequest) -> web.Response:
        path = request.rel_url.raw_path.rstrip("/")
        route = (request.method, found[1] if (found := _PER_UPSTREAM.fullmatch(path)) else path)
        if route in self._api:
            response = await self._answer_client(self._api[route], request)
        else:
            response = await self._answer_person(self._pages.get(route, _not_found), request)
        response.headers.update(HEADERS)
        return response

    async def identify_browser(self, request: web.BaseRequest) -> Identity:
        """Say who has signed in at the browser that sent this request, for the console."""
        try:
            return (await self._browsers.session(request)).identity
        except SignInFirst:
            raise Unauthorized("Sign in, or send a key.", presented=False) from None
        except StoreError as error:
            raise _unavailable(error) from None

    async def _answer_client(self, handler: ApiHandler, request: web.BaseRequest) -> web.Response:
        try:
            return _json(await handler(request), 201 if request.path.endswith("/register") else 200)
        except Refusal as error:
            status, code, reason = _STATUSES.get(error.code, 400), error.code, str(error)
        except Problem as error:
            status, code, reason = error.status, "invalid_request", str(error)
        except (IssuerUnavailable, StoreError) as error:  # The client keeps its tokens, and tries again.
            status, code, reason = 503, "temporarily_unavailable", str(_unavailable(error))
        response = _json({"error": code, "error_description": reason}, status)
        if status == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="toolway"'
        return response

    async def _answer_person(self, handler: PageHandler, request: web.BaseRequest) -> web.Response:
        try:
            try:
                return await handler(request)
            except SignInFirst:
                # A form or a code cannot be sent again after the sign-in, but a page can be shown again.
                shown_again = request.path.startswith(("/oauth/authorize", "/account/connect/"))
                return self._browsers.to_sign_in(request.rel_url.raw_path_qs if shown_again else "/account")
        except Problem as error:
            status, reason = error.status, str(error)
        except (Refusal, Forbidden) as error:
            status, reason = 400 if isinstance(error, Refusal) else 403, str(error)
        except (IssuerUnavailable, StoreError) as error:
            status, reason = 503, str(_unavailable(error))
        link = tag("a", "Go to your account", href=f"{self._base_url}/account")
        return dialog(
            self._base_url, "That did not work", tag("p", reason, role="alert"), link, status=status
        )


def _unavailable(error: IssuerUnavailable | StoreError) -> IssuerUnavailable:
    """A store's error names paths, which are for the operator and not for a stranger."""
    if isinstance(error, IssuerUnavailable):
        return error
    log.error("vault.unavailable", reason=str(error))
    return IssuerUnavailable(_NO_RECORDS)


def _json(body: Json, status: int) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


async def _style(request: web.BaseRequest) -> web.Response:
    return web.Response(body=_STYLE, content_type="text/css", charset="utf-8")


async def _not_found(request: web.BaseRequest) -> web.Response:
    raise Problem("There is nothing at this path.", 404)
