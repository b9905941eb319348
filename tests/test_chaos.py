"""Steadiness under load and faults. `python -m tests.bench.chaos` is the long run."""

import asyncio
import resource

import pytest

from tests.bench.chaos import chaos
from tests.support import unruly
from tests.support.client import RpcFailure, text_of
from tests.support.running import eventually

KEYWORD = {"ranking": "keyword"}


@pytest.fixture
def many_files():
    """The client, the gateway and the upstream all have their sockets in this process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_000), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.external
@pytest.mark.timeout(400)
async def test_a_short_chaos_run_loses_nothing_and_leaks_nothing(tmp_path):
    figures = await chaos(tmp_path, calls=6000, clients=50, seed=1, calls_per_fault=180)
    assert figures["problems"] == []
    assert sum(figures["outcomes"].values()) == 6000
    assert figures["outcomes"]["answered"] > 1500
    assert figures["outcomes"]["outcome unknown"] > 0
    assert figures["answered"].keys() >= {"script", "long_call", "task", "question"}
    assert figures["token refreshes"] > 1


@pytest.mark.external
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_two_thousand_slow_calls_run_at_once(many_files, serve, upstream, era, transport):
    place = unruly.stdio(f"stdio-{era}") if transport == "stdio" else {"url": (await upstream(era)).url}
    client = await (await serve(upstreams={"up": {**place, "expose": "*"}})).client()
    calls = [asyncio.create_task(client.call("up__hold", progressToken=number)) for number in range(2000)]
    await eventually(lambda: len(client.notifications) == 2000, timeout=90)
    assert {each["params"]["progressToken"] for each in client.notifications} == set(range(2000))
    assert not any(call.done() for call in calls)
    await client.call("up__release")
    assert {text_of(result) for result in await asyncio.gather(*calls)} == {"hold ok"}


async def test_a_hung_upstream_holds_up_no_other(serve, upstream):
    async def hang(request, message):
        stuck.append(message)
        await asyncio.Event().wait()

    hung, good, stuck = await upstream("modern"), await upstream("modern"), []
    gateway = await serve(
        upstreams={"hung": {"url": hung.url}, "good": {"url": good.url}}, tool_search=KEYWORD
    )
    client = await gateway.client()
    await client.run("hung__echo")
    hung.intercept = hang
    # More than the 100 connections that an HTTP client's pool has by default.
    waiting = [asyncio.create_task(client.run("hung__echo")) for _ in range(120)]
    await eventually(lambda: len(stuck) >= 120)
    assert await client.run("good__echo", {"text": "through"}) == "through"
    assert await client.found("good__echo", limit=1) == ["good__echo"]
    assert not any(call.done() for call in waiting)
    for call in waiting:
        call.cancel()
    await asyncio.wait(waiting)


async def test_past_a_limit_calls_are_refused_and_not_queued(serve, upstream):
    up = await upstream("modern")
    settings = {"url": up.url, "expose": "*"}
    gateway = await serve(
        upstreams={"narrow": {**settings, "limits": {"concurrent_calls": 2}}, "wide": settings},
        server={"max_requests": 4},
    )
    client = await gateway.client()
    held = [asyncio.create_task(client.call("narrow__hold")) for _ in range(2)]
    await eventually(lambda: len(up.ran) == 2)
    assert "Retry in" in text_of(await client.call("narrow__echo"))
    held += [asyncio.create_task(client.call("wide__hold")) for _ in range(2)]
    await eventually(lambda: len(up.ran) == 4)
    with pytest.raises(RpcFailure, match="HTTP 503"):
        await client.call("wide__echo")
    up.gates[None].set()
    await asyncio.gather(*held)
    assert up.ran == ["hold"] * 4
    assert text_of(await client.call("narrow__echo", {"text": "again"})) == "again"
