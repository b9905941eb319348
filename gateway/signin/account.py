"""``/account``: where a person connects their own upstream accounts, enters secrets and revokes clients."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import urlencode

import structlog
from aiohttp import web
from mcp.client.oauth import AuthorizationFailedError, OAuthError

from gateway.access.policy import Policy
from gateway.access.sign_ins import Grant, People
from gateway.config.upstream import UpstreamSettings
from gateway.config.variables import blanks
from gateway.protocol.caller import Identity, RequestContext
from gateway.protocol.errors import Forbidden, RpcError
from gateway.routing.runtime import Runtime
from gateway.signin.browser import VISIT_SECONDS, Browsers, Session
from gateway.signin.clients import digest
from gateway.signin.pages import Html, Problem, fields_in, page, redirect, tag
from gateway.store.vault import Vault
from gateway.upstreams.oauth.account import Account, sign_in_settings
from gateway.upstreams.oauth.failures import explain
from gateway.upstreams.personal import Setup, addressee, editing_setup, read_setup

log = structlog.get_logger()

MIN_SECRET_LENGTH, MAX_SECRET_LENGTH = 4, 8192
MAX_ROUTES = 100
MAX_SIGN_INS_A_MINUTE = 20  # Each leaves a record for an hour, and may register a client at the upstream.

_NOTICES = {
    "connected": "Connected. You can go back to your client.",
    "saved": "Saved. You can go back to your client.",
    "disconnected": "Disconnected. The gateway has deleted what it kept.",
    "revoked": "Revoked. That client has to ask you again.",
}
_STATES = {
    "authorized": ("Connected", "good"),
    "expired": ("Needs reconnecting", "warn"),
    "not_authorized": ("Not connected", ""),
}


@dataclass(frozen=True)
class _Upstream:
    """An upstream that the person may use, with the route values of one of its URLs."""

    name: str
    settings: UpstreamSettings
    route: dict[str, str]

    @property
    def route_params(self) -> set[str]:
        """Each URL has a sign-in of its own, while secrets belong to the whole upstream."""
        names = blanks(self.settings.url or "") if self.settings.signs_in_each_caller else []
        return {name.removeprefix("route.") for name in names if name.startswith("route.")}

    @property
    def route_fields(self) -> dict[str, str]:
        return {f"route.{name}": value for name, value in self.route.items()}


class AccountPage:
    """Shows and changes what belongs to the person who has signed in at the browser, and nobody else's.

    Every record is named by the session's person. A link, a form or a callback only says which upstream.
    """

    def __init__(self, runtime: Runtime, vault: Vault, browsers: Browsers) -> None:
        self._runtime, self._vault, self._browsers = runtime, vault, browsers
        self._config, self._people = runtime.config, People(vault)
        self._url = f"{browsers.base_url}/account"

    async def show(self, request: web.BaseRequest) -> web.Response:
        session = await self._browsers.session(request)
        rows = []
        for name, settings in self._config.upstreams.items():
            if self._may_use(session.identity, upstream := _Upstream(name, settings, {})):
                rows += await self._rows(session, upstream)
        grants = (await self._people.get(session.identity.person)).grants
        clients = [self._client_row(session, *each) for each in grants.items() if each[1].generation]
        notice = _NOTICES.get(request.query.get("done", ""))
        return self._page(
            session,
            tag("p", notice, class_="notice", role="status") if notice else None,
            _card("Your upstreams", rows, "You may use no upstream."),
            _card("Your clients", clients, "No client has signed in as you."),
        )

    async def show_link(self, request: web.BaseRequest) -> web.Response:
        """Show the one upstream that a call's link names, if the call was this person's."""
        session = await self._browsers.session(request)
        query = fields_in(request.rel_url.raw_query_string)
        if query.get("for") != addressee(session.identity):
            log.warning("account.foreign_link", caller=session.identity.name)
            raise Problem(
                "This link was made for someone else, "
                f"and you are signed in as {session.identity.display_name}. "
                "Nothing was connected. If it came from your own client, sign out and open it again.",
                403,
            )
        upstream = self._requested(request, session, query)
        setup = await read_setup(self._vault, session.identity.person, upstream.name)
        row = await self._row(session, upstream, setup, query.get("scope", ""))
        link = tag("a", "All your upstreams and clients", href=self._url)
        return self._page(session, _card("Your client needs your own account here", [row], ""), link)

    async def connect(self, request: web.BaseRequest) -> web.Response:
        session, fields = await self._browsers.submitted(request)
        upstream = self._requested(request, session, fields)
        account = self._account(session.identity, upstream)
        started, _ = await self._vault.store.count(f"connect:{digest(session.identity.person)}", 60)
        if started > MAX_SIGN_INS_A_MINUTE:
            raise Problem("You have started too many sign-ins. Try again in a minute.", 429)
        try:
            asked = await account.auth.start_authorization(
                account.asking_for(fields.get("scope", "").split()),
                session_id=session.grant,
                redirect_uri=f"{self._url}/callback/{upstream.name}",
            )
        except OAuthError as error:
            raise _failed(error, account) from None
        route = self._vault.seal("route", upstream.route_fields)
        return self._browsers.with_cookie(redirect(asked.url), "route", route, VISIT_SECONDS)

    async def return_from_upstream(self, request: web.BaseRequest) -> web.Response:
        """The SDK refuses an answer unless this person started it, in this session, for this upstream."""
        session = await self._browsers.session(request)
        fields = self._vault.unseal("route", self._browsers.cookie(request, "route"), dict[str, str])
        upstream = self._requested(request, session, fields or {})
        account = self._account(session.identity, upstream)
        callback = self._browsers.base_url + request.rel_url.raw_path_qs
        try:
            result = await account.auth.finish_authorization(callback, session_id=session.grant)
        except OAuthError as error:
            raise _failed(error, account) from None
        if result.repeated:
            return redirect(self._url)
        async with editing_setup(self._vault, session.identity.person, upstream.name) as setup:
            others = [route for route in setup.routes if route != upstream.route]
            setup.routes = [*others, upstream.route][-MAX_ROUTES:]
        return self._done("connected", session, upstream=upstream.name)

    async def save_secrets(self, request: web.BaseRequest) -> web.Response:
        session, fields = await self._browsers.submitted(request)
        upstream = self._requested(request, session, fields, needs_route=False)
        async with editing_setup(self._vault, session.identity.person, upstream.name) as setup:
            known = setup.secrets  # A field that is left empty keeps its value.
            setup.secrets = {
                name: _checked_secret(name, fields.get(f"secret.{name}", "").strip() or known.get(name, ""))
                for name in upstream.settings.secret_names
            }
        return self._done("saved", session, upstream=upstream.name)

    async def disconnect(self, request: web.BaseRequest) -> web.Response:
        session, fields = await self._browsers.submitted(request)
        upstream = self._requested(request, session, fields)
        if upstream.settings.signs_in_each_caller:
            account = self._account(session.identity, upstream)
            try:
                await account.auth.delete_tokens()
            except OAuthError as error:
                raise _failed(error, account) from None
        async with editing_setup(self._vault, session.identity.person, upstream.name) as setup:
            setup.routes = [route for route in setup.routes if route != upstream.route]
            setup.secrets = setup.secrets if setup.routes else {}
        return self._done("disconnected", session, upstream=upstream.name)

    async def revoke_client(self, request: web.BaseRequest) -> web.Response:
        session, fields = await self._browsers.submitted(request)
        async with self._people.editing(session.identity.person) as person:
            grant = person.grants.pop(fields.get("grant", ""), None)
        return self._done("revoked", session, client=grant.client_name if grant else "")

    def _done(self, what: str, session: Session, **details: str) -> web.Response:
        log.info("account.changed", caller=session.identity.name, change=what, **details)
        return redirect(f"{self._url}?{urlencode({'done': what})}")

    def _requested(
        self, request: web.BaseRequest, session: Session, fields: dict[str, str], *, needs_route: bool = True
    ) -> _Upstream:
        """Return the upstream that the path names. One that is denied reads like one that does not exist."""
        name = request.path.rstrip("/").rpartition("/")[2]
        if (settings := self._config.upstreams.get(name)) and settings.needs_setup:
            params = _Upstream(name, settings, {}).route_params if needs_route else ()
            upstream = _Upstream(
                name, settings, {each: fields.get(f"route.{each}", "") for each in sorted(params)}
            )
            if self._may_use(session.identity, upstream):
                return upstream
        raise Problem("You have no upstream of this name to connect.", 404)

    def _may_use(self, identity: Identity, upstream: _Upstream) -> bool:
        """Whether some endpoint would let this person reach the upstream with these route values."""
        if not Policy(identity).reaches(upstream.name):
            return False
        for endpoint in self._config.endpoints.values():
            patterns = {param: pattern for param, pattern, _ in endpoint.segments if pattern}
            fits = all(
                re.fullmatch(patterns.get(name, ".+"), value) for name, value in upstream.route.items()
            )
            if fits and upstream.name in self._config.upstreams_of(endpoint):
                try:
                    self._runtime.gatekeeper.admit(identity, endpoint, upstream.route)
                except Forbidden:
                    continue
                return True
        return False

    def _account(self, identity: Identity, upstream: _Upstream) -> Account:
        if not upstream.settings.signs_in_each_caller:
            raise Problem("This upstream has no sign-in.", 404)
        try:
            settings = sign_in_settings(
                upstream.settings, RequestContext(identity, "", upstream.route), self._vault.state_dir
            )
            return Account(upstream.name, settings, self._vault, identity.person)
        except RpcError as error:
            raise Problem(f"{upstream.name}: {error.message}") from None

    def _page(self, session: Session, *content: Html | None) -> web.Response:
        return page(
            self._browsers.base_url,
            "Your account",
            tag("main", *content),
            tag("span", session.identity.display_name, class_="quiet"),
            *([tag("a", "Console", href=f"{self._browsers.base_url}/console")] * session.identity.admin),
            self._browsers.sign_out_form(session, "Sign out"),
        )

    async def _rows(self, session: Session, upstream: _Upstream) -> list[Html]:
        """Return one row, or one for each URL at which the person has signed in."""
        if not upstream.settings.needs_setup:
            how = "Uses your sign-in" if upstream.settings.is_personal else "Nothing to connect"
            return [tag("li", _heading(upstream, how, ""))]
        setup = await read_setup(self._vault, session.identity.person, upstream.name)
        routes = [route for route in setup.routes if route.keys() == upstream.route_params]
        if upstream.route_params and not routes:
            return [tag("li", _heading(upstream, "Your client gives you a link on first use", ""))]
        return [
            await self._row(session, _Upstream(upstream.name, upstream.settings, route), setup, "")
            for route in routes or [{}]
        ]

    async def _row(self, session: Session, upstream: _Upstream, setup: Setup, scope: str) -> Html:
        def button(label: str, action: str, *, primary: bool = False, **hidden: str) -> Html:
            style, spoken = primary and "primary", f"{label} {upstream.name}"
            return session.form(
                f"{self._url}/{action}/{upstream.name}",
                tag("button", label, class_=style, aria_label=spoken),
                **upstream.route_fields,
                **hidden,
            )

        state, actions = "authorized", []
        if upstream.settings.signs_in_each_caller:
            try:
                state = (await self._account(session.identity, upstream).auth.status()).state
            except (OAuthError, Problem) as error:  # The person's other upstreams are still shown.
                return tag("li", _heading(upstream, "Unavailable", "bad", str(error)))
            label = "Connect" if state == "not_authorized" else "Reconnect"
            actions.append(
                button(label, "connect", primary=state != "authorized" or bool(scope), scope=scope)
            )
        if setup.secrets or (upstream.settings.signs_in_each_caller and state != "not_authorized"):
            actions.append(button("Disconnect", "disconnect"))
        complete = setup.secrets.keys() >= set(upstream.settings.secret_names)
        note = f"It asks for more access: {scope}" if scope else ""
        return tag(
            "li",
            _heading(upstream, *_STATES[state if complete else "not_authorized"], note),
            tag("div", *actions, class_="actions") if actions else None,
            self._secrets_form(session, upstream, setup) if upstream.settings.secret_names else None,
        )

    def _secrets_form(self, session: Session, upstream: _Upstream, setup: Setup) -> Html:
        """A stored secret is never shown again, not even to its owner."""
        fields = [
            tag(
                "label",
                name,
                tag(
                    "input",
                    type="password",
                    name=f"secret.{name}",
                    autocomplete="new-password",  # A browser would otherwise offer the Toolway key.
                    required=name not in setup.secrets,
                    placeholder="Saved; type to replace" if name in setup.secrets else False,
                ),
            )
            for name in upstream.settings.secret_names
        ]
        style = False if setup.secrets else "primary"
        save = tag("button", "Save", class_=style, aria_label=f"Save {upstream.name}")
        return tag(
            "div", session.form(f"{self._url}/secrets/{upstream.name}", *fields, save), class_="secrets"
        )

    def _client_row(self, session: Session, grant_id: str, grant: Grant) -> Html:
        details = (
            f"{grant.destination} · allowed {_day(grant.created_at)} · last renewed {_day(grant.renewed_at)}"
        )
        revoke = tag("button", "Revoke", aria_label=f"Revoke {grant.client_name}")
        return tag(
            "li",
            tag("div", tag("h3", grant.client_name), tag("p", details, class_="quiet")),
            tag("div", session.form(f"{self._url}/revoke", revoke, grant=grant_id), class_="actions"),
        )


def _card(title: str, rows: list[Html], if_empty: str) -> Html:
    content = tag("ul", *rows) if rows else tag("p", if_empty, class_="empty")
    return tag("section", tag("header", tag("h2", title)), content, class_="card")


def _heading(upstream: _Upstream, state: str, tone: str, note: str = "") -> Html:
    lines = [
        upstream.settings.description,
        *(f"{name}: {value}" for name, value in upstream.route.items()),
        note,
    ]
    return tag(
        "div",
        tag("h3", upstream.name),
        tag("span", state, class_=f"state {tone}"),
        *(tag("p", line, class_="quiet") for line in lines if line),
    )


def _day(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d}"


def _checked_secret(name: str, value: str) -> str:
    """It goes into a header or an environment variable, where a line break would be more than data."""
    if not (value.isprintable() and MIN_SECRET_LENGTH <= len(value) <= MAX_SECRET_LENGTH):
        raise Problem(
            f"{name} must be one line of {MIN_SECRET_LENGTH} to {MAX_SECRET_LENGTH} visible characters. "
            "Nothing was saved."
        )
    return value


def _failed(error: OAuthError, account: Account) -> Problem:
    reason = explain(error, account)
    log.warning("account.failed", upstream=account.name, reason=reason)
    return Problem(f"{account.name}: {reason}.", 403 if isinstance(error, AuthorizationFailedError) else 502)
