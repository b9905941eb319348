"""Reading a client's bytes as messages, and telling which era each one speaks."""

from collections.abc import Mapping
from typing import Any

from gateway.protocol import errors, messages
from gateway.protocol import headers as mcp
from gateway.protocol.codec import Json, MalformedJson, WrongShape, decode_leniently, decoder, deeper_than
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import LOG_LEVELS, MAX_DEPTH, MESSAGE, RESERVED, Message
from gateway.protocol.revisions import LEGACY, MODERN, SUPPORTED

MAX_ARRAY_LENGTH = 100

_MESSAGES = decoder(list[Message])


class BadRequest(RpcError):
    """A message that cannot be served at all. On HTTP it has a status of its own."""

    def __init__(self, code: int, message: str, data: Any = None, status: int = 400) -> None:
        super().__init__(code, message, data)
        self.status = status


def read_messages(data: bytes) -> Message | list[Message]:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if deeper_than(MAX_DEPTH, data):
        raise BadRequest(errors.INVALID_REQUEST, f"The message is nested more than {MAX_DEPTH} deep.")
    try:
        if not data.startswith(b"["):
            return decode_leniently(data, MESSAGE, nan_as_null=False)
        array = decode_leniently(data, _MESSAGES, nan_as_null=False)
    except WrongShape as error:
        raise BadRequest(errors.INVALID_REQUEST, f"This is not a JSON-RPC message: {error}") from None
    except MalformedJson as error:
        raise BadRequest(errors.PARSE_ERROR, f"This is not valid JSON: {error}") from None
    if not 0 < len(array) <= MAX_ARRAY_LENGTH:
        raise BadRequest(errors.INVALID_REQUEST, f"An array holds 1 to {MAX_ARRAY_LENGTH} messages.")
    return array


def meta_of(message: Message) -> Json:
    if message.jsonrpc != "2.0" or not (message.method or message.is_response):
        raise BadRequest(
            errors.INVALID_REQUEST, 'A message needs `"jsonrpc":"2.0"`, and a method or a result.'
        )
    meta = message.params.get("_meta") if message.params else None
    if meta is not None and type(meta) is not dict:
        raise BadRequest(errors.INVALID_PARAMS, "`_meta` must be an object.")
    return meta or {}


def is_modern(meta: Json, headers: Mapping[str, str] | None) -> bool:
    if messages.VERSION_KEY in meta:
        return True
    return headers is not None and headers.get(mcp.VERSION, LEGACY[0]).strip() not in LEGACY


def modern_terms(
    method: str, params: Json, meta: Json, headers: Mapping[str, str] | None
) -> tuple[Json, str | None]:
    """The client's capabilities and log level, once the request has passed the era's checks."""
    version, capabilities = meta.get(messages.VERSION_KEY), meta.get(messages.CAPABILITIES_KEY)
    if type(version) is not str or type(capabilities) is not dict:
        needed = f"{messages.VERSION_KEY} and {messages.CAPABILITIES_KEY}"
        versions = ", ".join(SUPPORTED)
        raise BadRequest(
            errors.INVALID_PARAMS, f"`_meta` needs {needed}. The supported versions are {versions}."
        )
    if headers is not None:
        mcp.check_request_headers(headers, version, method, params)
    if version != MODERN:
        data = {"supported": SUPPORTED, "requested": version}
        raise BadRequest(errors.UNSUPPORTED_VERSION, "This protocol version is not supported.", data)
    if (level := meta.get(messages.LOG_LEVEL_KEY)) is not None and level not in LOG_LEVELS:
        raise RpcError(errors.INVALID_PARAMS, f"The log level must be one of: {', '.join(LOG_LEVELS)}.")
    return capabilities, level


def onward(params: Json, meta: Json) -> Json:
    """The params without the ``_meta`` keys that belong to the client's hop."""
    if "_meta" not in params:
        return params
    kept = {
        key: value for key, value in meta.items() if key != "progressToken" and not key.startswith(RESERVED)
    }
    return {**params, "_meta": kept}
