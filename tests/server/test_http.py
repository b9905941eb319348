"""The HTTP front: statuses, guards, limits and streams."""

import asyncio
import json

import pytest

from tests.support.client import LEGACY, META, MODERN, RpcFailure, messages_in, text_of
from tests.support.running import eventually

JSON = {"Content-Type": "application/json"}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@pytest.fixture
async def up(upstream):
    return await upstream("modern")


@pytest.fixture
async def gateway(serve, up):
    server = {
        "allowed_origins": ["https://app.example"],
        "allowed_hosts": ["toolway"],
        "max_request_bytes": 100_000,
    }
    return await serve(upstreams={"up": {"url": up.url, "expose": ["*"]}}, server=server, auth="none")


async def test_health_needs_no_key_and_survives_a_dead_upstream(serve, http):
    gateway = await serve(
        upstreams={"up": {"command": "no-such-command"}}, auth={"keys": {"a": "secret-key"}}
    )
    for path in ("/healthz", "/readyz"):
        async with http.get(gateway.url + path, headers={"Host": "10.1.2.3:8000"}) as response:
            assert (response.status, (await response.json())["status"]) == (200, "ok")


async def test_both_spellings_of_the_path_are_served_without_a_redirect(gateway, http):
    for path in ("/mcp", "/mcp/"):
        async with http.post(gateway.url + path, json=PING, allow_redirects=False) as response:
            assert await response.json() == {"jsonrpc": "2.0", "id": 1, "result": {}}
    async with http.post(gateway.url + "/sse", json=PING) as response:
        assert response.status == 404
        assert "use /mcp" in await response.text()


async def test_get_is_a_stream_or_405_and_a_notification_is_an_empty_202(gateway, http):
    async with http.get(gateway.url + "/mcp") as response:
        assert (response.status, response.headers["Allow"]) == (405, "POST")
    client = await gateway.client(LEGACY)
    async with http.get(client.url, headers=client.headers_for()) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
    async with client.post({"jsonrpc": "2.0", "method": "notifications/anything"}) as response:
        assert (response.status, await response.read()) == (202, b"")


@pytest.mark.parametrize(
    ("headers", "status", "setting"),
    [
        ({"Origin": "https://evil.example"}, 403, "server.allowed_origins"),
        ({"Origin": "null"}, 403, "server.allowed_origins"),
        ({"Origin": "http://localhost.evil.example"}, 403, "server.allowed_origins"),
        ({"Host": "evil.example"}, 403, "server.allowed_hosts"),
        ({"Host": "127.0.0.1.evil.example:8000"}, 403, "server.allowed_hosts"),
        ({"Origin": "http://localhost:6274"}, 200, ""),
        ({"Origin": "https://app.example"}, 200, ""),
        ({"Host": "toolway"}, 200, ""),
        ({"Host": "Toolway:8000"}, 200, ""),
        ({"Host": "localhost"}, 200, ""),
        ({"Host": "[::1]:8000"}, 200, ""),
    ],
)
async def test_origin_and_host(gateway, http, headers, status, setting):
    async with http.post(gateway.url + "/mcp", json=PING, headers=headers) as response:
        assert response.status == status
        assert setting in await response.text()


async def test_the_public_url_is_an_allowed_host_and_with_a_key_any_host_is(serve, http):
    public = await serve(upstreams={}, server={"public_url": "https://mcp.example.com"}, auth="none")
    keyed = await serve(upstreams={}, environ={"TOOLWAY_KEY": "7Hq2xVn9RbT4mZw5"})
    for gateway, host in ((public, "mcp.example.com"), (keyed, "anything")):
        headers = {"Host": host, "Authorization": "Bearer 7Hq2xVn9RbT4mZw5"}
        async with http.post(gateway.url + "/mcp", json=PING, headers=headers) as response:
            assert response.status == 200


async def test_a_preflight_is_answered_before_auth_and_the_challenge_is_exposed(serve, http):
    gateway = await serve(
        upstreams={}, server={"allowed_origins": "https://app.example/"}, auth={"keys": {"a": "secret-key"}}
    )
    origin = {"Origin": "https://app.example"}
    async with http.options(
        gateway.url + "/mcp", headers={**origin, "Access-Control-Request-Headers": "mcp-param-x"}
    ) as response:
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (
            204,
            "https://app.example",
        )
        allowed = set(response.headers["Access-Control-Allow-Headers"].lower().split(", "))
        assert {"mcp-method", "mcp-name", "mcp-protocol-version", "mcp-session-id", "mcp-param-x"} <= allowed
    async with http.post(gateway.url + "/mcp", json=PING, headers=origin) as response:
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, 'Bearer realm="toolway"')
        assert "Mcp-Session-Id, WWW-Authenticate" in response.headers["Access-Control-Expose-Headers"]


async def test_bad_input_gets_its_own_error_and_other_calls_go_on(gateway, http):
    nested = json.dumps({**PING, "params": {"a": None}}).replace("null", "[" * 5000 + "]" * 5000)
    cases = [
        (b"", 400, -32700, "not valid JSON"),
        (b'{"jsonrpc":"2.0","id":1,', 400, -32700, "not valid JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":NaN}}', 400, -32700, "not valid JSON"),
        (b'"hello"', 400, -32600, "not a JSON-RPC message"),
        (b"[]", 400, -32600, "1 to 100"),
        (b'{"id":1,"method":"ping"}', 400, -32600, "jsonrpc"),
        (b'{"jsonrpc":"2.0","id":{},"method":"ping"}', 400, -32600, "id"),
        (b'{"jsonrpc":"2.0","id":null,"method":"tools/call"}', 400, -32600, "needs an id"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"_meta":3}}', 400, -32602, "_meta"),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":[]}}', 200, -32602, "name"),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/list","params":{"cursor":"x"}}', 200, -32602, "cursor"),
        (b'{"jsonrpc":"2.0","id":1,"method":"nope"}', 200, -32601, "nope"),
        (nested.encode(), 400, -32600, "nested more than 200"),
        (b" " * 100_001, 413, -32600, "server.max_request_bytes"),
    ]
    for body, status, code, words in cases:
        async with http.post(gateway.url + "/mcp", data=body, headers=JSON) as response:
            error = (await response.json())["error"]
            assert (response.status, error["code"]) == (status, code), body[:80]
            assert words in error["message"]
    async with http.post(gateway.url + "/mcp", data=json.dumps(PING)) as response:
        assert response.status == 415  # A form on another site can send text/plain without a preflight.
    assert text_of(await (await gateway.client()).call("up__echo", {"text": "[" * 500})) == "[" * 500


@pytest.mark.parametrize(("chunks", "status"), [(9, 200), (11, 413)])
async def test_a_chunked_body_is_limited_too(gateway, http, chunks, status):
    async def body():
        yield json.dumps(PING).encode()
        for _ in range(chunks):
            await asyncio.sleep(0.001)
            yield b" " * 10_000

    async with http.post(gateway.url + "/mcp", data=body(), headers=JSON, expect100=True) as response:
        assert response.status == status


async def test_a_modern_request_is_checked_in_order(gateway, http):
    client = await gateway.client()
    good = client.message("tools/call", {"name": "up__echo"})
    future = client.message("tools/list", {"_meta": {META + "protocolVersion": "2099-01-01"}})
    cases = [
        ({**good, "params": {"name": "up__echo"}}, {}, 400, -32602),
        (good, {"Mcp-Name": "other"}, 400, -32020),
        (good, {"Mcp-Method": "tools/list"}, 400, -32020),
        (good, {"Mcp-Name": "=?base64?!?="}, 400, -32020),
        (future, {"MCP-Protocol-Version": "2099-01-01"}, 400, -32022),
        (client.message("initialize"), {}, 404, -32601),
        (client.message("tools/list", {"_meta": {META + "logLevel": "loud"}}), {}, 200, -32602),
    ]
    for message, headers, status, code in cases:
        async with http.post(
            client.url, json=message, headers=client.headers_for(message) | headers
        ) as response:
            answer = await response.json()
            assert (response.status, answer["error"]["code"], answer["id"]) == (status, code, message["id"])


async def test_a_quiet_call_gets_its_headers_early_and_then_comments(gateway, up, monkeypatch):
    monkeypatch.setattr("gateway.server.http_reply.STREAM_AFTER", 0.02)
    monkeypatch.setattr("gateway.server.http_reply.KEEP_ALIVE_INTERVAL", 0.02)
    client = await gateway.client()
    async with client.post(client.message("tools/call", {"name": "up__hold"})) as response:
        assert (response.content_type, response.headers["X-Accel-Buffering"]) == ("text/event-stream", "no")
        for _ in range(3):
            assert (await response.content.readuntil(b"\n\n")).startswith(b":")
        await client.call("up__release")
        assert [text_of(message["result"]) async for message in messages_in(response)] == ["hold ok"]


async def test_a_client_that_stops_reading_loses_notifications_and_not_its_answer(gateway, up, monkeypatch):
    monkeypatch.setattr("gateway.server.http_reply.MAX_UNSENT_BYTES", 1000)
    client = await gateway.client()
    flood = [{"method": "stream/chunk", "params": {"text": "x" * 100}}] * 300

    async def burst(params, emit):
        for notification in flood:
            emit({"jsonrpc": "2.0", **notification})
        return {"content": []}

    up.handlers["echo"] = burst
    assert (await client.call("up__echo"))["content"] == []
    assert 0 < len(client.notifications) < len(flood)


async def test_past_max_requests_a_call_is_refused_at_once(serve, up):
    gateway = await serve(upstreams={"up": {"url": up.url, "expose": ["*"]}}, server={"max_requests": 1})
    client = await gateway.client(MODERN)
    held = asyncio.create_task(client.call("up__hold"))
    await eventually(lambda: up.gates)
    with pytest.raises(RpcFailure, match=r"server\.max_requests") as refused:
        await client.call("up__echo")
    assert refused.value.status == 503
    up.gates[None].set()
    assert text_of(await held) == "hold ok"
