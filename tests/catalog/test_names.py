"""Published names: safe, stable, routed by table, and never shared."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.catalog.names import published_name
from gateway.telemetry.logs import flush_logs
from tests.metatools.rig import KEYWORD, seeded
from tests.support.client import RpcFailure, text_of
from tests.support.mock import tool

SAFE = re.compile(r"[A-Za-z0-9_-]{1,64}")
PLAIN = st.text("abXY09_-", min_size=1, max_size=48)


@seeded(100)
@given(st.just("") | PLAIN, st.text(min_size=1, max_size=100))
def test_any_name_becomes_one_that_clients_accept(prefix, name):
    assert SAFE.fullmatch(published_name(prefix, name))


@seeded(50)
@given(PLAIN, PLAIN)
def test_a_safe_name_changes_only_if_it_is_too_long(prefix, name):
    full = f"{prefix}__{name}"
    assert published_name(prefix, name).startswith(full if len(full) <= 64 else full[:55])
    assert len(published_name(prefix, name)) == min(len(full), 64)


@seeded(50)
@given(st.sampled_from(["x" * 64, "検索"]), st.sets(st.text(max_size=4), min_size=2, max_size=5))
def test_names_that_are_shortened_or_in_another_script_stay_apart(start, endings):
    assert len({published_name("up", start + ending) for ending in endings}) == len(endings)


async def test_long_and_odd_names_are_listed_safely_and_reach_their_tools(serve, upstream):
    prefix, long = "p" * 25, "t" * 44
    mock = await upstream(
        tools=[tool(name) for name in (long + "1", long + "2", "repo.list:all", "検索", "old")]
    )
    settings = {"url": mock.url, "expose": ["*"], "tools": {"old": {"name": "new", "description": "Newer."}}}
    client = await (await serve(upstreams={prefix: settings})).client()

    listed = await client.tools()
    first, _, dotted, _, renamed = listed
    assert first == f"{prefix}__{'t' * 28}_75d4429a"  # The same in every process.
    assert (dotted, renamed) == (f"{prefix}__repo_list_all", f"{prefix}__new")
    assert listed[renamed]["description"] == "Newer."
    assert [text_of(await client.call(name)) for name in listed] == [
        f"{each['name']} ok" for each in mock.tools
    ]


async def test_a_name_with_the_separator_in_it_is_routed_by_table(serve, upstream):
    one, other = await upstream(tools=[tool("b__x")]), await upstream(tools=[tool("y")])
    client = await (await serve(upstreams={"a": {"url": one.url}, "a__b": {"url": other.url}})).client()
    assert (await client.execute(("a__b__x",), ("a__b__y",)))["ok"]
    assert (one.ran, other.ran) == (["b__x"], ["y"])


async def test_tools_that_share_a_name_are_withheld_and_reported(serve, upstream, capfd):
    one, other = await upstream(tools=[tool("b__c"), tool("fine")]), await upstream(tools=[tool("c")])
    bare = await upstream(tools=[tool("search_tools"), tool("gateway__read_result"), tool("plain")])
    upstreams = {"a": {"url": one.url}, "a__b": {"url": other.url}, "bare": {"url": bare.url, "prefix": ""}}
    client = await (await serve(upstreams=upstreams, tool_search=KEYWORD)).client()

    assert await client.found() == ["a__fine", "plain"]
    assert await client.run("a__b__c") == "Duplicate tool name [a__b__c]."
    assert await client.run("search_tools") == "Duplicate tool name [search_tools]."
    with pytest.raises(RpcFailure, match=r"Duplicate tool name \[a__b__c\]"):
        await client.call("a__b__c")
    assert one.ran == other.ran == bare.ran == []
    flush_logs()
    events = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert {each["tool"]: each["claimed_by"] for each in events if each["event"] == "tool.duplicate"} == {
        "a__b__c": ["a/b__c", "a__b/c"],
        "search_tools": ["bare/search_tools"],
        "gateway__read_result": ["bare/gateway__read_result"],
    }
