"""What an upstream sends, well-formed or not, on every transport."""

import asyncio
import json
import sys

import pytest
from aiohttp import web

from tests.support.client import LEGACY, RpcFailure, text_of
from tests.support.running import eventually

RESULT = '{"jsonrpc":"2.0","id":$ID,"result":'
TEXT = RESULT + '{"content":[{"type":"text","text":"'
NOTE = '{"jsonrpc":"2.0","method":"custom/note","params":{"value":'

each_transport = pytest.mark.parametrize("kind", ["stdio-legacy", "http-modern", "sse-legacy"])


def nested(depth):
    return [["[", depth], ["]", depth]]


async def test_unknown_fields_and_meta_pass_both_ways(front, kind):
    up = await front(kind)
    params = {"name": "whoami", "future": [1], "_meta": {"example.com/tag": "sent"}}
    seen = json.loads(text_of(await up.client.request("tools/call", params)))
    assert seen["params"]["future"] == [1]
    assert seen["params"]["_meta"]["example.com/tag"] == "sent"
    assert seen["modern"] is kind.endswith("modern")

    sent = {"content": [{"type": "text", "text": "", "extra": 1}], "future": None, "_meta": {"a/b": 2}}
    result = await up.client.call("reply", {"result": sent})
    assert result["_meta"].pop("io.modelcontextprotocol/serverInfo")["name"] == "toolway"
    assert result == {**sent, "resultType": "complete"}


@each_transport
async def test_values_that_json_parsers_mangle_arrive_exact_or_mended(front, kind):
    up = await front(kind)
    numbers = "9007199254740993,18446744073709551617,0.1234567890123456789012"
    line = TEXT + '\\ud83d \\ud83d\\ude00 \xff NaN"}],"structuredContent":{"n":[' + numbers + ",NaN]}}}"
    call = up.client.message("tools/call", {"name": "say", "arguments": {"lines": [line]}})
    async with up.client.post(call) as response:
        body = await response.text()
    assert f"[{numbers},null]" in body
    assert text_of(json.loads(body)["result"]) == "\ufffd \U0001f600 \ufffd NaN"
    assert (await up.json("whoami", n=2**64 + 1))["params"]["arguments"] == {"n": 2**64 + 1}


@each_transport
async def test_lines_that_are_not_json_rpc_are_skipped(front, kind):
    noise = [
        "Server v1 starting \xff",
        "",
        "42",
        '{"level":"info","msg":"listening"}',
        '{"level":"error","error":"boom","id":$ID}',
        '{"method":"GET","id":$ID}',
        'sending {"jsonrpc":"2.0","result":{},"id":$ID}',
        '{"jsonrpc":"2.0","id":999999,"result":{}}',
        '{"method":"sampling/createMessage","params":[],"jsonrpc":"2.0","id":$ID}',
        '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":[]}}',
        [["[{},", 5000], "[]", ["]", 5000]],
        [["[{},", 300], "[]", ["]", 300]],
        *([NOTE, *nested(depth), "}}"] for depth in range(900, 1000, 3)),
    ]
    if not kind.startswith("http"):  # On a request's own stream, this can only be its reply.
        noise.append('{"id":$ID,"result":{"cached":true}}')
    up = await front(kind)
    assert await up.text("say", lines=noise) == "said"
    assert up.client.notifications == []


async def test_an_array_of_messages_is_read(front):
    up = await front("stdio-legacy")
    array = "[ " + NOTE + "1}}, " + TEXT + 'last"}]}} ]'
    assert await up.text("say", lines=[array], wait=True) == "last"
    assert [each["params"] for each in up.client.notifications] == [{"value": 1}]


@each_transport
async def test_five_megabytes_fit_on_one_line(front, kind):
    up = await front(kind)
    assert await up.text("say", lines=[[TEXT, ["x", 5_000_000], '"}]}}']]) == "x" * 5_000_000


async def test_a_result_that_is_too_deep_to_skip_over_fails_its_call_alone(front, kind):
    up = await front(kind)
    assert "nested too deeply" in await up.text(
        "say", lines=[[RESULT, '{"a":', *nested(10**6), "}}"]], wait=True
    )
    assert await up.text("echo", text="next") == "next"


async def test_an_unreadable_answer_fails_its_call_at_once_and_no_other(front, kind):
    up = await front(kind, max_message_bytes=100_000)
    other = asyncio.create_task(up.client.call("hold", progressToken=1))
    await eventually(lambda: up.client.notifications)
    id_last = ['{"result":{"a":"', ["x", 400_000], '"},"jsonrpc":"2.0","id":$ID}']
    for line, cause in [
        ([TEXT, ["x", 100_000], '"}]}}'], "larger than `max_message_bytes` (100000)"),
        (id_last, "larger than `max_message_bytes` (100000)"),
        (['{"jsonrpc":"2.0","id":$ID,"error":{"data":', *nested(500), "}}"], "nested too deeply"),
        (TEXT + "cut", "truncated"),
        (RESULT + "5}", "Expected `object"),
        (RESULT + "null}", "neither a result nor an error"),
    ]:
        said = await up.text("say", lines=[line], wait=True)
        assert cause in said
        assert "may have run" in said
    await up.text("release")
    assert text_of(await other) == "hold ok"


@pytest.mark.parametrize("kind", ["http-legacy", "http-modern"])
async def test_a_value_that_cannot_be_decoded_is_blamed_on_the_upstream(front, kind):
    up = await front(kind)
    depths = range(sys.getrecursionlimit() - 100, sys.getrecursionlimit(), 4)
    for value in [["1e99999999999999999999"], *map(nested, depths)]:
        lines = [[RESULT, '{"content":[],"_meta":{"a":', *value, "}}}"]]
        call = up.client.message("tools/call", {"name": "say", "arguments": {"lines": lines}})
        async with up.client.post(call) as response:
            body = await response.text()
        assert "cannot be read" in body or "[[[[" in body


async def test_an_answer_without_end_is_cut_off_at_the_limit(front):
    up = await front("http-modern", max_message_bytes=100_000)

    async def endless(request, message):
        if content_type := message["params"].get("arguments", {}).get("type"):
            response = web.StreamResponse(headers={"Content-Type": content_type})
            await response.prepare(request)
            await response.write(b"data: " + b"x" * 200_000)
            await asyncio.Event().wait()

    up.mock.intercept = endless
    for content_type in ("application/json", "text/event-stream"):
        assert "larger than `max_message_bytes`" in await up.text("echo", type=content_type)


async def test_broken_http_fails_the_call_at_once(front):
    up = await front("http-modern")

    async def broken(request, message):
        if raw := message["params"].get("arguments", {}).get("raw"):
            request.transport.write(raw.encode())
            request.transport.close()
            await asyncio.Event().wait()

    up.mock.intercept = broken
    ok = "HTTP/1.1 200 OK\r\n"
    for raw in [
        "nonsense\r\n\r\n",
        ok + "Content-Length: 100\r\n\r\n{",
        ok + "Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\nzz\r\n",
        ok + "Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\nplain",
        ok + "Content-Length: 6\r\n\r\n<html>",
        "HTTP/1.1 502 Bad Gateway\r\nContent-Length: 100\r\n\r\n<",
    ]:
        assert "may have run" in await up.text("echo", raw=raw)
    assert await up.text("echo", text="fine") == "fine"


async def test_a_result_type_counts_only_in_the_modern_era(front):
    result = {"content": [], "resultType": "stream"}
    legacy, modern = await front("http-legacy"), await front("http-modern")
    assert (await legacy.client.call("reply", {"result": result}))["resultType"] == "complete"
    assert "not agreed, stream" in await modern.text("reply", result=result)


@each_transport
async def test_an_upstreams_error_reaches_the_client_whole(front, kind):
    up = await front(kind, LEGACY)
    with pytest.raises(RpcFailure) as failure:
        await up.text("reply", error={"code": 7, "message": "No session named x", "data": {"a": 1}})
    assert (failure.value.code, failure.value.message, failure.value.data) == (
        7,
        "No session named x",
        {"a": 1},
    )
