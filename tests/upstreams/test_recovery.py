"""Upstreams that restart, drop connections, hang or refuse: what is retried, and what never is."""

import asyncio
import os
import signal
import socket

import pytest
from aiohttp import web

from gateway.protocol.errors import Unavailable
from gateway.upstreams import backend
from gateway.upstreams.mcp import link
from tests.support import mock
from tests.support.client import LEGACY, MODERN, RpcFailure, text_of
from tests.support.running import eventually, free_port
from tests.support.teams import RESET

TOLD = f"\nThe server [up] {RESET}"


def count(upstream, method):
    return sum(message.get("method") == method for message in upstream.received)


def refusal(message, status, code, text):
    error = {"code": code, "message": text}
    return web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": error}, status=status)


@pytest.mark.parametrize("kind", ["http-legacy", "sse-legacy"])
@pytest.mark.parametrize("status", [400, 404])
async def test_a_stale_session_is_replaced_once_for_all_calls(front, kind, status):
    up = await front(kind)
    await up.text("echo")
    up.mock.stale_status = status
    up.mock.sessions.clear()
    said = await asyncio.gather(*(up.text("echo", text=text) for text in "abcde"))
    assert [each.removesuffix(TOLD) for each in said] == list("abcde")
    assert TOLD in "".join(said)
    assert count(up.mock, "initialize") == 2
    assert up.mock.ran == ["echo"] * 6


async def test_a_rejected_call_is_sent_again_only_once(front):
    up, attempts = await front("http-legacy"), []

    async def forgetful(request, message):
        if message.get("method") == "tools/call":
            attempts.append(message)
        if message.get("method") in ("tools/call", "ping"):
            return refusal(message, 400, -32000, "Bad Request: No valid session ID provided")
        return None

    up.mock.intercept = forgetful
    assert "No valid session ID" in await up.text("echo")
    assert len(attempts) == 2


async def test_a_complaint_about_one_request_keeps_the_session(front):
    http, sse = await front("http-legacy"), await front("sse-legacy")

    async def picky(request, message):
        if message.get("params", {}).get("name") != "echo":
            return None
        if "session" in request.query:
            return web.Response(status=400, text="Invalid message")
        return refusal(message, 400, -32602, "session_name is required")

    for up in (http, sse):
        up.mock.intercept = picky
        await up.text("remember", value="kept")
    with pytest.raises(RpcFailure, match="session_name is required"):
        await http.text("echo")
    assert "refused the request with HTTP 400" in await sse.text("echo")
    assert [await up.text("recall") for up in (http, sse)] == ["kept", "kept"]


@pytest.mark.parametrize("steps", [0, 1])
async def test_a_call_whose_line_drops_fails_at_once_and_is_not_sent_again(front, kind, steps, tmp_path):
    up, ledger = await front(kind), tmp_path / "ledger"
    said = await up.text("commit", ledger=str(ledger), entry="paid", steps=steps, hang_up=True)
    assert "Its outcome is unknown: it may have run." in said
    assert await up.text("echo", text="back") == ("back" if kind.startswith("http") else "back" + TOLD)
    assert ledger.read_text() == "paid\n"


@pytest.mark.parametrize("code", [-32020, -32021, -32022])
async def test_a_legacy_servers_own_error_codes_cause_no_retry(front, code):
    up = await front("http-legacy")
    with pytest.raises(RpcFailure, match="quota") as failure:
        await up.text("reply", error={"code": code, "message": "quota"})
    assert failure.value.code == -32603
    assert up.mock.ran == ["reply"]


@pytest.mark.parametrize("code", [-32020, -32022])
async def test_a_call_refused_after_its_first_round_does_not_begin_again(front, code):
    async def answer(method, params):
        return {"action": "accept"}

    async def refuse_answers(request, message):
        return refusal(message, 400, code, "no") if "inputResponses" in message["params"] else None

    up = await front("http-modern", LEGACY, client={"answer": answer}, protocol="modern")
    up.mock.intercept = refuse_answers
    assert "may have run" in await up.text("ask")
    assert up.mock.ran == ["ask"]


@pytest.mark.parametrize(
    ("status", "said"), [(401, "check its credentials"), (429, "is not available"), (503, "may have run")]
)
async def test_an_http_status_says_whether_the_call_may_have_run(front, status, said):
    up, attempts = await front("http-legacy"), []

    async def refuse(request, message):
        if message.get("method") == "tools/call":
            attempts.append(message)
            return web.Response(status=status)
        return None

    up.mock.intercept = refuse
    assert said in await up.text("echo")
    assert len(attempts) == 1


async def test_dead_and_silent_upstreams_cost_only_their_own_tools(serve, upstream):
    good = await upstream()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = {"silent": silent.getsockname()[1], "refusing": free_port(), "good": good.port}
        gateway = await serve(
            upstreams={name: {"url": f"http://127.0.0.1:{port}/mcp"} for name, port in urls.items()},
            tool_search={"ranking": "keyword"},
        )
        client = await gateway.client()
        assert await client.run("good__echo", {"text": "here"}) == "here"
        assert "connection refused" in await client.run("refusing__echo")
        found = await client.search("echo", server="good")
    assert [tool["name"] for tool in found["tools"]] == ["good__echo"]
    assert found["unavailable"] == ["silent", "refusing"]


async def test_an_upstream_that_never_answers_is_reported(short_grace, front):
    up = await front(command="sleep", args=[60], connect_timeout=0.1)
    assert await up.failure() == "it did not answer within 0.1 s"


@pytest.mark.parametrize("kind", ["http-legacy", "http-modern", "sse-legacy"])
async def test_an_upstream_that_starts_late_or_restarts_is_picked_up_unasked(front, mock_of, kind):
    late = await mock_of(kind)
    await late.stop()
    up = await front(late)
    for expected in ("up", "up" if kind == "http-modern" else "up" + TOLD):
        await up.failure()
        assert "is not available" in await up.text("echo")
        await late.start(late.port)
        await eventually(lambda: up.source.state == "ready")
        assert await up.text("echo", text="up") == expected
        await late.stop()


async def test_the_retry_policy_never_gives_up_and_caps_its_pause():
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    async def flaky():
        if len(pauses) < 1100:  # Past where doubling overflows a float.
            raise Unavailable("it is down")
        return "up"

    assert await backend.until_it_works("up", "listing", lambda error: None).copy(sleep=sleep)(flaky) == "up"
    assert pauses[0] <= 0.5
    assert max(pauses) == pauses[-1] == 30


async def test_a_process_is_started_again_however_often_it_crashes(front):
    up = await front("stdio-legacy")
    for _ in range(4):
        assert "exited with code 3" in await up.text("crash")
    await eventually(lambda: up.source.state == "ready")
    assert await up.text("echo", text="up") == "up" + TOLD


async def test_errors_from_a_live_upstream_do_not_mark_it_down(front):
    up = await front("http-legacy", timeout=0.3)

    async def unknown(params, emit):
        raise mock.Failure({"code": -32601, "message": "Method not found"})

    up.mock.handlers["ping"] = unknown
    await up.text("remember", value="kept")
    for _ in range(3):
        assert (await up.client.call("reply", {"result": {"content": [], "isError": True}}))["isError"]
    assert "timed out" in await up.text("hold")
    await eventually(lambda: count(up.mock, "ping"))
    assert await up.text("recall") == "kept"
    assert up.source.last_failure is None


@pytest.mark.parametrize("keys", [None, {"alice": "alice-key"}], ids=["shared", "the caller's own"])
async def test_a_frozen_process_is_replaced_even_while_calls_keep_coming(short_grace, front, keys):
    options = {"config": {"auth": {"keys": keys}}, "client": {"key": "alice-key"}} if keys else {}
    up = await front("stdio-legacy", **options)
    frozen = (await up.json("whoami"))["pid"]
    # Shortened only now, so that a slow machine has had its time to start the process.
    up.source.settings = up.source.settings.model_copy(update={"timeout": 0.1, "connect_timeout": 0.2})
    os.kill(frozen, signal.SIGSTOP)

    async def until_answered():
        while (result := await up.client.call("whoami")).get("isError"):
            pass
        return text_of(result)

    async with asyncio.timeout(30):
        assert f'"pid": {frozen},' not in "".join(await asyncio.gather(until_answered(), until_answered()))


async def test_silence_times_a_call_out_and_cancels_it_upstream(front, kind):
    up = await front(kind, timeout=0.2)
    assert "timed out after 0.2 s of silence" in await up.text("hold")
    await eventually(lambda: cancelled(up))


async def cancelled(up):
    return '"cancelled": ["hold"]' in await up.text("history")


async def test_progress_keeps_a_call_alive_but_not_past_the_cap(front, monkeypatch):
    up = await front("http-legacy", timeout=0.6)
    assert await up.text("progress", steps=40, pause=0.02) == "progress ok"
    monkeypatch.setattr(link, "MAX_REQUEST_SECONDS", 0.7)
    assert "reached its limit of 0.7 s" in await up.text("progress", steps=10_000, pause=0.02)


async def test_a_servers_pings_are_answered_and_keep_no_call_alive(front):
    up = await front("http-legacy", timeout=0.3)

    async def pinging(params, emit):
        for number in range(10_000):
            emit({"jsonrpc": "2.0", "id": f"p{number}", "method": "ping"})
            await asyncio.sleep(0.03)

    up.mock.handlers["echo"] = pinging
    assert "timed out" in await up.text("echo")
    await eventually(lambda: {"jsonrpc": "2.0", "id": "p0", "result": {}} in up.mock.received)


@pytest.mark.parametrize("version", [LEGACY, MODERN])
async def test_cancelling_a_batch_cancels_its_running_call_and_frees_its_place(front, kind, version):
    up = await front(kind, version, expose=["history"], limits={"concurrent_calls": 2})
    calls = [{"name": "echo"}, {"name": "hold"}, {"name": "recall"}]
    params = {"name": "execute_tools", "arguments": {"calls": calls}, "_meta": {"progressToken": 1}}
    batch = asyncio.create_task(up.client.request("tools/call", params, "batch"))
    await eventually(lambda: any(each["params"].get("message") for each in up.client.notifications))
    if version == MODERN:
        batch.cancel()
    else:
        await up.client.notify("notifications/cancelled", {"requestId": "batch"})
    await asyncio.wait([batch])
    await eventually(lambda: cancelled(up))
    assert [name for name in (await up.json("history"))["ran"] if name != "history"] == ["echo", "hold"]
    assert not any(each.busy for each in up.source.backend.connections)
