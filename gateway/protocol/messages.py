"""JSON-RPC messages, and the MCP keys that travel in them."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from gateway import __version__
from gateway.protocol.codec import (
    Json,
    MalformedJson,
    WrongShape,
    decode_leniently,
    decoder,
    deeper_than,
    value_of,
)
from gateway.protocol.errors import INVALID_PARAMS, PARSE_ERROR, BadRequest

RequestId = int | str

MAX_DEPTH = 200  # Of a message that is decoded whole, which is any but an upstream's result.
MAX_ARRAY_LENGTH = 100

RESERVED = "io.modelcontextprotocol/"
VERSION_KEY = RESERVED + "protocolVersion"
CAPABILITIES_KEY = RESERVED + "clientCapabilities"
CLIENT_INFO_KEY = RESERVED + "clientInfo"
SERVER_INFO_KEY = RESERVED + "serverInfo"
LOG_LEVEL_KEY = RESERVED + "logLevel"
SUBSCRIPTION_KEY = RESERVED + "subscriptionId"
APPS, SKILLS, TASKS = RESERVED + "ui", RESERVED + "skills", RESERVED + "tasks"
APPS_EXTENSION = {APPS: {"mimeTypes": ["text/html;profile=mcp-app"]}}
NOTICE_KEY = "dev.toolway/notice"
OWN_ID_PREFIX = "toolway."  # Of the handles and question ids that a gateway gives out.

PROGRESS = "notifications/progress"
LOG = "notifications/message"
CANCELLED = "notifications/cancelled"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
RESOURCE_UPDATED = "notifications/resources/updated"
LIST_CHANGED = {kind: f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources")}

IDENTIFICATION = {"name": "toolway", "version": __version__}
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID = rb'"id"\s*:\s*"?(\d{1,18})"?'
_RESPONSE_START = re.compile(rb'\s*\{(?:\s*(?:%b|%b)\s*,)*\s*"(?:result|error)"' % (_VERSION, _ID))
_ID_LAST = re.compile(rb"%b\s*(?:,\s*%b\s*)?\}\s*$" % (_ID, _VERSION))


class Message(msgspec.Struct, gc=False, omit_defaults=True):
    """A JSON-RPC request, notification or response. The values of a result are left undecoded."""

    jsonrpc: str = ""
    id: RequestId | None = None
    method: str | None = None
    params: Json | None = None
    result: dict[str, Raw] | None = None
    error: Json | None = None

    @property
    def is_response(self) -> bool:
        return self.method is None and (self.result is not None or self.error is not None)


MESSAGE = decoder(Message)
_MESSAGES = decoder(list[Message])


def request(request_id: RequestId, method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def notification(method: str, params: Json) -> Json:
    message: Json = {"jsonrpc": "2.0", "method": method}
    return {**message, "params": params} if params else message


def response(request_id: RequestId | None, result: Json) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def error_response(request_id: RequestId | None, error: Json) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def read_messages(data: bytes) -> Message | list[Message]:
    """Read what a client sent: one message, or an array of them."""
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if deeper_than(MAX_DEPTH, data):
        raise BadRequest(f"The message is nested more than {MAX_DEPTH} deep.")
    try:
        if not data.startswith(b"["):
            return decode_leniently(data, MESSAGE, nan_as_null=False)
        array = decode_leniently(data, _MESSAGES, nan_as_null=False)
    except WrongShape as error:
        raise BadRequest(f"This is not a JSON-RPC message: {error}") from None
    except MalformedJson as error:
        raise BadRequest(f"This is not valid JSON: {error}", PARSE_ERROR) from None
    if not 0 < len(array) <= MAX_ARRAY_LENGTH:
        raise BadRequest(f"An array holds 1 to {MAX_ARRAY_LENGTH} messages.")
    return array


def meta_of(message: Message) -> Json:
    if message.jsonrpc != "2.0" or not (message.method or message.is_response):
        raise BadRequest('A message needs `"jsonrpc":"2.0"`, and a method or a result.')
    meta = message.params.get("_meta") if message.params else None
    if meta is not None and type(meta) is not dict:
        raise BadRequest("`_meta` must be an object.", INVALID_PARAMS)
    return meta or {}


def without_client_meta(params: Json, meta: Json) -> Json:
    """Drop the ``_meta`` keys that describe the client's connection, which no upstream should see."""
    if "_meta" not in params:
        return params
    kept = {
        key: value for key, value in meta.items() if key != "progressToken" and not key.startswith(RESERVED)
    }
    return {**params, "_meta": kept}


def salvage_id(data: bytes) -> int | None:
    """The id of a response that cannot be parsed, from where serialisers put it: first or last."""
    head, tail = data[:200], data[-200:]
    start = _RESPONSE_START.match(head)
    if start is None or not re.search(_VERSION, head + tail):
        return None
    match = start if start[1] else _ID_LAST.search(tail)
    return int(match[1]) if match else None


def object_in(container: Json, key: str) -> Json:
    """The object under ``key``, or an empty one if a peer put something else there."""
    value = value_of(container.get(key))
    return value if type(value) is dict else {}


def list_in(container: Json, key: str) -> list[Any]:
    value = value_of(container.get(key))
    return value if type(value) is list else []


def declares(capabilities: Json, extension: str) -> bool:
    return object_in(capabilities, "extensions").get(extension) is not None


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def tool_error(text: str) -> Json:
    return {"content": [text_block(text)], "isError": True}


def is_error(result: Json) -> bool:
    return "isError" in result and value_of(result["isError"]) is True
