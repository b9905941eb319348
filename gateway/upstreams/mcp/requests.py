"""A caller's request on a link, in the form that the link's era needs."""

import re
from collections.abc import Callable, Mapping
from typing import Literal

import msgspec
from msgspec import Raw

from gateway.config.upstream import UpstreamSettings
from gateway.protocol import messages
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, encode, value_of
from gateway.protocol.errors import MISSING_CAPABILITY, InvalidParams, OutcomeUnknown, RpcError, Unavailable
from gateway.protocol.headers import PARAM, param_headers
from gateway.protocol.mending import MendedResult, mend_result
from gateway.protocol.messages import IDENTIFICATION, TASKS, declares, object_in
from gateway.protocol.revisions import MODERN, drop_server_info
from gateway.upstreams.backend import RESUMING, Request
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.questions import (
    answer_all,
    answers_itself,
    declared_capabilities,
    questions_in,
)
from gateway.upstreams.mcp.tasks import UpstreamTask
from gateway.upstreams.transports.base import NO_HEADERS

MAX_ROUNDS = 20
_CLIENT_INFO = Raw(encode(IDENTIFICATION))
TASK_TTL_MS = 24 * 3600 * 1000
_IS_PARAM = re.compile(PARAM, re.IGNORECASE).match


class _PlainText(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual block of a tool's result, which needs no mending."""

    type: Literal["text"]
    text: str


_PLAIN_BLOCKS = msgspec.json.Decoder(list[_PlainText])
_BOOLEANS = (msgspec.Raw(b"false"), msgspec.Raw(b"true"))


def modern_meta(settings: UpstreamSettings, caller: Caller | None) -> Json:
    meta = {
        messages.VERSION_KEY: MODERN,
        messages.CAPABILITIES_KEY: declared_capabilities(settings, caller.capabilities if caller else None),
        messages.CLIENT_INFO_KEY: _CLIENT_INFO,
    }
    if caller and caller.log_level:
        meta[messages.LOG_LEVEL_KEY] = caller.log_level
    return meta


async def ask(link: Link, method: str, params: Json, on_open: Callable[[], None] | None = None) -> Json:
    """Make a request of the gateway's own, on behalf of no caller."""
    if link.modern:
        params = {**params, "_meta": modern_meta(link.host.settings, None)}
    return await link.request(method, params, on_acknowledged=on_open)


async def send(link: Link, request: Request) -> Json:
    """Run a request, and for a modern server each further round that its questions need."""
    caller, params, modern = request.caller, request.params, link.modern
    relays = modern and caller.modern and request.direct
    if not relays and ("requestState" in params or "inputResponses" in params):
        raise InvalidParams("This requestState is not one that the gateway gave out for this request.")
    headers = _headers(link, request) if link.host.settings.url else NO_HEADERS
    if not modern:
        if caller.log_level:
            await link.lower_log_level(caller, caller.log_level)
        if link.questions.wants_roots:
            await link.questions.offer_roots(caller)
        params = {**params, "_meta": {**params.get("_meta", {})}}
        if request.needs_task:
            params["task"] = {"ttl": TASK_TTL_MS}
        result = await link.request(
            request.method, params, caller, request.on_progress, headers, after_answer=request.after_answer
        )
        if request.needs_task and "task" in result:
            result = await UpstreamTask(link, request, {}, headers, object_in(result, "task")).result()
        result.pop("resultType", None)  # It means nothing in this era, but would to a modern client.
        return _mended(request.method, result)

    meta = modern_meta(link.host.settings, caller)
    params = {**params, "_meta": {**params.get("_meta", {}), **meta}}
    has_begun = False
    for _ in range(MAX_ROUNDS):
        try:
            result = await link.request(request.method, params, caller, request.on_progress, headers)
        except Unavailable as error:  # Once part of the call has run, it must not begin again.
            raise OutcomeUnknown(error.message) if has_begun else error from None
        except RpcError as error:
            if not _asks_for_tasks(error) or declares(meta[messages.CAPABILITIES_KEY], TASKS):
                raise
            # Nothing ran. The gateway can drive a task for a client that cannot.
            meta[messages.CAPABILITIES_KEY].setdefault("extensions", {})[TASKS] = {}
            continue
        has_begun = True
        if "_meta" in result:
            drop_server_info(result)
        kind = value_of(result.pop("resultType", "complete"))
        if kind == "task" and request.method == "tools/call":
            result = await UpstreamTask(link, request, meta, headers, result).result()
            kind = value_of(result.pop("resultType", "complete"))
        if kind == "complete":
            return _mended(request.method, result)
        if kind != "input_required":
            raise OutcomeUnknown(f"it sent a kind of result that was not agreed, {str(kind)[:40]}")
        questions = questions_in(result)
        # Another Toolway's handle would come back looking like one of ours.
        like_ours = str(value_of(result.get("requestState"))).startswith(messages.OWN_ID_PREFIX)
        for_us = any(answers_itself(link.host.settings, each.get("method")) for each in questions.values())
        if relays and not (like_ours or for_us):
            return {**result, "resultType": kind}
        params = {key: value for key, value in params.items() if key not in RESUMING}
        if "requestState" in result:
            params["requestState"] = result["requestState"]
        if questions:
            params["inputResponses"] = await answer_all(link.host.settings, questions, request)
    raise OutcomeUnknown(f"it was still asking questions after {MAX_ROUNDS} rounds")


def _mended(method: str, result: Json) -> Json:
    if isinstance(result, MendedResult):
        return dict(result)
    try:
        if "_meta" not in result and result.get("isError", _BOOLEANS[0]) in _BOOLEANS:
            _PLAIN_BLOCKS.decode(result["content"])
            return result
    except (KeyError, ValueError, RecursionError):
        pass
    mend_result(method, result)
    return result


def _asks_for_tasks(error: RpcError) -> bool:
    required = object_in(error.data, "requiredCapabilities") if type(error.data) is dict else {}
    return error.code == MISSING_CAPABILITY and declares(required, TASKS)


def _headers(link: Link, request: Request) -> Mapping[str, str]:
    """Built afresh: nothing of the caller's request goes on unless it is named here."""
    received = request.caller.context.headers or NO_HEADERS
    headers = request.forwarded_headers(link.host.settings)
    if link.modern and request.method == "tools/call":
        if request.direct and request.caller.modern:
            for name in filter(_IS_PARAM, received):  # Marks that the gateway does not know pass unchanged.
                if name.lower() not in map(str.lower, request.marks):
                    headers[name] = received[name]
        if request.marks:
            headers |= param_headers(request.marks, request.params.get("arguments"))
    return headers
