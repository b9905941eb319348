"""The OAuth 2.1 authorization server: metadata, consent, codes, tokens and revocation.

A grant's life:

1. A client sends the browser to ``/oauth/authorize``. The person signs in, if they have not.
2. They are asked for consent, every time. A yes adds a grant at generation 0, and sends back a code.
3. The client redeems the code with its PKCE verifier, and later each refresh token. Either moves the
   grant to the next generation, and a refresh first asks the provider about the person again.
4. A code or token of an earlier generation shows that two parties hold it, so the grant is deleted.
"""

import base64
import hashlib
import hmac
import re
import secrets
import time
from dataclasses import dataclass
from urllib.parse import unquote, unquote_plus, urlencode, urlsplit

import msgspec
import structlog
from aiohttp import web

from gateway.access.sign_ins import ACCESS_TOKEN, Grant, People, Person, Reference
from gateway.config.models import is_loopback
from gateway.protocol.codec import Json, MalformedJson, parse
from gateway.protocol.errors import BadRequest, Forbidden, Unauthorized
from gateway.routing.runtime import Runtime
from gateway.signin.browser import Browsers, Session
from gateway.signin.clients import AUTH_METHODS, Client, Clients, Refusal, digest, names_a_document
from gateway.signin.pages import body_of, dialog, facts, fields_in, redirect, tag
from gateway.store.vault import Vault

log = structlog.get_logger()

CODE_SECONDS = 120
KEY_TOKEN_SECONDS = 600  # A provider's person has a token for as long as the provider's word holds.
IDLE_GRANT_SECONDS = 30 * 86400
# A client's parallel requests can each refresh with the same token. They all get the same generation.
RACE_SECONDS = 5
MAX_REDEEMED_A_MINUTE = 20  # For each grant, so that a client in a loop cannot use up the provider's quota.

_CODE, _REFRESH_TOKEN = "code", "refresh token"


class _Code(msgspec.Struct, array_like=True):
    reference: Reference
    challenge: str
    redirect_digest: str


@dataclass(frozen=True)
class _Request:
    """An authorization request that has passed every check."""

    client_id: str
    client: Client
    redirect_uri: str
    challenge: str
    state: str | None
    path: str | None


class AuthorizationServer:
    """Lets people give clients access to the gateway's endpoints, under one config."""

    def __init__(self, runtime: Runtime, vault: Vault, browsers: Browsers) -> None:
        self._runtime, self._vault, self._browsers = runtime, vault, browsers
        self._clients, self._people = Clients(vault), People(vault)
        self._issuer = runtime.config.server.base_url

    async def metadata(self, request: web.BaseRequest) -> Json:
        return {
            "issuer": self._issuer,
            "authorization_endpoint": f"{self._issuer}/oauth/authorize",
            "token_endpoint": f"{self._issuer}/oauth/token",
            "registration_endpoint": f"{self._issuer}/oauth/register",
            "revocation_endpoint": f"{self._issuer}/oauth/revoke",
            "response_types_supported": ["code"],
            "grant_types_supported": ["authorization_code", "refresh_token"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": AUTH_METHODS,
            "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
            "authorization_response_iss_parameter_supported": True,
            "client_id_metadata_document_supported": True,
        }

    async def register(self, request: web.BaseRequest) -> Json:
        try:
            metadata = parse(await body_of(request))
        except MalformedJson:
            metadata = None
        if type(metadata) is not dict:
            raise Refusal("invalid_client_metadata", "Send the client's metadata as a JSON object.")
        return self._clients.register(metadata)

    async def ask_consent(self, request: web.BaseRequest) -> web.Response:
        query = fields_in(request.rel_url.raw_query_string)
        # A document is fetched only for someone who has signed in. Other faults are shown at once.
        if not names_a_document(query.get("client_id", "")):
            await self._checked(query)
        session = await self._browsers.session(request)
        return self._consent_page(session, await self._checked(query), request.rel_url.raw_path_qs)

    async def _checked(self, query: dict[str, str]) -> _Request:
        """A fault is shown and not sent back: anyone can register, so that would be an open redirect."""
        client = await self._clients.find(client_id := query.get("client_id", ""))
        redirect_uri = client.redirect_for(query.get("redirect_uri"))
        if query.get("response_type") != "code":
            raise Refusal("unsupported_response_type", "The client must ask for response_type=code.")
        challenge = query.get("code_challenge", "")
        if query.get("code_challenge_method") != "S256" or not re.fullmatch(r"[A-Za-z0-9_-]{43}", challenge):
            raise Refusal("invalid_request", "The client must use PKCE with S256.")
        path = self._path_of(query.get("resource"))
        return _Request(client_id, client, redirect_uri, challenge, query.get("state"), path)

    def _path_of(self, resource: str | None) -> str | None:
        """Return the path of the endpoint that a resource names, or None for the whole gateway."""
        if resource is None or (address := resource.partition("?")[0].rstrip("/")) == self._issuer:
            return None
        path = address.removeprefix(self._issuer)
        try:
            if address.startswith(f"{self._issuer}/") and self._runtime.admission.endpoint_at(path):
                return unquote(path)
        except BadRequest as error:
            raise Refusal("invalid_target", error.message) from None
        raise Refusal("invalid_target", f"The client's resource is not an endpoint of {self._issuer}.")

    def _consent_page(self, session: Session, asked: _Request, own_path: str) -> web.Response:
        client = asked.client
        origin = f"Published by {client.document_host}" if client.document_host else "Not verified"
        rows = [
            ("As", session.identity.display_name),
            ("Endpoint", self._issuer + asked.path if asked.path else f"All of {self._issuer}"),
            ("Access goes to", _destination(asked.redirect_uri)),
            ("Its name", origin),
        ]
        buttons = tag(
            "div",
            tag("button", "Deny", name="answer", value="deny"),
            tag("button", "Allow", name="answer", value="allow", class_="primary"),
            class_="buttons",
        )
        return dialog(
            self._issuer,
            f"Let {client.name} use your tools?",
            facts(rows),
            tag(
                "p",
                "It could run every tool that you may use, with the accounts that you have connected. "
                "Allow it only if you have just started this yourself.",
                class_="quiet",
            ),
            session.form(self._issuer + own_path, buttons),
            tag("footer", self._browsers.sign_out_form(session, "Not you? Sign out", own_path)),
        )

    async def answer_consent(self, request: web.BaseRequest) -> web.Response:
        session, fields = await self._browsers.submitted(request)
        asked = await self._checked(fields_in(request.rel_url.raw_query_string))
        if fields.get("answer") != "allow":
            return self._back_to_client(asked, error="access_denied")
        now, destination = time.time(), _destination(asked.redirect_uri)
        reference = Reference(session.identity.person, secrets.token_urlsafe(18), now + CODE_SECONDS)
        async with self._people.editing(reference.owner) as person:
            person.grants[reference.grant] = Grant(
                now, reference.expires_at, digest(asked.client_id), asked.client.name, destination, asked.path
            )
        log.info("login.allowed", caller=session.identity.name, client=asked.client.name, to=destination)
        code = _Code(reference, asked.challenge, digest(asked.redirect_uri))
        return self._back_to_client(asked, code=self._vault.seal(_CODE, code))

    def _back_to_client(self, asked: _Request, **answer: str) -> web.Response:
        answer |= {"iss": self._issuer} | ({} if asked.state is None else {"state": asked.state})
        return redirect(asked.redirect_uri + ("&" if "?" in asked.redirect_uri else "?") + urlencode(answer))

    async def token(self, request: web.BaseRequest) -> Json:
        client_id, fields = await self._from_client(request)
        if (grant_type := fields.get("grant_type")) == "authorization_code":
            reference = self._read_code(fields)
        elif grant_type == "refresh_token":
            reference = self._vault.unseal(_REFRESH_TOKEN, fields.get("refresh_token", ""), Reference)
        else:
            raise Refusal("unsupported_grant_type", "Use authorization_code or refresh_token.")
        if reference is None:
            raise Refusal("invalid_grant", "This gateway did not issue that code or token.")
        path = self._path_of(fields.get("resource"))
        redeemed, _ = await self._vault.store.count(f"redeem:{digest(reference.owner + reference.grant)}", 60)
        if redeemed > MAX_REDEEMED_A_MINUTE:
            raise Refusal(
                "temporarily_unavailable", "This client refreshes too often. Try again in a minute."
            )
        async with self._people.editing(reference.owner) as person:
            grant = person.grants.get(reference.grant)
            if grant is None or grant.client != digest(client_id):
                raise Refusal("invalid_grant", "The grant has ended, or belongs to another client.")
            if path is not None and grant.path not in (None, path):
                raise Refusal("invalid_target", "The person allowed another resource.")
            try:
                await self._redeem(person, grant, reference)
            except (Unauthorized, Forbidden) as error:
                person.grants.pop(reference.grant, None)
                raise Refusal("invalid_grant", str(error)) from None
            return self._tokens(person, msgspec.structs.replace(reference, generation=grant.generation))

    def _read_code(self, fields: dict[str, str]) -> Reference | None:
        if (code := self._vault.unseal(_CODE, fields.get("code", ""), _Code)) is None:
            return None
        proof = base64.urlsafe_b64encode(hashlib.sha256(fields.get("code_verifier", "").encode()).digest())
        if not hmac.compare_digest(proof.rstrip(b"="), code.challenge.encode()):
            raise Refusal("invalid_grant", "The code_verifier does not match the code_challenge.")
        # OAuth 2.1 lets a client leave this out, since PKCE already ties the code to its request.
        if "redirect_uri" in fields and digest(fields["redirect_uri"]) != code.redirect_digest:
            raise Refusal("invalid_grant", "The redirect_uri is not that of the authorization request.")
        return code.reference

    async def _redeem(self, person: Person, grant: Grant, presented: Reference) -> None:
        """Move the grant to its next generation, or raise if it has to end."""
        is_refresh = presented.generation > 0
        if presented.generation != grant.generation:
            just_replaced = presented.generation == grant.generation - 1
            if is_refresh and just_replaced and time.time() < grant.renewed_at + RACE_SECONDS:
                return
            log.warning("login.replayed", client=grant.client_name, what="token" if is_refresh else "code")
            raise Unauthorized("This was used before, so the grant has been revoked. Sign in again.")
        # A code needs no new word from the provider if the person has only just signed in.
        if is_refresh or (person.provider and person.provider.checked_at < time.time() - 30):
            await self._browsers.ask_provider_again(person)
        self._runtime.gatekeeper.identity_of(person)
        grant.generation += 1
        grant.renewed_at = time.time()
        grant.expires_at = grant.renewed_at + IDLE_GRANT_SECONDS

    def _tokens(self, person: Person, reference: Reference) -> Json:
        until = person.provider.valid_until if person.provider else time.time() + KEY_TOKEN_SECONDS
        reference = msgspec.structs.replace(reference, expires_at=until)
        answer: Json = {
            "access_token": self._vault.seal(ACCESS_TOKEN, reference),
            "token_type": "Bearer",
            "expires_in": max(1, round(until - time.time())),
        }
        if person.provider is None or person.provider.renewable:
            answer["refresh_token"] = self._vault.seal(_REFRESH_TOKEN, reference)
        return answer

    async def revoke(self, request: web.BaseRequest) -> Json:
        """An unknown token is not an error (RFC 7009, section 2.2)."""
        client_id, fields = await self._from_client(request)
        for purpose in (_REFRESH_TOKEN, ACCESS_TOKEN):
            if reference := self._vault.unseal(purpose, fields.get("token", ""), Reference):
                async with self._people.editing(reference.owner) as person:
                    if (grant := person.grants.get(reference.grant)) and grant.client == digest(client_id):
                        del person.grants[reference.grant]
        return {}

    async def _from_client(self, request: web.BaseRequest) -> tuple[str, dict[str, str]]:
        """Return the id of the client, which has been authenticated, and the fields of its form."""
        fields = fields_in(await body_of(request))
        client_id, secret = fields.get("client_id", ""), fields.get("client_secret", "")
        scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic":
            try:
                client_id, secret = map(unquote_plus, base64.b64decode(encoded).decode().rsplit(":", 1))
            except ValueError:
                raise Refusal("invalid_client", "The Authorization header is malformed.") from None
        self._clients.authenticate(client_id, secret)
        return client_id, fields


def _destination(redirect_uri: str) -> str:
    """Say who receives the code, which is the one fact about a client that it cannot make up."""
    parts = urlsplit(redirect_uri)
    if parts.scheme not in ("http", "https"):
        return f"The app that opens {parts.scheme}: links"
    host = parts.hostname or ""
    return f"A program on this computer ({host})" if is_loopback(host) else host
