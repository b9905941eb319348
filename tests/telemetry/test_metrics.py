import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import RpcFailure, strong
from tests.support.mock import text
from tests.support.running import eventually

KEYWORD = {"ranking": "keyword"}


async def scrape(served):
    """Each sample's value, by its name and then its labels' values in the order of their names."""
    async with served.http.get(f"{served.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {
        (each.name.removeprefix("toolway_"), *(value for _, value in sorted(each.labels.items()))): each.value
        for family in families
        for each in family.samples
    }


async def test_calls_are_counted_and_timed_by_upstream_and_outcome(serve, upstream):
    served = await serve(upstreams={"mock": {"url": (await upstream()).url}}, tool_search=KEYWORD)
    client = await served.client()
    await client.search("echo")
    await client.execute(
        ("mock__progress", {"steps": 1, "pause": 0.03}),
        ("mock__reply", {"result": {"content": [], "isError": True}}),
    )
    metrics = await scrape(served)
    assert (
        metrics["call_seconds_count", "ok", "mock"]
        == metrics["call_seconds_count", "tool_error", "mock"]
        == 1
    )
    assert metrics["call_seconds_sum", "ok", "mock"] > 0.025
    assert metrics["call_seconds_bucket", "0.025", "ok", "mock"] == 0
    assert metrics["call_seconds_bucket", "300.0", "ok", "mock"] == 1
    assert metrics["searches_total",] == 1


async def test_no_request_can_add_a_series(serve, upstream):
    served = await serve(
        upstreams={"crm": {"url": (await upstream()).url + "/${route.org}"}},
        endpoints={"org": {"path": "/mcp/{org}"}},
        tool_search=KEYWORD,
    )
    series = []
    for number in range(3):
        client = await served.client(path=f"/mcp/org{number}")
        await client.execute(("crm__echo", {}), (f"nothing{number}__at_all", {}))
        await client.request("resources/read", {"uri": f"mock://item/{number}"})
        series.append(set(await scrape(served)))
    assert series[0] == series[2]
    counted = {key[1:] for key in series[0] if key[0] == "call_seconds_count"}
    assert counted == {("ok", "crm"), ("refused", "")}


async def test_overflows_and_the_bytes_of_dropped_mirrors(serve, upstream):
    url = (await upstream()).url
    served = await serve(
        upstreams={"mock": {"url": url}, "direct": {"url": url, "expose": ["*"]}},
        tool_search={**KEYWORD, "max_output_bytes": 600},
    )
    client, data = await served.client(), {"words": "w" * 200}
    mirrored = {"result": {**text(data), "structuredContent": data}}
    await client.call("direct__reply", mirrored)
    before = await scrape(served)
    assert before["mirror_saved_bytes_total",] == before["overflows_total",] == 0
    await client.execute(("mock__reply", mirrored), ("mock__echo", {"text": "w" * 600}))
    after = await scrape(served)
    assert after["mirror_saved_bytes_total",] == len(json.dumps(data))
    assert after["overflows_total",] == 1


async def test_the_gauges_follow_upstreams_and_open_requests(serve, upstream, http):
    mock, gone = await upstream(), await upstream()
    await gone.stop()
    config = {"upstreams": {"mock": {"url": mock.url}, "gone": {"url": gone.url}}, "tool_search": KEYWORD}
    served = await serve(config)
    client = await served.client()
    await client.search()
    holding = asyncio.create_task(client.run("mock__hold"))
    await eventually(lambda: "hold" in mock.ran)
    metrics = await scrape(served)
    assert (metrics["upstream_up", "mock"], metrics["upstream_up", "gone"], metrics["open_requests",]) == (
        1,
        0,
        1,
    )
    async with http.get(f"{served.url}/readyz") as response:
        assert response.status == 200

    await client.run("mock__release")
    await holding
    del config["upstreams"]["gone"]
    await served.reload(config)
    metrics = await scrape(served)
    assert ("upstream_up", "gone") not in metrics
    assert metrics["open_requests",] == 0


async def test_with_auth_it_takes_a_key_that_can_call_no_tool(serve, upstream, http):
    mock = await upstream()
    keys = {
        "ops": {"key": "admin-key", "admin": True},
        "user": "users-key",
        "scraper": {"key": "metrics-key", "metrics": True},
    }
    served = await serve(upstreams={"mock": {"url": mock.url}}, auth={"keys": keys}, tool_search=KEYWORD)
    for key, status in [
        ("", 401),
        ("wrong", 401),
        ("users-key", 403),
        ("metrics-key", 200),
        ("admin-key", 200),
    ]:
        async with http.get(
            f"{served.url}/metrics", headers={"Authorization": f"Bearer {strong(key)}"}
        ) as response:
            assert (response.status, "toolway_" in await response.text()) == (status, status == 200)
    with pytest.raises(RpcFailure, match="HTTP 403"):
        await (await served.client(key="metrics-key")).run("mock__echo")
    assert mock.ran == []
