"""The paths under ``/console``. The page's files hold no data and are open; the data needs an admin."""

from pathlib import Path

from aiohttp import web

from gateway.console import data
from gateway.protocol.codec import encode
from gateway.protocol.errors import Forbidden
from gateway.routing.runtime import Runtime
from gateway.telemetry.activity import Activity
from gateway.telemetry.redaction import redact_json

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


async def serve_console(request: web.BaseRequest, runtime: Runtime, activity: Activity) -> web.Response:
    response = await _respond(request, runtime, activity)
    response.headers.update(_HEADERS)
    return response


async def _respond(request: web.BaseRequest, runtime: Runtime, activity: Activity) -> web.Response:
    path = request.rel_url.raw_path.removeprefix("/console")
    if request.method not in ("GET", "HEAD"):
        return web.Response(status=405, text="The console only takes GET.", headers={"Allow": "GET, HEAD"})
    if path == "/":  # Every link is relative, so that a proxy may put any prefix before them.
        return web.Response(status=308, headers={"Location": "../console"})
    if path in _FILES:
        body, kind = _FILES[path]
        return web.Response(body=body, content_type=kind, charset="utf-8")
    if path not in _DATA:
        return _json({"error": {"message": "There is nothing at this path."}}, 404)
    if not (await runtime.gatekeeper.identify(request.headers.get("Authorization"), "/console")).admin:
        raise Forbidden("The console needs a key with `admin: true`.")
    try:
        return _json(await _DATA[path](runtime, activity, request.query))
    except data.BadQuery as error:
        return _json({"error": {"message": str(error)}}, 400)


def _json(body: object, status: int = 200) -> web.Response:
    text = redact_json(encode(body).decode())
    return web.Response(text=text, status=status, content_type="application/json")
