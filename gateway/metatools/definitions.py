"""The meta-tools' interface: what the model is told about them, and how their input is read.

Clients cut a description at 2 KB and reject elaborate schemas, so both are kept short and plain.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo
from rapidfuzz.distance import OSA

from gateway.catalog.names import EXECUTE_TOOLS, READ_RESULT, READ_TOOLS, SEARCH_TOOLS
from gateway.config.endpoint import ToolSearchSettings
from gateway.protocol.codec import Json, MalformedJson, clip, deeper_than, parse
from gateway.protocol.messages import MAX_DEPTH

DEFAULT_LIMIT, MAX_LIMIT = 10, 50
MAX_QUERY_LENGTH = 4096
MAX_SCRIPT_LENGTH = 2**17

_MAX_KEY_LENGTH = 100
_NOT_SPELLING = re.compile(r"(?<=[a-z0-9])[-_ ](?=[a-z0-9])")
_PROBLEMS = {"extra_forbidden": "unknown key", "missing": "is required", "model_type": "should be an object"}

MAX_TEXT_BYTES = 2000
_MAX_RESULT_HINT = 500_000

_SEARCH = (
    f"Find tools by what they do, then run them with {EXECUTE_TOOLS}. The best come with their input "
    "schemas, and the next ones under more; search for those by name to get theirs. "
    "An empty query browses. Servers: "
)
_EXECUTE = f"""\
Run tools found with {SEARCH_TOOLS}. Calls run in order and stop at the first error.
select: a JMESPath expression that returns only part of a result, such as "items[].name". \
JSON text is parsed first; for plain text there is split(@, '\\n').
An argument value {{"$result":0,"select":"items[0].id"}} takes data from an earlier call of this batch \
(0 is the first), or from a resultId, without showing it to you; without select, all of its data.
Output that is too large is saved under a resultId. Do not run those calls again; \
call {READ_RESULT} here, with arguments {{id, call?, offset?, limit? (lines), find?, context?, \
ignoreCase?, regex?}}, or add select.
Images and audio follow the JSON; "attachment" is their index."""
_SCRIPT = """
For loops, joins or parallel calls, give script in place of calls: Python with top-level await and return. \
await shop__get_order(id=7) or await call(name, arguments) gives the result's data, with JSON text parsed \
and other text as a str; an error raises. asyncio.gather runs calls side by side. It has json, re and the \
like, but no files or network. If it fails, saved(resultId, n) gives call n's data; never repeat a write."""
_READ = f"Like {EXECUTE_TOOLS}, with the same input, but runs only read-only tools. Prefer it for reading."

_SEARCH_SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string"},
        "server": {"type": "string", "description": "Only this server's tools"},
        "limit": {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT},
        "offset": {"type": "integer", "minimum": 0},
        "detail": {
            "type": "string",
            "enum": ["brief", "full", "all"],
            "description": "brief: no schemas; full; all: with output schemas",
        },
        "expand": {"type": "string", "description": "Open a shortened tool"},
    },
}
# `additionalProperties` has to be there, or OpenAI's strict mode leaves `arguments` with no key at all. It is
# written as the schema that allows anything, because google-genai cannot read `true` in its place.
_CALL_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "arguments": {"type": "object", "additionalProperties": {}},
        "select": {"type": "string"},
    },
    "required": ["name"],
}


def meta_tools(servers: Mapping[str, str], settings: ToolSearchSettings, read_only: bool) -> list[Json]:
    """``servers`` holds each upstream's description, by name."""
    calls = {"type": "array", "items": _CALL_SCHEMA, "minItems": 1, "maxItems": settings.max_tool_calls}
    batch: Json = {"type": "object", "properties": {"calls": calls}, "required": ["calls"]}
    execute = _EXECUTE
    if settings.scripts:  # Model APIs refuse `oneOf` at the top, so the schema cannot say "one of the two".
        batch = {"type": "object", "properties": {"calls": calls, "script": {"type": "string"}}}
        execute += _SCRIPT
    hints = {
        "anthropic/alwaysLoad": True,
        "anthropic/maxResultSizeChars": min(settings.max_output_bytes, _MAX_RESULT_HINT),
    }
    reads = {"readOnlyHint": True}
    tools = [
        (SEARCH_TOOLS, _with_servers(_SEARCH, servers), _SEARCH_SCHEMA, {**reads, "openWorldHint": False}),
        (EXECUTE_TOOLS, execute, batch, {**(reads if read_only else {}), "openWorldHint": True}),
    ]
    if settings.read_tools:
        tools.append((READ_TOOLS, _READ, batch, {**reads, "openWorldHint": True}))
    return [
        {"name": name, "description": text, "inputSchema": schema, "annotations": annotations, "_meta": hints}
        for name, text, schema, annotations in tools
    ]


def instructions(servers: Mapping[str, str]) -> str:
    lead = f"Use {SEARCH_TOOLS} to find a tool and {EXECUTE_TOOLS} to run it. They reach these servers: "
    return _with_servers(lead, dict.fromkeys(servers, ""))


def _with_servers(lead: str, servers: Mapping[str, str]) -> str:
    """Descriptions shrink, and then go, before any name does."""
    for length in (300, 100, 40, 0):
        named = (f"{name} ({text[:length]})" if text[:length] else name for name, text in servers.items())
        text = lead + (", ".join(named) or "none") + "."
        if len(text.encode()) <= MAX_TEXT_BYTES:
            return text
    return clip(text, MAX_TEXT_BYTES - 20).rpartition(",")[0] + " and more."


class InvalidInput(Exception):
    def __init__(self, problem: str, shape: str) -> None:
        super().__init__(f"{problem}. Expected {shape}")
        self.problem, self.shape = problem, shape


def near_miss(key: str, names: Iterable[str], typos: bool = True) -> str | None:
    """The name that an unknown key was surely meant for: the same in another style, or one typo away."""
    if len(key) > _MAX_KEY_LENGTH:
        return None
    plain = _NOT_SPELLING.sub("", key.lower())
    for name in names:
        other = _NOT_SPELLING.sub("", name.lower())
        # Short words and numbered keys, such as `to` and `top` or `line1` and `line2`, differ on purpose.
        may_be_typo = typos and min(len(plain), len(other)) >= 4 and (plain + other).isalpha()
        if plain == other or (may_be_typo and OSA.distance(plain, other, score_cutoff=1) == 1):
            return name
    return None


def from_json_text(value: Any) -> Any:
    """Models often send an object or an array as JSON text."""
    if type(value) is not str:
        return value
    if deeper_than(MAX_DEPTH, value.encode()):
        raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    try:
        return parse(value)
    except MalformedJson as error:
        raise ValueError(f"is text, and not valid JSON ({error})") from None


class _Input(BaseModel):
    """Input that does not fit is refused with ``shape``, which shows the model the right form."""

    model_config = ConfigDict(extra="forbid", defer_build=True)
    shape: ClassVar[str]
    # Clients add keys of their own to every tool's arguments, such as Gemini CLI's `wait_for_previous`. Where
    # this is set, unknown keys are dropped, except near misses and these likely mistakes.
    mistaken_keys: ClassVar[frozenset[str] | None] = None

    @classmethod
    def _without_foreign_keys(cls, arguments: Any) -> Any:
        if (
            cls.mistaken_keys is None
            or type(arguments) is not dict
            or arguments.keys() <= cls.model_fields.keys()
        ):
            return arguments
        absent = [name for name in cls.model_fields if name not in arguments]
        if not cls.is_complete(arguments):  # It is refused anyway, and the unknown key may be the cause.
            return arguments
        return {
            key: value
            for key, value in arguments.items()
            if key in cls.model_fields or key in cls.mistaken_keys or near_miss(key, absent)
        }

    @classmethod
    def is_complete(cls, arguments: Json) -> bool:
        return True

    @classmethod
    def read(cls, arguments: Any, **limits: int) -> Self:
        if type(arguments) is dict and None in arguments.values():  # Strict clients send null for "absent".
            arguments = {key: value for key, value in arguments.items() if value is not None}
        try:
            given = {} if arguments is None else from_json_text(arguments)
            return cls.model_validate(cls._without_foreign_keys(given), context=limits)
        except ValidationError as invalid:
            problems = [
                f"{'.'.join(map(str, error['loc']))[:60] or 'the input'}: "
                + _PROBLEMS.get(error["type"], error["msg"].removeprefix("Value error, "))
                for error in invalid.errors(include_input=False, include_url=False)[:3]
            ]
            raise InvalidInput("; ".join(problems), cls.shape) from None
        except ValueError as error:
            raise InvalidInput(f"the input {error}", cls.shape) from None


class Search(_Input):
    shape = "{query?, server?, limit?: 1-50, offset?, detail?: brief|full|all, expand?}"
    mistaken_keys = frozenset({"q", "search", "search_query", "keyword", "keywords", "text", "term", "name"})

    query: str = Field("", max_length=MAX_QUERY_LENGTH)
    server: str = ""
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=MAX_LIMIT)
    offset: int = Field(0, ge=0, le=10**9)
    detail: Literal["brief", "full", "all"] = "full"
    expand: str = Field("", max_length=MAX_QUERY_LENGTH)


class Call(_Input):
    name: str = Field(min_length=1, max_length=1024)
    arguments: Annotated[dict[str, Any] | None, BeforeValidator(from_json_text)] = None
    select: str | None = None


def _counted_calls(calls: Any, info: ValidationInfo) -> Any:
    """Counted before any is read, so that the refusal is quick."""
    if type(calls := from_json_text(calls)) is not list:
        return calls
    if info.context and len(calls) > (most := info.context["max_calls"]):
        raise ValueError(f"at most {most} in one batch, and this has {len(calls)}")
    return [from_json_text(call) for call in calls]


class Batch(_Input):
    shape = '{"calls":[{"name":"TOOL","arguments":{...},"select"?:"JMESPATH"}]}'
    mistaken_keys = frozenset({"name", "arguments", "args", "select", "script"})

    calls: Annotated[list[Call], Field(min_length=1, fail_fast=True), BeforeValidator(_counted_calls)]

    @classmethod
    def is_complete(cls, arguments: Json) -> bool:
        return "calls" in arguments


class Script(_Input):
    """A script, which ``execute_tools`` takes in place of a batch's calls."""

    shape = '{"script":"PYTHON"}'
    mistaken_keys = Batch.mistaken_keys

    script: str = Field(max_length=MAX_SCRIPT_LENGTH)


def read_work(arguments: Any, settings: ToolSearchSettings) -> Batch | Script:
    """The input of ``execute_tools``. Some clients send every field, so an empty one counts as absent."""
    with suppress(ValueError):  # It is raised again below, with the right shape.
        arguments = from_json_text(arguments)
    if settings.scripts and type(arguments) is dict and arguments.get("script") is not None:
        if not arguments.get("calls"):
            return Script.read({**arguments, "calls": None})
        if arguments["script"]:
            raise InvalidInput(
                "give either calls or script, and not both", f"{Batch.shape} or {Script.shape}"
            )
        arguments = {**arguments, "script": None}
    try:
        return Batch.read(arguments, max_calls=settings.max_tool_calls)
    except InvalidInput as error:
        may_be_script = settings.scripts and "calls: is required" in error.problem
        raise (
            InvalidInput(error.problem, f"{Batch.shape} or {Script.shape}") if may_be_script else error
        ) from None


class Reading(_Input):
    shape = '{"id":"RESULT_ID", and any of call, offset, limit, find, context, ignoreCase, regex}'

    id: str = Field(max_length=100)
    call: int | None = Field(None, ge=0)
    offset: int = Field(0, ge=0)
    limit: int | None = Field(None, ge=1, le=10**9)
    find: str = Field("", max_length=MAX_QUERY_LENGTH)
    context: int = Field(0, ge=0, le=100)
    ignore_case: bool = Field(False, alias="ignoreCase")
    regex: bool = False
    cancel: bool = False  # Stop the work, if the id is that of a `StillRunning` answer.
