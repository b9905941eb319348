import asyncio
import contextlib
import errno
import json
import logging
import os
import pty
import re
import subprocess
from datetime import datetime
from unittest.mock import ANY

import pytest
import structlog
from aiohttp import web

from gateway.telemetry import logs
from gateway.telemetry.logs import configure_logs, flush_logs
from gateway.telemetry.redaction import hide
from tests.support.client import LEGACY, MODERN, Client, RpcFailure
from tests.support.mock import stdio
from tests.support.running import TOOLWAY, environment, eventually, write_config

PRIVATE = "private-argument"
FORGERY = 'a\n{"event":"call"}\r\x1b[2J\x9b2J\x85\u2028\u202eb'

log = structlog.get_logger()
styles = pytest.mark.parametrize("style", ["json", "text"])


async def test_a_call_is_one_event_that_says_who_what_and_how_long(serve, upstream, events, version):
    served = await serve(
        upstreams={"mock": {"url": (await upstream()).url, "expose": ["recall"]}},
        endpoints={"main": {"path": "/mcp"}},
        auth={"keys": {"laptop": "the-laptops-key"}},
        tool_search={"ranking": "keyword"},
    )
    client = await served.client(version, key="the-laptops-key")
    await client.call("mock__recall", {"text": PRIVATE})
    await client.execute(*[("mock__echo", {"text": PRIVATE})] * 2)
    await client.request("prompts/get", {"name": "mock__greet", "arguments": {"who": PRIVATE}})
    await client.request("resources/read", {"uri": f"mock://item/{PRIVATE}"})
    calls = events("call")
    assert [each["method"] for each in calls] == [*["tools/call"] * 3, "prompts/get", "resources/read"]
    assert [each["name"] for each in calls[:4]] == ["mock__recall", "mock__echo", "mock__echo", "mock__greet"]
    assert PRIVATE not in json.dumps(calls)
    assert [(each.pop("via"), each.pop("batch")) for each in calls[1:3]] == [("execute_tools", ANY)] * 2
    for call in calls:
        assert datetime.fromisoformat(call.pop("time")).tzinfo
        assert call.pop("ms") > 0
        del call["method"], call["name"]
        assert call == {
            "event": "call",
            "level": "info",
            "caller": "laptop",
            "endpoint": "main",
            "upstream": "mock",
            "outcome": "ok",
        }


async def test_each_way_of_ending_has_its_outcome_and_logs_no_argument(serve, upstream, logged):
    mock = await upstream("modern")
    served = await serve(
        upstreams={"mock": {"url": mock.url, "confirm": ["remember"]}},
        telemetry={"log_level": "debug"},
        tool_search={"ranking": "keyword"},
    )
    client = await served.client()

    async def outcomes():
        text = await eventually(lambda: '"event":"call"' in (text := logged()) and text)
        assert PRIVATE not in text
        return [each["outcome"] for each in map(json.loads, text.splitlines()) if each["event"] == "call"]

    failed = {"content": [{"type": "text", "text": PRIVATE}], "isError": True}
    for name, arguments, outcome in [
        ("mock__reply", {"result": failed}, "tool_error"),
        ("mock__reply", {"error": {"code": 1, "message": PRIVATE}}, "protocol_error"),
        ("nothing", {"text": PRIVATE}, "refused"),
        ("mock__remember", {"value": PRIVATE}, "refused"),
        ("mock__echo", {"text": [PRIVATE]}, "refused"),
    ]:
        await client.run(name, arguments)
        assert await outcomes() == [outcome], name

    holding = asyncio.create_task(client.run("mock__hold", {"gate": PRIVATE}))
    await eventually(lambda: "hold" in mock.ran)
    holding.cancel()
    assert await outcomes() == ["cancelled"]

    async def garble(request, message):
        return web.json_response([PRIVATE]) if message.get("method") == "tools/call" else None

    mock.intercept = garble
    await client.run("mock__echo", {"text": PRIVATE})
    assert await outcomes() == ["unknown"]

    await mock.stop()
    await eventually(lambda: "upstream.down" in logged())
    await client.run("mock__echo", {"text": PRIVATE})
    assert await outcomes() == ["unavailable"]


async def test_a_reload_changes_the_level_and_the_format(serve, logged):
    served = await serve(upstreams={}, telemetry={"log_level": "warning"})
    await (await served.client()).run("first")
    assert logged() == ""
    await served.reload({"upstreams": {}, "telemetry": {"log_format": "text"}})
    await (await served.client()).run("second")
    assert re.search(r"\[info *\] call .* name=second outcome=refused", logged())


@styles
async def test_a_caller_cannot_forge_a_line_or_drive_the_terminal(serve, logged, style):
    served = await serve(upstreams={})
    await served.reload({"upstreams": {}, "telemetry": {"log_format": style}})
    logged()
    await (await served.client()).run(FORGERY)
    (line,) = logged().splitlines()
    assert line.isprintable()
    assert style == "text" or json.loads(line)["name"] == FORGERY


@styles
def test_any_value_makes_one_printable_line(logged, style):
    configure_logs("info", style)
    log.info("odd", half="\ud800", nested=[FORGERY], error=ValueError(FORGERY))
    (line,) = logged().splitlines()
    assert line.isprintable()
    assert style == "text" or json.loads(line)["half"] == "\ud800"


@styles
def test_a_traceback_shows_places_and_kinds_but_no_values(logged, style):
    configure_logs("info", style)
    try:
        try:
            raise ExceptionGroup(PRIVATE, [OSError(errno.ENOSPC, PRIVATE)])
        except ExceptionGroup:
            int(PRIVATE)
    except ValueError as error:
        log.exception("request.failed")
        caught = error
    log.error("task.failed", exc_info=caught)
    text = logged()
    assert PRIVATE not in text
    assert text.count("int(PRIVATE)") == text.count("ValueError") == text.count("OSError: ENOSPC") == 2


async def test_a_malformed_request_is_not_quoted(serve, logged):
    served = await serve(upstreams={})
    reader, writer = await asyncio.open_connection(*served.url.removeprefix("http://").split(":"))
    writer.write(f"GET /healthz HTTP/1.1\r\nHost: localhost\r\nAuthorization: {PRIVATE}\x00\r\n\r\n".encode())
    assert b" 400 " in await reader.read()
    writer.close()
    text = await eventually(logged)
    assert json.loads(text)["logger"] == "aiohttp.server"
    assert PRIVATE not in text


def test_a_library_keeps_its_level_and_only_its_first_line(events):
    configure_logs("error", "json")
    logging.getLogger("asyncio").warning("Slow")
    logging.getLogger("asyncio").error("Task failed\nfuture: <Task exception=KeyError(%r)>", PRIVATE)
    assert [(each["level"], each["message"]) for each in events("library")] == [("error", "Task failed")]


@styles
@pytest.mark.parametrize("secret", ["123456", 'line\n"two"\\', "pässwort\x1b"])
def test_a_secret_of_any_shape_is_hidden_and_the_line_stays_whole(logged, style, secret):
    configure_logs("info", style)
    hide([secret])
    log.info("event", plain=f"a {secret} b", quoted=json.dumps([secret]), bytes=91234567)
    line = logged()
    assert line.count("[redacted]") == 2
    assert style == "text" or json.loads(line)["bytes"] == 91234567


@contextlib.contextmanager
def logging_into_a_pipe():
    """Yields its reading end."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    flush_logs()
    before = os.dup(2)
    os.dup2(writing, 2)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            yield pipe
    finally:
        os.dup2(before, 2)
        os.close(before)


async def test_a_closed_log_fails_no_call(serve, upstream, logged):
    served = await serve(
        upstreams={"mock": {"url": (await upstream()).url}}, tool_search={"ranking": "keyword"}
    )
    with logging_into_a_pipe() as pipe:
        pipe.close()
        assert await (await served.client()).run("mock__echo", {"text": "served"}) == "served"
        assert '"call"' not in logged()


def test_lines_that_nobody_reads_are_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_UNSENT_BYTES", 2**20)
    with logging_into_a_pipe() as pipe:
        log.info("long", text="x" * 2**21)
        log.info("lost")
        log.info("lost")
        assert json.loads(pipe.readline())["event"] == "long"
        flush_logs()
        log.info("kept")
        kept, dropped = json.loads(pipe.readline()), json.loads(pipe.readline())
    assert (kept["event"], dropped["event"], dropped["lines"]) == ("kept", "log.dropped", 2)


async def test_on_a_terminal_it_is_coloured_text(tmp_path, http):
    config = write_config(tmp_path, {"upstreams": {"mock": stdio()}, "tool_search": {"ranking": "keyword"}})
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def find(pattern):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 65536))
        return re.search(pattern, re.sub(r"\x1b\[\d*m", "", shown.decode()), re.M)

    command = [*TOOLWAY, "serve", "-c", config, "--port", "0"]
    with subprocess.Popen(command, stderr=terminal, env=environment({"NO_COLOR": ""})) as process:
        try:
            url = (await eventually(lambda: find(r"listening .* url=(\S+) "), timeout=60))[1]
            await Client(http, url, MODERN).run("mock__echo")
            await eventually(lambda: find(r"^\d\d:\d\d:\d\d \[info *\] call .*name=mock__echo outcome=ok"))
        finally:
            process.terminate()
    os.close(screen)
    os.close(terminal)
    assert b"\x1b[" in shown
    assert b'"event"' not in shown


async def test_a_call_to_an_upstream_that_never_started_is_recorded_against_it(serve, events):
    served = await serve(upstreams={"gone": {"command": "no-such-program"}})
    client = await served.client()
    await client.call("gone__tool")
    await client.run("gone__tool")
    assert [(each["upstream"], each["outcome"]) for each in events("call")] == [("gone", "unavailable")] * 2


async def test_a_call_that_reaches_no_upstream_is_recorded_too(serve, upstream, events):
    async def never_answer(method, params):
        await client.notify("notifications/cancelled", {"requestId": "asking"})
        return {"action": "accept"}

    served = await serve(
        upstreams={"up": {"url": (await upstream()).url, "confirm": ["remember"]}},
        tool_search={"max_output_bytes": 600},
    )
    client = await served.client(LEGACY, answer=never_answer)
    batch = {"name": "execute_tools", "arguments": {"calls": [{"name": "up__remember"}]}}
    assert await client.request("tools/call", batch, "asking") is None
    await client.execute(("up__echo",), ("up__recall", {"a": {"$result": 0, "select": "missing"}}))
    saved = (await client.execute(("up__echo", {"text": "x" * 1000})))["resultId"]
    for result_id in (saved, "unknown"):
        await client.run("gateway__read_result", {"id": result_id})
    for method, params in [
        ("prompts/get", {"name": "nothing"}),
        ("resources/read", {"uri": "toolway://no/x"}),
    ]:
        await served.reload({"upstreams": {}})
        with pytest.raises(RpcFailure, match="not found"):
            await client.request(method, params)
    assert [(each["upstream"], each["name"], each["outcome"]) for each in events("call")] == [
        ("up", "up__remember", "cancelled"),
        ("up", "up__echo", "ok"),
        ("up", "up__recall", "refused"),
        ("up", "up__echo", "ok"),
        ("gateway", "gateway__read_result", "ok"),
        ("gateway", "gateway__read_result", "refused"),
        ("", "nothing", "refused"),
        ("", "resource", "refused"),
    ]


async def test_a_server_that_turns_one_call_away_is_not_called_down(serve, upstream):
    async def forbid(request, message):
        return web.Response(status=403) if message.get("method") == "tools/call" else None

    (up := await upstream("modern")).intercept = forbid
    said = await (await (await serve(upstreams={"up": {"url": up.url}})).client()).run("up__echo")
    assert said.startswith("Tool [up__echo] is not available. Its server [up] did not take the call: ")
