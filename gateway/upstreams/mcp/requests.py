"""A caller's request on a link, in the form that the link's era needs."""

import re
from collections.abc import Callable, Mapping
from typing import Literal

import msgspec

from gateway.config.upstream import UpstreamSettings
from gateway.protocol import messages
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, value_of
from gateway.protocol.errors import InvalidParams, OutcomeUnknown, Unavailable
from gateway.protocol.headers import PARAM, param_headers
from gateway.protocol.mending import mend_result
from gateway.protocol.messages import IDENTIFICATION, object_in
from gateway.protocol.revisions import MODERN, drop_server_info
from gateway.tasks import all_of
from gateway.upstreams.backend import RESUMING, Request
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.questions import (
    MAX_QUESTIONS,
    answer_question,
    answers_itself,
    declared_capabilities,
)
from gateway.upstreams.transports.base import NO_HEADERS

MAX_ROUNDS = 20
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
        messages.CLIENT_INFO_KEY: IDENTIFICATION,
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
        result = await link.request(
            request.method, params, caller, request.on_progress, headers, after_answer=request.after_answer
        )
        result.pop("resultType", None)  # It means nothing in this era, but would to a modern client.
        return _mended(request.method, result)

    params = {**params, "_meta": {**params.get("_meta", {}), **modern_meta(link.host.settings, caller)}}
    for earlier_rounds in range(MAX_ROUNDS):
        try:
            result = await link.request(request.method, params, caller, request.on_progress, headers)
        except Unavailable as error:  # Part of the call has run by now, so it must not begin again.
            raise OutcomeUnknown(error.message) if earlier_rounds else error from None
        if "_meta" in result:
            drop_server_info(result)
        kind = value_of(result.pop("resultType", "complete"))
        if kind == "complete":
            return _mended(request.method, result)
        if kind != "input_required":
            raise OutcomeUnknown(f"it sent a kind of result that was not agreed, {str(kind)[:40]}")
        questions = {
            key: object_in(asked, key) for asked in [object_in(result, "inputRequests")] for key in asked
        }
        if len(questions) > MAX_QUESTIONS:
            raise OutcomeUnknown("it asked too many questions at once")
        # Another Toolway's handle would come back looking like one of ours.
        like_ours = str(value_of(result.get("requestState"))).startswith(messages.OWN_ID_PREFIX)
        for_us = any(answers_itself(link.host.settings, each.get("method")) for each in questions.values())
        if relays and not (like_ours or for_us):
            return {**result, "resultType": kind}
        params = {key: value for key, value in params.items() if key not in RESUMING}
        if "requestState" in result:
            params["requestState"] = result["requestState"]
        if questions:
            params["inputResponses"] = await _answers(link.host.settings, questions, caller)
            if request.after_answer:
                await request.after_answer()
    raise OutcomeUnknown(f"it was still asking questions after {MAX_ROUNDS} rounds")


def _mended(method: str, result: Json) -> Json:
    try:
        if "_meta" not in result and result.get("isError", _BOOLEANS[0]) in _BOOLEANS:
            _PLAIN_BLOCKS.decode(result["content"])
            return result
    except (KeyError, ValueError, RecursionError):
        pass
    mend_result(method, result)
    return result


async def _answers(settings: UpstreamSettings, questions: dict[str, Json], caller: Caller) -> Json:
    """All are asked at once, so that they cost a modern client one round."""
    asking = [
        answer_question(settings, str(each.get("method")), object_in(each, "params"), caller)
        for each in questions.values()
    ]
    return dict(zip(questions, await all_of(asking), strict=True))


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
