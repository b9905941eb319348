"""An upstream's tasks are driven inside the call, so they work for every client and in every kind of call."""

import asyncio
import json

import pytest

from tests.support.client import LEGACY, MODERN, text_of
from tests.support.programs import NODE_PROGRAMS
from tests.support.running import eventually
from tests.support.tasks import TASKS, add_task_tools
from tests.support.teams import callers, keys

ANN = {"action": "accept", "content": {"name": "Ann"}}


async def answer(method, params):
    return ANN


@pytest.fixture
async def up(upstream):
    up = await upstream("modern")
    up.tasks = add_task_tools(up)
    yield up
    for task in up.tasks.values():
        task.running.cancel()


@pytest.fixture
async def gateway(serve, up):
    return await serve(upstreams={"up": {"url": up.url}, "direct": {"url": up.url, "expose": "*"}})


async def test_a_tool_that_needs_a_task_runs_once_for_a_client_without_tasks(gateway, up, version):
    client = await gateway.client(version, answer=answer)
    assert json.loads(await client.run("up__multi_input")) == {"first": ANN, "second": ANN}
    direct = await client.call("direct__confirm_delete", {"filename": "a"})
    assert json.loads(text_of(direct)) == {"deleted": "a", "confirm": ANN}
    assert len(up.tasks) == 2


async def test_a_tasks_failure_is_the_calls_failure(gateway):
    client = await gateway.client()
    assert await client.run("up__failing_job") == "The job failed."
    assert await client.run("up__protocol_error_job") == "The job crashed."


async def test_a_question_that_cannot_be_asked_cancels_the_task(gateway, up):
    assert "does not support elicitation" in await (await gateway.client()).run("up__confirm_delete")
    await eventually(next(iter(up.tasks.values())).running.cancelled)


async def test_a_task_that_the_server_forgets_is_not_started_again(gateway, up):
    async def forget(method, params):
        up.tasks.popitem()[1].running.cancel()
        return ANN

    said = await (await gateway.client(answer=forget)).run("up__confirm_delete")
    assert "Its outcome is unknown" in said
    assert up.tasks == {}


async def test_a_client_with_tasks_gets_one_at_once_and_cancelling_reaches_the_upstream(gateway, up):
    client = await gateway.client(capabilities={"extensions": {TASKS: {}}})
    task = {"taskId": (await client.call("direct__slow_compute", {"seconds": 600}))["taskId"]}
    assert task["taskId"] not in up.tasks

    async def says_computing():
        return (await client.request("tasks/get", task)).get("statusMessage") == "Computing."

    await eventually(says_computing)
    await client.request("tasks/cancel", task)
    await eventually(next(iter(up.tasks.values())).running.cancelled)


@pytest.mark.parametrize(
    ("era", "tool"), [("legacy", "ask"), ("modern", "ask"), ("modern", "confirm_delete")]
)
async def test_an_answer_does_not_reach_a_tool_that_was_denied_while_the_user_thought(
    serve, upstream, era, tool
):
    up = await upstream(era)
    tasks = add_task_tools(up)
    config = {"upstreams": {"up": {"url": up.url}}, "auth": keys("ann")}
    gateway = await serve(config)

    async def deny_first(method, params):
        await gateway.reload(config | {"auth": keys(ann={"deny": [f"up/{tool}"]})})
        return ANN

    (ann,) = await callers(gateway, "ann", answer=deny_first)
    assert "no longer available" in await ann.run(f"up__{tool}")
    assert "Ann" not in json.dumps(up.received)
    await asyncio.gather(*(task.running for task in tasks.values()), return_exceptions=True)


@pytest.mark.external
@pytest.mark.parametrize("version", [LEGACY, MODERN])
async def test_the_reference_servers_research_task(serve, version):
    everything = {"command": str(NODE_PROGRAMS / "mcp-server-everything")}
    gateway = await serve(upstreams={"up": everything, "direct": {**everything, "expose": "simulate-*"}})

    async def clarify(method, params):
        choice = params["requestedSchema"]["properties"]["interpretation"]["oneOf"][0]["const"]
        return {"action": "accept", "content": {"interpretation": choice}}

    client = await gateway.client(version, answer=clarify)
    assert "execution" not in (await client.tools())["direct__simulate-research-query"]
    batch, direct = await asyncio.gather(
        client.execute(
            ("up__simulate-research-query", {"topic": "python", "ambiguous": True}), progressToken=1
        ),
        client.call("direct__simulate-research-query", {"topic": "tides"}),
    )
    assert "After receiving clarification" in text_of(batch["results"][0])
    assert "Research Report: tides" in text_of(direct)
    assert "related-task" not in json.dumps([batch, direct])
    assert any("Gathering sources" in each["params"].get("message", "") for each in client.notifications)
