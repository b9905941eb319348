"""Converts one operation into a tool's definition, and into what a call needs to build its request."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from gateway.protocol.codec import Json, encode
from gateway.upstreams.openapi import bodies
from gateway.upstreams.openapi.bodies import Body
from gateway.upstreams.openapi.document import Document, Unusable, as_list, as_object, as_text
from gateway.upstreams.openapi.schemas import FILE, References, Schemas
from gateway.upstreams.openapi.styles import Parameter

BODY, CONTENT_TYPE = "body", "content_type"
READING_METHODS = ("GET", "HEAD")
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "deepObject", "spaceDelimited", "pipeDelimited", "tabDelimited"),
    "header": ("simple",),
    "cookie": ("form",),
}
_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}
_SWAGGER_DELIMITERS = {"ssv": " ", "pipes": "|", "tsv": "\t"}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# OpenAPI says to ignore the first three. The others would change how or where the request travels.
_NOT_THE_CALLERS = re.compile(
    r"accept|content-type|authorization|host|cookie|connection|upgrade|expect|te|proxy-.*"
    r"|content-length|(accept|content|transfer)-encoding|x-(http-method|method-override|http-method-override)"
)
# These hold credentials, or are shown in another form.
_NOT_SHOWN = re.compile(r"cookie|auth|key|secret|session|csrf|xsrf|access|^(link|location)$", re.IGNORECASE)
_PATH_NAME = re.compile(
    r"path|(file|package|page)_?name|branch|^(base|head|basehead|ref|tag|arn|ur[il])(_?name)?$|^\+|\+$",
    re.IGNORECASE,
)
_PATH_DESCRIPTION = re.compile(
    r"\b(path(?! param)|git ref|url.encoded|slash|ARN\b|name of .{0,14}(branch|package))", re.IGNORECASE
)
_ANNOTATIONS = {
    "GET": {"readOnlyHint": True},
    "HEAD": {"readOnlyHint": True},
    "DELETE": {"readOnlyHint": False, "destructiveHint": True},
}
_MAX_SUMMARY_LENGTH = 200
_PATH_CHARACTERS = "/%:@!$&'()*+,;="


@dataclass(frozen=True, slots=True)
class Operation:
    """What a call needs to know of one operation. It holds no schema, and nothing of the document."""

    name: str
    method: str
    base_path: str
    template: tuple[str, ...]  # The path: percent-encoded text, alternating with names of parameters.
    fixed_query: str
    parameters: dict[str, Parameter]  # By the name of the tool's argument.
    bodies: dict[str, Body]  # By media type. The first is the default.
    body_required: bool
    accept: str
    response_headers: tuple[str, ...]  # Those that the file describes, and that hold no credential.


class Converter:
    """Converts the operations of one document. Swagger's forms are first rewritten as OpenAPI 3's.

    ``configured`` holds the location and lower-case name of each parameter that the config sets. Those are
    left out of the tools, so that a caller can neither see nor replace them.
    """

    def __init__(self, document: Document, configured: frozenset[tuple[str, str]], schema_bytes: int) -> None:
        self._document, self._configured, self._schema_bytes = document, configured, schema_bytes
        self._schemas = Schemas(document)
        self._consumes, self._produces = document.get("consumes"), document.get("produces")

    def convert(
        self, name: str, method: str, path: str, base_path: str, node: Json, shared: Any
    ) -> tuple[Operation, Json]:
        """The operation and its tool. ``shared`` are the parameters of every operation on its path."""
        template, fixed_query = _template(path)
        declared = self._declared([*as_list(shared), *as_list(node.get("parameters"))], template[1::2])
        body = self._swagger_body(node, declared) or self._document.resolve(node.get("requestBody"))
        references: References = {}
        offered = self._offered_bodies(method, body, references)

        parameters: dict[str, Parameter] = {}
        properties: Json = {}
        for each in filter(self._is_argument, declared):
            argument = _argument_name(each, [*parameters, *((BODY, CONTENT_TYPE) if offered else ())])
            parameters[argument], properties[argument] = self._parameter(each, references)
        required = [argument for argument, parameter in parameters.items() if parameter.required]
        if body_required := bool(offered and body.get("required") is True):
            required.append(BODY)
        properties |= _body_arguments(offered, as_text(body.get("description")))

        schema: Json = {"type": "object", "properties": properties, "additionalProperties": False}
        if required:
            schema["required"] = required
        if references:
            schema["$defs"] = self._schemas.definitions(references, self._schema_bytes)
        tool = {
            "name": name,
            "description": _description(method, path, node),
            "inputSchema": schema,
            "annotations": _ANNOTATIONS.get(method, {"readOnlyHint": False}),
        }
        ways = {each.media_type: each for each, _ in offered}
        accept, shown = self._responses(node)
        return Operation(
            name, method, base_path, template, fixed_query, parameters, ways, body_required, accept, shown
        ), tool

    def _declared(self, nodes: list[Any], placeholders: tuple[str, ...]) -> list[Json]:
        """Those of the path come first. A placeholder that the file forgot to declare is a string."""
        found = {("path", name): {"in": "path", "name": name, "type": "string"} for name in placeholders}
        for node in map(self._document.resolve, nodes):
            location, name = as_text(node.get("in")), as_text(node.get("name"))
            if location not in (*_STYLES, "body", "formData") or not (name or location == "body"):
                raise Unusable(f"its parameter {name or 'without a name'} has no valid `name` and `in`")
            if location == "header" and not _HEADER_NAME.fullmatch(name):
                raise Unusable(f"its parameter {name!r} is not a valid header name")
            if location != "path" or name in placeholders:
                key = location, name.lower() if location == "header" else name
                found[key] = {**node, "in": location, "name": name}
        return list(found.values())

    def _is_argument(self, node: Json) -> bool:
        location, name = node["in"], node["name"].lower()
        if location == "header" and _NOT_THE_CALLERS.fullmatch(name):
            return False
        return location in _STYLES and (location, name) not in self._configured

    def _parameter(self, node: Json, references: References) -> tuple[Parameter, Json]:
        media_type, content = next(iter(as_object(node.get("content")).items()), ("", node))
        # Swagger has a parameter's schema keywords on the parameter itself.
        source = self._document.resolve(as_object(content).get("schema", node))
        schema = self._schemas.convert(source, references)
        if description := as_text(node.get("description")):
            schema["description"] = description
        if bodies.is_json(media_type):
            return Parameter(node["name"], node["in"], "json", required=_is_required(node)), schema
        return self._styled(node["name"], node["in"], node, source), schema

    def _styled(self, name: str, location: str, node: Json, schema: Json) -> Parameter:
        """``node`` is a parameter, or the encoding of a form's field."""
        styles = _STYLES.get(location, _STYLES["query"])
        style = node.get("style") or styles[0]
        if style not in styles:
            if schema.get("type") in ("array", "object"):
                raise Unusable(f"its parameter {name} has the style {style}, which a {location} cannot have")
            style = styles[0]
        explode, delimiter = node.get("explode", style == "form") is True, _DELIMITERS.get(style, ",")
        if self._document.is_swagger:
            collection = as_text(node.get("collectionFormat"))
            explode, delimiter = collection == "multi", _SWAGGER_DELIMITERS.get(collection, ",")
        keys, choices = frozenset(self._schemas.properties(schema)), self._schemas.choices(schema)
        free_form = any(
            each.get("additionalProperties") or (not keys and each.get("type", "object") == "object")
            for each in choices[1:] or choices
        )
        reserved = node.get("allowReserved") is True or node.get("x-multi-segment") is True
        return Parameter(
            name,
            location,
            "form" if style in _DELIMITERS else style,
            explode,
            delimiter,
            required=_is_required(node),
            allow_reserved=reserved,
            takes_slashes=reserved or (location == "path" and _sounds_like_a_path(name, node, schema)),
            keys=None if free_form else keys,
        )

    def _swagger_body(self, node: Json, declared: list[Json]) -> Json:
        consumes = [each for each in as_list(node.get("consumes") or self._consumes) if type(each) is str]
        for each in declared:
            if each["in"] == "body":
                return {**each, "content": dict.fromkeys(consumes or [bodies.JSON], each)}
        if not (fields := {each["name"]: each for each in declared if each["in"] == "formData"}):
            return {}
        kinds = set(map(bodies.kind_of, consumes))
        multipart = any(map(self._schemas.is_file, fields.values())) or kinds & {"form", "multipart"} == {
            "multipart"
        }
        required = [name for name, each in fields.items() if _is_required(each)]
        media = {
            "schema": {"type": "object", "properties": fields, "required": required},
            "encoding": {name: {**each, "style": "form"} for name, each in fields.items()},
        }
        return {
            "required": bool(required),
            "content": {bodies.MULTIPART if multipart else bodies.FORM: media},
        }

    def _offered_bodies(self, method: str, body: Json, references: References) -> list[tuple[Body, Json]]:
        """The ways to send the body, best first, with their schemas. Mere other spellings are left out."""
        content = as_object(body.get("content"))
        media_types = sorted(filter(bodies.MEDIA_TYPE.fullmatch, content), key=bodies.preference)
        if content and not media_types:
            raise Unusable(f"its body has no valid media type: {min(content)[:80]!r}")
        offered: list[tuple[Body, Json]] = []
        for media_type in media_types:
            media = as_object(content[media_type])
            if offered and media.get("schema") == as_object(content[media_types[0]]).get("schema"):
                best = offered[0][0]
                only_as_bytes = best.kind != "file" and bodies.kind_of(media_type) == "file"
                if only_as_bytes or bodies.essence(best.media_type) == bodies.JSON:
                    continue
            way, schema = self._body(media_type, media, references)
            # Stripe gives each GET an empty form.
            if method not in READING_METHODS or way.kind != "form" or schema.get("properties"):
                offered.append((way, schema))
        return offered

    def _body(self, media_type: str, media: Json, references: References) -> tuple[Body, Json]:
        source = self._document.resolve(media.get("schema"))
        if bodies.essence(media_type) in ("*/*", "application/*", "application/*+json"):
            media_type = "*/*" if self._schemas.is_file(source) else bodies.JSON
        kind = bodies.kind_of(media_type)
        if kind == "file":
            return Body(media_type, kind), {
                **FILE,
                "description": f"Sent as {media_type}. {FILE['description']}",
            }
        schema = self._schemas.convert(source, references)
        if "json-patch" in media_type and schema.get("type") == "object" and "properties" not in schema:
            schema = {"type": "array", "description": "A JSON Patch."}  # Kubernetes calls it an object.
        if kind in ("json", "yaml"):
            return Body(media_type, kind), schema
        fields = {
            name: self._document.resolve(each) for name, each in self._schemas.properties(source).items()
        }
        styles, part_types = {}, {}
        for name, encoding in as_object(media.get("encoding")).items():
            if not as_object(encoding).keys().isdisjoint(("style", "explode", "allowReserved")):
                styles[name] = self._styled(name, "form", encoding, fields.get(name, {}))
            elif bodies.MEDIA_TYPE.fullmatch(part_type := as_text(as_object(encoding).get("contentType"))):
                part_types[name] = part_type
        files = self._file_fields(fields) if kind == "multipart" else {}
        if files:
            # The combined schemas would still call a file a string, so their fields are gathered here.
            properties = {name: self._schemas.convert(each, references) for name, each in fields.items()}
            required = {"required": schema["required"]} if "required" in schema else {}
            schema = {"type": "object", "properties": properties | files, **required}
        return Body(media_type, kind, styles, part_types, frozenset(files)), schema

    def _file_fields(self, fields: Json) -> Json:
        files = {}
        for name, schema in fields.items():
            if self._schemas.is_file(schema):
                files[name] = FILE
            elif any(self._schemas.is_file(each.get("items")) for each in self._schemas.choices(schema)):
                files[name] = {"type": "array", "items": FILE}
        return files

    def _responses(self, node: Json) -> tuple[str, tuple[str, ...]]:
        """The Accept header, which prefers JSON and takes anything, and the response headers to show."""
        offered = [*as_list(node.get("produces") or self._produces)]
        headers: list[str] = []
        for status, response in as_object(node.get("responses")).items():
            if status.startswith("2"):
                with suppress(Unusable):  # A call works without the description of its response.
                    response = self._document.resolve(response)
                    offered += as_object(response.get("content"))
                    headers += as_object(response.get("headers"))
        valid = [each for each in offered if type(each) is str and bodies.MEDIA_TYPE.fullmatch(each)]
        best = min(valid, key=bodies.preference, default="*/*")
        shown = tuple(name for name in dict.fromkeys(headers) if not _NOT_SHOWN.search(name))
        return best if best == "*/*" else f"{best}, */*;q=0.5", shown


def _is_required(node: Json) -> bool:
    return node.get("in") == "path" or node.get("required") is True


def _sounds_like_a_path(name: str, node: Json, schema: Json) -> bool:
    """Few files mark the parameters that take slashes, so their own words and examples must tell."""
    samples = (node.get("example"), schema.get("example"), schema.get("default"), schema.get("enum"))
    return bool(
        _PATH_NAME.search(name)
        or _PATH_DESCRIPTION.search(as_text(node.get("description")))
        or any("/" in str(each) for each in samples)
        or "/" in as_text(schema.get("pattern")).replace("[^/", "")
    )


def _template(path: str) -> tuple[tuple[str, ...], str]:
    """Some files tell operations on one path apart by a fragment, or by a fixed query."""
    path, _, query = path.partition("#")[0].partition("?")
    if not {".", ".."}.isdisjoint(re.split(r"[/\\]", unquote(path))):
        raise Unusable("its path has a segment that is . or ..")
    pieces = PLACEHOLDER.split("/" + path.removeprefix("/"))
    if any("{" in text or "}" in text for text in pieces[::2]):
        raise Unusable("its path has an unmatched brace")
    pieces[::2] = [quote(text, safe=_PATH_CHARACTERS) for text in pieces[::2]]
    fixed = "&".join(pair for pair in query.split("&") if "{" not in pair)
    return tuple(pieces), quote(fixed, safe="=&%")


def _argument_name(node: Json, taken: list[str]) -> str:
    """Model providers refuse a tool whose argument has other characters, such as ``$filter`` or ``a[b]``."""
    name: str = node["name"]
    if re.search(r"[^\w.-]", name):
        name = re.sub(r"[^\w.-]+", "_", name).strip("_") or node["in"]
    while name in taken:
        name += f"_{node['in']}"
    return name


def _body_arguments(offered: list[tuple[Body, Json]], description: str) -> Json:
    if not offered:
        return {}
    schemas = list({encode(schema): schema for _, schema in offered}.values())
    body = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    arguments: Json = {BODY: {"description": description, **body} if description else body}
    if len(media_types := list(dict.fromkeys(way.media_type for way, _ in offered))) > 1:
        arguments[CONTENT_TYPE] = {"type": "string", "enum": media_types, "default": media_types[0]}
    return arguments


def tags_of(node: Json) -> tuple[str, ...]:
    return tuple(filter(None, map(as_text, as_list(node.get("tags")))))


def _description(method: str, path: str, node: Json) -> str:
    """The method, path and tags stand near the start, so that search indexes them and a pin covers them."""
    summary, details = as_text(node.get("summary")), as_text(node.get("description"))
    if summary == details or (not summary and len(details) <= _MAX_SUMMARY_LENGTH):
        summary, details = details, ""
    if summary[-1:].isalnum():  # Search shows a first sentence, which should not run on into the path.
        summary += "."
    route = f"{method} {path}"
    if tags := tags_of(node):
        route += f" ({', '.join(tags)})"
    if node.get("deprecated") is True:
        route += ", deprecated"
    return "\n".join(filter(None, [summary, route, details]))
