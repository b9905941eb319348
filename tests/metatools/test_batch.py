"""`execute_tools`: its input, its order, its errors and its notifications."""

import asyncio
import json

import pytest

from tests.metatools.rig import KEYWORD, block, reply, said, verbatim
from tests.support.client import RpcFailure, envelope, text_of
from tests.support.mock import READ_ONLY, text, tool

LISTED = "Tool [{}] is listed on its own, not in the catalog: call it directly."
ECHO = {"name": "up__echo", "arguments": {"text": "hi"}}


@pytest.mark.parametrize(
    "arguments",
    [
        {"calls": [ECHO]},
        {"calls": json.dumps([ECHO])},
        {"calls": [json.dumps(ECHO)]},
        {"calls": [{**ECHO, "arguments": '{"text": "hi"}'}]},
        {"calls": [{**ECHO, "select": None}]},
        json.dumps({"calls": [ECHO]}),
        {"calls": [ECHO], "wait_for_previous": True, "toolCallId": "7"},
    ],
)
def test_objects_and_arrays_may_arrive_as_json_text(rig, arguments):
    rig.call("execute_tools", arguments)
    entry = '{"name":"up__echo","content":[{"type":"text","text":"hi"}],"isError":false}'
    assert rig.text == f'{{"ok":true,"results":[{entry}]}}'


@pytest.mark.parametrize("limit", [256, 65536])
@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (None, "calls: is required"),
        ("{", "the input is text, and not valid JSON"),
        ({"input": {"calls": [ECHO]}}, "input: unknown key"),
        ({"calls": [ECHO], "select": "a"}, "select: unknown key"),
        ({"calls": []}, "calls: List should have at least 1 item"),
        ({"calls": ECHO}, "calls: Input should be a valid list"),
        ({"calls": [ECHO] * 26}, "calls: at most 25 in one batch, and this has 26"),
        ({"calls": "[" * 300}, "calls: is nested more than 200 deep"),
        ({"calls": [ECHO, 3]}, "calls.1: should be an object"),
        ({"calls": [ECHO, {"name": "up__echo", "args": {}}]}, "calls.1.args: unknown key"),
        ({"calls": [ECHO, {"name": "up__echo", "x" * 9000: 1}]}, "unknown key"),
        (
            {"calls": [ECHO, {**ECHO, "arguments": "{'text': 1}"}]},
            "calls.1.arguments: is text, and not valid",
        ),
        ({"calls": [ECHO, {**ECHO, "select": "a[["}]}, "calls.1: the select is not valid JMESPath"),
        ({"calls": [ECHO, {**ECHO, "select": "a" * 2049}]}, "the select is longer than 2048"),
    ],
)
def test_a_wrong_shape_shows_the_right_one_and_nothing_runs(rig, arguments, problem, limit):
    error = rig.call("execute_tools", arguments, limit)["error"]
    assert error["kind"] == "InvalidInput"
    assert problem in error["message"]
    assert 'Expected {"calls":[{"name":"TOOL"' in error["message"]
    assert rig.calls == []


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (reply("It broke.", isError=True), "It broke."),
        (("up__reply", {"error": {"code": -32602, "message": "No such city"}}), "No such city"),
        (("nope",), "Tool [nope] was not found in the catalog."),
        (("execute_tools",), LISTED.format("execute_tools")),
        (("search_tools", {"query": "echo"}), LISTED.format("search_tools")),
        (verbatim('{"content":"Not in a list.","isError":true}'), "Not in a list."),
    ],
)
def test_calls_run_in_order_and_stop_at_the_first_error(rig, failing, message):
    answer = rig.execute(("up__echo", {"text": "1"}), ("up__echo", {"text": "2"}), failing, ("up__recall",))
    assert list(answer) == ["ok", "results"]
    shown = [(text_of(entry), entry["isError"]) for entry in answer["results"]]
    assert shown == [("1", False), ("2", False), (message, True)]
    assert "recall" not in [call["name"] for call in rig.calls]


@pytest.mark.parametrize("name", ["up__ecko", "echo", "other__echo"])
def test_an_unknown_name_gets_suggestions(rig, name):
    assert said(rig.execute((name,))).startswith(
        f"Tool [{name}] was not found in the catalog. Did you mean: up__echo"
    )


def test_search_passes_over_a_clients_own_keys_but_not_a_misspelling_of_ours(rig):
    assert rig.found("echo", wait_for_previous=True) == rig.found("echo")
    for key in ("q", "querry", "Query", "limits"):
        assert rig.call("search_tools", {key: "echo"})["error"]["message"].startswith(f"{key}: unknown key")


def test_nothing_is_escaped_needlessly_and_numbers_stay_exact(rig):
    numbers = "[9007199254740993,18446744073709551617,0.10000000000000000001]"
    rig.execute(
        verbatim(f'{{"content":[], "structuredContent": {{"a": "\\u6771 a\\/b \\ud800", "n": {numbers}}}}}')
    )
    assert f'"structuredContent":{{"a":"東 a/b \ufffd","n":{numbers}}}' in rig.text


@pytest.mark.parametrize(
    ("meta", "kept"),
    [
        ({"io.modelcontextprotocol/big": 1, "mine": 2}, {"mine": 2}),
        ({"io.modelcontextprotocol/big": 1}, None),
    ],
)
def test_an_entry_keeps_the_meta_that_is_not_the_protocols(rig, meta, kept):
    assert rig.execute(reply(_meta=meta))["results"][0].get("_meta") == kept


def test_each_call_gets_the_requests_meta(rig):
    rig.run(rig.client().execute(ECHO, ECHO, tenant="acme"))
    assert [call["_meta"]["tenant"] for call in rig.calls] == ["acme", "acme"]


@pytest.mark.parametrize("select", [None, "a"])
@pytest.mark.parametrize("value", ["1e99999999999999999999", "9" * 5000, "[" * 600 + "]" * 600], ids=len)
def test_an_answer_that_is_hard_to_read_does_not_lose_the_earlier_ones(rig, value, select):
    hard = verbatim(f'{{"content":[],"structuredContent":{{"a":{value},"b":"{"x" * 9000}"}}}}', select)
    answer = rig.execute(ECHO, hard, ("up__echo", {"text": {"$result": 1}}), limit=8000)
    assert not answer["ok"]
    assert text_of(answer["results"][0]) == "hi"


async def test_an_error_passes_although_it_does_not_fit_the_output_schema(serve, upstream):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    url = (await upstream(tools=[tool("reply", outputSchema=schema)])).url
    gateway = await serve(upstreams={"up": {"url": url}, "own": {"url": url, "expose": ["*"]}})
    client, failing = await gateway.client(), reply("Quota used up.", isError=True, select="n")

    assert (await client.execute(failing))["results"] == [
        {"name": "up__reply", "content": [block("Quota used up.")], "isError": True}
    ]
    assert text_of(await client.call("own__reply", failing["arguments"])) == "Quota used up."


async def test_a_tool_is_reached_in_one_way_only(serve, upstream, version):
    mock = await upstream()
    client = await (await serve(upstreams={"up": {"url": mock.url, "expose": ["recall"]}})).client(version)

    with pytest.raises(RpcFailure, match=r"Tool \[up__echo\] was not found.*execute_tools"):
        await client.call("up__echo", {"text": "hi"})
    assert (await client.run("up__recall")).endswith("call it directly.")
    assert "up__recall" not in await client.found(limit=50)
    assert mock.ran == []


async def test_a_tool_of_a_server_that_is_down_says_so(serve, upstream):
    mock, missing = await upstream(), {"command": "/nonexistent/server"}
    gateway = await serve(upstreams={"up": {"url": mock.url}, "gone": missing}, tool_search=KEYWORD)
    client = await gateway.client()

    assert (await client.run("gone__echo")).startswith(
        "Tool [gone__echo] is not available. Its server [gone]"
    )
    assert (await client.search("echo"))["unavailable"] == ["gone"]
    await mock.stop()
    assert (await client.run("up__echo")).startswith("Tool [up__echo] ")


async def test_read_tools_runs_only_what_is_marked_read_only(serve, upstream):
    mock = await upstream(tools=[tool("look", **READ_ONLY), tool("delete")])
    gateway = await serve(upstreams={"up": {"url": mock.url}}, tool_search={"read_tools": True})
    calls = [{"name": "up__look"}, {"name": "up__delete"}]
    answer = envelope(await (await gateway.client()).call("read_tools", {"calls": calls}))
    assert "is not read-only" in said(answer)
    assert mock.ran == ["look"]


def progress_of(client):
    return [each["params"] for each in client.notifications if each["method"] == "notifications/progress"]


def test_a_batch_of_one_passes_progress_unchanged(rig):
    rig.run((client := rig.client()).execute(("up__progress", {"steps": 2}), progressToken="mine"))
    assert progress_of(client) == [
        {"progressToken": "mine", "progress": n, "total": 2, "message": f"step {n}"} for n in (1, 2)
    ]


def test_no_progress_is_sent_without_a_token(rig):
    assert rig.run((client := rig.client()).execute(("up__progress",), ("up__progress",)))["ok"]
    assert client.notifications == []


@pytest.mark.parametrize("total", [{"total": 2}, {}, {"total": 0}])
def test_progress_rises_across_calls_that_each_count_from_zero(rig, total):
    async def count(params, emit):
        for n in range(4):
            update = {"progressToken": params["_meta"]["progressToken"], "progress": n, "message": str(n)}
            emit({"jsonrpc": "2.0", "method": "notifications/progress", "params": update | total})
        return text("done")

    rig.mock.handlers["touch"] = count
    rig.run((client := rig.client()).execute(("up__touch",), ("up__touch",), progressToken=0))
    updates = progress_of(client)
    assert [each["message"] for each in updates if "message" in each] == list("01230123")
    assert {(each["progressToken"], each["total"]) for each in updates} == {(0, 2)}
    values = [each["progress"] for each in updates]
    assert values == sorted(set(values))
    assert values[-1] == 2


async def test_two_clients_with_one_token_each_hear_their_own_call_while_it_runs(serve, upstream, version):
    mock = await upstream()
    gateway = await serve(upstreams={"up": {"url": mock.url}}, tool_search=KEYWORD)
    heard = asyncio.Event()
    waiting = await gateway.client(version, on_notification=lambda _: heard.set())
    other = await gateway.client(version)

    held = asyncio.create_task(waiting.execute(("up__hold",), progressToken=1))
    await heard.wait()
    await other.execute(("up__progress", {"steps": 3}), progressToken=1)
    await other.run("up__release")
    assert (await held)["ok"]
    assert [(each["progressToken"], each["total"]) for each in progress_of(waiting)] == [(1, 2)]
    assert [(each["progressToken"], each["total"]) for each in progress_of(other)] == [(1, 3)] * 3
    tokens = [
        each["params"]["_meta"]["progressToken"] for each in mock.received if "tools/call" in each.values()
    ]
    assert len(set(tokens)) == len(tokens)


async def test_progress_that_comes_after_its_result_is_dropped(serve, upstream):
    mock, tokens = await upstream(), []

    async def report_the_call_before(params, emit):
        for token in tokens:
            emit(
                {
                    "jsonrpc": "2.0",
                    "method": "notifications/progress",
                    "params": {"progressToken": token, "progress": 1, "message": "late"},
                }
            )
        tokens.append(params["_meta"]["progressToken"])
        return text("done")

    mock.handlers["touch"] = report_the_call_before
    client = await (await serve(upstreams={"up": {"url": mock.url}})).client()
    assert (await client.execute(("up__touch",), ("up__touch",), progressToken=1))["ok"]
    assert progress_of(client) == [{"progressToken": 1, "progress": n, "total": 2} for n in (1, 2)]
