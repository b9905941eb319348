"""What a server may ask a client, and which capability each question needs."""

import secrets

from gateway.protocol.codec import Json
from gateway.protocol.errors import METHOD_NOT_FOUND, CannotAsk, RpcError
from gateway.protocol.messages import object_in

ELICIT = "elicitation/create"
SAMPLE = "sampling/createMessage"
LIST_ROOTS = "roots/list"

CAPABILITY_OF = {ELICIT: "elicitation", SAMPLE: "sampling", LIST_ROOTS: "roots"}
_ANSWER_FIELD = {ELICIT: "action", SAMPLE: "content", LIST_ROOTS: "roots"}


def check_askable(capabilities: Json, method: str, params: Json) -> None:
    if method not in CAPABILITY_OF:
        raise RpcError(METHOD_NOT_FOUND, f"The gateway does not carry {method}.")
    name = CAPABILITY_OF[method]
    if capabilities.get(name) is None:
        raise CannotAsk({name: {}})
    declared = object_in(capabilities, name)
    if method == ELICIT:
        mode = "url" if params.get("mode") == "url" else "form"
        if mode not in (declared or ("form",)):
            raise CannotAsk({name: {mode: {}}})
    elif method == SAMPLE and params.get("tools") and "tools" not in declared:
        raise CannotAsk({name: {"tools": {}}})


def adapt_question(params: Json, modern: bool) -> Json:
    """Only the legacy era names a URL elicitation."""
    if params.get("mode") != "url":
        return params
    if modern:
        return {key: value for key, value in params.items() if key != "elicitationId"}
    return {"elicitationId": secrets.token_urlsafe(12), **params}


def is_answer(method: str, answer: object) -> bool:
    return isinstance(answer, dict) and _ANSWER_FIELD[method] in answer
