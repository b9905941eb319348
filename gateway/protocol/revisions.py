"""What differs between revisions, and how a newer result is shown to an older client."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from gateway.protocol import errors, messages
from gateway.protocol import headers as mcp
from gateway.protocol.codec import FIELDS, Json, compact, decode, encode, value_of
from gateway.protocol.errors import BadRequest, RpcError
from gateway.protocol.messages import IDENTIFICATION, SERVER_INFO_KEY, list_in, object_in, text_block
from gateway.protocol.mirror import has_mirror

# Revisions are dates, so they compare as strings.
MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
SUPPORTED = (MODERN, *LEGACY)
WITH_AUDIO = WITH_ARRAYS = "2025-03-26"
WITH_STRUCTURE = "2025-06-18"

MAY_ASK = frozenset({"tools/call", "prompts/get", "resources/read"})
_CACHEABLE = frozenset(
    {
        "server/discover",
        "tools/list",
        "prompts/list",
        "resources/list",
        "resources/templates/list",
        "resources/read",
        "resources/directory/read",
        "skills/list",
        "skills/get",
    }
)
_MODERN_FIELDS = ("resultType", "ttlMs", "cacheScope")
_OUR_META = Raw(encode({SERVER_INFO_KEY: IDENTIFICATION}))
_ONLY_SERVER_INFO = encode({SERVER_INFO_KEY: {}})[:-2]


def is_modern(meta: Json, headers: Mapping[str, str] | None) -> bool:
    if messages.VERSION_KEY in meta:
        return True
    return headers is not None and headers.get(mcp.VERSION, LEGACY[0]).strip() not in LEGACY


def modern_terms(
    method: str, params: Json, meta: Json, headers: Mapping[str, str] | None
) -> tuple[Json, str | None]:
    """Check a modern request's ``_meta`` and headers, and return the client's capabilities and log level."""
    version, capabilities = meta.get(messages.VERSION_KEY), meta.get(messages.CAPABILITIES_KEY)
    if type(version) is not str or type(capabilities) is not dict:
        needed = f"{messages.VERSION_KEY} and {messages.CAPABILITIES_KEY}"
        versions = ", ".join(SUPPORTED)
        raise BadRequest(
            f"`_meta` needs {needed}. The supported versions are {versions}.", errors.INVALID_PARAMS
        )
    if headers is not None:
        mcp.check_request_headers(headers, version, method, params)
    if version != MODERN:
        data = {"supported": SUPPORTED, "requested": version}
        raise BadRequest("This protocol version is not supported.", errors.UNSUPPORTED_VERSION, data)
    if (level := meta.get(messages.LOG_LEVEL_KEY)) is not None and level not in messages.LOG_LEVELS:
        raise RpcError(
            errors.INVALID_PARAMS, f"The log level must be one of: {', '.join(messages.LOG_LEVELS)}."
        )
    return capabilities, level


def drop_server_info(result: Json) -> None:
    """Remove an upstream's name, which belongs to that hop."""
    text = bytes(result["_meta"])
    if not (text.startswith(_ONLY_SERVER_INFO) and text.count(b"}") == 2 and text.endswith(b"}}")):
        meta = object_in(result, "_meta")
        meta.pop(SERVER_INFO_KEY, None)
        if meta:
            result["_meta"] = meta
            return
    del result["_meta"]


def adapt_result(method: str, result: Json, version: str) -> Json:
    """Make ``result``, in place, valid for a client of ``version``."""
    if version == MODERN:
        if result.setdefault("resultType", "complete") == "complete" and method in _CACHEABLE:
            result.setdefault("ttlMs", 0)
            result["cacheScope"] = "private"  # What a caller sees depends on their policy.
        own = object_in(result, "_meta") if "_meta" in result else None
        result["_meta"] = {**own, SERVER_INFO_KEY: IDENTIFICATION} if own else _OUR_META
        return result
    for field in _MODERN_FIELDS:
        result.pop(field, None)
    if method == "tools/call":
        if "structuredContent" in result:
            _adapt_structured(result, version)
        if version < WITH_STRUCTURE:
            result["content"] = [_older_block(block, version) for block in list_in(result, "content")]
    elif method == "prompts/get" and version < WITH_STRUCTURE:
        result["messages"] = messages = list_in(result, "messages")
        for message in messages:
            if isinstance(message, dict):
                message["content"] = _older_block(message.get("content"), version)
    return result


def needs_rewriting(result: Json, version: str) -> bool:
    """Whether ``adapt_result`` would have to read a result's content, and not only relabel it."""
    structured = result.get("structuredContent", b"{")
    return version < WITH_STRUCTURE or (version != MODERN and memoryview(structured)[0] != ord("{"))


def adapt_large_result(method: str, result: Json, version: str) -> Json:
    """For a worker, which hands the values back undecoded."""
    return decode(encode(adapt_result(method, result, version)), FIELDS)


def _adapt_structured(result: Json, version: str) -> None:
    """Where the client cannot read ``structuredContent``, a text block must carry it."""
    if version >= WITH_STRUCTURE and memoryview(result["structuredContent"])[0] == ord("{"):
        return
    text = compact(result.pop("structuredContent"))
    blocks = list_in(result, "content")
    if text != b"null" and not has_mirror(blocks, text):
        result["content"] = [*blocks, text_block(text.decode())]


def _older_block(block: Any, version: str) -> Any:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind == "resource_link":
        return text_block(encode(block).decode())
    if kind == "audio" and version < WITH_AUDIO:
        sound = {"uri": "toolway://audio", "mimeType": block.get("mimeType"), "blob": block.get("data")}
        return {"type": "resource", "resource": sound}
    return block


def adapt_tool(definition: Json, version: str) -> Json:
    """Legacy clients reject a whole list over one ``outputSchema`` that is not an object's."""
    if version == MODERN or "outputSchema" not in definition:
        return definition
    if version >= WITH_STRUCTURE and value_of(definition["outputSchema"]).get("type") == "object":
        return definition
    return {key: value for key, value in definition.items() if key != "outputSchema"}


def adapt_error(error: RpcError, version: str) -> Json:
    body = error.body()
    if version != MODERN:
        return {**body, "code": errors.INVALID_REQUEST} if error.code in errors.MODERN_CODES else body
    if error.code == errors.RESOURCE_NOT_FOUND:
        return {**body, "code": errors.INVALID_PARAMS}
    reserved = -32099 <= error.code <= -32000 and error.code not in errors.MODERN_CODES
    return {**body, "code": errors.INTERNAL_ERROR} if reserved else body
