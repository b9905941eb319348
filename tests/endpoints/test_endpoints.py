"""Several URLs on one gateway, each with its own upstreams, filters and limits."""

import asyncio

import pytest

from tests.support.client import text_of
from tests.support.running import eventually
from tests.support.teams import KEYWORD, keys, knock, refusal, whoami


async def test_each_endpoint_has_its_own_upstreams_filters_and_limits(serve, upstream, version):
    up = {"url": (await upstream()).url}
    narrow = {
        "include": ["a/re*", "*/echo"],
        "exclude": ["A/REPLY", "*/rele*"],
        "tool_search": {"max_tool_calls": 1},
    }
    gateway = await serve(
        upstreams={"a": up, "b": up},
        tool_search={**KEYWORD, "max_tool_calls": 2, "max_output_bytes": 4000},
        endpoints={"one": {"path": "/", "upstreams": "a"}, "two": {"path": "/x/mcp", **narrow}},
    )
    one, two = [await gateway.client(version, path) for path in ("/", "/x/mcp/")]
    assert await one.found("echo") == ["a__echo"]
    assert await two.found() == ["a__echo", "a__remember", "a__recall", "b__echo"]
    assert "was not found" in await one.run("b__echo")
    assert "was not found" in await two.run("a__reply")
    assert "was not found" in (await refusal(one, "prompts/get", {"name": "b__greet"})).message
    assert [(await each.execute(("a__echo",), ("a__echo",)))["ok"] for each in (one, two)] == [True, False]

    overflow = await two.execute(("a__echo", {"text": "private " * 1000}))
    assert overflow["error"]["message"] == "The tool output exceeded 4000 bytes."
    reading = ("gateway__read_result", {"id": overflow["resultId"]})
    assert [(await each.execute(reading))["ok"] for each in (one, two)] == [False, True]


@pytest.mark.parametrize(("auth", "hint"), [("none", "; use /team"), (keys("alice"), "")])
async def test_an_unknown_path_names_the_known_ones_only_without_auth(serve, auth, hint):
    gateway = await serve(upstreams={}, endpoints={"team": {"path": "/team"}}, auth=auth)
    assert await knock(gateway, "/mcp") == (404, None, f"No endpoint is at this path{hint}.")


async def test_a_client_can_lower_its_byte_limit_and_never_raise_it(serve, upstream, version):
    gateway = await serve(
        upstreams={"up": {"url": (await upstream()).url}}, tool_search={"max_output_bytes": 2000}
    )
    for query, limit in [
        ("?max_output_bytes=300", 300),
        ("?max_output_bytes=9000", 2000),
        ("?other=1", 2000),
    ]:
        client = await gateway.client(version, f"/mcp{query}")
        answer = await client.execute(("up__echo", {"text": "x" * 3000}))
        assert answer["error"]["message"] == f"The tool output exceeded {limit} bytes."
        assert len(text_of(await client.call("search_tools", {"limit": 50})).encode()) <= limit
    for bad in ("255", "", "-300", "1e3", "%D9%A3%D9%A0%D9%A0", "9" * 5000):
        status, _, message = await knock(gateway, f"/mcp?max_output_bytes={bad}")
        assert (status, message) == (400, "max_output_bytes must be a number from 256 up.")


async def test_a_literal_segment_wins_over_a_pattern_and_a_pattern_over_any_value(serve, upstream):
    url = (await upstream("modern")).url
    paths = {
        "any": "/mcp/{id}",
        "digits": "/mcp/{id:[0-9]{2,3}}",
        "fixed": "/mcp/42",
        "deep": "/p/{id:[a-z]+}/mcp",
    }
    gateway = await serve(
        upstreams={name: {"url": f"{url}/{name}", "prefix": "up"} for name in paths},
        endpoints={name: {"path": path, "upstreams": name} for name, path in paths.items()},
    )
    for path, name in [
        ("/mcp/42", "fixed"),
        ("/mcp/43/", "digits"),
        ("/mcp/4300", "any"),
        ("/p/a/mcp", "deep"),
    ]:
        assert (await whoami(await gateway.client(path=path)))["headers"]["path"] == f"/mcp/{name}"
    for path in ("/mcp", "/mcp/", "/mcp/a/b", "/p/a1/mcp", "/q/a/mcp"):
        assert (await knock(gateway, path))[0] == 404


@pytest.mark.parametrize(
    "endpoints", [{"other": {"path": "/mcp"}}, {"main": {"path": "/mcp/{org}"}}], ids=str
)
async def test_a_batch_stops_when_its_endpoint_goes_or_gains_a_parameter(serve, upstream, endpoints):
    up = await upstream()
    gateway = await serve(config := {"upstreams": {"up": {"url": up.url}}})
    batch = asyncio.create_task((await gateway.client()).execute(("up__hold",), ("up__echo",)))
    await eventually(lambda: up.gates)
    await gateway.reload({**config, "endpoints": endpoints})
    up.gates[None].set()
    answer = await batch
    assert (answer["ok"], text_of(answer["results"][0]), up.ran) == (False, "hold ok", ["hold"])
