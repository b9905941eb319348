"""A text block goes only when `structuredContent` says all that it does."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.metatools.rig import JSON_VALUES, KEYWORD, block, reply, seeded, verbatim

CASES = json.loads(Path(__file__).with_name("mirror_cases.json").read_text("utf-8"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_forms_of_real_sdks_and_the_near_misses(rig, case):
    result = case["result"]
    (entry,) = rig.execute(("up__reply", {"result": result}))["results"]

    def restored(each):
        return rig.attachments[each["attachment"] - 1] if "attachment" in each else each

    assert [restored(each) for each in entry["content"]] == case["content"], case["why"]
    if not rig.attachments:
        assert json.dumps(entry.get("structuredContent")) == json.dumps(result.get("structuredContent"))


def test_a_summary_survives_beside_the_data(rig):
    (entry,) = rig.execute(reply("Found 2 results", structuredContent={"count": 2}))["results"]
    assert (entry["content"], entry["structuredContent"]) == ([block("Found 2 results")], {"count": 2})


@pytest.mark.parametrize(
    ("value", "limit"), [({"note": "x" * 110}, 256), ({"rows": ["x" * 96] * 400}, 41_000)]
)
def test_the_mirror_is_dropped_before_the_entry_is_measured(rig, value, limit):
    answer = rig.execute(reply(json.dumps(value, indent=2), structuredContent=value), limit=limit)
    entry = {"name": "up__reply", "content": [], "isError": False, "structuredContent": value}
    assert answer == {"ok": True, "results": [entry]}


def test_a_document_survives_beside_its_metadata(rig):
    (entry,) = rig.execute(reply("# Title\nBody", structuredContent={"title": "Title"}))["results"]
    assert (entry["content"], entry["structuredContent"]) == ([block("# Title\nBody")], {"title": "Title"})


def test_a_result_with_only_structured_content_arrives(rig):
    assert rig.value(verbatim('{"structuredContent":{"a":1}}')) == {"a": 1}


async def test_a_streamed_result_loses_its_mirror_and_keeps_its_notifications(serve, upstream, version, era):
    gateway = await serve(upstreams={"up": {"url": (await upstream(era)).url}}, tool_search=KEYWORD)
    client = await gateway.client(version)
    call = reply('{"count": 2}', structuredContent={"count": 2})
    call["arguments"]["notify"] = [{"method": "stream/progress", "params": {"step": n}} for n in (1, 2)]

    (entry,) = (await client.execute(call))["results"]
    assert (entry["content"], entry["structuredContent"]) == ([], {"count": 2})
    assert client.notifications == [{"jsonrpc": "2.0", **each} for each in call["arguments"]["notify"]]


async def test_a_direct_call_keeps_its_mirror_and_unknown_fields(serve, upstream, version):
    gateway = await serve(upstreams={"up": {"url": (await upstream()).url, "expose": ["reply"]}})
    sent = {"content": [block('{"count": 2}')], "structuredContent": {"count": 2}, "novel": [1]}
    result = await (await gateway.client(version)).call("up__reply", {"result": sent})
    assert {key: result[key] for key in sent} == sent


def alike(one, other):
    """Strict equality, written plainly."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(alike(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(alike, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and one == other


SMALL = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "1", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=3,
)
SPELLINGS = st.fixed_dictionaries(
    {"indent": st.sampled_from([None, 2, "\t"]), "sort_keys": st.booleans(), "ensure_ascii": st.booleans()}
)


@seeded(40)
@given(JSON_VALUES.filter(lambda value: value is not None), SPELLINGS, st.booleans())
def test_any_spelling_of_the_value_goes(rig, value, spelling, wrapped):
    structured = {"result": value} if wrapped else value
    answer = rig.execute(reply("A remark.", json.dumps(value, **spelling), structuredContent=structured))
    assert answer["results"][0]["content"] == [block("A remark.")]
    assert alike(answer["results"][0]["structuredContent"], structured)


@seeded(20)
@given(st.lists(st.tuples(SMALL, SMALL), min_size=5, max_size=10))
def test_a_block_goes_only_if_it_is_strictly_equal(rig, pairs):
    calls = [
        reply(json.dumps({"v": one, "w": 0}), structuredContent={"w": 0, "v": other}) for one, other in pairs
    ]
    dropped = [not entry["content"] for entry in rig.execute(*calls)["results"]]
    assert dropped == [alike(*pair) for pair in pairs]
