"""An OIDC issuer that signs whatever it is asked to."""

import time
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import RawTestServer
from joserfc import jwt
from joserfc.jwk import ECKey

DISCOVERY = "/realm/.well-known/openid-configuration"


class MockIssuer:
    """Tests may change `documents`, by path: a JSON value, or a function that gives a response."""

    def __init__(self):
        self.fetched, self.documents = [], {}
        self.key = self.new_key("first")
        self.publish(self.key)

    @staticmethod
    def new_key(kid):
        return ECKey.generate_key("P-256", {"kid": kid})

    def publish(self, *keys):
        self.documents["/keys"] = {"keys": [key.as_dict(private=False) for key in keys]}

    def token(self, audience, key=None, alg="ES256", **claims):
        """A claim that is None is left out."""
        key = key or self.key
        claims = {"iss": self.url, "aud": audience, "sub": "alice", "exp": int(time.time()) + 600, **claims}
        present = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode({"alg": alg, "kid": key.kid}, present, key, algorithms=[alg])

    def auth(self, *rules, **settings):
        return {"jwt": {"issuer": self.url, "rules": list(rules) or [{"allow": "*"}], **settings}}

    async def handle(self, request):
        self.fetched.append(request.path)
        if (document := self.documents.get(request.path)) is None:
            return web.Response(status=404)
        return document() if callable(document) else web.json_response(document)


@asynccontextmanager
async def running_issuer(tls=None):
    issuer = MockIssuer()
    await (server := RawTestServer(issuer.handle)).start_server(ssl=tls)
    async with server:
        issuer.origin = f"{server.scheme}://127.0.0.1:{server.port}"
        issuer.url = f"{issuer.origin}/realm"
        issuer.documents[DISCOVERY] = {"issuer": issuer.url, "jwks_uri": f"{issuer.origin}/keys"}
        yield issuer
