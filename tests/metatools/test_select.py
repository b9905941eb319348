"""`select`, and `$result` references to earlier calls."""

import json

import pytest

from tests.metatools.rig import block, data, read, reply, said, verbatim

ITEMS = {
    "items": [{"id": 7, "name": "bolt"}, {"id": 8, "name": "nut"}],
    "total": 0,
    "more": False,
    "tags": [],
}


@pytest.mark.parametrize(
    ("call", "selection"),
    [
        (data(ITEMS, "items[].name"), ["bolt", "nut"]),
        (data(ITEMS, "total"), 0),
        (data(ITEMS, "more"), False),
        (data(ITEMS, "tags"), []),
        (data(ITEMS, "join('+', items[].to_string(id))"), "7+8"),
        (data({"content": json.dumps(ITEMS)}, "items[0].id"), 7),
        (data({"content": "a\nb"}, 'split(@, `"\\n"`)[1]'), "b"),
        (data({"rows": [1]}, "rows"), [1]),
        (reply("\ufeff " + json.dumps(ITEMS), select="items[1].id"), 8),
        (reply("a", "b", select="@"), "a\nb"),
        (reply("[not JSON", select="split(@, '')[0]"), "["),
        (reply("42", select="@"), "42"),
        (reply(json.dumps(ITEMS), structuredContent=ITEMS, _meta={"a": 1}, select="total"), 0),
        (reply("a\nb", select=r"split(@, '\n')"), ["a", "b"]),
        (reply("a\r\nb", select=r"split(@, '\r\n')"), ["a", "b"]),
        (reply(r"a\nb", select=r"split(@, '\n')"), ["a", "b"]),
    ],
)
def test_the_entry_carries_only_the_selection(rig, call, selection):
    rig.execute(call)
    entry = {"name": "up__reply", "content": [], "isError": False, "structuredContent": selection}
    assert rig.text == json.dumps({"ok": True, "results": [entry]}, separators=(",", ":"))


@pytest.mark.parametrize(
    ("select", "selection"),
    [
        ("max_by(@, &n).n", "2.50000000000000000001"),
        ("[?n > `2`].n", "[2.50000000000000000001]"),
        ("sum([].n)", "4.0"),
        ("to_number([0].n)", "2.5"),
        ("type([0].n)", '"number"'),
    ],
)
def test_a_number_with_more_digits_than_a_float_is_still_a_number(rig, select, selection):
    rig.execute(reply('[{"n": 2.50000000000000000001}, {"n": 1.5}]', select=select))
    assert f'"structuredContent":{selection}}}' in rig.text


@pytest.mark.parametrize(
    ("select", "problem"),
    [
        ("itmes", "matched nothing"),
        ("to_number('nan')", "matched nothing"),
        ("sum(items)", "failed: sum() needs array-number"),
        ("length(nope)", "failed: length() needs string or array or object, and got null"),
        ("abs(items[0].name)", 'failed: abs() needs number, and got the string "bolt"'),
        ("sum(@)", "failed: sum() needs array-number, and got an object with the keys items, total"),
        ("&items", "failed"),
    ],
)
def test_a_select_that_fails_stops_the_batch_and_loses_nothing(rig, select, problem):
    answer = rig.execute(data(ITEMS, select), ("up__recall",))
    (entry,) = answer["results"]
    assert said(answer).startswith(f"The call ran and succeeded, so do not repeat it; its select {problem}")
    assert entry["outline"] == {**ITEMS, "items": [ITEMS["items"][0], "array of 2"]}
    assert rig.value(read(entry["resultId"], "@")) == ITEMS
    assert len(rig.calls) == 1


@pytest.mark.parametrize(
    ("select", "advice"),
    [
        ("items[].lower(name)", "unknown function lower(). The functions are abs, avg, ceil, contains"),
        (".items[0]", "Start with the key itself"),
        ("items[?id > 7]", "Write a number or a boolean in backticks"),
    ],
)
def test_a_select_that_cannot_work_says_what_to_write_before_anything_runs(rig, select, advice):
    assert advice in rig.execute(data(ITEMS, select))["error"]["message"]
    assert rig.calls == []


def test_a_failed_select_is_saved_at_the_smallest_limit_too(rig):
    answer = rig.execute(data(ITEMS, "itmes"), limit=256)
    saved = answer.get("resultId") or answer["results"][0]["resultId"]
    assert json.loads(rig.saved_text(saved, 256)) == ITEMS


def test_a_select_never_applies_to_an_error(rig):
    (entry,) = rig.execute(reply('{"a":1}', isError=True, select="a"))["results"]
    assert entry == {"name": "up__reply", "content": [block('{"a":1}')], "isError": True}


@pytest.mark.parametrize(
    "select",
    [
        "|".join(["[@,@]"] * 60),
        "|".join(["{a:@,b:@}"] * 60),
        "|".join(["to_string([@])"] * 60),
        "|".join(["join(@, split(@, ''))"] * 10),
        "|".join(["join('', [@,@])"] * 11 + ["[" + ",".join(["split(@,'')"] * 100) + "]"]),
    ],
    ids=lambda select: select[:14],
)
def test_an_expression_that_would_blow_up_is_refused(rig, select):
    answer = rig.execute(reply('say "cheese" ' * 4, select=select))
    assert "its select builds a value far larger than its data" in said(answer)


def test_a_calls_references_share_one_budget_of_time(rig):
    slow = {"$result": 0, "select": "[?" + "||".join(["@==`1`"] * 100) + "]"}
    answer = rig.execute(data([0] * 100), ("up__touch", {"uri": [slow] * 1000}))
    assert said(answer).endswith("has a select that takes too long.")


def test_ordinary_large_inputs_pass(rig):
    rows = [{"id": n, "name": f"row {n}"} for n in range(10_000)]
    assert rig.value(data(rows, "sort_by([?id > `9990`], &name)[-1].id")) == 9999
    log = "".join(f"{n} {'x' * 90}\n" for n in range(10_000))
    assert rig.value(reply(log, select="split(@, '\n')[?starts_with(@, '777 ')] | length(@)")) == 1


def test_a_reference_sees_the_whole_data_whatever_the_calls_own_select(rig):
    picks = {"id": {"$result": 0, "select": "items[1].id"}, "deep": [{"all": {"$result": 0}}, 1]}
    assert rig.execute(data(ITEMS, "total"), ("up__recall", picks))["ok"]
    assert rig.calls[-1]["arguments"] == {"id": 8, "deep": [{"all": ITEMS}, 1]}


def test_without_a_select_the_data_passes_unparsed_and_unseen(rig):
    file = '{\n\t"weight": 1.0,\n\t"city": "Z\\u00fcrich",\n\t"pad": "' + "x" * 100_000 + '"\n}\n'
    answer = rig.execute(
        data({"content": file}, "weight"), ("up__recall", {"file": {"$result": 0}}), limit=256
    )
    assert answer["ok"]
    assert rig.calls[-1]["arguments"] == {"file": file}


@pytest.mark.parametrize(("size", "limit"), [(3000, 65536), (100_000, 65536), (100_000, 500)])
def test_a_large_result_that_is_only_passed_on_is_saved_and_outlined(rig, size, limit):
    file = "line\n" * (size // 5)
    answer = rig.execute(reply(file), ("up__recall", {"file": {"$result": 0}}), limit=limit)
    assert answer["ok"]
    assert len(rig.text) < 1000
    assert rig.calls[-1]["arguments"] == {"file": file}
    assert answer["results"][0]["outline"]["bytes"] == size
    assert rig.saved_text(answer["results"][0]["resultId"]) == file


def test_a_small_result_that_is_passed_on_is_still_shown(rig):
    answer = rig.execute(reply("7"), ("up__recall", {"id": {"$result": 0}}))
    assert answer["results"][0]["content"] == [block("7")]


def test_a_reference_takes_a_saved_result(rig):
    saved = rig.execute(data(ITEMS), reply("x" * 1000), limit=500)["resultId"]
    picks = {"last": {"$result": saved}, "id": {"$result": saved, "call": 0, "select": "items[1].id"}}
    assert rig.execute(("up__recall", picks))["ok"]
    assert rig.calls[-1]["arguments"] == {"last": "x" * 1000, "id": 8}
    assert "has expired, or was never yours" in said(rig.execute(("up__recall", {"a": {"$result": "guess"}})))
    assert len(rig.calls) == 3


def test_a_saved_error_is_not_passed_on_as_data(rig):
    saved = rig.execute(reply("x" * 1000, isError=True), limit=500)["resultId"]
    assert said(rig.execute(("up__recall", {"a": {"$result": saved}}))).endswith("names a call that failed.")


def test_a_reference_may_stand_for_all_the_arguments(rig):
    assert said(rig.execute(reply('{"text": "hi"}'), ("up__echo", {"$result": 0}))) == "hi"
    assert said(rig.execute(reply("hi"), ("up__echo", {"$result": 0}))).endswith("that is no object.")


def test_a_reference_inside_a_result_is_only_data(rig):
    first = reply('{"a": {"$result": 0}}')
    assert rig.execute(first, ("up__recall", {"value": {"$result": 0, "select": "a"}}))["ok"]
    assert rig.calls[-1]["arguments"] == {"value": {"$result": 0}}


def test_a_reference_that_selects_nothing_stops_the_batch_and_points_at_its_data(rig):
    missing = ("up__recall", {"id": {"$result": 0, "select": "itmes"}})
    answer = rig.execute(data(ITEMS, "total"), data(1), missing)
    entry = answer["results"][2]
    assert said(answer) == (
        "Tool [up__recall] was not run. Its reference to call 0 has a select that matched nothing."
    )
    assert list(entry["outline"]) == list(ITEMS)
    assert rig.value(read(entry["resultId"], "@", call=entry["call"])) == ITEMS
    assert len(rig.calls) == 2


@pytest.mark.parametrize(
    ("reference", "problem"),
    [
        ({"$result": 1}, "must be the index of an earlier call"),
        ({"$result": -1}, "must be the index of an earlier call"),
        ({"$result": False}, "must be the index of an earlier call"),
        ({"$result": 0, "path": "a"}, 'a reference is {"$result":INDEX'),
        ({"$result": 0, "select": 1}, 'a reference is {"$result":INDEX'),
        ({"$result": 0, "select": "a[["}, "the select is not valid JMESPath"),
        ([{"$result": 0}] * 1001, "more than 1000 references"),
        ([{"$result": 0, "select": f"a{n:02000}"} for n in range(40)], "selects pass 65536 characters"),
    ],
)
def test_a_bad_reference_is_refused_before_anything_runs(rig, reference, problem):
    assert problem in rig.execute(data(ITEMS), ("up__recall", {"a": reference}))["error"]["message"]
    assert rig.calls == []


def test_references_cannot_multiply_a_value_without_bound(rig):
    answer = rig.execute(
        reply("x" * 2**17, select="length(@)"), ("up__recall", {"a": [{"$result": 0}] * 1000})
    )
    assert "takes the arguments past 67108864 bytes" in said(answer)


@pytest.mark.parametrize(
    ("value", "problem"),
    [("[" * 201 + "]" * 201, "is nested more than 200 deep"), ("[1e99999999999999999999]", "cannot be read")],
    ids=["deep", "huge"],
)
def test_a_reference_to_data_that_cannot_be_sent_says_so(rig, value, problem):
    first = verbatim(f'{{"content":[],"structuredContent":{value}}}')
    answer = rig.execute(first, ("up__recall", {"a": {"$result": 0}}))
    assert said(answer).startswith(f"Tool [up__recall] was not run. Its reference to call 0 {problem}")
