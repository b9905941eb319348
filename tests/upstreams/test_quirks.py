"""Servers and proxies that bend the rules, as public bug reports against other clients describe them."""

import asyncio
import gzip
import json
import socket
import ssl

import brotli
import pytest
import trustme
from aiohttp import web
from yarl import URL

from gateway.network import open_session
from tests.support.mock import text
from tests.support.running import eventually

STREAM = {"Content-Type": "text/event-stream"}


def reply_to(call):
    return json.dumps({"jsonrpc": "2.0", "id": call["id"], "result": text("hi")}).encode()


async def quirky(upstream, intercept):
    mock = await upstream()
    mock.intercept = intercept
    return mock


@pytest.mark.parametrize("stream_status", [200, 202])
async def test_an_accepted_request_may_be_answered_on_the_sessions_stream(front, upstream, stream_status):
    replies = asyncio.Queue()

    async def intercept(request, message):
        if request.method == "GET":
            await (stream := web.StreamResponse(status=stream_status, headers=STREAM)).prepare(request)
            while reply := await replies.get():
                await stream.write(b"data: %b\n\n" % reply)
            return stream
        if message.get("method") == "tools/call":
            replies.put_nowait(message["params"]["name"] == "echo" and reply_to(message))
            return web.Response(status=202)
        return None

    up = await front(await quirky(upstream, intercept), timeout=20)
    assert await up.text("echo") == "hi"
    said = await up.text("recall")  # The stream ends instead.
    assert "may have run" in said
    assert "timed out" not in said


ANSWERS = {
    "gzip": lambda reply: (gzip.compress(reply), {"Content-Encoding": "gzip"}),
    "brotli": lambda reply: (brotli.compress(reply), {"Content-Encoding": "br"}),
    "JSON without its type": lambda reply: (reply, {}),
    "a stream without its type": lambda reply: (b"event: message\ndata: %b\n\n" % reply, {}),
    "an empty event first": lambda reply: (
        b"id: 1\ndata: \n\nevent: message\ndata:\n\ndata: %b\n\n" % reply,
        STREAM,
    ),
    "bytes that are not UTF-8": lambda reply: (reply.replace(b"hi", b"hi" + "한글".encode("cp949")), {}),
}


@pytest.mark.parametrize("answer", ANSWERS)
async def test_an_answer_is_read_however_it_is_wrapped(front, upstream, answer):
    async def intercept(request, message):
        if message.get("method") != "tools/call":
            return None
        body, headers = ANSWERS[answer](reply_to(message))
        return web.Response(body=body, headers=headers)

    assert (await (await front(await quirky(upstream, intercept))).text("echo")).startswith("hi")


@pytest.mark.parametrize("answer", ["a page", "nothing"])
async def test_a_get_that_brings_no_stream_is_made_once_and_holds_nothing_up(front, upstream, answer):
    async def intercept(request, message):
        if request.method != "GET":
            return None
        if answer == "nothing":
            await asyncio.Event().wait()
        return web.Response(text="<html>", content_type="text/html")

    up = await front(await quirky(upstream, intercept))
    assert await up.text("echo", text="hi") == "hi"
    assert sum(request.method == "GET" for request in up.mock.requests) == 1


@pytest.mark.parametrize("status", [400, 409])
async def test_a_stream_that_the_server_thinks_is_still_open_is_asked_for_again(front, upstream, status):
    answers = [web.Response(headers=STREAM), web.Response(status=status, text="session already exists")]

    async def intercept(request, message):
        return answers.pop(0) if request.method == "GET" and answers else None

    up = await front(await quirky(upstream, intercept))
    await eventually(lambda: up.mock.listeners)
    assert len(up.mock.sessions) == 1


async def test_a_server_that_refuses_a_notification_without_params_gets_them(front, upstream):
    async def intercept(request, message):
        return web.Response(status=400) if request.method != "POST" or "params" not in message else None

    assert await (await front(await quirky(upstream, intercept))).text("echo", text="hi") == "hi"


async def test_an_endpoint_at_the_address_that_the_server_binds_to_is_taken_as_its_own(front, mock_of):
    old = await mock_of("sse-legacy")
    old.endpoint = f"http://0.0.0.0:{old.port}/messages"
    assert await (await front(old)).text("echo", text="hi") == "hi"


async def test_a_server_behind_a_tls_proxy_that_redirects_to_http_is_still_reached_by_https(
    front, upstream, tmp_path
):
    async def add_slash(request, message):
        location = {"Location": f"http://{request.host}/mcp/"}
        return web.Response(status=307, headers=location) if request.path == "/mcp" else None

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    mock = await upstream(ssl=tls)
    mock.intercept = add_slash
    assert await (await front(mock, ca_file=str(tmp_path / "ca.pem"))).text("echo", text="hi") == "hi"


async def test_header_values_with_accents_or_a_final_line_break_arrive(front):
    up = await front("http-legacy", headers={"X-Name": "Fábian mąka", "X-Key": "from-a-file\n"})
    headers = (await up.json("whoami"))["headers"]
    assert (headers["X-Name"], headers["X-Key"]) == ("Fábian mąka", "from-a-file")


@pytest.mark.parametrize("place", ["header", "url"])
async def test_basic_credentials_go_with_every_request(front, mock_of, place):
    old, basic = await mock_of("sse-legacy"), "Basic bWU6cEBzcw=="
    old.endpoint = f"http://127.0.0.1:{old.port}/messages"
    in_url = {"url": old.url.replace("//", "//me:p%40ss@")}
    up = await front(old, **(in_url if place == "url" else {"headers": {"Authorization": basic}}))
    assert await up.text("echo", text="hi") == "hi"
    assert {request.headers.get("Authorization") for request in old.requests} == {basic}


async def test_a_key_or_signature_in_the_url_is_sent_as_it_was_written(front, upstream):
    mock, query = await upstream(), "?key=a+b%2Bc%2Fd%3D&next=https%3A%2F%2Fa.test%2f"
    up = await front(mock, url=mock.url + query)
    assert (await up.json("whoami"))["headers"]["path"] == "/mcp" + query


async def test_the_system_probes_a_quiet_connection_so_that_a_dead_one_is_noticed(upstream):
    url = URL((await upstream()).url)
    async with open_session(url) as http, http.get(url) as stream:
        connection = stream.connection.transport.get_extra_info("socket")
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 10
