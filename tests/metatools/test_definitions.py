"""What `tools/list` says of the meta-tools, which every client has to accept."""

import pytest

from gateway.config.endpoint import ToolSearchSettings
from gateway.metatools.definitions import instructions, meta_tools
from tests.support.client import LEGACY

PLAIN = {"type", "properties", "items", "required", "additionalProperties", "description", "enum", "default"}
BOUNDS = {"minimum", "maximum", "minItems", "maxItems"}


def subschemas(schema):
    yield schema
    for inner in [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]:
        yield from subschemas(inner)


@pytest.fixture
async def tools(serve, upstream):
    settings = {"max_tool_calls": 7, "max_output_bytes": 9000, "read_tools": True}
    gateway = await serve(upstreams={"up": {"url": (await upstream()).url}}, tool_search=settings)
    return await (await gateway.client()).tools()


async def test_the_schemas_are_plain_and_arguments_is_open(tools):
    for definition in tools.values():
        assert definition["inputSchema"]["type"] == "object"
        assert "outputSchema" not in definition
        for schema in subschemas(definition["inputSchema"]):
            assert isinstance(schema["type"], str)
            assert schema.keys() <= PLAIN | BOUNDS
    calls = tools["execute_tools"]["inputSchema"]["properties"]["calls"]
    assert calls["items"]["properties"]["arguments"] == {"type": "object", "additionalProperties": {}}
    assert calls["maxItems"] == 7


async def test_the_hints_tell_the_truth(tools):
    assert {name: each["annotations"] for name, each in tools.items()} == {
        "search_tools": {"readOnlyHint": True, "openWorldHint": False},
        "execute_tools": {"openWorldHint": True},
        "read_tools": {"readOnlyHint": True, "openWorldHint": True},
    }
    hints = {"anthropic/alwaysLoad": True, "anthropic/maxResultSizeChars": 9000}
    assert [each["_meta"] for each in tools.values()] == [hints] * 3


async def test_the_description_teaches_every_feature_in_under_2_kb(tools):
    description = tools["execute_tools"]["description"]
    for word in ("select", "split", "$result", "resultId", "gateway__read_result", "find", "attachment"):
        assert word in description
    assert all(len(each["description"].encode()) < 2048 for each in tools.values())


async def test_the_model_is_told_which_servers_there_are_even_while_they_are_down(serve, upstream):
    upstreams = {
        "tracker": {"command": "/nonexistent/server", "description": "Tickets and sprints"},
        "listed": {"url": (await upstream()).url, "expose": ["*"]},
    }
    client = await (await serve(upstreams=upstreams)).client(LEGACY)
    assert (await client.tools())["search_tools"]["description"].endswith("tracker (Tickets and sprints).")
    assert client.hello["instructions"].endswith("these servers: tracker.")


async def test_the_meta_tools_are_absent_only_where_everything_is_exposed(serve, upstream):
    gateway = await serve(upstreams={"up": {"url": (await upstream()).url, "expose": ["*"]}})
    assert all(name.startswith("up__") for name in await (await gateway.client()).tools())


@pytest.mark.parametrize(("count", "named"), [(3, 3), (30, 30), (120, 120), (1000, 130)])
def test_descriptions_shrink_before_names_go(count, named):
    servers = {f"server-{n:04}": "Üñí " * 200 for n in range(count)}
    search = meta_tools(servers, ToolSearchSettings(max_output_bytes=10**6), read_only=False)[0]
    assert search["_meta"]["anthropic/maxResultSizeChars"] == 500_000
    for text in (search["description"], instructions(servers)):
        assert len(text.encode()) < 2048
        assert all(name in text for name in list(servers)[:named])
        assert text.endswith(" and more.") == (named < count)
