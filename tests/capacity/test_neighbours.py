"""What a heavy caller may hold, and that large data gives the same answers as small data."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest
from yarl import URL

from gateway.capacity import budget
from gateway.metatools import batch
from gateway.metatools.results import Result
from gateway.metatools.select import SelectError, Selector, select_from
from gateway.protocol.codec import encode
from gateway.server import http_reply, listener
from gateway.store import memory
from tests.support.client import LEGACY, MODERN, RpcFailure, listening, text_of
from tests.support.mock import TOOLS, stdio, text, tool
from tests.support.running import eventually, in_process
from tests.support.teams import callers, keys

pytestmark = pytest.mark.filterwarnings("ignore:Sending a large body")

MB = 2**20
READ = "gateway__read_result"
DATA = {"rows": [{"id": n, "name": f"é{n}", "tags": [n, 0.5]} for n in range(10_000)], "total": 10_000}
MIRRORED = {**text(json.dumps(DATA, indent=1)), "structuredContent": DATA}


@pytest.fixture
async def start(serve, upstream):
    """A gateway with the keys `heavy` and `light`, in front of a mock whose `large` sends `size` bytes."""

    async def large(params, emit):
        return text("x" * params["arguments"]["size"])

    async def started(**server):
        up = await upstream("modern", [*TOOLS, tool("large")])
        up.handlers["large"] = large
        upstreams = {"up": {"url": up.url, "expose": ["*"]}, "hidden": {"url": up.url}}
        return await serve(upstreams=upstreams, auth=keys("heavy", "light"), server=server), up

    return started


async def holds_nothing(served):
    await eventually(lambda: served.gateway.budget.data.used == served.gateway.budget.work.used == 0)


def shortages(served):
    return served.gateway.activity.exposition().decode()


async def test_one_key_gets_half_of_the_requests(start, capfd):
    served, _ = await start(max_requests=8)
    heavy, light = await callers(served, "heavy", "light")
    async with AsyncExitStack() as streams:
        for _ in range(4):
            await streams.enter_async_context(listening(heavy))
        async with heavy.post(heavy.message("tools/list")) as refused:
            error = (await refused.json())["error"]
        assert (refused.status, refused.headers["Retry-After"]) == (503, str(error["data"]["retryAfter"]))
        assert "your share of `server.max_requests`" in error["message"]
        assert text_of(await light.call("up__echo", {"text": "hi"})) == "hi"
    assert 'toolway_shortages_total{action="refused",resource="requests"} 1.0' in shortages(served)
    await eventually(lambda: "capacity.short" in capfd.readouterr().err)


async def test_silent_connections_give_way_to_callers(start, monkeypatch):
    monkeypatch.setattr(listener, "SPARE_CONNECTIONS", 16)
    served, up = await start(max_requests=16)
    (light,) = await callers(served, "light")
    held = asyncio.create_task(light.call("up__hold"))
    await eventually(lambda: up.gates)
    silent = [await asyncio.open_connection("127.0.0.1", URL(served.url).port) for _ in range(50)]
    with suppress(ConnectionError):
        assert await silent[0][0].read() == b""
    await light.call("up__release")
    assert text_of(await held) == "hold ok"
    assert 'resource="connections"' in shortages(served)
    for _, writer in silent:
        writer.close()


async def test_unread_answers_stay_within_a_share_and_give_way(start, monkeypatch):
    monkeypatch.setattr(http_reply, "STALLED_SECONDS", 0.05)
    served, _ = await start(max_memory_bytes=64 * MB)
    (heavy, light), data = await callers(served, "heavy", "light"), served.gateway.budget.data
    call = {"name": "up__large", "arguments": {"size": 9 * MB}}
    async with AsyncExitStack() as unread:
        answers = []
        for _ in range(3):
            answers.append(await unread.enter_async_context(heavy.post(heavy.message("tools/call", call))))
            assert 9 * MB < data.used < 20 * MB
        assert len(text_of(await light.call("up__large", {"size": MB}))) == MB
        with pytest.raises(aiohttp.ClientPayloadError):
            await answers[0].read()
    assert 'action="dropped",resource="memory"' in shortages(served)
    await holds_nothing(served)


async def test_a_large_request_that_finds_no_room_is_refused_and_does_not_run(start, monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE", 0.05)
    served, up = await start(max_memory_bytes=64 * MB)
    heavy, light = await callers(served, "heavy", "light")
    held = asyncio.create_task(heavy.call("up__hold", {"padding": "x" * 5 * MB}))
    await eventually(lambda: up.gates)
    with pytest.raises(RpcFailure, match="max_memory_bytes") as refused:
        await heavy.call("up__echo", {"text": "x" * MB})
    assert (refused.value.status, refused.value.data, up.ran) == (503, {"retryAfter": 5}, ["hold"])
    await light.call("up__release", {"padding": "x" * MB})
    await held
    await holds_nothing(served)


async def test_a_drain_waits_for_a_slow_reader(tmp_path, upstream, http):
    up = await upstream()
    reply = {"name": "up__reply", "arguments": {"result": text("x" * 900_000)}}
    async with AsyncExitStack() as stack:
        config = {"upstreams": {"up": {"url": up.url, "expose": "*"}}}
        served = await stack.enter_async_context(in_process(tmp_path, config, http))
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": reply})
        small_window = socket.socket()
        small_window.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        small_window.connect(("127.0.0.1", URL(served.url).port))
        reader, writer = await asyncio.open_connection(sock=small_window, limit=4096)
        head = "POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        await reader.readuntil(b"\r\n\r\n")
        stopping = asyncio.create_task(stack.pop_all().aclose())
    assert not (await asyncio.wait([stopping], timeout=2.5))[0]
    assert b"x" * 900_000 in await reader.read()
    await stopping
    writer.close()


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_large_data_goes_through_workers_unchanged(serve, upstream, transport):
    settings = stdio("modern") if transport == "stdio" else {"url": (await upstream("legacy")).url}
    served = await serve(upstreams={"up": {**settings, "expose": ["*"]}, "hidden": settings})
    client, old = await served.client(MODERN), await served.client("2025-03-26")
    result = await client.call("up__reply", {"result": MIRRORED})
    assert (result["content"], result["structuredContent"]) == (MIRRORED["content"], DATA)
    assert await old.call("up__reply", {"result": MIRRORED}) == {"content": MIRRORED["content"]}

    reply = ("hidden__reply", {"result": MIRRORED})
    passed_on = {"text": {"$result": 0, "select": "rows[9].name"}}
    selected = await client.execute((*reply, "rows[?id == `7`].name"), ("hidden__echo", passed_on))
    assert selected["results"][0] == {
        "name": "hidden__reply",
        "content": [],
        "isError": False,
        "structuredContent": ["é7"],
    }
    assert text_of(selected["results"][1]) == "é9"
    overflowed = await client.execute(reply)
    assert overflowed["outline"]["rows"] == [
        {"id": 0, "name": "é0", "tags": [0, "array of 2"]},
        "array of 10000",
    ]
    saved = {"id": overflowed["resultId"]}
    found = await client.execute((READ, {**saved, "find": "é9999"}), (READ, saved, "length(rows)"))
    matches, length = (each["structuredContent"] for each in found["results"])
    assert (len(matches["matches"]), length) == (1, 10_000)
    await holds_nothing(served)


async def test_a_large_answer_follows_progress_on_a_stream(start):
    served, up = await start()
    (client,) = await callers(served, "light", version=LEGACY)
    progress = {"method": "notifications/progress", "params": {"progressToken": 0, "progress": 1}}

    async def with_progress(params, emit):
        progress["params"]["progressToken"] = params["_meta"]["progressToken"]
        emit({"jsonrpc": "2.0", **progress})
        return MIRRORED

    up.handlers["echo"] = with_progress
    assert await client.call("up__echo", progressToken="p") == MIRRORED
    assert len(client.notifications) == 1
    await holds_nothing(served)


async def test_a_request_of_many_values_arrives_whole_in_a_batch_and_directly(start):
    served, up = await start()
    (client,) = await callers(served, "light")
    arguments = {"text": "hi", "numbers": [1.5] * 120_000}
    await client.call("up__echo", arguments)
    assert await client.run("hidden__echo", arguments) == "hi"
    calls = [each["params"]["arguments"] for each in up.received if each["method"] == "tools/call"]
    assert calls == [arguments, arguments]
    with pytest.raises(RpcFailure, match="more than 1000000 values") as refused:
        await client.call("up__echo", many=[0] * 1_000_001)
    assert refused.value.status == 413


async def test_a_batch_drops_the_results_that_it_no_longer_needs(start, monkeypatch):
    monkeypatch.setattr(batch, "MAX_SPARE_BYTES", MB)
    served, up = await start()
    (client,) = await callers(served, "light")
    counted = ("hidden__large", {"size": MB - 100}, "length(@)")
    running = asyncio.create_task(client.execute(*[counted] * 5, ("hidden__hold", {}), counted[:2]))
    await eventually(lambda: up.gates)
    assert served.gateway.budget.data.used < 2 * MB
    up.gates[None].set()
    saved = (await running)["resultId"]
    whole, dropped = (await client.execute(*((READ, {"id": saved, "call": n, "limit": 9}) for n in (0, 1))))[
        "results"
    ]
    assert whole["structuredContent"]["text"].startswith("xxx")
    assert "only the selection" in dropped["structuredContent"]["text"]


async def test_one_callers_sessions_do_not_push_out_anothers(start, monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEYS", 5)
    served, _ = await start()
    (light,) = await callers(served, "light", version=LEGACY)
    await light.request("logging/setLevel", {"level": "info"})
    for heavy in await callers(served, *["heavy"] * 10, version=LEGACY):
        await heavy.request("logging/setLevel", {"level": "info"})
    log = {"method": "notifications/message", "params": {"level": "info", "data": "heard"}}
    await light.call("up__reply", {"notify": [log], "result": text("")})
    assert len(light.notifications) == 1


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "rows[7]",
            "rows[-1].tags[0]",
            "rows[:2]",
            "rows[::5000].id",
            "rows[*].id | sum(@)",
            "length(rows)",
        ),
        *("rows[?id < `2`]", "rows | [3]", "rows[].id | [5]", "rows[10000]", "total[0]", "length(rows[0])"),
        *("rows[0].abs(name)", "rows | length(@)", "length(rows[?id > `5`])", "absent[0]", "length(@)"),
    ],
)
def test_a_select_row_by_row_equals_one_on_all_of_the_data(expression):
    def outcome(select):
        try:
            return select()
        except SelectError as error:
            return str(error)

    result = Result("up__rows", [], encode(DATA))
    whole = outcome(lambda: encode(Selector([result]).select(expression, result)))
    assert outcome(lambda: select_from(result, expression).structured) == whole


async def test_a_script_that_outgrows_its_share_is_stopped(start):
    served, _ = await start(max_memory_bytes=64 * MB)
    (client,) = await callers(served, "heavy")
    script = (
        "import asyncio\nkept = [str(n) * 1_000_000 for n in range(50)]\nawait asyncio.sleep(1)\nlen(kept)"
    )
    answer = await client.call("execute_tools", {"script": script})
    assert "your share of the gateway's memory" in text_of(answer)
    await holds_nothing(served)


async def test_a_guard_sees_inside_an_argument_of_many_values(serve, upstream):
    guard = {"tools": "echo", "when": "arguments.numbers[120000] == `7`", "then": "deny"}
    served = await serve(upstreams={"up": {"url": (await upstream()).url, "expose": "*", "guards": [guard]}})
    client = await served.client()
    assert text_of(await client.call("up__echo", {"text": "hi", "numbers": [0] * 120_001})) == "hi"
    assert "a guard denies" in text_of(await client.call("up__echo", {"numbers": [0] * 120_000 + [7]}))
