"""Which tools are published, and in what form."""

import json
from functools import reduce

from gateway.search.keyword import KeywordRanker
from gateway.telemetry.logs import flush_logs
from tests.metatools.rig import KEYWORD
from tests.support.mock import READ_ONLY, tool


async def client_of(serve, mock, **settings):
    return await (await serve(upstreams={"up": {"url": mock.url, **settings}}, tool_search=KEYWORD)).client()


async def test_include_exclude_and_expose_match_the_upstreams_own_names(serve, upstream):
    mock = await upstream(tools=map(tool, ["get_me", "get_issue", "get_secret", "delete"]))
    client = await client_of(
        serve, mock, include=["get_*"], exclude=["*_secret"], expose=["get_me", "delete"]
    )

    assert list(await client.tools()) == ["up__get_me", "search_tools", "execute_tools"]
    assert await client.found() == ["up__get_issue"]
    assert "was not found in the catalog" in (message := await client.run("up__get_secrets"))
    assert "up__get_secret," not in message + ","
    assert "was not found in the catalog" in await client.run("up__delete")
    assert mock.ran == []


async def test_a_definition_passes_untouched(serve, upstream):
    schemas = [
        {"type": "object"},
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}], "x-own": 1},
        {"type": "object", "properties": {"child": {"$ref": "#"}}},
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}},
    ]
    tools = [
        {"name": f"t{n}", "inputSchema": each, "novel": [n], "_meta": {"a": 1}}
        for n, each in enumerate(schemas)
    ]
    mock = await upstream(tools=tools)

    listed = await (await client_of(serve, mock, expose=["*"])).tools()
    assert list(listed.values()) == [{**each, "name": f"up__{each['name']}"} for each in tools]
    client = await client_of(serve, mock)
    assert [each["inputSchema"] for each in (await client.search("up"))["tools"]] == schemas
    assert (await client.execute(*((name, {"a": {}}) for name in listed)))["ok"]


async def test_a_missing_root_type_is_added(serve, upstream):
    choice, output = {"anyOf": [{"required": ["a"]}]}, {"properties": {"n": {}}}
    tools = [{"name": "a", "inputSchema": choice, "outputSchema": output}, {"name": "b", "description": None}]
    client = await client_of(serve, await upstream(tools=tools), expose=["*"])
    assert list((await client.tools()).values()) == [
        {
            "name": "up__a",
            "inputSchema": {**choice, "type": "object"},
            "outputSchema": {**output, "type": "object"},
        },
        {"name": "up__b", "inputSchema": {"type": "object", "properties": {}}},
    ]


async def test_a_malformed_tool_costs_only_itself_and_the_log_says_why(serve, upstream, capfd):
    deep = reduce(lambda inner, _: {"items": inner}, range(300), {})
    malformed = {
        "its inputSchema is not an object": {"inputSchema": "none"},
        "its inputSchema does not describe an object": {"inputSchema": {"type": "array"}},
        "its inputSchema is nested more than 200 deep": {"inputSchema": deep},
        "its description is not text": {"description": ["a"]},
        "its annotations is not an object": {"annotations": []},
    }
    tools = [tool(f"bad{n}") | fields for n, fields in enumerate(malformed.values())]
    client = await client_of(
        serve, await upstream(tools=[*tools, {"name": 1}, "text", tool("good"), tool("good")])
    )

    assert await client.found("up") == ["up__good"]
    flush_logs()
    events = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert {each["reason"] for each in events if each["event"] == "tool.withheld"} == {
        *malformed,
        "it has no name",
    }


async def test_read_only_tools_overrides_the_upstreams_hints(serve, upstream):
    mock = await upstream(tools=[tool("get"), tool("wipe", **READ_ONLY), tool("set")])
    found = (await (await client_of(serve, mock, read_only_tools=["get"])).search())["tools"]
    assert [each.get("annotations") for each in found] == [
        {"readOnlyHint": True},
        {"readOnlyHint": False},
        None,
    ]


async def test_a_tool_meant_only_for_an_app_is_not_offered_to_the_model(serve, upstream):
    tools = [tool(name, _meta={"ui": {"visibility": [name]}}) for name in ("app", "model")]
    client = await client_of(serve, await upstream(tools=tools))
    assert await client.found() == ["up__model"]
    assert "was not found in the catalog" in await client.run("up__app")


async def test_an_unknown_name_does_not_cost_the_search_index(serve, upstream, monkeypatch):
    client = await client_of(serve, await upstream())
    assert await client.found("echo") == ["up__echo"]
    monkeypatch.delattr(KeywordRanker, "combine")
    await client.run("up__nope")
    assert await client.found("echo") == ["up__echo"]
