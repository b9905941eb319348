"""Who is at the browser: the sign-in page, the return from the provider, and the session cookie."""

import hmac
import re
import secrets
import time
from dataclasses import dataclass
from urllib.parse import urlencode

import msgspec
import structlog
from aiohttp import web
from yarl import URL

from gateway.access.identity import Gatekeeper
from gateway.access.sign_ins import Grant, People, Person, Reference
from gateway.config import Config
from gateway.protocol.caller import Identity
from gateway.protocol.errors import Forbidden, Unauthorized
from gateway.signin.clients import digest
from gateway.signin.pages import Html, Problem, body_of, dialog, fields_in, redirect, tag
from gateway.signin.provider import Attempt, Provider
from gateway.store.vault import Vault

log = structlog.get_logger()

SESSION_SECONDS = 12 * 3600
VISIT_SECONDS = 1800  # How long a person may stay at another site's sign-in page.
MAX_RETURN_PATH = 2500  # It travels in a cookie, which holds 4 KB.

_RETURN_PATH = re.compile(r"/(oauth/authorize|account(/connect/[\w-]+)?|console)(\?[!#-\[\]-~]*)?", re.ASCII)


class SignInFirst(Exception):
    """A page needs to know who is there. The browser returns to it after signing in."""


@dataclass(frozen=True)
class Session:
    """A browser in which a person has signed in."""

    identity: Identity
    grant: str

    @property
    def form_token(self) -> str:
        """No other site can know this, so a form that carries it came from one of our pages."""
        return digest(f"form {self.grant}")

    def form(self, action: str, *content: Html | None, **hidden: str) -> Html:
        values = {**hidden, "form_token": self.form_token}
        inputs = (tag("input", type="hidden", name=name, value=value) for name, value in values.items())
        return tag("form", *inputs, *content, method="post", action=action)


class _ProviderVisit(msgspec.Struct, array_like=True):
    attempt: Attempt
    return_path: str
    expires_at: float


class Browsers:
    """Signs people in, with the provider or with a key, and recognises their browsers afterwards.

    It stores nothing for a stranger: until someone has signed in, all state is in a sealed cookie. That
    cookie also ties the provider's answer to the browser that asked for it.
    """

    def __init__(self, config: Config, gatekeeper: Gatekeeper, vault: Vault) -> None:
        assert config.access
        self._gatekeeper, self._vault, self._people = gatekeeper, vault, People(vault)
        self.base_url, login = config.server.base_url, config.access.provider
        self._has_keys = config.access.has_caller_keys
        self._provider = None
        if login:
            self._provider = Provider(login, gatekeeper.issuers["login"], f"{self.base_url}/oauth/callback")
        self._provider_host = URL(login.issuer).host if login and login.issuer else None

    async def session(self, request: web.BaseRequest) -> Session:
        """Raises ``SignInFirst``, or ``Forbidden`` if no rule gives the person anything any more."""
        reference = self._vault.unseal("session", self.cookie(request, "session"), Reference)
        if reference is None:
            raise SignInFirst
        person = await self._people.get(reference.owner)
        try:
            if reference.grant in person.grants and _is_due(person):
                async with self._people.editing(reference.owner) as person:
                    if _is_due(person):  # Another request may have asked while this one waited.
                        await self.ask_provider_again(person)
            if reference.grant not in person.grants:
                raise SignInFirst
            return Session(self._gatekeeper.identity_of(person), reference.grant)
        except Unauthorized:
            raise SignInFirst from None

    async def submitted(self, request: web.BaseRequest) -> tuple[Session, dict[str, str]]:
        """Return the session and the fields of a form that one of our pages showed to that session."""
        fields = await self._fields(request)
        session = await self.session(request)
        if not hmac.compare_digest(digest(fields.pop("form_token", "")), digest(session.form_token)):
            raise Problem("This form belongs to another sign-in. Go back, and load the page again.", 403)
        return session, fields

    async def _fields(self, request: web.BaseRequest) -> dict[str, str]:
        if request.headers.get("Origin") != str(URL(self.base_url).origin()):
            raise Problem(f"This form can only be sent from a page of {self.base_url}.", 403)
        return fields_in(await body_of(request))

    async def ask_provider_again(self, person: Person) -> None:
        """Update a record that is being edited. A person whom the provider refuses loses every grant."""
        if person.provider is None:
            return
        try:
            if self._provider is None or person.provider.app != self._provider.app:
                raise Unauthorized("The gateway no longer uses the provider of this sign-in.")
            if person.provider.renewable:
                person.provider = await self._provider.refresh(person.provider)
                person.provider = await self._provider.confirm(person.provider)
            elif _is_due(person):
                raise Unauthorized("The sign-in has ended, and the provider gave no way to renew it.")
        except Unauthorized as error:
            log.info("login.ended", subject=person.provider.claims["sub"], reason=str(error))
            person.grants.clear()
            raise

    def to_sign_in(self, return_path: str) -> web.Response:
        return redirect(f"{self.base_url}/account/sign-in?{urlencode({'next': _checked(return_path)})}")

    async def show_sign_in(self, request: web.BaseRequest) -> web.Response:
        return_path = _checked(fields_in(request.rel_url.raw_query_string).get("next", "/account"))
        return self._sign_in_page(return_path) if self._has_keys else await self._to_provider(return_path)

    def _sign_in_page(self, return_path: str, refusal: str = "", title: str = "Sign in") -> web.Response:
        def form(*content: Html | None) -> Html:
            hidden = tag("input", type="hidden", name="next", value=return_path)
            return tag("form", hidden, *content, method="post", action=f"{self.base_url}/account/sign-in")

        with_provider = form(tag("button", f"Sign in at {self._provider_host}", class_="primary"))
        with_key = form(
            tag("label", "Or use a Toolway key" if self._provider else "Your Toolway key", for_="key"),
            tag("input", id="key", name="key", type="password", required=True, autofocus=not self._provider),
            tag("button", "Sign in with the key", class_=False if self._provider else "primary"),
        )
        return dialog(
            self.base_url,
            title,
            tag("p", refusal, class_="bad", role="alert") if refusal else None,
            with_provider if self._provider else None,
            with_key if self._has_keys else None,
            status=403 if refusal else 200,
        )

    async def sign_in(self, request: web.BaseRequest) -> web.Response:
        fields = await self._fields(request)
        return_path = _checked(fields.get("next", "/account"))
        if "key" not in fields:
            return await self._to_provider(return_path)
        try:
            identity = await self._gatekeeper.identify_key(fields["key"].strip(), request.remote)
            return await self._open_session(Person(key_digest=identity.key_digest), return_path)
        except (Unauthorized, Forbidden) as error:
            return self._sign_in_page(return_path, str(error))

    async def _to_provider(self, return_path: str) -> web.Response:
        if self._provider is None:
            return self._sign_in_page(return_path, "Enter your key.")
        url, attempt = await self._provider.start()
        visit = _ProviderVisit(attempt, return_path, int(time.time()) + VISIT_SECONDS)
        return self.with_cookie(redirect(url), "visit", self._vault.seal("visit", visit), VISIT_SECONDS)

    async def return_from_provider(self, request: web.BaseRequest) -> web.Response:
        visit = self._vault.unseal("visit", self.cookie(request, "visit"), _ProviderVisit)
        if self._provider is None or visit is None or visit.expires_at < time.time():
            raise Problem("This sign-in was not started in this browser, or has expired. Start again.", 403)
        try:
            at_provider = await self._provider.finish(visit.attempt, request.rel_url.raw_query_string)
            response = await self._open_session(Person(provider=at_provider), visit.return_path)
        except (Unauthorized, Forbidden) as error:
            log.info("login.refused", reason=str(error))
            response = self._sign_in_page(visit.return_path, str(error))
        return self.with_cookie(response, "visit", "", 0)

    async def _open_session(self, proven: Person, return_path: str) -> web.Response:
        identity, grant, now = self._gatekeeper.identity_of(proven), secrets.token_urlsafe(18), time.time()
        async with self._people.editing(identity.person) as person:
            if person.provider and proven.provider and person.provider.app != proven.provider.app:
                person.grants.clear()
            person.key_digest, person.provider = proven.key_digest, proven.provider
            person.grants[grant] = Grant(now, now + SESSION_SECONDS)
        by = "provider" if proven.provider else "key"
        log.info("login.signed_in", caller=identity.name, who=identity.display_name, by=by)
        cookie = self._vault.seal("session", Reference(identity.person, grant, now + SESSION_SECONDS))
        return self.with_cookie(redirect(self.base_url + return_path), "session", cookie, SESSION_SECONDS)

    def sign_out_form(self, session: Session, label: str, return_path: str = "/account") -> Html:
        return session.form(f"{self.base_url}/account/sign-out", tag("button", label), next=return_path)

    async def sign_out(self, request: web.BaseRequest) -> web.Response:
        session, fields = await self.submitted(request)
        async with self._people.editing(session.identity.person) as person:
            person.grants.pop(session.grant, None)
        response = self._sign_in_page(_checked(fields.get("next", "/account")), title="You are signed out")
        return self.with_cookie(response, "session", "", 0)

    def cookie(self, request: web.BaseRequest, kind: str) -> str:
        return request.cookies.get(self._cookie_name(kind), "")

    def with_cookie(self, response: web.Response, kind: str, value: str, seconds: int) -> web.Response:
        secure = self.base_url.startswith("https:")
        name = self._cookie_name(kind)
        response.set_cookie(name, value, max_age=seconds, secure=secure, httponly=True, samesite="Lax")
        return response

    def _cookie_name(self, kind: str) -> str:
        """``__Host-`` stops a sibling domain from planting one. Gateways on one host each have their own."""
        prefix = "__Host-" if self.base_url.startswith("https:") else ""
        return f"{prefix}toolway-{kind}-{digest(self.base_url)[:6]}"


def _is_due(person: Person) -> bool:
    return person.provider is not None and person.provider.valid_until <= time.time()


def _checked(return_path: str) -> str:
    if len(return_path) > MAX_RETURN_PATH:
        raise Problem(f"The address to return to is longer than {MAX_RETURN_PATH} characters.")
    if not _RETURN_PATH.fullmatch(return_path):
        raise Problem("The address to return to is not one of this gateway's pages.")
    return return_path
