"""The console's route for the calls that wait for approval: GET lists them, and POST decides one."""

import msgspec
from aiohttp import web

from gateway.access.approvals import Approvals
from gateway.console.data import BadQuery
from gateway.network import read_body
from gateway.protocol.caller import Identity
from gateway.protocol.codec import Json, encode
from gateway.protocol.errors import StoreError
from gateway.telemetry.redaction import redact_json

PATH = "/api/approvals"
MAX_DECISION_BYTES = 8192


class _Decision(msgspec.Struct):
    id: str
    approve: bool
    note: str = ""


async def respond(request: web.BaseRequest, approvals: Approvals, admin: Identity) -> Json:
    try:
        if request.method == "POST":
            return await _decide(request, approvals, admin)
        requests, more = await approvals.pending()
    except StoreError as error:
        raise BadQuery(str(error)) from None
    # A request never changes, so the page names those that it has, and is sent the others in full.
    known = request.query.get("known", "").split(",")
    shown = [{"id": each["id"]} if each["id"] in known else _shown(each, admin) for each in requests]
    return {"requests": shown, "more": more}


def _shown(request: Json, admin: Identity) -> Json:
    """The arguments go as text, because JavaScript would round a large number."""
    # The shortest come first, so that a long one cannot push the others out of sight.
    arguments = dict(sorted(request["arguments"].items(), key=lambda pair: len(encode(pair))))
    text = msgspec.json.format(redact_json(encode(arguments).decode()), indent=2)
    return {**request, "arguments": text, "own": request["owner"] == admin.id}


async def _decide(request: web.BaseRequest, approvals: Approvals, admin: Identity) -> Json:
    # A sign-in cookie also opens the console. Another site's form cannot send this type.
    if request.content_type != "application/json":
        raise BadQuery("A decision needs the header `Content-Type: application/json`.")
    try:
        body = await read_body(request.content, MAX_DECISION_BYTES)
        decision = msgspec.json.decode(body or b"", type=_Decision)
    except (msgspec.DecodeError, UnicodeError):
        shape = '{"id": ID, "approve": true or false, "note": TEXT}'
        raise BadQuery(f"A decision is {shape}, in at most {MAX_DECISION_BYTES} bytes.") from None
    if not await approvals.decide(decision.id, admin, decision.approve, decision.note):
        raise BadQuery("This call no longer waits: it has been decided or cancelled, or has expired.")
    return {"approved": decision.approve}
