"""Search as a client meets it, and the index's life behind it."""

import asyncio
import threading

import pytest
from msgspec import Raw

from gateway.catalog.catalog import Catalog, Visibility
from gateway.catalog.listing import RawListing, build_listing
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.codec import encode
from gateway.search import hybrid
from gateway.search.cache import EndpointSearch, IndexCache
from tests.support.mock import TOOLS, tool
from tests.support.running import eventually

FILES = [
    tool("read_file", "Read a file."),
    tool("read_many_files", "Read file after file: reads a file, then another file."),
    tool("browse_catalog", "The catalog of a disk, in a dialog."),
    tool("tail", "The end of a log."),
    tool("take_screenshot"),
    tool("tenki", "東京の天気予報を取得します"),
]


@pytest.fixture
async def start(serve, upstream):
    async def start():
        files, other = await upstream(tools=FILES), await upstream(tools=TOOLS)
        gateway = await serve(upstreams={"files": {"url": files.url}, "other": {"url": other.url}})
        return files, await gateway.client()

    return start


async def test_obvious_tools_are_found_and_nonsense_finds_none(start):
    _, client = await start()
    firsts = {"read_file": "read_file", "screenshots": "take_screenshot", "天気": "tenki", "log": "tail"}
    for query, name in firsts.items():
        assert await client.found(query, limit=1) == [f"files__{name}"]
    assert await client.found("xyzzy plugh") == []


async def test_a_change_embeds_only_its_own_upstream_again(start, monkeypatch):
    files, client = await start()
    await client.found("echo")  # It waits for both upstreams, and embeds them.
    await eventually(lambda: files.listeners)
    embedded, prepare = [], hybrid.prepare
    monkeypatch.setattr(hybrid, "prepare", lambda own: embedded.append(own[0].server) or prepare(own))
    files.tools.append(tool("zebra"))
    files.announce("tools/list_changed")
    assert await eventually(lambda: client.found("zebra", limit=1)) == ["files__zebra"]
    assert embedded == ["files"]


async def test_a_search_waits_for_the_index_and_a_call_does_not(start, monkeypatch):
    building, allowed, prepare = threading.Event(), threading.Event(), hybrid.prepare

    def held(documents):
        building.set()
        allowed.wait()
        return prepare(documents)

    monkeypatch.setattr(hybrid, "prepare", held)
    try:
        _, client = await start()
        search = asyncio.create_task(client.found("read_file", limit=1))
        await eventually(building.is_set)
        assert (await client.execute(("other__echo", {"text": "hello"})))["ok"]
        assert not search.done()
    finally:
        allowed.set()
    assert await search == ["files__read_file"]


async def test_a_cancelled_search_does_not_start_a_second_build(monkeypatch):
    builds, allowed, prepare = [], threading.Event(), hybrid.prepare
    monkeypatch.setattr(hybrid, "prepare", lambda own: (builds.append(own), allowed.wait(), prepare(own))[2])
    raw = RawListing(False, {}, "", [Raw(encode(each)) for each in FILES], [], [], [])
    listing = build_listing("files", "files", UpstreamSettings(command="files"), raw, None)
    catalog = Catalog([listing], Visibility(lambda tool: True, lambda *names: True))
    search = EndpointSearch(IndexCache("hybrid"), None)
    try:
        first = asyncio.create_task(search.find(catalog, [listing], "tail", "", 1))
        await eventually(lambda: builds)
        first.cancel()
        second = asyncio.create_task(search.find(catalog, [listing], "tail", "", 1))
        await asyncio.wait([first, second], timeout=0.1)
    finally:
        allowed.set()
    assert (await second).tools[0].name == "files__tail"
    assert len(builds) == 1


async def test_a_server_that_comes_up_during_a_search_is_searched(serve, upstream, monkeypatch):
    async def list_when_let(params, emit):
        await may_list.wait()
        return {"tools": up.tools}

    async def do_not_wait(*arguments):
        pass

    async def find_as_it_comes_up(*arguments):
        may_list.set()
        await eventually(lambda: all(each.listing for each in gateway.gateway.pool.instances()))
        return await find(*arguments)

    up, may_list, find = await upstream("modern"), asyncio.Event(), EndpointSearch.find
    up.handlers["tools/list"] = list_when_let
    monkeypatch.setattr("gateway.upstreams.instance.Instance.wait_until_settled", do_not_wait)
    monkeypatch.setattr(EndpointSearch, "find", find_as_it_comes_up)
    gateway = await serve(upstreams={"up": {"url": up.url}})
    assert await (await gateway.client()).found("up__echo", limit=1) == ["up__echo"]
