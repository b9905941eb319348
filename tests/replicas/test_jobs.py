"""Work that outlives its request is reached through any replica, and is never run again."""

import asyncio
import json

import pytest

from tests.replicas.test_crossing import ACCEPT, accept, on_each
from tests.server.test_long_calls import (
    HOLD,
    SOON,
    WITH_TASKS,
    collected,
    collecting,
    held,
    release,
    task_with,
)
from tests.support.client import envelope, text_of
from tests.support.running import eventually


async def test_a_long_call_is_collected_and_answered_through_the_other_replica(either, upstream, version):
    await either.start(upstreams={"up": {"url": (up := await upstream("modern")).url}}, tool_search=SOON)
    here, there = await on_each(either, version, answer=accept)
    first = await held(here, up, HOLD, ("up__ask",))
    assert (await there.execute(collecting(first)))["unfinished"] == ["up__hold"]
    release(up)
    assert json.loads(text_of((await collected(there, first))["results"][1])) == ACCEPT
    assert up.ran == ["hold", "ask"]


async def test_a_task_is_polled_and_cancelled_through_the_other_replica(either, upstream):
    await either.start(upstreams={"up": {"url": (up := await upstream()).url}}, tool_search=SOON)
    here, there = await on_each(either, capabilities=WITH_TASKS)
    cancelled, finished = [
        await here.call("execute_tools", {"calls": [{"name": HOLD[0], "arguments": HOLD[1]}]})
        for _ in range(2)
    ]
    await eventually(lambda: up.ran == ["hold", "hold"])
    await there.request("tasks/cancel", {"taskId": cancelled["taskId"]})
    await task_with(there, cancelled, "cancelled")
    release(up)
    assert envelope((await task_with(there, finished, "completed"))["result"])["ok"]


async def test_a_poll_whose_outcome_redis_loses_is_sent_again(pair, upstream, monkeypatch):
    async def losing_one_outcome(channel, message):
        if b'"retry.outcome"' in message and not lost:
            lost.append(message)
            return 0
        return await publish(channel, message)

    await pair.start(upstreams={"up": {"url": (up := await upstream()).url}}, tool_search=SOON)
    here, there = await on_each(pair, capabilities=WITH_TASKS)
    task = await here.call("execute_tools", {"calls": [{"name": HOLD[0], "arguments": HOLD[1]}]})
    lost, publish = [], pair.store.publish
    monkeypatch.setattr(pair.store, "publish", losing_one_outcome)
    monkeypatch.setattr("gateway.server.forwarding.CHECK_INTERVAL", 0.2)
    assert (await there.request("tasks/get", {"taskId": task["taskId"]}))["status"] == "working"
    assert lost
    release(up)


@pytest.mark.external
async def test_a_drained_replica_leaves_its_outcome_and_a_killed_one_leaves_it_unknown(cluster, upstream):
    await cluster.start(upstreams={"up": {"url": (up := await upstream("modern")).url}}, tool_search=SOON)
    here, there = await on_each(cluster)
    drained = await held(here, up)
    asyncio.get_running_loop().call_later(1, release, up)
    await cluster.restart(0)
    assert text_of((await collected(there, drained))["results"][0]) == "hold ok"

    killed = await held(here, up, ("up__hold", {"gate": "never"}), ("up__echo",))
    await eventually(lambda: up.ran == ["hold", "hold"])
    cluster.replicas[0].process.kill()
    assert (await collected(there, killed))["error"]["kind"] == "OutcomeUnknown"
    assert up.ran == ["hold", "hold"]
