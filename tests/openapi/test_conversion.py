"""From an OpenAPI file to tools."""

import json

import jsonschema_rs
import pytest
import yaml

from gateway.upstreams.openapi.document import Unusable
from gateway.upstreams.openapi.service import MAX_SCHEMA_BYTES
from tests.openapi.rig import (
    INTEGER,
    STRING,
    body,
    document,
    objects,
    operation,
    parameter,
    service_of,
    tools_of,
)

PET = {"$ref": "#/components/schemas/Pet"}
SHOP = document({"/pets/{id}": {"get": operation("getPet", parameter("id", "path"), summary="Café ☕")}})


def posting(schema, **schemas):
    post = operation(requestBody=body("application/json", schema))
    return document({"/": {"post": post}}, components={"schemas": schemas})


def accepts(file, value):
    return jsonschema_rs.is_valid(tools_of(file)["op"]["inputSchema"], {"body": value})


def test_an_operation_becomes_a_tool():
    put = operation(
        "pets/update",
        parameter("dry", schema={"type": "boolean"}, description="Only pretend."),
        summary="Update a pet",
        description="It replaces every field.",
        tags=["pets", "admin"],
        requestBody={"required": True, **body("application/json", objects(name=STRING))},
    )
    file = document({"/pets/{id}": {"parameters": [parameter("id", "path", INTEGER)], "put": put}})
    assert tools_of(file)["pets/update"] == {
        "name": "pets/update",
        "description": "Update a pet.\nPUT /pets/{id} (pets, admin)\nIt replaces every field.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "id": INTEGER,
                "dry": {"type": "boolean", "description": "Only pretend."},
                "body": objects(name=STRING),
            },
            "additionalProperties": False,
            "required": ["id", "body"],
        },
        "annotations": {"readOnlyHint": False},
    }


def test_the_method_decides_the_hints_and_names_an_operation_without_an_id():
    tools = tools_of(document({"/pets/{id}": {"get": {}, "head": {}, "delete": {}}}))
    assert {name: tool["annotations"] for name, tool in tools.items()} == {
        "get_pets_id": {"readOnlyHint": True},
        "head_pets_id": {"readOnlyHint": True},
        "delete_pets_id": {"readOnlyHint": False, "destructiveHint": True},
    }


def test_names_that_would_be_published_alike_are_told_apart():
    file = document(
        {"/a": {"get": operation("x.y")}, "/b": {"get": operation("x/y"), "put": operation("x.y")}}
    )
    assert list(tools_of(file)) == ["x.y", "x/y_get_b", "x.y_put_b"]


def test_arguments_that_clash_or_have_odd_names_are_renamed():
    parameters = [parameter("path"), parameter("path", "path"), parameter("body"), parameter("page[size]")]
    post = operation("op", *parameters, parameter("Host", "header"), requestBody=body("text/plain", STRING))
    properties = tools_of(document({"/{path}": {"post": post}}))["op"]["inputSchema"]["properties"]
    assert list(properties) == ["path", "path_query", "body_query", "page_size", "body"]


def test_a_cycle_stays_a_cycle_and_is_checked_at_any_depth():
    owner = {"$ref": "#/components/schemas/Owner"}
    file = posting(PET, Pet=objects(owner=owner, age=INTEGER), Owner=objects(pet=PET), Unused=STRING)
    assert list(tools_of(file)["op"]["inputSchema"]["$defs"]) == ["Owner", "Pet"]
    assert accepts(file, {"owner": {"pet": {"owner": {"pet": {"age": 3}}}}})
    assert not accepts(file, {"owner": {"pet": {"owner": {"pet": {"age": "three"}}}}})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"allOf": [PET], "nullable": True}, None, 1),
        ({"type": ["string", "null"]}, None, 1),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "integer", "exclusiveMaximum": 2}, 1, 2),
        ({"oneOf": [objects(a=STRING), objects(b=STRING)]}, {"a": "both branches fit"}, 1),
        (
            {**objects(id={**INTEGER, "readOnly": True}, name=STRING), "required": ["id", "name"]},
            {"name": ""},
            {},
        ),
        ({"type": "string", "format": "int-or-string"}, 80, True),
        ({"type": "string", "enum": [1, True]}, "true", 1),
        ({"type": "string", "required": True, "maxLength": "9"}, "a", 1),
        ({"$ref": "#/components/schemas/Pet/properties/a~1b"}, 1, "a"),
    ],
)
def test_a_schema_means_what_its_author_meant(schema, good, bad):
    file = posting(objects(value=schema), Pet=objects(**{"a/b": INTEGER}))
    assert accepts(file, {"value": good})
    assert not accepts(file, {"value": bad})


def test_schemas_past_the_size_limit_accept_anything():
    def link(n):
        return {"$ref": f"#/components/schemas/S{n % 2000}"}

    chain = {f"S{n}": {**objects(next=link(n + 1)), "description": "x" * 1000} for n in range(2000)}
    (tool,) = service_of(posting(link(0), **chain)).tools
    assert len(tool) < MAX_SCHEMA_BYTES * 1.02
    assert not accepts(posting(link(0), **chain), {"next": {"next": 1}})


@pytest.mark.parametrize(
    ("path", "bad", "reason"),
    [
        ("/b", operation("bad", {"$ref": "other.yaml#/x"}), "other.yaml#/x, outside the file"),
        ("/b", operation("bad", parameter("a", schema=objects(x=PET))), "Pet, which is not in the file"),
        ("/b", operation("bad", {"$ref": "#/paths/~1b/get/parameters/0"}), "in a circle"),
        ("/b", operation("bad", {"name": "a"}), "no valid `name` and `in`"),
        ("/b", operation("bad", parameter("a: b", "header")), "not a valid header name"),
        (
            "/b",
            operation("bad", servers=[{"url": "https://uploads.invalid"}]),
            "another host, uploads.invalid",
        ),
        ("/b", operation("bad", requestBody=body("a/b\r\nX: y", STRING)), "no valid media type"),
        ("/%2e%2e/b", operation("bad"), "segment that is . or .."),
        ("/{b", operation("bad"), "unmatched brace"),
    ],
)
def test_a_bad_operation_is_skipped_with_its_reason(path, bad, reason):
    service = service_of(document({path: {"get": bad}, "/a": {"get": operation("good")}}))
    assert list(service.operations) == ["good"]
    assert reason in service.skipped["bad"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [json.dumps(SHOP, ensure_ascii=False), yaml.dump(SHOP, allow_unicode=True)])
def test_a_file_gives_the_same_tools_however_it_is_saved(text, encoding):
    assert tools_of(f"\n{text}".replace("\n", "\r\n").encode(encoding)) == tools_of(SHOP)


def test_yaml_is_read_by_the_rules_of_version_1_2():
    text = b"""
swagger: 2.0
x-shared: &shared {in: query, type: string}
paths:
  /a:
    get:
      responses: {200: {description: Done}}
      parameters:
        - {<<: *shared, name: on, enum: [NO, yes, 2024-01-02, 007, 1:30, 1.10], default: "null"}
"""
    assert tools_of(text)["get_a"]["inputSchema"]["properties"] == {
        "on": {
            "type": "string",
            "enum": ["NO", "yes", "2024-01-02", "007", "1:30", "1.10"],
            "default": "null",
        }
    }


BOMB = "a0: &a0 [xxxxxxxx]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (b"name: config", "no `openapi` or `swagger` version"),
        (b"<!doctype html><title>Swagger UI</title>", "not an OpenAPI file"),
        (b'{"swagger": "1.2"}', "its version is 1.2"),
        (b'{"openapi": "3.1.0", "paths": {}}', "no operations"),
        (b'{"openapi": "3.1.0", "paths": {', "truncated"),
        (b"openapi: 3.0.0\npaths:\n\t/a: {}", r"line 3, at '\\t'"),
        ("openapi: 3.0.0\ninfo: {title: Café}".encode("latin-1"), "not UTF-8"),
        (b"a: &a [*a]", "contains itself"),
        (BOMB.encode(), "anchors expand"),
        (b"a: " + b"[" * 100_000, "nest"),
        (b'{"a": ' + b"[" * 100_000, "nest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_refused_with_its_reason(data, reason):
    with pytest.raises(Unusable, match=reason):
        service_of(data)
