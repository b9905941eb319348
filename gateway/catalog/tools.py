"""One tool: from the definition that an upstream sent to the one that is published."""

from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Raw

from gateway.catalog.fixed import divide_schema
from gateway.catalog.names import Names, published_name
from gateway.config.upstream import ToolOverride, UpstreamSettings
from gateway.protocol.codec import (
    FIELDS,
    Json,
    MalformedJson,
    compact,
    decode,
    deeper_than,
    encode,
    parse,
    value_of,
)
from gateway.protocol.headers import Marks, marks_of
from gateway.protocol.mending import mend_tool
from gateway.protocol.messages import MAX_DEPTH, object_in

_OPTIONAL = {"title": '"', "description": '"', "annotations": "{", "_meta": "{", "outputSchema": "{"}
_NO_ARGUMENTS = Raw(b'{"type":"object","properties":{}}')
_NO_MARKS: Marks = {}
_AS_IT_IS = ToolOverride.model_construct()


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Tool:
    """A published tool: its names, its definition, and what the config says about calling it."""

    upstream: str
    original: str
    short_name: str  # The original, or what the config renames it to.
    name: str
    names: Names
    definition: Json  # Its values are still ``Raw``.
    exposed: bool
    searchable: bool
    read_only: bool
    destructive: bool
    confirm: bool
    checked: bool
    marks: Marks
    app_uri: str | None  # The page that a host shows for it.
    for_model: bool
    for_app: bool  # Whether its server's pages may call it.
    needs_task: bool
    fixed: Json = field(default_factory=dict)  # The arguments that the config fixes, with their blanks.
    fixed_part: "Tool | None" = None  # This tool with a schema of those arguments alone, to check them by.

    def text(self, key: str) -> str:
        text: str = value_of(self.definition.get(key, ""))
        return text


def shape_tool(names: Names, prefix: str, settings: UpstreamSettings, fields: Json, modern: bool) -> Tool:
    """Raises ``ValueError``, with the reason, for a tool that cannot be published."""
    upstream, original, definition = names.upstream, names.original, _well_formed(fields, modern)
    override = settings.tools.get(original, _AS_IT_IS)
    definition["name"] = name = published_name(prefix, override.name or original)
    if override.description is not None:
        definition["description"] = Raw(encode(override.description))

    annotations = object_in(definition, "annotations")
    read_only = annotations.get("readOnlyHint") is True
    if settings.read_only_tools is not None and read_only != names.granted_by(settings.read_only_tools):
        read_only = not read_only
        definition["annotations"] = Raw(encode({**annotations, "readOnlyHint": read_only}))

    meta = object_in(definition, "_meta")
    app = object_in(meta, "ui")
    app_uri = app.get("resourceUri", meta.get("ui/resourceUri"))  # The second is the older spelling.
    audience = app["visibility"] if isinstance(app.get("visibility"), list) else ["model", "app"]
    exposed = "model" in audience and names.granted_by(settings.expose)
    if (exposed or app) and "outputSchema" in definition and not _compiles(definition["outputSchema"]):
        del definition["outputSchema"]  # Clients compile these as they list, and one failure costs the list.
    # Marks only matter on an HTTP hop: the upstream's, or the client's for an exposed tool.
    marked = (exposed or settings.url) and b"x-mcp-header" in bytes(definition["inputSchema"])
    # The gateway drives the task, so to a client this is a plain tool.
    needs_task = object_in(definition, "execution").get("taskSupport") == "required"
    if needs_task:
        del definition["execution"]
    tool = Tool(
        upstream,
        original,
        override.name or original,
        name,
        names,
        definition,
        exposed=exposed,
        searchable=not exposed and "model" in audience,
        read_only=read_only,
        # The specification gives this hint a meaning only for a tool that is not read-only.
        destructive=annotations.get("destructiveHint") is True and not read_only,
        confirm=names.restricted_by(settings.confirm),
        checked=settings.check_arguments,
        marks=marks_of(parse(definition["inputSchema"])) if marked else _NO_MARKS,
        app_uri=app_uri if isinstance(app_uri, str) else None,
        for_model="model" in audience,
        for_app="app" in audience,
        needs_task=needs_task,
    )
    if not override.arguments:
        return tool
    published, own = (
        {**definition, "inputSchema": Raw(encode(schema))}
        for schema in divide_schema(parse(definition["inputSchema"]), override.arguments)
    )
    fixed_part = replace(tool, definition=own, checked=True)
    return replace(tool, definition=published, fixed=override.arguments, fixed_part=fixed_part)


def _well_formed(fields: Json, modern: bool) -> Json:
    """Strict clients reject a whole list over one bad field, so each is mended or its tool withheld."""
    definition = {key: value for key, value in fields.items() if _first(value) != "n"}  # Not null.
    for key, opening in _OPTIONAL.items():
        if key in definition and _first(definition[key]) != opening:
            raise ValueError(f"its {key} is not {'an object' if opening == '{' else 'text'}")
    for key, value in definition.items():  # What search could not read later would fail it for every tool.
        if deeper_than(MAX_DEPTH, compact(value)):
            raise ValueError(f"its {key[:40]} is nested more than {MAX_DEPTH} deep")
    try:
        schema = decode(definition.setdefault("inputSchema", _NO_ARGUMENTS), FIELDS)
    except MalformedJson:
        raise ValueError("its inputSchema is not an object") from None
    kind = value_of(schema.get("type"))
    if kind != "object":
        if kind is not None and not (isinstance(kind, list) and "object" in kind):
            raise ValueError("its inputSchema does not describe an object")
        definition["inputSchema"] = Raw(encode({**schema, "type": "object"}))
    if "outputSchema" in definition:
        output = decode(definition["outputSchema"], FIELDS)
        # A modern tool may return any JSON value.
        if "type" not in output and (not modern or "properties" in output):
            definition["outputSchema"] = Raw(encode({**output, "type": "object"}))
    return mend_tool(definition)


def _compiles(schema: Raw) -> bool:
    import jsonschema_rs  # It is large, and only exposed tools with an output schema need it here.

    def refuse(uri: str) -> Any:
        raise ValueError("a schema's references are never fetched")

    try:
        jsonschema_rs.validator_for(parse(schema), retriever=refuse)
    except (ValueError, jsonschema_rs.ReferencingError):
        return False
    return True


def _first(value: Any) -> str:
    return chr(memoryview(value)[0])
