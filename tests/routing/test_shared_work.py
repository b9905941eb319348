"""Cost follows what changed: policies and callers share listings, indexes and, if safe, processes."""

import sys

import pytest

from gateway.catalog.catalog import Catalog
from gateway.search.hybrid import HybridRanker
from tests.support import mock
from tests.support.client import listening
from tests.support.running import eventually
from tests.support.teams import KEYWORD, callers, keys, whoami


@pytest.fixture
def built(monkeypatch):
    """The number of tools in each index that is built."""
    sizes, combine = [], HybridRanker.combine

    def counting(self, segments):
        sizes.append(sum(len(each.names) for each in segments))
        return combine(self, segments)

    monkeypatch.setattr(HybridRanker, "combine", counting)
    return sizes


@pytest.fixture
def catalogs(monkeypatch):
    """The upstreams of each catalog that is made."""
    made, init = [], Catalog.__init__

    def counting(self, listings, *rest):
        made.append([each.upstream for each in listings])
        init(self, listings, *rest)

    monkeypatch.setattr(Catalog, "__init__", counting)
    return made


async def test_callers_share_one_index_and_add_only_their_own_tools(serve, upstream, built):
    shared = await upstream(tools=[mock.tool(f"order_{n}") for n in range(40)])
    own = await upstream(tools=[mock.tool("my_orders")])
    upstreams = {"shop": {"url": shared.url}, "own": {"url": own.url + "?user=${caller.name}"}}
    auth = keys(**{f"k{n}": {"deny": f"shop/order_{n}"} for n in range(3)})
    for n, client in enumerate(await callers(await serve(upstreams=upstreams, auth=auth), "k0", "k1", "k2")):
        expected = {"own__my_orders", *(f"shop__order_{other}" for other in range(40) if other != n)}
        assert set(await client.found("orders", limit=50)) == expected
    assert sorted(built) == [1, 1, 1, 40]


async def test_a_change_does_no_work_for_a_caller_who_cannot_see_it(serve, upstream, catalogs):
    shop, secret = await upstream(), await upstream()
    upstreams = {"shop": {"url": shop.url}, "secret": {"url": secret.url}}
    gateway = await serve(upstreams=upstreams, auth=keys("alice", bob={"allow": "shop/*"}))
    alice, bob = await callers(gateway, "alice", "bob")
    async with listening(bob):
        await alice.found("echo")
        await bob.found("echo")
        await eventually(lambda: secret.listeners)
        catalogs.clear()
        secret.tools.append(mock.tool("zebra"))
        secret.announce("tools/list_changed")
        assert await eventually(lambda: alice.found("zebra")) == ["secret__zebra"]
        assert await bob.found("zebra") == []
    assert catalogs == [["shop", "secret"]]


async def test_a_reload_that_changes_nothing_keeps_everything_and_a_new_order_counts(serve, upstream):
    url = (await upstream(tools=[mock.tool("echo")])).url
    config = {
        "upstreams": {"a": {"url": url}, "b": {"url": url}},
        "auth": keys("alice"),
        "tool_search": KEYWORD,
    }
    gateway = await serve(config)
    (alice,), runtime = await callers(gateway, "alice"), gateway.gateway.runtime
    assert await alice.found() == ["a__echo", "b__echo"]
    await gateway.reload(config)
    assert gateway.gateway.runtime is runtime
    await gateway.reload(config | {"upstreams": {"b": {"url": url}, "a": {"url": url}}})
    assert await alice.found() == ["b__echo", "a__echo"]


# It has a tool for each script in its folder, and may name the folder in a description.
SERVER = """
import asyncio, os, pathlib, runpy, sys
mock = runpy.run_path(sys.argv[1])
folder = pathlib.Path(os.environ["FOLDER"])
if sys.argv[2] == "fussy" and "alice" not in folder.name:
    sys.exit("There is no database here.")
about = str(folder) if sys.argv[2] == "telling" else ""
scripts = [mock["tool"](each.stem) for each in folder.glob("*.sh")]
tools = [*mock["TOOLS"], mock["tool"]("about", about), *scripts]
asyncio.run(mock["serve_stdio"](mock["Mock"]("legacy", tools)))
"""


@pytest.fixture
def with_folders(serve, tmp_path):
    async def start(kind="plain"):
        up = {"command": sys.executable, "args": ["-c", SERVER, mock.__file__, kind]}
        gateway = await serve(
            upstreams={"up": up | {"env": {"FOLDER": "${caller.dir}"}, "max_instances": 2}},
            auth=keys("alice", "bob", "carol"),
            server={"state_dir": str(tmp_path / "state")},
            tool_search=KEYWORD,
        )
        return lambda: len(list(gateway.gateway.pool.instances())), *await callers(
            gateway, "alice", "bob", "carol"
        )

    return start


async def test_listing_and_searching_start_one_process_and_a_call_starts_the_callers_own(with_folders):
    running, *clients = await with_folders()
    for client in clients:
        await client.tools()
        assert await client.found("whoami") == ["up__whoami"]
    assert running() == 1
    folders = [(await whoami(client))["env"]["FOLDER"] for client in clients[:2]]
    assert ["alice" in folders[0], "bob" in folders[1], running()] == [True, True, 3]


async def test_a_caller_whose_folder_changes_the_tools_is_listed_by_their_own_process(with_folders, tmp_path):
    _, alice, bob, _ = await with_folders()
    await whoami(alice)
    await whoami(bob)
    (next((tmp_path / "state/callers").glob("*alice*")) / "notes.txt").touch()
    (next((tmp_path / "state/callers").glob("*bob*")) / "zebra.sh").touch()
    _, alice, bob, _ = await with_folders()
    await whoami(bob)  # His own process sees the script, and the gateway remembers that it differed.

    running, alice, bob, _ = await with_folders()
    assert (await alice.found("zebra"), running()) == ([], 1)
    assert (await bob.found("zebra"), running()) == (["up__zebra"], 2)


@pytest.mark.parametrize("kind", ["telling", "fussy"])
async def test_a_stand_in_that_names_its_folder_or_does_not_start_is_not_used(with_folders, kind):
    _, alice, *_ = await with_folders(kind)
    answer = await alice.search("about")
    assert "unavailable" not in answer
    assert ("alice" in answer["tools"][0]["description"]) == (kind == "telling")
