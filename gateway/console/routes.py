"""The paths under ``/console``. The page's files hold no data and are open; the data needs an admin."""

import hmac
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from gateway.console import approvals, data
from gateway.protocol.caller import Identity
from gateway.protocol.codec import encode
from gateway.protocol.errors import Forbidden

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "" if file.name == "index.html" else f"/{file.name}": (file.read_bytes(), _TYPES[file.suffix])
    for file in _STATIC.iterdir()
    if file.suffix in _TYPES
}
_DATA = {
    "/api/status": data.status,
    "/api/search": data.search,
    "/api/listed": data.listed,
    "/api/tool": data.tool,
    "/api/connect": data.connect,
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


Identify = Callable[[web.BaseRequest], Awaitable[Identity]]


async def serve_console(
    request: web.BaseRequest, observed: data.Observed, identify: Identify
) -> web.Response:
    response = await _respond(request, observed, identify)
    response.headers.update(_HEADERS)
    return response


async def _respond(request: web.BaseRequest, observed: data.Observed, identify: Identify) -> web.Response:
    path = request.rel_url.raw_path.removeprefix("/console")
    if request.method not in ("GET", "HEAD") and (request.method, path) != ("POST", approvals.PATH):
        return web.Response(status=405, text="The console only takes GET.", headers={"Allow": "GET, HEAD"})
    if path == "/":  # Every link is relative, so that a proxy may put any prefix before them.
        return web.Response(status=308, headers={"Location": "../console"})
    if path in _FILES:
        body, kind = _FILES[path]
        return web.Response(body=body, content_type=kind, charset="utf-8")
    if path == "/api/sign-in":  # The locked page asks this, to know whether to offer the sign-in.
        config = observed.runtime.config
        return _json({"account": f"{config.server.base_url}/account" if config.has_account_page else None})
    if path not in _DATA and path != approvals.PATH:
        return _json({"error": {"message": "There is nothing at this path."}}, 404)
    bearer = request.headers.get("Authorization")
    from_a_command = path == "/api/status" and hmac.compare_digest(
        ascii(bearer), ascii(f"Bearer {observed.status_token}")
    )
    if not from_a_command and not (admin := await identify(request)).admin:
        raise Forbidden("The console needs a key or a rule with `admin: true`.")
    try:
        if path == approvals.PATH:
            return _json(await approvals.respond(request, observed.approvals, admin))
        return _json(await _DATA[path](observed, request.query))
    except data.BadQuery as error:
        return _json({"error": {"message": str(error)}}, 400)


def _json(body: object, status: int = 200) -> web.Response:
    text = encode(body).decode()
    return web.Response(text=text, status=status, content_type="application/json")
