"""A result has the same data for `select`, `$result` and a saved result, in every shape that servers send."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.metatools.rig import JSON_VALUES, block, data, read, reply, said, seeded, verbatim

IMAGE = {"type": "image", "mimeType": "image/png", "data": "QUJD" * 20}
LINK = {"type": "resource_link", "uri": "https://example.com/a", "name": "a"}
BLOB = {"type": "resource", "resource": {"uri": "file:///a.zip", "blob": "UEsDBA=="}}
DOCUMENT = "# Title\nThe body."
WARNING = "WARNING: truncated to 2 of 900 rows"


def file(text):
    return {"type": "resource", "resource": {"uri": "file:///a.txt", "text": text}}


def passed_on(rig, call, **reference):
    """What a reference sends to the next tool. It is the error, as an exception, if that tool did not run."""
    rig.mock.received.clear()
    answer = rig.execute(call, ("up__recall", {"value": {"$result": 0, **reference}}))
    if answer["ok"]:
        return rig.calls[-1]["arguments"]["value"]
    assert "recall" not in [each["name"] for each in rig.calls]
    return LookupError(said(answer))


SHAPES = [
    (reply("downloaded", file(DOCUMENT)), DOCUMENT),
    (reply(file("")), ""),
    (reply('{"id":1}', '{"id": 2}'), [{"id": 1}, {"id": 2}]),
    (reply("Found 2:", '{"id":1}', '{"id": 2}'), [{"id": 1}, {"id": 2}]),
    (reply("bolt", "nut"), "bolt\nnut"),
    (reply("bolt", "nut", structuredContent={"result": ["bolt", "nut"]}), ["bolt", "nut"]),
    (data({"result": []}), []),
    (data({"rows": [1]}), {"rows": [1]}),
    (data({"content": DOCUMENT}), DOCUMENT),
    (reply(WARNING, structuredContent={"rows": [1, 2], "n": 2}), {"rows": [1, 2], "n": 2}),
    (verbatim('{"toolResult":{"id":7,"n":2}}'), {"id": 7, "n": 2}),
    (verbatim('{"toolResult":"done","content":[]}'), "done"),
    (verbatim('{"toolResult":{"content":[{"type":"text","text":"done"}]}}'), "done"),
    (verbatim('{"rows":[1],"n":1}'), {"rows": [1], "n": 1}),
]


@pytest.mark.parametrize(("call", "expected"), SHAPES)
def test_each_reader_finds_the_same_data(rig, call, expected):
    assert rig.value({**call, "select": "@"}) == expected
    assert passed_on(rig, call) == expected
    saved = rig.execute(call, reply("x" * 1000), limit=500)["resultId"]
    assert rig.value(read(saved, "@", call=0)) == expected
    assert rig.execute(("up__recall", {"value": {"$result": saved, "call": 0}}))["ok"]
    assert rig.calls[-1]["arguments"] == {"value": expected}


@pytest.mark.parametrize(
    ("call", "select", "selection"),
    [
        (data({"status": "failed"}), "status == 'failed'", True),
        (data({"status": "failed"}), "status", "failed"),
        (data({"status": "failed"}), "@", {"status": "failed"}),
        (data({"status": "failed"}), "keys(@)", ["status"]),
        (data({"status": "failed"}), "{s: @.status}", {"s": "failed"}),
        (data({"status": "failed"}), "structuredContent.status == 'failed'", True),
        (data({"log": "a\nb"}), "split(@, '\n')", ["a", "b"]),
        (data({"content": "a\nb"}), "content", "a\nb"),
        (data({"content": "a\nb"}), "split(content, '\n')", ["a", "b"]),
        (data({"content": '{"n": 1}'}), "content.n", 1),
        (data({"result": '{"result": [5]}'}), "result[0]", 5),
        (data({"content": '{"content": "x"}'}), "from_json(content).content", "x"),
        (reply('{"id":1}', '{"id":2}'), "length(@)", 2),
        (reply('{"id":1}', '{"id":2}'), "split(@, '\n')[1]", '{"id":2}'),
        (reply("Found 1:", '[{"id":1}]'), "[0].id", 1),
        (reply("downloaded", file('{"id":1}')), "id", 1),
        (reply('{"id":1}', file(DOCUMENT)), "id", 1),
        (reply('{"content":[{"text":"own"}]}'), "content[0].text", "own"),
        (reply("plain"), "content[0].text", "plain"),
    ],
)
def test_a_select_works_on_what_was_shown_before_and_after_saving(rig, call, select, selection):
    assert rig.value({**call, "select": select}) == selection
    saved = rig.execute(call, reply("x" * 1000), limit=500)["resultId"]
    assert rig.value(read(saved, select, call=0)) == selection


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (data({"content": '{"content": "x"}'}, "content"), "Start it with from_json(content).content"),
        (reply('{"id": 1}', select="content"), "matched nothing"),
        (reply(IMAGE, select="length(@)"), "Choose a part with a select: content[0].data (image, as base64)"),
    ],
)
def test_a_select_does_not_guess(rig, call, problem):
    assert problem in said(rig.execute(call))


def test_short_text_stays_beside_a_selection_and_long_text_is_counted(rig):
    answer = rig.execute(reply(WARNING, "x" * 5000, structuredContent={"rows": [1, 2]}, select="rows[0]"))
    assert answer["results"][0]["structuredContent"] == 1
    assert said(answer) == f"{WARNING}\n(5000 characters of text beside the data are not shown.)"
    assert said(rig.execute(reply(WARNING, "[1, 2]", select="[0]"))) == WARNING


def test_an_error_under_tool_result_is_an_error(rig):
    failed = json.dumps({"toolResult": {"content": [block("No such city")], "isError": True}})
    answer = rig.execute(verbatim(failed))
    assert (answer["ok"], said(answer)) == (False, "No such city")


@pytest.mark.parametrize(
    ("call", "choices"),
    [
        (reply(), {}),
        (reply(IMAGE), {"content[0].data": IMAGE["data"]}),
        (reply("A chart", IMAGE), {"content[0].text": "A chart", "content[1].data": IMAGE["data"]}),
        (reply("downloaded", BLOB), {"content[1].resource.blob": "UEsDBA=="}),
        (reply("Created", LINK), {"content[1].uri": LINK["uri"]}),
        (reply(file("a"), file("b")), {"content[0].resource.text": "a", "content[1].resource.text": "b"}),
        (
            reply(DOCUMENT, structuredContent={"title": "Title"}),
            {"structuredContent": {"title": "Title"}, "content[0].text": DOCUMENT},
        ),
    ],
)
def test_data_that_is_not_certain_is_refused_with_selects_that_work(rig, call, choices):
    refusal = passed_on(rig, call)
    assert str(refusal).startswith("Tool [up__recall] was not run. Its reference to call 0 ")
    for select, value in choices.items():
        assert f" {select}" in str(refusal)
        assert passed_on(rig, call, select=select) == value


# Each piece of a payload is given a mark of its own, which has to turn up in what is passed on.
PIECES = {
    "prose": lambda mark, value: block(f"{mark}\nand a second line"),
    "long line": lambda mark, value: block(mark + " word" * 50),
    "object": lambda mark, value: block(json.dumps({"mark": mark, "value": value})),
    "array": lambda mark, value: block(json.dumps([mark, value], indent=2)),
    "file": lambda mark, value: file(mark),
    "json file": lambda mark, value: file(json.dumps([mark, value])),
    "blob": lambda mark, value: {**BLOB, "resource": {"uri": "file:///a", "blob": mark}},
    "image": lambda mark, value: {**IMAGE, "data": mark},
    "audio": lambda mark, value: {"type": "audio", "mimeType": "audio/wav", "data": mark},
    "link": lambda mark, value: {**LINK, "uri": f"https://example.com/{mark}"},
    "novel": lambda mark, value: {"type": "novel", "holds": mark},
}
STRUCTURES = {
    "object": lambda marks, value: {"a": marks[0], "b": marks[1], "value": value},
    "one string": lambda marks, value: {"log": " ".join(marks)},
    "wrapped string": lambda marks, value: {"content": " ".join(marks)},
    "wrapped list": lambda marks, value: {"result": [{"a": marks[0]}, {"b": marks[1], "value": value}]},
    "wrapper and more": lambda marks, value: {"result": marks[0], "more": marks[1]},
    "array": lambda marks, value: [*marks, value],
}


@seeded(150)
@given(
    st.lists(st.sampled_from(list(PIECES)), max_size=3),
    st.none() | st.sampled_from(list(STRUCTURES)),
    st.sampled_from(["structuredContent", "mirrored", "toolResult"]),
    st.none() | st.integers(0, 3),
    JSON_VALUES,
)
def test_a_bare_reference_passes_on_the_whole_payload_or_is_refused(
    rig, pieces, structure, place, remark, value
):
    marks = [f"MARK{n:04}" for n in range(len(pieces) + 2 * bool(structure))]
    result = {"content": [PIECES[kind](mark, value) for kind, mark in zip(pieces, marks, strict=False)]}
    if remark is not None and marks:
        result["content"].insert(remark, block("Here it is."))
    if structure:
        structured = STRUCTURES[structure](marks[-2:], value)
        result["toolResult" if place == "toolResult" else "structuredContent"] = structured
        result["content"] += [block(json.dumps(structured))] * (place == "mirrored")

    passed = passed_on(rig, verbatim(json.dumps(result)))
    if isinstance(passed, LookupError):
        assert len(pieces) + bool(structure) != 1 or pieces[0] in ("blob", "image", "audio", "link", "novel")
    else:
        assert marks
        assert all(mark in json.dumps(passed) for mark in marks)
