"""Servers that bend the protocol still work, and the gateway's own background faults are never silent."""

import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web

from gateway.telemetry.logs import flush_logs
from gateway.upstreams.instance import Instance
from gateway.upstreams.mcp.connection import Connection
from tests.support.client import LEGACY, listening
from tests.support.mock import text, tool
from tests.support.programs import output_of
from tests.support.running import eventually

PNG = "iVBORw0KGgo="
# Each block as a server sent it, and as a client gets it.
BLOCKS = [
    (
        {"type": "image", "data": f"data:image/png;base64,{PNG}"},
        {"type": "image", "data": PNG, "mimeType": "image/png"},
    ),
    (
        {"type": "audio", "data": "-_8=", "mimeType": "audio/wav"},
        {"type": "audio", "data": "+/8=", "mimeType": "audio/wav"},
    ),
    (
        {"type": "image", "data": "/tmp/a.png"},
        *text("The server's image was withheld: its data is not base64.")["content"],
    ),
    ({"type": "text", "text": "a", "annotations": None, "_meta": []}, {"type": "text", "text": "a"}),
    ({"type": "text", "text": "b", "annotations": {"priority": 5}}, {"type": "text", "text": "b"}),
    ({"type": "text", "text": 7}, {"type": "text", "text": "7"}),
    ("bare", {"type": "text", "text": "bare"}),
    ({"type": "json", "json": 1}, {"type": "text", "text": '{"type": "json", "json": 1}'}),
    ({"type": "resource_link", "uri": "a://b"}, {"type": "resource_link", "uri": "a://b", "name": "a://b"}),
    (
        {"type": "resource", "resource": {"uri": "a://b", "text": "c", "blob": None, "mimeType": None}},
        {"type": "resource", "resource": {"uri": "a://b", "text": "c"}},
    ),
]
# The fields of a tool as a server sent them, and as a client gets them. None stands for an absent field.
TOOLS = [
    ("inputSchema", {"type": "object", "properties": []}, {"type": "object", "properties": {}}),
    ("inputSchema", {"type": "object", "required": None}, {"type": "object", "required": []}),
    (
        "inputSchema",
        {"type": "object", "properties": {"a": True}},
        {"type": "object", "properties": {"a": {}}},
    ),
    ("outputSchema", {"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}}, None),
    ("outputSchema", {"type": "object", "properties": {"a": {"type": "int"}}}, None),
    ("annotations", {"readOnlyHint": "yes", "title": "T"}, {"title": "T"}),
    ("icons", ["a.png"], None),
    ("execution", {"taskSupport": "never"}, None),
]


@pytest.fixture
async def sloppy(upstream):
    async def blocks(params, emit):
        return {"content": [sent for sent, _ in BLOCKS], "isError": None, "_meta": None}

    tools = [tool(f"t{number}", **{key: sent}) for number, (key, sent, _) in enumerate(TOOLS)]
    server = await upstream(tools=tools)
    server.handlers["t0"] = blocks
    server.prompts = [{"name": "p", "description": None, "arguments": [{"name": "a", "required": "no"}, 1]}]
    server.resources = [{"uri": "mock://note", "name": "note", "size": "big", "mimeType": None}]
    return server


async def test_malformed_tools_and_blocks_are_mended(front, sloppy):
    up = await front(sloppy, LEGACY)
    listed = (await up.client.tools()).values()
    assert [each.get(key) for each, (key, _, _) in zip(listed, TOOLS, strict=True)] == [
        each[2] for each in TOOLS
    ]
    assert await up.client.call("t0") == {"content": [mended for _, mended in BLOCKS], "isError": False}
    assert (await up.client.request("prompts/list"))["prompts"] == [
        {"name": "p", "arguments": [{"name": "a"}]}
    ]


@pytest.mark.external
async def test_the_typescript_sdk_rejects_the_server_and_accepts_it_through_the_gateway(front, sloppy):
    up, script = await front(sloppy), Path(__file__).parents[1] / "node" / "strict-client.mjs"
    direct, through = [
        json.loads(await asyncio.to_thread(output_of, "node", script, url, "t0"))
        for url in (sloppy.url, up.client.url)
    ]
    assert direct == dict.fromkeys(["tools", "prompts", "resources", "content"], "rejected")
    assert through == {"tools": len(TOOLS), "prompts": 1, "resources": 1, "content": len(BLOCKS)}


@pytest.mark.parametrize("status", [401, 403, 406, 415, 422, 429])
async def test_any_refusal_of_the_probe_leads_to_initialize(front, upstream, status):
    async def intercept(request, message):
        return web.Response(status=status) if message.get("method") == "server/discover" else None

    old = await upstream()
    old.intercept = intercept
    assert await (await front(old)).text("echo", text="hi") == "hi"


@pytest.mark.parametrize("kind", ["http-legacy", "http-modern", "sse-legacy"])
async def test_ids_that_come_back_as_strings_are_matched(front, mock_of, kind):
    server = await mock_of(kind)
    receive = server.receive

    async def with_string_id(*arguments):
        reply = await receive(*arguments)
        return reply and {**reply, "id": str(reply["id"])}

    server.receive = with_string_id
    assert await (await front(server)).text("echo", text="hi") == "hi"


@pytest.mark.parametrize("kind", ["stdio-legacy", "sse-legacy"])
async def test_an_answer_with_no_id_fails_the_one_running_call_at_once(front, kind):
    up = await front(kind)
    for line in [
        '{"result":{"content":[{"type":"text","text":"cut',
        '{"jsonrpc":"2.0","result":{"content":[]}}',
        '{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"Parse error"}}',
    ]:
        assert "may have run" in await up.text("say", lines=[line], wait=True)
    about_a_notification = '{"jsonrpc":"2.0","id":null,"error":{"code":-32601,"message":"Unknown"}}'
    assert await up.text("say", lines=[about_a_notification]) == "said"


def faults_logged(capfd):
    flush_logs()
    return [
        json.loads(line)["event"] for line in capfd.readouterr().err.splitlines() if "ZeroDivision" in line
    ]


async def test_a_fault_in_the_sweep_is_logged_and_the_sweep_goes_on(front, monkeypatch, capfd):
    monkeypatch.setattr("gateway.upstreams.pool.SWEEP_INTERVAL", 0.02)
    stop_when_idle, faults = Instance.stop_when_idle, [ZeroDivisionError()]

    def faulty(*arguments):
        if faults:
            raise faults.pop()
        stop_when_idle(*arguments)

    monkeypatch.setattr(Instance, "stop_when_idle", faulty)
    up = await front("http-legacy", lazy=True, idle_timeout="50ms")
    await eventually(lambda: up.source.state == "idle")
    assert faults_logged(capfd) == ["task.failed"]


async def test_a_fault_in_a_subscription_is_logged_and_retried(front, monkeypatch, capfd):
    up = await front("http-legacy", LEGACY)
    watch, faults = Connection._watch, [ZeroDivisionError()]

    async def faulty(*arguments):
        if faults:
            raise faults.pop()
        await watch(*arguments)

    monkeypatch.setattr(Connection, "_watch", faulty)
    async with listening(up.client, "mock://note"):
        await eventually(lambda: "resources/subscribe" in str(up.mock.received))
    assert faults_logged(capfd) == ["upstream.failed"]
