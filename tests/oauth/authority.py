"""An authorization server on loopback, and mock upstreams that accept its tokens alone."""

import base64
import hashlib
import secrets
import time

from aiohttp import web
from yarl import URL

CLIENT = {"client_id": "by-hand", "client_secret": "the-clients-secret"}


def refusal(error, status=400):
    return web.json_response({"error": error}, status=status)


class Authority:
    """A refresh token works once. `grants` lists the token requests, `asked` the browser's visits."""

    def __init__(self):
        self.clients = {CLIENT["client_id"]: CLIENT["client_secret"]}
        self.codes, self.access, self.refresh = {}, {}, {}
        self.grants, self.asked, self.headers_seen = [], [], []
        self.forms, self.metadata_changes, self.answer_changes = [], {}, {}
        self.registers = self.consents = self.refreshes = True
        self.intercept = None  # Given a token request, it may return a response of its own.

    async def start(self, ssl=None):
        app = web.Application()
        app.router.add_get("/.well-known/oauth-authorization-server", self.metadata)
        app.router.add_get("/authorize", self.authorize)
        for handler in (self.register, self.token, self.revoke):
            app.router.add_post(f"/{handler.__name__}", handler)
        self.runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, ssl_context=ssl).start()
        self.url = f"http{'s' * bool(ssl)}://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def metadata(self, request):
        return web.json_response(
            {
                "issuer": self.url,
                "authorization_endpoint": f"{self.url}/authorize",
                "token_endpoint": f"{self.url}/token",
                "revocation_endpoint": f"{self.url}/revoke",
                "registration_endpoint": f"{self.url}/register" if self.registers else None,
                "code_challenge_methods_supported": ["S256"],
                "token_endpoint_auth_methods_supported": ["client_secret_post"],
                **self.metadata_changes,
            }
        )

    async def register(self, request):
        client = {"client_id": secrets.token_hex(4), "client_secret": f"secret-{secrets.token_hex(8)}"}
        self.clients[client["client_id"]] = client["client_secret"]
        return web.json_response(client, status=201)

    async def authorize(self, request):
        self.asked.append(asked := dict(request.query))
        self.codes[code := secrets.token_hex(8)] = asked
        answer = {"code": code} if self.consents else {"error": "access_denied"}
        raise web.HTTPFound(
            URL(asked["redirect_uri"]).with_query(**answer | self.answer_changes, state=asked["state"])
        )

    async def token(self, request):
        form = dict(await request.post())
        self.forms.append(form)
        self.grants.append(form["grant_type"])
        self.headers_seen += request.headers.values()
        if self.intercept and (response := await self.intercept(request)) is not None:
            return response
        if self.clients.get(form.get("client_id"), "unknown") != form.get("client_secret"):
            return refusal("invalid_client", 401)
        if form["grant_type"] == "client_credentials":
            return web.json_response(self.issue(form, refreshable=False))
        if form["grant_type"] == "refresh_token":
            terms = self.refresh.pop(form["refresh_token"], None)
        else:
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            terms = self.codes.pop(form["code"], None)
            terms = terms if terms and terms["code_challenge"] == proof.decode().rstrip("=") else None
        return web.json_response(self.issue(terms, self.refreshes)) if terms else refusal("invalid_grant")

    def issue(self, terms, refreshable):
        answer = {
            "access_token": f"access-{secrets.token_hex(8)}",
            "token_type": "Bearer",
            "expires_in": 3600,
        }
        self.access[answer["access_token"]] = {**terms, "until": time.time() + 3600}
        if refreshable:
            self.refresh[answer.setdefault("refresh_token", f"refresh-{secrets.token_hex(8)}")] = terms
        return answer

    async def revoke(self, request):
        self.refresh.pop((await request.post())["token"], None)
        return web.Response()

    def protect(self, mock):
        """Its tokens must be for the URL that is called, and `remember` needs the scope `write`."""
        well_known = "/.well-known/oauth-protected-resource"

        async def guard(request, message):
            resource = str(request.url).replace(well_known, "")
            if request.path.startswith(well_known):
                document = {"resource": resource, "authorization_servers": [self.url]}
                return web.json_response({**document, "scopes_supported": ["read"]})
            terms = self.access.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
            challenge = f'Bearer resource_metadata="{request.url.with_path(well_known + request.path)}"'
            if not terms or terms["until"] < time.time() or terms["resource"] != resource:
                return web.Response(status=401, headers={"WWW-Authenticate": challenge})
            if message.get("params", {}).get("name") == "remember" and "write" not in terms.get("scope", ""):
                challenge += ', error="insufficient_scope", scope="write"'
                return web.Response(status=403, headers={"WWW-Authenticate": challenge})
            return None

        mock.intercept = guard
        return mock
