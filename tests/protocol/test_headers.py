"""The headers that repeat a modern request's body."""

import pytest

from gateway.protocol.errors import RpcError
from gateway.protocol.headers import (
    check_param_headers,
    check_request_headers,
    from_header,
    marks_of,
    param_headers,
    to_header,
)

MARKED = {"type": "string", "x-mcp-header": "A"}
MARKS = {"Mcp-Param-A": ("a",)}


@pytest.mark.parametrize("value", ["é", " padded ", "two\r\nlines", "tab\t", "\x7f", "=?base64?YQ==?="])
def test_a_value_that_a_header_cannot_hold_is_wrapped(value):
    header = to_header(value)
    assert header != value
    assert header.isascii()
    assert header.isprintable()
    assert from_header(f" {header}\t") == value


@pytest.mark.parametrize("value", ["", "us west-1", "=?base64?open", "=?BASE64?YQ==?=", "=?base64?="])
def test_any_other_value_is_literal(value):
    assert to_header(value) == from_header(value) == value


@pytest.mark.parametrize("inside", ["YQ", "Y*==", "/w==", "é"])
def test_malformed_base64_is_a_mismatch(inside):
    with pytest.raises(RpcError, match="malformed base64"):
        from_header(f"=?base64?{inside}?=")


def test_marks_are_found_through_properties_and_not_in_data():
    nested = {"properties": {"b": {"type": ["integer", "null"], "x-mcp-header": "B"}}}
    properties = {"a": MARKED, "o": nested, "x-mcp-header": {"type": "object", "default": MARKED}}
    assert marks_of({"properties": properties}) == {**MARKS, "Mcp-Param-B": ("o", "b")}


@pytest.mark.parametrize(
    "schema",
    [
        MARKED,
        {"properties": {"a": {**MARKED, "x-mcp-header": ""}}},
        {"properties": {"a": {**MARKED, "x-mcp-header": "A: b\r\n"}}},
        {"properties": {"a": {**MARKED, "x-mcp-header": 1}}},
        {"properties": {"a": {**MARKED, "type": "number"}}},
        {"properties": {"a": MARKED, "b": {**MARKED, "x-mcp-header": "a"}}},
        {"properties": {"a": {"items": MARKED}}},
        {"anyOf": [{"properties": {"a": MARKED}}]},
        {"$defs": {"a": MARKED}},
    ],
)
def test_a_forbidden_mark_is_refused(schema):
    with pytest.raises(ValueError, match="x-mcp-header"):
        marks_of(schema)


@pytest.mark.parametrize(
    ("value", "header"), [(True, "true"), (-7, "-7"), (7.0, "7"), (None, None), ([], None)]
)
def test_an_argument_is_written_as_its_type_says(value, header):
    assert param_headers(MARKS, {"a": value}).get("Mcp-Param-A") == header


@pytest.mark.parametrize(("header", "value"), [("7.0", 7), ("=?base64?YQ==?=", "a"), (None, None)])
def test_an_equal_header_passes_and_fails_for_another_value(header, value):
    headers = {"Mcp-Param-A": header} if header else {}
    check_param_headers(headers, MARKS, {"a": value})
    with pytest.raises(RpcError, match="Mcp-Param-A"):
        check_param_headers(headers, MARKS, {"a": 8})


@pytest.mark.parametrize("name", ["MCP-Protocol-Version", "Mcp-Method", "Mcp-Name"])
def test_each_request_header_must_match_the_body(name):
    headers = {"MCP-Protocol-Version": "v", "Mcp-Method": "resources/read", "Mcp-Name": to_header("é")}
    check_request_headers(headers, "v", "resources/read", {"uri": "é"})
    with pytest.raises(RpcError, match=name):
        check_request_headers({**headers, name: "other"}, "v", "resources/read", {"uri": "é"})
