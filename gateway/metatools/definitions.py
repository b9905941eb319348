"""What the model is told about the meta-tools. Clients cut a description at 2 KB and reject fancy schemas."""

from collections.abc import Mapping

from gateway.catalog.names import EXECUTE_TOOLS, READ_RESULT, READ_TOOLS, SEARCH_TOOLS
from gateway.config.endpoint import ToolSearchSettings
from gateway.metatools.inputs import DEFAULT_LIMIT, MAX_LIMIT
from gateway.protocol.codec import Json, clip

MAX_TEXT_BYTES = 2000
_MAX_RESULT_HINT = 500_000

_SEARCH = (
    "Find tools by what they do, or by name, and get their input schemas; then run them with "
    f"{EXECUTE_TOOLS}. An empty query browses. Servers: "
)
_EXECUTE = f"""\
Run tools found with {SEARCH_TOOLS}. Calls run in order and stop at the first error.
select: a JMESPath expression that returns only part of a result, such as "items[].name". \
JSON text is parsed first; for plain text there is split(@, `"\\n"`).
An argument value {{"$result":0,"select":"items[0].id"}} takes data from an earlier call of this batch \
(0 is the first) without showing it to you; without select, all of its data.
Output that is too large is saved under a resultId. Do not run those calls again; \
call {READ_RESULT} here, with arguments {{id, call?, offset?, find?}}: \
page on with nextOffset, find lines by literal text, or add select.
Images and audio follow the JSON; "attachment" is their index."""
_READ = f"Like {EXECUTE_TOOLS}, with the same input, but runs only read-only tools. Prefer it for reading."

_SEARCH_INPUT = {
    "type": "object",
    "properties": {
        "query": {"type": "string"},
        "server": {"type": "string", "description": "Only this server's tools"},
        "limit": {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT, "default": DEFAULT_LIMIT},
        "offset": {"type": "integer", "minimum": 0},
        "detail": {
            "type": "string",
            "enum": ["brief", "full", "all"],
            "description": "brief: no schemas; full (default); all: with output schemas",
        },
    },
}
_CALL_INPUT = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "arguments": {"type": "object", "additionalProperties": True},
        "select": {"type": "string"},
    },
    "required": ["name"],
}


def meta_tools(servers: Mapping[str, str], settings: ToolSearchSettings, read_only: bool) -> list[Json]:
    """``servers`` holds each upstream's description, by name."""
    calls = {"type": "array", "items": _CALL_INPUT, "minItems": 1, "maxItems": settings.max_tool_calls}
    batch = {"type": "object", "properties": {"calls": calls}, "required": ["calls"]}
    hints = {
        "anthropic/alwaysLoad": True,
        "anthropic/maxResultSizeChars": min(settings.max_output_bytes, _MAX_RESULT_HINT),
    }
    reads = {"readOnlyHint": True}
    tools = [
        (SEARCH_TOOLS, _naming(_SEARCH, servers), _SEARCH_INPUT, {**reads, "openWorldHint": False}),
        (EXECUTE_TOOLS, _EXECUTE, batch, {**(reads if read_only else {}), "openWorldHint": True}),
    ]
    if settings.read_tools:
        tools.append((READ_TOOLS, _READ, batch, {**reads, "openWorldHint": True}))
    return [
        {"name": name, "description": text, "inputSchema": schema, "annotations": annotations, "_meta": hints}
        for name, text, schema, annotations in tools
    ]


def instructions(servers: Mapping[str, str]) -> str:
    lead = f"Use {SEARCH_TOOLS} to find a tool and {EXECUTE_TOOLS} to run it. They reach these servers: "
    return _naming(lead, dict.fromkeys(servers, ""))


def _naming(lead: str, servers: Mapping[str, str]) -> str:
    """Descriptions shrink, and then go, before any name does."""
    for length in (300, 100, 40, 0):
        named = (f"{name} ({text[:length]})" if text[:length] else name for name, text in servers.items())
        text = lead + (", ".join(named) or "none") + "."
        if len(text.encode()) <= MAX_TEXT_BYTES:
            return text
    return clip(text, MAX_TEXT_BYTES - 20).rpartition(",")[0] + " and more."
