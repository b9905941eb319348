"""Arguments are checked against the input schema, within a budget, in each call's turn."""

from functools import reduce

import pytest

from tests.metatools.rig import reply, rigged, said
from tests.support.mock import tool

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
POINT = {"type": "object", "properties": {"x": NUMBER}, "required": ["x"]}
NODE = {"$ref": "#/$defs/node"}


def doubling(levels, keyword):
    """Written out, it has 2 ** levels subschemas."""
    steps = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$defs": {**steps, f"d{levels}": TEXT}, "properties": {"a": {"$ref": "#/$defs/d0"}}}


def nested(levels, innermost):
    return reduce(lambda inner, _: {"a": inner}, range(levels), innermost)


SCHEMAS = {
    "plot": {
        "properties": {
            "title": TEXT,
            "at": {"$ref": "#/$defs/point"},
            "points": {"type": "array", "items": POINT},
            "style": {"anyOf": [{"type": "object"}, {"type": "null"}]},
            "legend": {"anyOf": [{"type": "array", "items": POINT}, {"type": "null"}]},
            "either": {"type": ["string", "object"]},
            "unit": {"enum": ["cm", "in"]},
            "email": {"type": "string", "format": "email"},
        },
        "required": ["title"],
        "additionalProperties": False,
        "$defs": {"point": POINT},
    },
    "rows": {"properties": {"a": {"type": "array", "items": NUMBER}}},
    "wordy": {"properties": {"a": {**NUMBER, "description": "Words. " * 200}}},
    "tree": {
        "properties": {"a": NODE},
        "$defs": {"node": {"type": "object", "properties": {"a": NODE, "b": NODE}}},
    },
    "union": {
        "properties": {"a": NODE},
        "$defs": {"node": {"anyOf": [{"type": "object", "properties": {"a": NODE}}] * 2}},
    },
    "greedy": {"properties": {"a": {"pattern": "^(a+)+$"}}},
    "look_ahead": {"properties": {"a": {"pattern": "(?=.*x)y"}}},
    "backtracking": {"properties": {"a": {"anyOf": [{"pattern": r"^(?=a)(a|aa)+\1$"}, NUMBER]}}},
    "unique": {"properties": {"a": {"uniqueItems": True}}},
    "any_of": doubling(60, "anyOf"),
    "all_of": doubling(60, "allOf"),
    "unevaluated": reduce(lambda inner, _: {"allOf": [inner], "unevaluatedProperties": False}, range(40), {}),
    "dangling": {"properties": {"a": {"$ref": "#/$defs/gone"}}},
    "circular": {"allOf": [{"$ref": "#"}], "required": ["b"]},
    "anchored": {"properties": {"a": {"$ref": "#text"}}, "$defs": {"text": {"$anchor": "text", **TEXT}}},
    "dynamic": {"$dynamicAnchor": "all", "properties": {"a": {"$dynamicRef": "#all"}}},
    "invalid": {"properties": {"a": {"type": "text"}}},
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    tools = [{"name": name, "inputSchema": {"type": "object", **schema}} for name, schema in SCHEMAS.items()]
    with rigged(tmp_path_factory.mktemp("rig"), [*tools, tool("reply")]) as rig:
        yield rig


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"title": 1}, 'title: the value is not of type "string". Expected {"type":"string"}.'),
        ({}, 'arguments: "title" is a required property. Expected {"type":"object","properties":{"title":'),
        ({"title": "", "titel": ""}, "'titel' was unexpected"),
        ({"title": "", "unit": "m"}, 'Expected {"enum":["cm","in"]}.'),
        ({"title": "", "points": [{"x": 1}, {"x": "2"}]}, 'points[1].x: the value is not of type "integer"'),
        (
            {"title": "", "at": "{x: 1}"},
            'at: the value is not of type "object". Expected {"type":"object","pr',
        ),
        ({"title": "", "legend": [{"x": "1"}]}, 'legend[0].x: the value is not of type "integer"'),
        ({"title": "", "legend": 1}, "legend: the value is not valid under any of the schemas"),
        ({"title": "", "at": '{"y": 1}'}, 'at: "x" is a required property'),
        ({"title": "", "at": "[" * 300 + "]" * 300}, 'at: the value is not of type "object"'),
    ],
)
def test_the_error_names_the_field_and_its_shape_after_earlier_calls_ran(rig, arguments, problem):
    message = said(rig.execute(reply("first"), ("up__plot", arguments)))
    assert message.startswith("Invalid arguments for [up__plot]; it was not run. ")
    assert problem in message
    assert [call["name"] for call in rig.calls] == ["reply"]


def test_a_long_shape_is_shown_without_its_prose(rig):
    assert said(rig.execute(("up__wordy", {"a": "1"}))).endswith('Expected {"type":"integer"}.')


def test_json_text_is_decoded_only_where_the_schema_leaves_no_doubt(rig):
    kept = {"title": '{"x": 1}', "either": '{"x": 1}', "email": "no address"}
    assert rig.execute(("up__plot", {**kept, "at": '{"x": 1}', "points": ['{"x": 2}'], "style": "{}"}))["ok"]
    assert rig.calls[0]["arguments"] == {**kept, "at": {"x": 1}, "points": [{"x": 2}], "style": {}}


def test_json_text_is_decoded_inside_an_optional_field(rig):
    assert rig.execute(("up__plot", {"title": "", "legend": ['{"x": 1}']}))["ok"]
    assert rig.calls[0]["arguments"] == {"title": "", "legend": [{"x": 1}]}


def test_referenced_values_are_checked_and_decoded_too(rig):
    assert rig.execute(reply("[1, 2]"), ("up__rows", {"a": {"$result": 0}}))["ok"]
    assert rig.calls[-1]["arguments"] == {"a": [1, 2]}
    assert "a[0]: the value is not" in said(rig.execute(reply("[true]"), ("up__rows", {"a": {"$result": 0}})))


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("rows", {"a": [1] * 50_000}, "rows ok"),
        ("rows", {"a": [1] * 50_000 + [None]}, "a[50000]: the value is not"),
        ("rows", {"a": [None] * 50_000}, "a[0]: the value is not"),
        ("plot", {"title": "a,b\n" * 200_000}, "plot ok"),
        ("plot", {"title": "", "points": [None] * 50_000}, 'it was not run. Expected {"type":"object"'),
        ("tree", nested(40, 1), "a.a.a.a"),
        ("union", nested(4, 1), "a: the value is not valid under any"),
        ("greedy", {"a": "a" * 100_000 + "b"}, "a: the value does not match"),
        ("look_ahead", {"a": "aaa"}, "a: the value does not match"),
        ("unique", {"a": [1, 1]}, "a: the value has non-unique elements"),
    ],
)
def test_large_and_recursive_inputs_are_still_checked(rig, name, arguments, problem):
    assert problem in said(rig.execute((f"up__{name}", arguments)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, 1) for name in ("any_of", "all_of", "unevaluated")),
        *((name, 1) for name in ("dangling", "circular", "anchored", "dynamic", "invalid")),
        ("union", nested(40, 1)),
        ("tree", nested(100, 1)),
        pytest.param("look_ahead", "a" * 500_000, id="look_ahead"),
        ("backtracking", "a" * 60 + "b"),
        ("unique", [2**70 + n for n in range(5000)] * 2),
    ],
)
def test_a_check_that_cannot_be_made_cheaply_is_left_to_the_upstream(rig, name, value):
    assert said(rig.execute((f"up__{name}", {"a": value}))) == f"{name} ok"
    assert rig.calls[0]["arguments"] == {"a": value}


def test_numbers_with_huge_exponents_are_left_to_the_upstream(rig):
    numbers = ",".join(["1e-999999"] * 1000)
    assert said(rig.execute(("up__rows", f'{{"a": [{numbers}]}}'))) == "rows ok"


async def test_no_ref_is_fetched_and_an_upstream_can_opt_out(serve, upstream):
    elsewhere = await upstream()
    tools = [
        tool("remote", properties={"a": {"$ref": elsewhere.url}}),
        tool("strict", properties={"a": TEXT}),
    ]
    url = (await upstream(tools=tools)).url
    gateway = await serve(upstreams={"up": {"url": url}, "lax": {"url": url, "check_arguments": False}})
    client = await gateway.client()

    assert await client.run("up__remote", {"a": 1}) == "remote ok"
    assert elsewhere.requests == []
    assert await client.run("lax__strict", {"a": 1}) == "strict ok"
    assert (await client.run("up__strict", {"a": 1})).startswith("Invalid arguments")
