"""A batch that does not fit is saved, and `gateway__read_result` reaches all of it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.store.memory import MemoryStore
from tests.metatools.rig import JSON_VALUES, KEYWORD, READ, block, data, read, reply, said, seeded
from tests.support.mock import text
from tests.support.running import eventually

LOG = "".join(f'{n:04} Zürich "ok" 📦\n' for n in range(400))
GONE = "This resultId has expired, or was never yours."


def test_an_overflow_after_two_writes_keeps_everything(rig):
    writes = [("up__remember", {"value": n}) for n in (1, 2)]
    answer = rig.execute(*writes, reply(LOG), ("up__recall",), limit=2000)
    saved = answer.pop("resultId")
    assert READ in answer.pop("next")
    assert answer == {
        "ok": False,
        "error": {"kind": "OutputLimitExceeded", "message": "The tool output exceeded 2000 bytes."},
        "completedToolCalls": 3,
        "attemptedToolCalls": 3,
        "lastCallSucceeded": True,
        "notRun": [{"call": 3, "name": "up__recall"}],
        "results": [{"name": "up__remember", "content": [block("remember ok")], "isError": False}] * 2,
        "outline": {"bytes": len(LOG.encode()), "lines": 400, "start": LOG[:300]},
    }
    assert rig.saved_text(saved, 2000) == LOG
    assert rig.saved_text(saved, call=0) == "remember ok"
    assert len(rig.calls) == 3


@pytest.mark.parametrize("limit", [256, 1000])
def test_a_huge_error_overflows_and_is_known_to_have_failed(rig, limit):
    answer = rig.execute(reply(LOG, isError=True), limit=limit)
    assert answer["lastCallSucceeded"] is False
    assert rig.saved_text(answer["resultId"]) == LOG


def test_as_many_earlier_entries_as_fit_are_shown_and_the_others_are_named(rig):
    texts = ["a", "b" * 500, "c", "d" * 100]
    answer = rig.execute(*map(reply, texts), reply(LOG), limit=1000)
    assert [entry["content"][0]["text"] for entry in answer["results"]] == ["a", "c", "d" * 100]
    assert answer["omittedCalls"] == [1]
    assert rig.saved_text(answer["resultId"], call=1) == texts[1]


@pytest.mark.parametrize("failed", [False, True])
def test_an_answer_may_take_the_limit_to_the_last_byte(rig, failed):
    calls = reply("first"), reply("é" * 200, isError=failed)
    rig.execute(*calls)
    size = len(rig.text.encode())
    assert "error" not in rig.execute(*calls, limit=size)
    assert rig.execute(*calls, limit=size - 1)["error"]["kind"] == "OutputLimitExceeded"


def test_structured_data_is_outlined_paged_as_indented_json_and_selected_from(rig):
    value = {
        "rows": [{"id": n, "note": "n" * 70} for n in range(50)],
        "by": dict.fromkeys(map(str, range(30)), 0),
    }
    answer = rig.execute(data(value), limit=1000)
    assert answer["outline"]["rows"] == [{"id": 0, "note": "n" * 40 + "... (70 characters)"}, "array of 50"]
    assert answer["outline"]["by"]["..."] == "30 keys"
    assert rig.saved_text(answer["resultId"]) == json.dumps(value, indent=2)
    assert rig.value(read(answer["resultId"], "rows[49].id", offset=10), limit=256) == 49


def test_other_blocks_and_meta_follow_the_data(rig):
    link = {"type": "resource_link", "uri": "https://example.com/a", "name": "a"}
    answer = rig.execute(reply(LOG, link, structuredContent={"a": 1}, _meta={"m": 2}), limit=1000)
    assert (answer["outline"]["data"], answer["outline"]["otherBlocks"]) == ({"a": 1}, 2)
    indented = [json.dumps(each, indent=2) for each in ({"a": 1}, link, {"_meta": {"m": 2}})]
    assert rig.saved_text(answer["resultId"]) == "\n".join([indented[0], LOG, *indented[1:]])


def test_a_selection_that_overflows_leaves_both_the_data_and_itself_within_reach(rig):
    whole = rig.execute(data({"log": LOG, "n": 1}, "log"), limit=1000)["resultId"]
    assert rig.value(read(whole, "n")) == 1
    assert rig.saved_text(rig.execute(read(whole, "log"), limit=1000)["resultId"]) == LOG


@pytest.fixture(scope="module")
def saved(rig):
    return rig.execute(reply(LOG), limit=256)["resultId"]


def test_a_page_takes_the_room_that_is_left(rig, saved):
    page = rig.value(reply("x" * 500), read(saved), limit=2000)
    assert list(page) == ["text", "nextOffset"]
    assert len(rig.text.encode()) > 1990


def test_several_reads_and_other_calls_share_the_room_of_one_batch(rig, saved):
    onward = [read(saved, offset={"$result": n, "select": "nextOffset"}) for n in (0, 1)]
    answer = rig.execute(read(saved), *onward, reply("done"), limit=3000)
    assert answer["ok"]
    texts = [entry["structuredContent"]["text"] for entry in answer["results"][:3]]
    assert LOG.startswith("".join(texts))
    assert min(map(len, texts)) > 400


def test_an_offset_inside_a_character_starts_at_the_next(rig, saved):
    assert rig.value(read(saved, offset=len("0000 Z") + 1))["text"].startswith("rich")
    assert rig.value(read(saved, offset=len(LOG.encode()))) == {"text": "", "nextOffset": None}


def test_find_gives_lines_with_offsets_to_read_on_from(rig, saved):
    (match,) = rig.value(read(saved, find='0123 Zürich "'))["matches"]
    assert match["text"] == LOG.split("\n")[123]
    assert rig.value(read(saved, offset=match["offset"]))["text"] == LOG[LOG.index("0123") :]
    assert rig.value(read(saved, find="0.23")) == {"matches": [], "nextOffset": None}


def test_limit_counts_lines_or_matches(rig, saved):
    lines = LOG.splitlines(keepends=True)
    first = rig.value(read(saved, limit=5))
    assert first["text"] == "".join(lines[:5])
    assert rig.value(read(saved, offset=first["nextOffset"], limit=1))["text"] == lines[5]
    found = rig.value(read(saved, find="7 Z", limit=2))
    assert [match["text"][:4] for match in found["matches"]] == ["0007", "0017"]
    assert rig.value(read(saved, offset=found["nextOffset"], limit=1))["text"] == lines[27]


def test_limit_cuts_a_line_that_has_no_end(rig):
    saved = rig.execute(reply("x" * 100_000))["resultId"]
    assert rig.value(read(saved, limit=2)) == {"text": "x" * 2000, "nextOffset": 2000}


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ({"find": "0123", "context": 2}, [range(121, 126)]),
        ({"find": "0000", "context": 1}, [range(2)]),
        ({"find": "0399", "context": 1}, [range(398, 400)]),
        ({"find": "0123 ZÜRICH"}, []),
        ({"find": "0123 ZÜRICH", "ignoreCase": True}, [[123]]),
        ({"find": r'^0(12|21)3 Z.rich "\w+" .$', "regex": True}, [[123], [213]]),
        ({"find": "x*", "regex": True, "limit": 2}, [[0], [1]]),
    ],
)
def test_find_takes_context_case_and_patterns(rig, saved, arguments, lines):
    texts = ["\n".join(LOG.split("\n")[n] for n in each) for each in lines]
    matches = rig.value(read(saved, **arguments))["matches"]
    assert matches == [{"offset": LOG.encode().index(each.encode()), "text": each} for each in texts]


def test_a_pattern_that_would_backtrack_for_ever_ends(rig):
    saved = rig.execute(reply("a" * 200_000 + "b"))["resultId"]
    assert rig.value(read(saved, find="^(a+)+$", regex=True))["matches"] == []


def test_a_slow_search_goes_on_from_where_it_stopped(rig, saved, monkeypatch):
    monkeypatch.setattr("gateway.metatools.paging._STEPS_A_STRETCH", 20_000)
    monkeypatch.setattr("gateway.metatools.paging._MAX_SEARCH_SECONDS", -1)
    pages = rig.pages(saved, find="0[13]99 Z", regex=True)
    assert [match["text"][:4] for page in pages for match in page["matches"]] == ["0199", "0399"]
    assert len(pages) > 3


PATHS = {"files": [{"path": "C:\\Users\\Zoë", "note": 'say "hi"'}], "pad": "x" * 500}


@pytest.mark.parametrize(
    "call", [data(PATHS), reply(json.dumps(PATHS, indent=1))], ids=["structured", "text"]
)
def test_find_sees_through_the_escapes_of_json(rig, call):
    saved = rig.execute(call, limit=256)["resultId"]
    for arguments in ({"find": "C:\\Users\\Zoë"}, {"find": 'say "hi"'}, {"find": r"C:\\U\w+", "regex": True}):
        assert len(rig.value(read(saved, **arguments))["matches"]) == 1


def test_find_and_a_select_both_apply(rig):
    saved = rig.execute(data({"old": ["a bolt"], "new": ["a nut", "one bolt"], "pad": LOG}), limit=256)[
        "resultId"
    ]
    assert [each["text"] for each in rig.value(read(saved, "new", find="bolt"))["matches"]] == [
        '  "one bolt"'
    ]
    assert rig.value(read(saved, "length(matches)", find="bolt")) == 2
    assert rig.value(read(saved, "pad", offset=len(LOG.encode()) - 5), limit=500)["text"] == "📦\n"


def test_a_blob_of_the_first_release_still_opens(rig):
    index = b'[{"start":0,"data_end":3,"end":3,"is_text":true},'
    index += b'{"start":3,"data_end":11,"end":16,"is_text":false}]'
    blob = b"%08d%b%b" % (len(index), index, b'a\nb{"n": 1}\nnote')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gateway.metatools.saved.pack", lambda results: blob)
        saved = rig.execute(reply(LOG), limit=256)["resultId"]
    assert rig.saved_text(saved) == '{"n": 1}\nnote'
    assert rig.value(read(saved, "n")) == 1
    assert rig.value(read(saved, "@", call=0)) == "a\nb"


@pytest.mark.parametrize("limit", [256, 700])
def test_find_pages_through_every_line_once(rig, saved, limit):
    matches = [match["text"] for page in rig.pages(saved, limit, find="7 Z") for match in page["matches"]]
    assert matches == [line for line in LOG.split("\n") if "7 Z" in line]


@pytest.mark.parametrize("limit", [256, 2000])
def test_find_clips_a_long_line_around_each_match(rig, limit):
    saved = rig.execute(reply("é" * 140_000 + "needle" + "é" * 5000 + "needle"))["resultId"]
    matches = [match for page in rig.pages(saved, limit, find="needle") for match in page["matches"]]
    assert [("needle" in each["text"], len(each["text"]) < 400) for each in matches] == [(True, True)] * 2


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"id": "guessed"}, GONE),
        ({"call": 1}, "This saved batch has calls 0 to 0."),
        ({"offset": 10**6}, "The offset is past the end"),
        ({"offset": -1}, "offset: Input should be greater than or equal to 0. Expected"),
        ({"find": "(?=a)", "regex": True}, "find is not a valid regular expression (invalid perl operator"),
        ({"find": "(.?){999}", "regex": True}, "The regular expression is too large."),
        ({"page": 2}, 'page: unknown key. Expected {"id":'),
    ],
)
def test_a_bad_read_says_what_is_wrong(rig, saved, arguments, problem):
    assert said(rig.execute((READ, {"id": saved, **arguments}))).startswith(problem)


def test_search_does_not_list_the_reader(rig):
    assert READ not in rig.found(READ) + rig.found(limit=50)


def test_a_page_of_20_mb_reads_about_a_page_from_the_store(rig, monkeypatch):
    async def huge(params, emit):
        return text(("x" * 99 + "\n") * 200_000)

    async def read_blob(*arguments, real=MemoryStore.read_blob):
        sizes.append(len(piece := await real(*arguments)))
        return piece

    sizes, rig.mock.handlers["touch"] = [], huge
    saved = rig.execute(("up__touch",))["resultId"]
    monkeypatch.setattr(MemoryStore, "read_blob", read_blob)
    assert len(rig.value(read(saved, offset=10_000_000), limit=1000)["text"]) > 800
    assert sum(sizes) < 1200
    assert rig.value(read(saved, find="x"), limit=1000)["matches"]
    assert sum(sizes) < 300_000


AWKWARD = st.builds(str.__mul__, st.text('aé"\\\n\x01\u2028📦', max_size=6), st.integers(0, 120))
RESULTS = st.one_of(
    AWKWARD.map(lambda each: (reply(each), each)),
    AWKWARD.map(lambda each: (reply(each, structuredContent={"content": each}), each)),
    st.tuples(AWKWARD, AWKWARD).map(lambda two: (reply(*two), "\n".join(two))),
    st.tuples(JSON_VALUES, AWKWARD).map(lambda two: (data(list(two)), list(two))),
)


@seeded(40)
@given(st.lists(RESULTS, max_size=3), AWKWARD, st.booleans(), st.integers(256, 300) | st.integers(256, 3000))
def test_any_results_at_any_limit_fit_and_paging_returns_every_character_once(
    rig, results, last, fails, limit
):
    calls, expected = zip(*results, (reply(last, isError=fails), last), strict=True)
    answer = rig.execute(*calls, limit=limit)
    entries = rig.execute(*calls)["results"]
    if "error" not in answer:
        assert answer["results"] == entries
        return
    ran = answer["completedToolCalls"]
    assert answer["lastCallSucceeded"] is not entries[ran - 1]["isError"]
    if "results" in answer:
        assert answer["results"] == [
            entries[n] for n in range(ran - 1) if n not in answer.get("omittedCalls", [])
        ]
    for call, value in enumerate(expected[:ran]):
        paged = rig.saved_text(answer["resultId"], limit, call=call)
        assert (paged if isinstance(value, str) else json.loads(paged)) == value


@pytest.fixture
async def team(serve, upstream):
    async def start(**saved_results):
        keys = {name: {"key": f"{name}-key-0123456789", "allow": ["up/reply"]} for name in ("alice", "bob")}
        gateway = await serve(
            upstreams={"up": {"url": (await upstream()).url}},
            endpoints={"main": {"path": "/mcp"}, "other": {"path": "/other"}},
            auth={"keys": keys},
            tool_search={**KEYWORD, "max_output_bytes": 256},
            saved_results=saved_results,
        )
        return lambda name, path="/mcp": gateway.client(path=path, key=keys[name]["key"])

    return start


async def save(client, size=1000):
    return (await client.execute(reply("x" * size)))["resultId"]


async def can_read(client, saved):
    answer = await client.execute(read(saved))
    assert answer["ok"] or said(answer).startswith(GONE)
    return answer["ok"]


async def test_an_id_belongs_to_one_caller_on_one_endpoint(team):
    client = await team()
    saved = await save(await client("alice"))
    assert len(saved) >= 22
    assert await can_read(await client("alice"), saved)
    assert not await can_read(await client("bob"), saved)
    assert not await can_read(await client("alice", "/other"), saved)


async def test_an_id_expires_and_says_so(team):
    alice = await (await team(ttl="50ms"))("alice")
    saved = await save(alice)

    async def expired():
        return not await can_read(alice, saved)

    await eventually(expired)


async def test_the_oldest_go_first_within_a_callers_share_and_the_heaviest_callers_within_the_total(team):
    client = await team(max_caller_bytes=2500, max_total_bytes=3500)
    alice, bob = await client("alice"), await client("bob")
    saved = [(each, await save(each)) for each in (bob, alice, alice, alice)]
    assert [await can_read(*each) for each in saved] == [True, False, True, True]
    saved.append((bob, await save(bob)))  # Now they hold as much as each other, and names break the tie.
    assert [await can_read(*each) for each in saved] == [True, False, False, True, True]


async def test_a_result_too_large_to_save_says_so(team):
    alice = await (await team(max_caller_bytes=2500))("alice")
    answer = await alice.execute(reply("x" * 3000))
    assert answer["notSaved"] == "It is larger than the 2500 bytes that can be saved."
    assert answer["lastCallSucceeded"]
    assert "resultId" not in answer
