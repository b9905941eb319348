"""A company's provider, a person's browser and an OAuth client, all without JavaScript or an SDK."""

import base64
import hashlib
import secrets
from dataclasses import dataclass, field
from html.parser import HTMLParser

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from tests.support.client import strong
from tests.support.issuer import DISCOVERY, MockIssuer

APP = {"client_id": "toolway", "client_secret": "the-apps-secret"}
CALLBACK = "https://client.example/callback"


def challenge_for(verifier):
    return base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")


class MockProvider(MockIssuer):
    """Signs in `next_user` without asking. Like Entra, it refuses `resource` and does not advertise PKCE."""

    def __init__(self):
        super().__init__()
        self.users = {"alice": {"groups": ["staff"]}, "bob": {"groups": ["staff"]}}
        self.next_user, self.id_token, self.refreshes, self.down = "alice", {}, True, set()
        self.asked, self.grants, self.codes, self.access, self.refresh = [], [], {}, {}, {}

    async def __aenter__(self):
        self.server = await RawTestServer(self.handle).__aenter__()
        self.origin = f"http://127.0.0.1:{self.server.port}"
        self.url = f"{self.origin}/realm"
        self.documents[DISCOVERY] = {
            "issuer": self.url,
            "jwks_uri": f"{self.origin}/keys",
            "scopes_supported": ["openid", "email", "offline_access", "unrelated"],
            **{
                f"{name}_endpoint": f"{self.origin}/{name}" for name in ("authorization", "token", "userinfo")
            },
        }
        return self

    async def __aexit__(self, *exception):
        await self.server.close()

    def login(self, *rules, **settings):
        rules = list(rules) or [{"claims": {"groups": "staff"}, "allow": "*"}]
        return {"login": {"issuer": self.url, **APP, "rules": rules, **settings}}

    async def handle(self, request):
        if request.path in self.down:
            return web.Response(status=503)
        if request.path == "/authorization":
            self.asked.append(asked := dict(request.query))
            self.codes[code := secrets.token_hex(8)] = {**asked, "user": self.next_user}
            back = URL(asked["redirect_uri"]).with_query(code=code, state=asked["state"])
            return web.Response(status=302, headers={"Location": str(back)})
        if request.path == "/token":
            return self.answer(dict(await request.post()), request.headers.get("Authorization"))
        if request.path == "/userinfo":
            user = self.access.get(request.headers["Authorization"].removeprefix("Bearer "))
            return web.json_response({"sub": user, **self.users[user]})
        return await super().handle(request)

    def answer(self, form, authorization):
        self.grants.append(form["grant_type"])
        terms = self.codes.pop(form.get("code"), None) or self.refresh.pop(form.get("refresh_token"), None)
        proven = "code" not in form or (
            terms and terms["code_challenge"] == challenge_for(form["code_verifier"])
        )
        known = authorization == "Basic " + base64.b64encode(":".join(APP.values()).encode()).decode()
        if not (terms and proven and known) or terms["user"] not in self.users or "resource" in form | terms:
            return web.json_response({"error": "invalid_grant"}, status=400)
        answer = {"access_token": f"provider-{secrets.token_hex(8)}", "expires_in": 3600}
        self.access[answer["access_token"]] = terms["user"]
        if "code" in form:
            claims = {
                "audience": APP["client_id"],
                "sub": terms["user"],
                "nonce": terms["nonce"],
                "unit": "x",
            }
            answer["id_token"] = self.token(**claims | self.id_token)
        if self.refreshes:
            self.refresh[answer.setdefault("refresh_token", secrets.token_hex(8))] = terms
        return web.json_response(answer)


class Page(HTMLParser):
    """`buttons` maps what a screen reader calls each button to its form's action and fields."""

    def __init__(self, url, status, headers, html):
        super().__init__()
        self.url, self.status, self.headers, self.html = url, status, headers, html
        self.text, self.buttons, self._button = "", {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "form":
            self._action, self._fields = attributes["action"], {}
        elif tag == "input":
            self._fields[attributes["name"]] = attributes.get("value", "")
        elif tag == "button":
            self._button = attributes

    def handle_data(self, data):
        self.text += data + " "
        if (button := self._button) is not None:
            own = {button["name"]: button["value"]} if "name" in button else {}
            self.buttons[button.get("aria-label", data)] = self._action, self._fields | own
            self._button = None


class Browser:
    """Follows redirects on loopback, except to `stop_at`. It never follows one to a client."""

    def __init__(self):
        self.http = aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))
        self.page = None

    async def open(self, url, method="GET", stop_at="/client-callback", **options):
        url = URL(str(url), encoded=True)
        async with self.http.request(method, url, allow_redirects=False, **options) as response:
            self.page = Page(url, response.status, response.headers, await response.text())
        if (location := response.headers.get("Location")) is None:
            return self.page
        self.page.url = URL(location)
        if self.page.url.host == "127.0.0.1" and not self.page.url.path.startswith(stop_at):
            return await self.open(location, stop_at=stop_at)
        return self.page

    async def press(self, label, fields=None, origin=None, **options):
        action, filled = next(form for name, form in self.page.buttons.items() if name.startswith(label))
        headers = {"Origin": origin or str(URL(action).origin())}
        return await self.open(action, "POST", data=filled | (fields or {}), headers=headers, **options)

    async def sign_in(self, url, key):
        await self.open(url)
        return await self.press("Sign in with the key", {"key": strong(key)})


@dataclass
class App:
    """An OAuth client of the gateway."""

    gateway: object
    client_id: str = ""
    redirect_uri: str = CALLBACK
    verifier: str = field(default_factory=lambda: secrets.token_urlsafe(40))

    async def post(self, path, **options):
        async with self.gateway.http.post(f"{self.gateway.url}/oauth/{path}", **options) as response:
            return response.status, await response.json()

    async def register(self, **metadata):
        metadata = {"client_name": "Editor", "redirect_uris": [self.redirect_uri], **metadata}
        status, self.registration = await self.post("register", json=metadata)
        assert status == 201, self.registration
        self.client_id = self.registration["client_id"]
        return self

    def url(self, **changes):
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": self.redirect_uri,
            "code_challenge": challenge_for(self.verifier),
            "code_challenge_method": "S256",
            "state": "a b&c",
            **changes,
        }
        present = {name: value for name, value in query.items() if value is not None}
        return URL(f"{self.gateway.url}/oauth/authorize").with_query(present)

    async def code(self, browser, key=None, **changes):
        await (browser.sign_in(self.url(**changes), key) if key else browser.open(self.url(**changes)))
        if "Sign in at 127.0.0.1" in browser.page.buttons:
            await browser.press("Sign in at")
        return (await browser.press("Allow")).url.query["code"]

    async def token(self, **form):
        return await self.post("token", data={"client_id": self.client_id, **form})

    async def redeem(self, code, **changes):
        form = {"code": code, "code_verifier": self.verifier, "redirect_uri": self.redirect_uri, **changes}
        return await self.token(grant_type="authorization_code", **form)

    async def refresh(self, tokens, **changes):
        return await self.token(grant_type="refresh_token", refresh_token=tokens["refresh_token"], **changes)

    async def sign_in(self, browser, key=None, **changes):
        status, tokens = await self.redeem(await self.code(browser, key, **changes))
        assert status == 200, tokens
        return tokens
