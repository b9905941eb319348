"""Work that outlasts `tool_search.wait`: it gives an id, goes on once, and is collected or cancelled."""

import asyncio
import json

import pytest

from tests.support.client import ASKABLE, META, MODERN, envelope, text_of
from tests.support.commands import command
from tests.support.programs import NODE_PROGRAMS, output_of
from tests.support.running import eventually, in_process
from tests.support.teams import callers, keys, refusal

SOON = {"wait": 0.2}
WITH_TASKS = {"extensions": {META + "tasks": {}}}
HOLD = ("up__hold", {"gate": "g"})


def collecting(answer, **arguments):
    return "gateway__read_result", {"id": answer["resultId"], **arguments}


def release(up):
    up.gates.setdefault("g", asyncio.Event()).set()


async def held(client, up, *calls):
    """The `StillRunning` answer of a batch, once its `hold` is running."""
    answer = await client.execute(*calls or [HOLD])
    assert answer["error"]["kind"] == "StillRunning"
    await eventually(lambda: "hold" in up.ran)
    return answer


async def collected(client, answer, *select, **arguments):
    while True:
        again = await client.execute((*collecting(answer, **arguments), *select))
        if again.get("error", {}).get("kind") != "StillRunning":
            return again
        answer = again


@pytest.fixture
async def up(upstream):
    return await upstream()


@pytest.fixture
async def gateway(serve, up):
    return await serve(upstreams={"up": {"url": up.url}}, tool_search=SOON)


async def test_a_long_batch_answers_with_what_has_finished_and_goes_on_once(gateway, up, version):
    client = await gateway.client(version)
    first = await held(client, up, ("up__echo", {"text": "a"}), HOLD, ("up__echo", {"text": "b"}))
    assert "Do not repeat it" in first["error"]["message"]

    again = await client.execute(collecting(first))
    assert (again["error"], again["resultId"]) == (first["error"], first["resultId"])
    assert (again["completedToolCalls"], again["unfinished"]) == (1, ["up__hold"])
    assert [text_of(entry) for entry in again["results"]] == ["a"]

    release(up)
    for _ in range(2):  # An answer may be lost on its way, so it can be collected again.
        whole = await collected(client, first)
        assert whole["ok"]
        assert [text_of(entry) for entry in whole["results"]] == ["a", "hold ok", "b"]
    assert up.ran == ["echo", "hold", "echo"]


async def test_the_id_is_also_that_of_the_saved_results(gateway, up):
    client = await gateway.client()
    first = await held(client, up, ("up__echo", {"text": '{"n": 7}'}), HOLD)
    passing_on = await client.execute(("up__echo", {"text": {"$result": first["resultId"]}}))
    assert passing_on["error"]["kind"] == "StillRunning"
    release(up)
    assert (await collected(client, first, "n", call=0))["results"][0]["structuredContent"] == 7
    assert text_of((await collected(client, passing_on))["results"][0]) == "hold ok"


async def test_cancelling_stops_the_running_call_and_says_what_ran(gateway, up, version):
    client = await gateway.client(version)
    first = await held(client, up, ("up__echo", {"text": "a"}), HOLD, ("up__remember", {"value": 1}))
    stopped = await client.execute(collecting(first, cancel=True))
    assert (stopped["error"]["kind"], stopped["unfinished"]) == ("Cancelled", ["up__hold"])
    assert [text_of(entry) for entry in stopped["results"]] == ["a"]
    await eventually(lambda: up.cancelled == ["hold"])
    assert await client.execute(collecting(first)) == stopped
    assert up.ran == ["echo", "hold"]


async def test_a_question_raised_meanwhile_waits_for_whoever_collects(serve, upstream, era, version):
    up, asked = await upstream(era), []

    async def answer(method, params):
        asked.append(params["message"])
        return {"action": "accept", "content": {"name": "Ann"}}

    gateway = await serve(upstreams={"up": {"url": up.url}}, tool_search=SOON)
    client = await gateway.client(version, answer=answer)
    first = await held(client, up, HOLD, ("up__ask",))
    release(up)
    await eventually(lambda: "ask" in up.ran)
    assert asked == []
    assert json.loads(text_of((await collected(client, first))["results"][1]))["content"] == {"name": "Ann"}
    assert asked == ["Your name?"]


async def test_the_users_time_does_not_count(serve, up, version):
    async def slowly(method, params):
        await asyncio.sleep(1.1)
        return {"action": "accept"}

    gateway = await serve(upstreams={"up": {"url": up.url}}, tool_search={"wait": 1})
    client = await gateway.client(version, answer=slowly)
    await client.search()  # The upstream has started from here on.
    assert (await client.execute(("up__ask",), ("up__echo",)))["ok"]


async def test_never_keeps_the_request_open(serve, up):
    gateway = await serve(
        upstreams={"up": {"url": up.url}},
        tool_search=SOON,
        endpoints={"main": {"path": "/mcp", "tool_search": {"wait": "never"}}},
    )
    assert (await (await gateway.client()).execute(("up__progress", {"pause": 0.2})))["ok"]


async def test_a_collector_that_leaves_does_not_stop_the_work(gateway, up):
    client = await gateway.client()
    first = await held(client, up)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.execute(collecting(first)), 0.05)
    release(up)
    assert (await collected(client, first))["ok"]
    assert up.cancelled == []


async def test_only_its_owner_reaches_a_job_and_a_limit_of_one_call_does_not_stop_them(serve, up):
    auth = keys("bob", ann={"limits": {"concurrent_calls": 1}})
    gateway = await serve(upstreams={"up": {"url": up.url}}, tool_search=SOON, auth=auth)
    ann, bob = await callers(gateway, "ann", "bob")
    first = await held(ann, up)
    assert (await bob.execute(collecting(first, cancel=True)))["error"]["kind"] == "OutcomeUnknown"
    assert "at the limit of 1 calls at once" in await ann.run("up__echo")
    assert (await ann.execute(collecting(first)))["error"]["kind"] == "StillRunning"
    release(up)
    assert (await collected(ann, first))["ok"]
    assert (await bob.execute(collecting(first)))["error"]["kind"] == "OutcomeUnknown"


async def test_past_the_callers_share_a_long_call_stays_with_its_request(serve, up):
    gateway = await serve(upstreams={"up": {"url": up.url}}, tool_search=SOON, questions={"max_parked": 1})
    client = await gateway.client()
    first = await held(client, up)
    assert (await client.execute(("up__progress", {"pause": 0.2})))["ok"]
    release(up)
    await collected(client, first)


async def test_a_revoked_caller_starts_no_further_call(serve, up):
    config = {"upstreams": {"up": {"url": up.url}}, "tool_search": SOON}
    gateway = await serve({**config, "auth": keys("ann")})
    await held(*await callers(gateway, "ann"), up, HOLD, ("up__echo",))
    await gateway.reload({**config, "auth": keys("bob")})
    release(up)
    await eventually(lambda: [each.outcome for each in gateway.gateway.activity.recent] == ["ok", "refused"])
    assert up.ran == ["hold"]


async def test_a_drain_lets_the_work_finish_and_a_new_gateway_does_not_run_it_again(
    serve, up, http, tmp_path
):
    config = {"upstreams": {"up": {"url": up.url}}, "tool_search": SOON}
    async with in_process(tmp_path, config, http) as gateway:
        first = await held(await gateway.client(), up, HOLD, ("up__echo",))
        asyncio.get_running_loop().call_later(0.4, release, up)
    assert up.ran == ["hold", "echo"]

    lost = await (await (await serve(config)).client()).execute(collecting(first))
    assert lost["error"]["kind"] == "OutcomeUnknown"
    assert "Nothing was run again" in lost["error"]["message"]
    assert up.ran == ["hold", "echo"]


async def test_detached_work_holds_off_an_idle_stop(serve, up, monkeypatch):
    monkeypatch.setattr("gateway.upstreams.pool.SWEEP_INTERVAL", 0.01)
    settings = {"url": up.url, "lazy": True, "idle_timeout": 0.05}
    client = await (await serve(upstreams={"up": settings}, tool_search=SOON)).client()
    first = await held(client, up)
    assert (await client.execute(collecting(first)))["error"]["kind"] == "StillRunning"
    release(up)
    assert (await collected(client, first))["ok"]


async def test_the_answer_fits_the_smallest_limit(serve, up):
    gateway = await serve(upstreams={"up": {"url": up.url}}, tool_search={**SOON, "max_output_bytes": 256})
    client = await gateway.client()
    calls = [{"name": "up__echo", "arguments": {"text": "x" * 100}}, {"name": HOLD[0], "arguments": HOLD[1]}]
    result = await client.call("execute_tools", {"calls": calls})
    assert len(text_of(result).encode()) <= 256
    assert (await client.execute(collecting(envelope(result), cancel=True)))["error"]["kind"] == "Cancelled"


async def test_the_command_line_collects_by_itself(gateway):
    ran = await command("call", "up__progress", '{"pause": 0.3}', "--json", "-c", gateway.config)
    assert (ran.code, text_of(json.loads(ran.out)["results"][0])) == (0, "progress ok")


async def task_with(client, task, status):
    async def reached():
        seen = await client.request("tasks/get", {"taskId": task["taskId"]})
        return seen if seen["status"] == status else None

    return await eventually(reached)


async def test_a_client_with_the_extension_gets_a_task_for_a_batch(gateway, up):
    client = await gateway.client(MODERN, capabilities=ASKABLE | WITH_TASKS)
    calls = [{"name": HOLD[0], "arguments": HOLD[1]}, {"name": "up__ask"}]
    task = await client.call("execute_tools", {"calls": calls})
    assert (task["resultType"], task["status"]) == ("task", "working")
    await eventually(lambda: "hold" in up.ran)
    release(up)

    (key,) = (await task_with(client, task, "input_required"))["inputRequests"]
    update = {"taskId": task["taskId"], "inputResponses": {key: "yes"}}
    assert "well-formed answer" in (await refusal(client, "tasks/update", update)).message
    await client.request("tasks/update", {**update, "inputResponses": {key: {"action": "decline"}}})
    done = envelope((await task_with(client, task, "completed"))["result"])
    assert [text_of(entry) for entry in done["results"]] == ["hold ok", '{"action": "decline"}']


async def test_a_task_of_a_direct_call_belongs_to_its_caller_and_can_be_cancelled(serve, up):
    upstreams = {"up": {"url": up.url, "expose": "hold"}}
    gateway = await serve(upstreams=upstreams, tool_search=SOON, auth=keys("ann", "bob"))
    ann, bob = await callers(gateway, "ann", "bob", capabilities=WITH_TASKS)
    named = {"taskId": (task := await ann.call(*HOLD))["taskId"]}
    await eventually(lambda: "hold" in up.ran)
    assert (await refusal(bob, "tasks/cancel", named)).code == -32602
    assert (await refusal(*await callers(gateway, "ann"), "tasks/get", named)).code == -32021
    await ann.request("tasks/cancel", named)
    assert (await task_with(ann, task, "cancelled")).keys().isdisjoint({"result", "error", "unfinished"})
    await eventually(lambda: up.cancelled == ["hold"])


@pytest.mark.external
@pytest.mark.timeout(180)
async def test_the_typescript_sdk_gets_a_90_second_call_within_its_60_second_timeout(serve, up):
    gateway = await serve(upstreams={"up": {"url": up.url}})
    calls = [{"name": "up__progress", "arguments": {"steps": 1, "pause": 90}}]
    program = [
        "node",
        NODE_PROGRAMS.parents[1] / "collecting-client.mjs",
        f"{gateway.url}/mcp",
        json.dumps(calls),
    ]
    first, last = json.loads(await asyncio.to_thread(output_of, *program))
    assert first["error"]["kind"] == "StillRunning"
    assert text_of(last["results"][0]) == "progress ok"
    assert up.ran == ["progress"]
