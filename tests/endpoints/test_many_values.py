"""However many route values arrive, memory and processes stay within the cap."""

import asyncio
import gc
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest
from aiohttp import web

from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.errors import LimitReached
from gateway.routing.views import View
from gateway.upstreams.instance import Instance
from tests.support import mock
from tests.support.client import LEGACY
from tests.support.running import as_process, eventually
from tests.support.teams import KEYWORD, is_running, whoami

ORG = {"org": {"path": "/mcp/{org}"}}
# A server that takes a while to exit, and refuses to start while its predecessor still holds the lock.
EXCLUSIVE = f"""
import fcntl, runpy, sys, time
lock = open("lock", "w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    open("overlapped", "w")
runpy.run_path({mock.__file__!r}, run_name="__main__")
time.sleep(0.3)
"""


def alive():
    gc.collect()
    return Counter(map(type, gc.get_objects()))


async def test_ten_thousand_values_start_no_more_than_the_cap_and_memory_levels_off(serve):
    gateway = await serve(
        upstreams={"up": mock.stdio("legacy", "${route.org}", max_instances=2)}, endpoints=ORG
    )
    first, second, late = [await gateway.client(path=f"/mcp/{org}") for org in ("first", "second", "late")]
    pids = [(await whoami(each))["pid"] for each in (first, second)]
    views, objects = gateway.gateway.runtime.views, []
    for half in range(2):
        for number in range(5000):  # Where every request begins; HTTP would add only seconds.
            assert "up" in views.of(RequestContext(ANYONE, "org", {"org": f"{half}-{number}"})).refused
        objects.append(alive().total())
    assert objects[1] - objects[0] < 500
    assert len(list(gateway.gateway.pool.instances())) == 2
    assert "already serves 2 callers or routes" in await late.run("up__echo")
    assert [(await whoami(each))["pid"] for each in (first, second)] == pids


async def test_values_with_no_state_take_turns_and_leave_nothing_behind(serve, upstream):
    up = await upstream("modern")
    settings = {"url": up.url + "/${route.org}", "max_instances": 3}
    gateway, before = await serve(upstreams={"up": settings}, endpoints=ORG, tool_search=KEYWORD), alive()
    regular = await gateway.client(path="/mcp/regular")
    for number in range(30):
        client = await gateway.client(path=f"/mcp/{number}")
        assert await client.found("whoami") == ["up__whoami"]
        assert (await whoami(client))["headers"]["path"] == f"/mcp/{number}"
        await whoami(regular)
    probes = [each for each in up.requests if each.headers.get("Mcp-Method") == "server/discover"]
    assert len(probes) == 31  # The one in use never gave way.
    await eventually(lambda: len(up.listeners) <= 3)
    await eventually(lambda: max((alive() - before)[kind] for kind in (Instance, View)) <= 3)


async def test_a_place_is_not_taken_from_the_request_that_waited_for_it(serve, upstream):
    settings = {"url": (await upstream("modern")).url + "/${route.org}", "max_instances": 1}
    gateway = await serve(upstreams={"up": settings}, endpoints=ORG)
    call = asyncio.create_task((await gateway.client(path="/mcp/first")).run("up__recall"))
    while not any(gateway.gateway.pool.instances()):
        await asyncio.sleep(0)
    while not call.done():  # Others ask for the place at every turn of the loop.
        with suppress(LimitReached):
            gateway.gateway.pool.instance("up", RequestContext(ANYONE, "org", {"org": "second"}))
        await asyncio.sleep(0)
    assert await call == "nothing"


async def test_a_legacy_client_holds_a_place_only_where_it_has_a_session(serve, upstream):
    for era, said in [("modern", "nothing"), ("both", "already serves 1 callers or routes")]:
        settings = {"url": (await upstream(era)).url + "/${route.org}", "max_instances": 1}
        gateway = await serve(upstreams={"up": settings}, endpoints=ORG)
        await whoami(await gateway.client(LEGACY, "/mcp/first"))
        assert said in await (await gateway.client(LEGACY, "/mcp/second")).run("up__recall")


async def test_a_process_that_gives_way_has_ended_before_the_next_one_starts(serve):
    settings = {"command": sys.executable, "args": ["-S", "-c", EXCLUSIVE, "legacy", "${route.org}"]}
    gateway = await serve(
        upstreams={"up": {**settings, "stateless": True, "max_instances": 1}}, endpoints=ORG
    )
    pids = [(await whoami(await gateway.client(path=f"/mcp/{org}")))["pid"] for org in "ab"]
    assert list(map(is_running, pids)) == [False, True]
    assert not (gateway.config.parent / "overlapped").exists()


@pytest.mark.parametrize("cap", [1, 64], ids=["for another", "in time"])
async def test_a_value_that_never_worked_gives_up_its_place(serve, upstream, monkeypatch, cap):
    monkeypatch.setattr("gateway.upstreams.pool.SWEEP_INTERVAL", 0.02)
    up = await upstream()

    async def unknown(request, message):
        return web.Response(status=403) if request.path.endswith("typo") else None

    up.intercept = unknown
    settings = {"url": up.url + "/${route.org}", "max_instances": cap}
    gateway = await serve(upstreams={"up": settings}, endpoints=ORG)
    assert "is not available" in await (await gateway.client(path="/mcp/typo")).run("up__echo")
    assert await (await gateway.client(path="/mcp/acme")).run("up__recall") == "nothing"
    if cap > 1:
        await gateway.reload({"upstreams": {"up": {**settings, "idle_timeout": "50ms"}}, "endpoints": ORG})
    await eventually(lambda: [each.key for each in gateway.gateway.pool.instances()] == [("acme",)])


def resident_mib_and_servers(pid):
    table = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,rss=,args="], text=True)
    rows = [line.split(maxsplit=3) for line in table.splitlines()]
    (kib,) = [int(row[2]) for row in rows if int(row[0]) == pid]
    return kib / 1024, sum(int(row[1]) == pid and mock.__file__ in row[3] for row in rows)


@pytest.mark.external
@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_real_command_levels_off_under_ten_thousand_values(tmp_path, upstream, http, transport):
    """A stdio server keeps its places, so the rest are refused. Over modern HTTP, each value is served."""
    up = await upstream("modern")
    settings = (
        mock.stdio("legacy", "${route.org}") if transport == "stdio" else {"url": up.url + "/${route.org}"}
    )
    config = {"upstreams": {"up": {**settings, "max_instances": 4}}, "endpoints": ORG, "tool_search": KEYWORD}
    served, samples = 0, []
    with as_process(tmp_path, config, http) as gateway:
        for number in range(1, 10_001):
            client = await gateway.client(path=f"/mcp/{number}")
            served += await client.run("up__recall") == "nothing"
            if number % 2500 == 0:
                samples.append(resident_mib_and_servers(gateway.process.pid))
    print(f"{transport}: {served} served; MiB and processes after each 2,500 values: {samples}")
    assert (served, {servers for _, servers in samples}) == (
        (4, {4}) if transport == "stdio" else (10_000, {0})
    )
    assert samples[-1][0] - samples[0][0] < 5, samples
