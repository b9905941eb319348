"""Finding out which transport and which era an upstream speaks."""

import asyncio
import shlex
import sys

import pytest
from aiohttp import web

from gateway.upstreams.mcp import handshake
from gateway.upstreams.transports import sse
from tests.support import mock
from tests.support.client import LEGACY, MODERN
from tests.support.running import eventually


def methods(upstream):
    return [message.get("method") for message in upstream.received]


def error(code, request_id=None, status=200, **fields):
    body = {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": "No", **fields}}
    return web.json_response(body, status=status)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(handshake, "PROBE_TIMEOUT", 0.05)


PROBE_ANSWERS = {
    "400": lambda: web.Response(status=400),
    "405": lambda: web.Response(status=405),
    "500": lambda: web.Response(status=500),
    "202": lambda: web.Response(status=202),
    "invalid params": lambda: error(-32602, 1),
    "an error without an id": lambda: error(-32000, status=400),
    "an error under another id": lambda: error(-32600, "server-error", 400),
    "only legacy versions": lambda: error(-32022, 1, 400, data={"supported": [LEGACY]}),
    "an empty result": lambda: web.json_response({"jsonrpc": "2.0", "id": 1, "result": {}}),
}


@pytest.mark.parametrize("answer", PROBE_ANSWERS)
async def test_an_old_server_is_found_however_it_answers_the_probe(front, upstream, answer):
    async def intercept(request, message):
        return PROBE_ANSWERS[answer]() if message.get("method") == "server/discover" else None

    old = await upstream()
    old.intercept = intercept
    up = await front(old)
    assert await up.text("echo", text="hi") == "hi"
    assert up.source.version == LEGACY


async def test_an_old_server_that_ignores_the_probe_is_found(front, upstream, impatient):
    async def intercept(request, message):
        if message.get("method") == "server/discover":
            await asyncio.Event().wait()

    old = await upstream()
    old.intercept = intercept
    assert await (await front(old)).text("echo", text="hi") == "hi"


@pytest.mark.parametrize("delay", [0, 0.2], ids=["at once", "after a slow start"])
async def test_a_process_that_dies_of_the_probe_is_started_without_it(front, impatient, delay):
    server = shlex.join([sys.executable, *mock.stdio()["args"]])
    script = f"""sleep {delay}; read -r first; case $first in *discover*) exit 1;; esac
        {{ printf '%s\\n' "$first"; cat; }} | {server}"""
    up = await front(command="sh", args=["-c", script])
    assert await up.text("echo", text="hi") == "hi"


async def test_a_slow_start_does_not_hide_a_modern_server(front, impatient):
    server = shlex.join([sys.executable, *mock.stdio("modern")["args"]])
    up = await front(command="sh", args=["-c", f"sleep 0.2; exec {server}"])
    assert (await up.json("whoami"))["modern"]


@pytest.mark.parametrize(("status", "code"), [(401, None), (429, None), (400, -32020), (400, -32021)])
async def test_a_refusal_that_says_nothing_of_the_era_is_reported_after_initialize_too(
    front, upstream, status, code
):
    async def intercept(request, message):
        asked.add(message.get("method"))
        return error(code, 1, status) if code else web.Response(status=status)

    refusing, asked = await upstream(), set()
    refusing.intercept = intercept
    assert ("refused" if code else f"HTTP {status}") in await (await front(refusing)).failure()
    assert asked == {"server/discover", "initialize"}


async def test_a_pinned_era_is_the_only_one_tried(front, upstream, era):
    both, other = await upstream("both"), await upstream({"legacy": "modern", "modern": "legacy"}[era])
    up = await front(both, LEGACY if era == "modern" else MODERN, protocol=era)
    assert (await up.json("whoami"))["modern"] is (era == "modern")
    assert ("initialize" if era == "modern" else "server/discover") not in methods(both)
    failure = await (await front(other, protocol=era, transport="http")).failure()
    assert ("does not speak 2026-07-28" if era == "modern" else "refused `initialize`") in failure


async def test_a_server_of_both_eras_is_called_in_the_callers(front, upstream, version):
    up = await front(await upstream("both"), version)
    assert (await up.json("whoami"))["modern"] is (version == MODERN)


async def test_a_server_that_changes_era_is_probed_again(front):
    up = await front("http-legacy")
    await up.text("echo")
    up.mock.era = "modern"
    up.mock.sessions.clear()
    assert "its state was reset" in await up.text("echo")
    assert (await up.json("whoami"))["modern"]


@pytest.mark.parametrize(("agreed", "works"), [("2024-11-05", True), ("2023-01-01", False)])
async def test_the_servers_choice_of_revision_is_used_if_known(front, upstream, agreed, works):
    async def initialize(params, emit):
        return {"protocolVersion": agreed, "capabilities": {}}

    old = await upstream()
    old.handlers["initialize"] = initialize
    up = await front(old)
    if works:
        assert (await up.json("whoami"))["headers"]["MCP-Protocol-Version"] == agreed
    else:
        assert await up.failure() == f"it speaks an unknown protocol version, {agreed}"


async def test_a_pinned_old_transport_sends_no_probe(front):
    up = await front("sse-legacy", transport="sse")
    assert await up.text("echo", text="hi") == "hi"
    assert up.mock.requests[0].method == "GET"


async def test_an_old_server_that_opens_its_stream_on_a_post_too_is_found(front, mock_of):
    async def intercept(request, message):
        if "session" not in request.query:
            return await old.stream(
                request, web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            )
        return None

    old = await mock_of("sse-legacy")
    old.intercept = intercept
    assert await (await front(old)).text("echo", text="hi") == "hi"


async def test_an_endpoint_on_another_origin_is_refused(front, mock_of, upstream):
    old, elsewhere = await mock_of("sse-legacy"), await upstream()
    old.endpoint = elsewhere.url
    assert "another origin" in await (await front(old)).failure()
    assert elsewhere.requests == []


async def test_a_stream_that_names_no_endpoint_is_given_up(front, upstream, monkeypatch):
    monkeypatch.setattr(sse, "ENDPOINT_TIMEOUT", 0.05)
    streamable = await upstream()
    assert "named no endpoint" in await (await front(streamable, transport="sse")).failure()
    await eventually(lambda: not streamable.listeners)


@pytest.mark.parametrize("status", [200, 404])
async def test_a_url_that_is_no_mcp_server_says_so(front, upstream, status):
    async def page(request, message):
        return web.Response(status=status, text="<html>", content_type="text/html")

    site = await upstream()
    site.intercept = page
    assert "check its `url`" in await (await front(site)).failure()
