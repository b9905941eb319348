"""Streamable HTTP: headers, redirects, statuses, and resuming a stream."""

import asyncio
import json

import pytest
from aiohttp import web

from gateway.upstreams.transports import http as transport
from tests.support.client import LEGACY, RpcFailure, text_of
from tests.support.mock import text, tool
from tests.support.running import eventually

MARKED = {
    "region": {"type": "string", "x-mcp-header": "Region"},
    "page": {"type": "object", "properties": {"size": {"type": "integer", "x-mcp-header": "Size"}}},
    "dry": {"type": "boolean", "x-mcp-header": "Dry"},
    "absent": {"type": "string", "x-mcp-header": "Absent"},
}
ARGUMENTS = {"region": "Zürich", "page": {"size": 5}, "dry": False}
MIRRORED = {"Mcp-Param-Region": "=?base64?WsO8cmljaA==?=", "Mcp-Param-Size": "5", "Mcp-Param-Dry": "false"}


def params_in(result):
    headers = json.loads(text_of(result))["headers"]
    return {name: value for name, value in headers.items() if name.startswith("Mcp-Param-")}


def events(*texts):
    return web.Response(text="".join(texts), content_type="text/event-stream")


def reply_to(message, value):
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": text(value)})


async def test_marked_arguments_become_headers_inside_a_batch(front, upstream, version):
    up = await front(await upstream("modern", [tool("whoami", properties=MARKED)]), version, expose=[])
    up.client.headers["Mcp-Param-Stray"] = "for no call in particular"
    assert params_in((await up.client.execute(("whoami", ARGUMENTS)))["results"][0]) == MIRRORED


async def test_marked_arguments_become_headers_for_a_legacy_client(front, upstream):
    up = await front(await upstream("modern", [tool("whoami", properties=MARKED)]), LEGACY)
    up.client.headers["Mcp-Param-Region"] = "unchecked"
    assert params_in(await up.client.call("whoami", ARGUMENTS)) == MIRRORED


async def test_a_modern_clients_headers_are_checked_and_unknown_ones_forwarded(front, upstream):
    up = await front(await upstream("modern", [tool("whoami", properties=MARKED)]), prefix="renamed")
    with pytest.raises(RpcFailure, match="Mcp-Param-Region header is missing"):
        await up.client.call("renamed__whoami", ARGUMENTS)
    up.client.headers = {**MIRRORED, "Mcp-Param-Other": "kept"}
    result = await up.client.call("renamed__whoami", ARGUMENTS)
    assert params_in(result) == up.client.headers
    assert json.loads(text_of(result))["headers"]["Mcp-Name"] == "whoami"


async def test_a_tool_with_an_invalid_mark_is_withheld(front, upstream):
    bad = tool("bad", properties={"n": {"type": "number", "x-mcp-header": "N"}})
    up = await front(await upstream("modern", [bad, tool("good")]))
    assert list(await up.client.tools()) == ["good"]


async def test_refused_headers_are_derived_again_from_a_fresh_list_once(front, upstream):
    async def strict(request, message):
        if message["method"] == "tools/call" and "Mcp-Param-Region" not in request.headers:
            refused.append(message)
            error = {"code": -32020, "message": "Region is missing"}
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": error}, status=400)
        return None

    up, refused = await front(await upstream("modern", [tool("whoami")]), expose=[]), []
    await up.client.run("whoami")
    up.mock.intercept, up.mock.tools = strict, [tool("whoami", properties=MARKED)]
    assert params_in((await up.client.execute(("whoami", ARGUMENTS)))["results"][0]) == MIRRORED
    assert "refused the request's headers: Region is missing" in await up.client.run("whoami")
    assert len(refused) == 3


@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_within_the_origin_is_followed(front, upstream, era, status):
    async def add_slash(request, message):
        return web.Response(status=status, headers={"Location": "/mcp/"}) if request.path == "/mcp" else None

    moved = await upstream(era)
    moved.intercept = add_slash
    assert (await (await front(moved)).json("whoami"))["headers"]["path"] == "/mcp/"


async def test_other_redirects_are_refused_with_the_cause(front, upstream):
    elsewhere = await upstream()
    for status, location, cause in [
        (307, elsewhere.url, "another origin"),
        (302, "/new", "it redirects to /new (HTTP 302)"),
        (308, "/mcp", "in a loop"),
    ]:

        async def redirect(request, message, status=status, location=location):
            return web.Response(status=status, headers={"Location": location})

        moved = await upstream()
        moved.intercept = redirect
        assert cause in await (await front(moved)).failure()
    assert elsewhere.requests == []


@pytest.mark.parametrize("status", [200, 204])
async def test_any_success_for_a_notification_and_no_stream_will_do(front, upstream, status):
    async def plain(request, message):
        if request.method == "GET":
            return web.Response(status=405)
        return web.Response(status=status) if request.method == "POST" and "id" not in message else None

    simple = await upstream()
    simple.intercept = plain
    assert await (await front(simple)).text("echo", text="hi") == "hi"
    accepted = {request.headers["Accept"] for request in simple.requests if request.method == "POST"}
    assert accepted == {"application/json, text/event-stream"}
    assert sum(request.method == "GET" for request in simple.requests) == 1


@pytest.mark.parametrize("kind", ["http-legacy", "http-modern", "sse-legacy"])
async def test_calls_share_connections(front, kind):
    up = await front(kind)
    await up.text("echo")
    up.mock.requests.clear()
    for _ in range(20):
        await up.text("progress", steps=1)
    assert len({id(request.protocol) for request in up.mock.requests}) < 10


async def test_a_stream_is_read_however_it_is_cut_and_spelled(front):
    async def dribble(request, message):
        if message["method"] != "tools/call":
            return None
        body = (
            '\ufeff: hello\r\nevent: other\rdata: x\r\rdata:{"jsonrpc":"2.0",\r\n'
            f'data: "id":{message["id"]},"result":'
            '{"content":[{"type":"text","text":"é\u2028😀"}]}}\r\n\r\n'
        )
        response = web.StreamResponse(headers={"Content-Type": "Text/Event-Stream; charset=utf-8"})
        await response.prepare(request)
        for byte in body.encode():
            await response.write(bytes([byte]))
            await asyncio.sleep(0)
        return response

    up = await front("http-modern")
    up.mock.intercept = dribble
    assert await up.text("echo") == "é\u2028😀"


async def resuming(front, kind, on_resume, first="id: 1\ndata:\n\n"):
    """An upstream that ends each call's stream early. `on_resume(event_id, call)` answers the GET."""
    up, calls = await front(kind), []

    async def intercept(request, message):
        if message.get("method") == "tools/call":
            calls.append(message)
            return events(first)
        if event_id := request.headers.get("Last-Event-ID"):
            assert request.headers["Mcp-Session-Id"] in up.mock.sessions
            return on_resume(event_id, calls[-1])
        return None

    up.mock.intercept = intercept
    return up, calls


async def test_a_legacy_stream_is_resumed_from_its_last_whole_event(front):
    resumed, clock = [], asyncio.get_running_loop().time

    def on_resume(event_id, call):
        resumed.append((event_id, clock()))
        update = {"progressToken": call["params"]["_meta"]["progressToken"], "progress": 1}
        progress = json.dumps({"jsonrpc": "2.0", "method": "notifications/progress", "params": update})
        if event_id == "1":
            return events(f"retry: 250\nid: 2\ndata: {progress}\n\n", "id: 3\ndata: {")
        return events(f"id: 3\ndata: {reply_to(call, 'resumed')}\n\n")

    up, calls = await resuming(front, "http-legacy", on_resume)
    assert text_of(await up.client.call("echo", progressToken="t")) == "resumed"
    assert [event_id for event_id, _ in resumed] == ["1", "2"]
    assert resumed[1][1] - resumed[0][1] >= 0.24  # It asked for that pause.
    assert len(calls) == len(up.client.notifications) == 1


@pytest.mark.parametrize(
    ("kind", "response", "cause"),
    [
        ("http-legacy", lambda: web.Response(status=404), "could not be resumed: it answered HTTP 404"),
        ("http-legacy", events, "its stream ended before the answer"),
        ("http-modern", None, "its stream ended before the answer"),
    ],
    ids=["session gone", "nothing more comes", "modern"],
)
async def test_a_stream_that_cannot_be_resumed_is_not_called_again(front, monkeypatch, kind, response, cause):
    monkeypatch.setattr(transport, "MAX_FRUITLESS_RESUMES", 1)
    up, calls = await resuming(front, kind, lambda *_: response())
    said = await up.text("echo")
    assert cause in said
    assert "may have run" in said
    assert len(calls) == 1


async def test_a_sessions_own_stream_is_resumed_and_survives_a_stale_event_id(front, upstream):
    asked = []

    async def intercept(request, message):
        if request.method != "GET":
            return None
        asked.append(request.headers.get("Last-Event-ID"))
        return {1: events("id: 7\ndata:\n\n"), 2: web.Response(status=400)}.get(len(asked))

    forgetful = await upstream()
    forgetful.intercept = intercept
    await front(forgetful)
    await eventually(lambda: forgetful.listeners)
    assert asked == [None, "7", None]
