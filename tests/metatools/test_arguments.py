"""Only a certain mistake is refused before a call. The rest is the upstream's to judge."""

from functools import reduce

import pytest

from tests.metatools.rig import reply, rigged, said
from tests.support.mock import text, tool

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
    "options": {
        "properties": {
            "scale": {"enum": ["css", "device"], "default": "css"},
            "count": NUMBER,
            "ratio": {"type": "number"},
            "dryRun": {"type": "boolean"},
            "name": {**TEXT, "pattern": r"^\w+$"},
            "note": {**TEXT, "nullable": True},
            "size": {"anyOf": [{**NUMBER, "minimum": 1}, {"type": "null"}]},
            "line1": TEXT,
            "labels": {"type": "object", "properties": {"owner": TEXT}, "additionalProperties": TEXT},
        },
        "required": ["scale", "note"],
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
    with rigged(
        tmp_path_factory.mktemp("rig"), [*tools, tool("reply", properties={"unit": {"enum": ["cm"]}})]
    ) as rig:
        yield rig


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (
            {"title": 1.5},
            'title: the value is not of type "string", but the number 1.5. Expected {"type":"string"}.',
        ),
        ({}, 'arguments: "title" is a required property. Expected {"type":"object","properties":{"title":'),
        ({"titel": ""}, 'arguments: "titel" is not known; write "title".'),
        (
            {"title": "", "points": [{"x": 1}, {"x": "two"}]},
            'points[1].x: the value is not of type "integer"',
        ),
        (
            {"title": "", "at": "{x: 1}"},
            'at: the value is not of type "object", but the string "{x: 1}". Expected {"type":"object","pr',
        ),
        ({"title": "", "legend": [{"x": "1.5"}]}, 'legend[0].x: the value is not of type "integer"'),
        ({"title": "", "legend": 1}, 'legend: the value is not of type "array" or "null", but the integer 1'),
        ({"title": "", "at": '{"y": 1}'}, 'at: "x" is a required property'),
        ({"title": "", "at": "[" * 300 + "]" * 300}, 'at: the value is not of type "object"'),
    ],
)
def test_the_error_names_the_field_and_its_shape_after_earlier_calls_ran(rig, arguments, problem):
    message = said(rig.execute(reply("first"), ("up__plot", arguments)))
    assert message.startswith("Invalid arguments for [up__plot]; it was not run. ")
    assert problem in message
    assert [call["name"] for call in rig.calls] == ["reply"]


def test_several_mistakes_show_their_schema_once(rig):
    message = said(rig.execute(("up__plot", {"title": "", "points": [{}, {}]})))
    assert (message.count("is a required property"), message.count("Expected")) == (2, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"name": "José", "note": None, "count": None},
        {"scale": "huge", "size": 0, "count": 3.0},
        {"line2": "", "unrelated": 1, "dryRun": True, "dry_run": True},
        {"labels": {"owners": "a free key"}},
    ],
)
def test_what_the_server_may_take_is_sent_as_it_is(rig, arguments):
    assert rig.execute(("up__options", arguments))["ok"]
    assert rig.calls[0]["arguments"] == arguments


@pytest.mark.parametrize(
    ("key", "written", "sent"),
    [
        ("count", "42", 42),
        ("count", "9007199254740993", 9007199254740993),
        ("size", "7", 7),
        ("ratio", "-0.5", -0.5),
        ("dryRun", "true", True),
        ("dryRun", "False", False),
        ("dryRun", 0, False),
        ("name", 42, "42"),
        ("name", "true", "true"),
    ],
)
def test_a_value_with_an_exact_reading_is_converted(rig, key, written, sent):
    assert rig.execute(("up__options", {key: written}))["ok"]
    assert repr(rig.calls[0]["arguments"]) == repr({key: sent})


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        *(({"count": value}, 'is not of type "integer"') for value in ("007", "1.5", 1.5, "", True, [1])),
        *(({"dryRun": value}, 'is not of type "boolean"') for value in ("no", 2)),
        *(
            ({key: True}, f'"{key}" is not known; write "dryRun".')
            for key in ("dry_run", "DRY-RUN", "dryRnu")
        ),
        ({"labels": {"Owner": ""}}, 'labels: "Owner" is not known; write "owner".'),
    ],
)
def test_a_value_with_no_exact_reading_and_a_near_miss_are_refused(rig, arguments, problem):
    assert problem in said(rig.execute(("up__options", arguments)))
    assert rig.calls == []


@pytest.fixture
def failing(rig):
    async def fail(params, emit):
        return {**text("Bad request."), "isError": True}

    rig.mock.handlers |= dict.fromkeys(SCHEMAS, fail)
    yield rig
    for name in SCHEMAS:
        del rig.mock.handlers[name]


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("plot", {"title": "", "unit": "m"}, 'Expected {"enum":["cm","in"]}.'),
        ("plot", {"title": "", "titel": ""}, 'arguments: "titel" is not one of its properties'),
        ("options", {"size": 0}, "size: the value is less than the minimum of 1"),
        ("rows", {"a": [None] * 50_000}, 'a[0]: the value is not of type "integer", but null'),
        ("greedy", {"a": "a" * 100_000 + "b"}, "a: the value does not match"),
    ],
)
def test_a_failed_call_is_told_once_what_the_schema_has_against_it(failing, name, arguments, problem):
    message = said(failing.execute((f"up__{name}", arguments)))
    assert message.startswith("Bad request.\nThe arguments do not fit the tool's schema. ")
    assert message.count(problem) == 1
    assert len(failing.calls) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("rows", [1]), ("look_ahead", "a" * 500_000), ("any_of", 1), ("union", nested(40, 1))],
    ids=lambda each: str(each)[:10],
)
def test_a_failure_that_the_schema_does_not_explain_is_left_alone(failing, name, value):
    assert said(failing.execute((f"up__{name}", {"a": value}))) == "Bad request."


def test_a_protocol_error_is_explained_too(rig):
    message = said(rig.execute(("up__reply", {"error": {"code": -32602, "message": "No."}, "unit": "m"})))
    assert message.startswith("No. The arguments do not fit the tool's schema. unit: ")


def test_a_long_shape_is_shown_without_its_prose(rig):
    assert said(rig.execute(("up__wordy", {"a": "one"}))).endswith('Expected {"type":"integer"}.')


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
        ("rows", {"a": [1] * 50_000 + ["x"]}, "a[50000]: the value is not"),
        ("rows", {"a": ["x"] * 50_000}, "a[0]: the value is not"),
        ("rows", {"a": [1] * 100_000 + ["x"]}, "rows ok"),
        ("plot", {"title": "a,b\n" * 200_000}, "plot ok"),
        ("plot", {"title": "", "points": [{}] * 50_000}, 'points[0]: "x" is a required property'),
        ("tree", nested(100, 1), "a.a.a.a"),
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
        pytest.param("look_ahead", "a" * 500_000, id="look_ahead"),
        ("backtracking", "a" * 60 + "b"),
        ("unique", [2**70 + n for n in range(5000)] * 2),
    ],
)
def test_a_check_that_cannot_be_made_cheaply_is_left_to_the_upstream(rig, name, value):
    assert said(rig.execute((f"up__{name}", {"a": value}))) == f"{name} ok"
    assert rig.calls[0]["arguments"] == {"a": value}


def test_numbers_with_huge_exponents_are_never_written_out(rig):
    numbers = ",".join(["1e999999"] * 1000)
    assert said(rig.execute(("up__rows", f'{{"a": [{numbers}]}}'))) == "rows ok"
    assert "but the number 1E-999999" in said(rig.execute(("up__rows", '{"a": [1e-999999]}')))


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
    assert await client.run("lax__strict", {"a": []}) == "strict ok"
    assert (await client.run("up__strict", {"a": []})).startswith("Invalid arguments")
