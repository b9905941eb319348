"""Keeping an upstream's lists whole and fresh."""

import asyncio
import itertools
import time

import pytest
from aiohttp import web

from gateway.upstreams import instance
from gateway.upstreams.mcp import listing as mcp_listing
from tests.support.client import listening
from tests.support.mock import HANG_UP, Failure, tool
from tests.support.running import eventually


async def lists(up, name):
    return name in await up.client.tools()


@pytest.mark.parametrize("last_cursor", [None, "two"], ids=["that end", "that go round"])
async def test_pages_are_followed(front, upstream, era, last_cursor):
    pages = {None: ("a", ""), "": ("b", "two"), "two": ("c", last_cursor)}

    async def paged(params, emit):
        name, cursor = pages[params.get("cursor")]
        return {"tools": [tool(name)], "nextCursor": cursor}

    paging = await upstream(era)
    paging.handlers["tools/list"] = paged
    listed = await (await front(paging)).client.request("tools/list")
    assert [each["name"] for each in listed["tools"]] == ["a", "b", "c"]
    assert "nextCursor" not in listed


async def test_pages_without_end_are_given_up(front, upstream, monkeypatch):
    monkeypatch.setattr(mcp_listing, "MAX_PAGES", 5)
    numbers = itertools.count()

    async def endless(params, emit):
        return {"tools": [], "nextCursor": str(next(numbers))}

    paging = await upstream()
    paging.handlers["tools/list"] = endless
    assert "its pages never end" in await (await front(paging)).failure()


async def test_an_announced_tool_appears(front, kind):
    up = await front(kind)
    await up.client.tools()
    async with listening(up.client) as heard:
        await up.text("add_tool", name="fresh")
        assert await heard() == ("tools/list_changed", {})
    assert await up.text("fresh") == "fresh ok"


async def test_an_unannounced_tool_appears_at_the_next_poll(front, upstream, era):
    quiet = await upstream(era)
    quiet.capabilities = {"tools": {}}
    up = await front(quiet, refresh=0.05)
    await up.client.tools()
    quiet.tools.append(tool("fresh"))
    await eventually(lambda: lists(up, "fresh"))


@pytest.mark.parametrize("changing", [False, True])
async def test_a_server_that_announces_on_every_list_is_listed_ever_more_rarely(
    front, upstream, changing, monkeypatch
):
    monkeypatch.setattr(instance, "MIN_PAUSE", 0.01)
    times = []

    async def noisy(params, emit):
        times.append(time.monotonic())
        for _ in range(50):
            storm.announce("tools/list_changed")
        return {"tools": [tool("only", str(len(times) * changing))]}

    storm = await upstream()
    storm.handlers["tools/list"] = noisy
    up = await front(storm)
    await up.client.tools()
    listing = up.source.listing
    await eventually(lambda: len(times) > 6)
    assert times[6] - times[0] > 0.1  # At the shortest pause, this would take 0.06 s.
    assert (up.source.listing is listing) is not changing


async def test_the_last_good_list_stays_while_listing_fails(front):
    async def broken(params, emit):
        return {"tools": "soon"}

    up = await front("http-legacy")
    await up.client.tools()
    up.mock.handlers["tools/list"] = broken
    up.mock.announce("tools/list_changed")
    assert "there is no list named `tools`" in await up.failure()
    assert await up.text("echo", text="still") == "still"
    del up.mock.handlers["tools/list"]
    await eventually(lambda: up.source.state == "ready")


async def test_other_lists_that_fail_do_not_cost_the_tools(front, upstream):
    async def intercept(request, message):
        if message.get("method") == "resources/templates/list":
            await asyncio.Event().wait()
        return web.Response(status=500) if message.get("method") == "resources/list" else None

    async def unknown(params, emit):
        raise Failure({"code": -32603, "message": "Broken"})

    shaky = await upstream()
    shaky.intercept, shaky.handlers["prompts/list"] = intercept, unknown
    up = await front(shaky, connect_timeout=2)
    await eventually(lambda: up.source.state == "ready")
    assert await up.text("echo", text="hi") == "hi"


async def test_a_null_list_is_an_empty_one(front, upstream):
    empty = await upstream()
    empty.tools = None
    up = await front(empty)
    assert await up.client.tools() == {}
    assert up.source.state == "ready"


async def test_a_list_that_never_comes_is_reported(front, upstream):
    async def never(params, emit):
        await asyncio.Event().wait()

    stuck = await upstream("modern")
    stuck.handlers["tools/list"] = never
    up = await front(stuck, connect_timeout=0.4)
    await eventually(lambda: up.source.failure == "it did not list its tools within 0.4 s")


async def test_a_change_made_while_the_stream_was_closed_is_noticed(front, era):
    up = await front(f"http-{era}")
    await up.client.tools()
    up.mock.tools.append(tool("fresh"))
    for emit, _ in up.mock.listeners:
        emit(HANG_UP)
    await eventually(lambda: lists(up, "fresh"))
    await eventually(lambda: up.mock.listeners)
    await up.text("add_tool", name="later")
    await eventually(lambda: lists(up, "later"))
