"""Turns an HTTP response into a tool's result."""

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Raw

from gateway.protocol.account import LARGE, Account
from gateway.protocol.codec import (
    FIELDS,
    Json,
    MalformedJson,
    compact,
    decode,
    decode_leniently,
    decoder,
    encode,
    encoded_size,
)
from gateway.protocol.messages import NOTICE_KEY, text_block, tool_error
from gateway.upstreams.openapi.bodies import essence, is_json
from gateway.upstreams.openapi.operations import READING_METHODS, Operation

_ONE_VALUE = decoder(Raw)
_LINK = re.compile(r'<([^<>]*)>[^<>]*?;\s*rel\s*=\s*(?:"[^"]*)?\bnext\b', re.IGNORECASE)
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([\w-]+)', re.IGNORECASE)
# The headers that a caller needs in order to go on. Others could carry a session or a credential.
_SHOWN_HEADERS = ("Retry-After", "X-Total-Count", "X-Next-Page", "Content-Range")
_SHOWN_FOR_HEAD = ("Content-Type", "Content-Length", "Last-Modified", "ETag")
_SHOWN_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # Those that models accept.
# A proxy gives 502 and 504 when it has lost the answer, and 302 may lead to the outcome or to a sign-in page.
_UNDECIDED = (302, 502, 504)


@dataclass(slots=True)
class HttpResponse:
    status: int
    headers: Mapping[str, str]  # Their names match in any case.
    links: str  # Every Link header.
    body: bytes
    cut_short: str = ""  # Why the body is incomplete, if it is.


async def result_of(
    operation: Operation, response: HttpResponse, absolute: Callable[[str], str], account: Account
) -> Json:
    """``absolute`` turns a link in the response into the URL that the caller may see."""
    facts, content_type = _facts(operation, response, absolute), response.headers.get("Content-Type", "")
    if (size := len(response.body)) <= LARGE:
        return _result(operation.method, response, facts, content_type)
    bare = replace(response, headers={})
    result = await account.run(size, _encoded_result, operation.method, bare, facts, content_type)
    account.add(max(encoded_size(result) - size, 0))
    return result


def _encoded_result(method: str, response: HttpResponse, facts: Json, content_type: str) -> Json:
    return decode(encode(_result(method, response, facts, content_type)), FIELDS)


def _result(method: str, response: HttpResponse, facts: Json, content_type: str) -> Json:
    if not _succeeded(method, response.status):
        return _error(method, response, facts, content_type)
    if not response.body:
        return _structured(facts)
    if (is_json(content_type) or not content_type) and not response.cut_short:
        try:
            value = decode_leniently(
                response.body.removeprefix(b"\xef\xbb\xbf"), _ONE_VALUE, nan_as_null=True
            )
            return _structured({**facts, "body": Raw(compact(value))})
        except MalformedJson:
            pass  # It is shown as the text that it is, such as JSON lines.
    blocks = _blocks(response, content_type)
    if facts != {"status": 200}:
        blocks.append({**text_block(encode(facts).decode()), "_meta": {NOTICE_KEY: True}})
    return {"content": blocks, "isError": len(blocks) == 1 and bool(response.cut_short)}


def _succeeded(method: str, status: int) -> bool:
    """A write that is redirected did not run, unless the redirect points to its outcome."""
    return status < 300 or status in (303, 304) or (status < 400 and method in READING_METHODS)


def _facts(operation: Operation, response: HttpResponse, absolute: Callable[[str], str]) -> Json:
    facts: Json = {"status": response.status}
    if link := _LINK.search(response.links):
        facts["next"] = absolute(link[1])
    if "Location" in response.headers:
        facts["location"] = absolute(response.headers["Location"])
    shown = _SHOWN_HEADERS + (_SHOWN_FOR_HEAD if operation.method == "HEAD" else operation.response_headers)
    if headers := {name: _printable(response.headers[name]) for name in shown if name in response.headers}:
        facts["headers"] = headers
    if response.cut_short:
        facts["truncated"] = response.cut_short
    return facts


def _printable(header: str) -> str:
    return header.encode(errors="replace").decode()


def _structured(value: Json) -> Json:
    text = encode(value)
    return {"content": [text_block(text.decode())], "structuredContent": Raw(text), "isError": False}


def _error(method: str, response: HttpResponse, facts: Json, content_type: str) -> Json:
    summary = f"HTTP {facts.pop('status')}"
    if facts:
        summary += f" {encode(facts).decode()}"
    if response.status in _UNDECIDED and method not in READING_METHODS:
        summary += ". Its outcome is unknown: it may have run"
    text = _text(response, content_type)
    body = f"({len(response.body)} bytes that are not text)" if text is None else text.strip()
    return tool_error(f"{summary}: {body}" if body else summary)


def _blocks(response: HttpResponse, content_type: str) -> list[Any]:
    media_type = essence(_printable(content_type))
    is_media = media_type in _SHOWN_IMAGES or media_type.startswith("audio/")
    if not is_media and (text := _text(response, content_type)) is not None:
        return [text_block(text)]
    if response.cut_short:
        return []  # Part of a file is of no use, and could be taken for the whole.
    data = base64.b64encode(response.body).decode()
    if is_media:
        return [{"type": media_type.partition("/")[0], "data": data, "mimeType": media_type}]
    resource = {"uri": "urn:toolway:response", "mimeType": media_type or "application/octet-stream"}
    return [{"type": "resource", "resource": {**resource, "blob": data}}]


def _text(response: HttpResponse, content_type: str) -> str | None:
    """None if the body is not text. Services often send text as a file, so the bytes decide."""
    charset = _CHARSET.search(content_type)
    declared = charset or is_json(content_type) or essence(content_type).startswith("text/")
    try:
        text = response.body.decode(charset[1] if charset else "utf-8", "replace" if declared else "strict")
    except (LookupError, UnicodeError):
        return None
    return text if declared or "\0" not in text else None
