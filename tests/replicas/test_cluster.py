"""What only real processes behind a real nginx can show."""

import asyncio
import json
import signal
import sys
from collections import Counter
from pathlib import Path

import aiohttp
import pytest

from tests.support.client import ASKABLE, LEGACY, MODERN, RpcFailure, text_of
from tests.support.programs import started
from tests.support.running import eventually, free_port

pytestmark = pytest.mark.external

ACCEPT = {"action": "accept", "content": {"name": "Ada"}}
LOAD_CLIENTS, MAX_CALLS_EACH = 8, 2000


async def accept(method, params):
    return ACCEPT


async def test_requests_alternate_and_progress_arrives_while_the_call_runs(cluster, upstream, version):
    up = await upstream()
    await cluster.start(upstreams={"up": {"url": up.url}})
    client = await cluster.client(version)
    client.on_notification = lambda message: up.gates[gate].set()  # Only this lets the call end.
    for gate in "abcd":
        assert (await client.execute(("up__hold", {"gate": gate}), progressToken=gate))["ok"]
    await eventually(lambda: [each.log.read_text().count("hold") for each in cluster.replicas] == [2, 2])


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_a_request_of_megabytes_passes_the_proxy(cluster, upstream):
    await cluster.start(upstreams={"up": {"url": (await upstream()).url, "expose": ["echo"]}})
    assert len(text_of(await (await cluster.client()).call("up__echo", {"text": "x" * 2**22}))) == 2**22


async def test_a_rolling_restart_under_load_fails_no_call(cluster, upstream):
    ups = {era: await upstream(era) for era in ("legacy", "modern")}
    await cluster.start(upstreams={era: {"url": up.url} for era, up in ups.items()})
    await (await cluster.client()).run("legacy__remember", {"value": "kept"})
    done, restarted = Counter(), asyncio.Event()

    async def keep_calling(number):
        client = await cluster.client([LEGACY, MODERN][number % 2], answer=accept)
        era = list(ups)[number // 2 % 2]
        calls = [("legacy__recall",), (f"{era}__progress", {"pause": 0.02})]
        calls += [(f"{era}__ask",)] * (number // 4)
        while not restarted.is_set() and done[number] < MAX_CALLS_EACH:
            answer = await client.execute(*calls, progressToken=number)
            assert answer["ok"], answer
            assert text_of(answer["results"][0]) == "kept"
            done[number] += 1

    async def all_call_again():
        before = done.copy()
        await eventually(lambda: all(done[number] > before[number] + 2 for number in range(LOAD_CLIENTS)), 40)

    async with asyncio.TaskGroup() as load:
        for number in range(LOAD_CLIENTS):
            load.create_task(keep_calling(number))
        for index in (0, 1):
            await all_call_again()
            await cluster.restart(index)
        await all_call_again()
        restarted.set()
    assert ups["legacy"].ran.count("recall") == done.total(), "a call ran twice"
    print(done.total(), "batches")


async def test_a_draining_replica_waits_for_an_answer_that_comes_through_the_other(
    cluster, upstream, version
):
    await cluster.start(upstreams={"up": {"url": (await upstream()).url}})
    leaving, staying = cluster.replicas

    async def answer_late(method, params):
        leaving.process.terminate()
        await eventually(lambda: leaving.events("stopping"))
        client.url = f"{staying.url}/mcp"
        return ACCEPT

    client = await leaving.client(version, answer=answer_late)
    assert json.loads(await client.run("up__ask")) == ACCEPT
    assert await asyncio.to_thread(leaving.process.wait) == 0


async def test_killing_a_replica_fails_only_its_running_calls(cluster, upstream, version):
    up = await upstream()
    await cluster.start(upstreams={"up": {"url": up.url}})
    client = await cluster.client(version)
    running = [asyncio.create_task(client.execute(("up__hold",), progressToken=each)) for each in range(6)]
    await eventually(lambda: len(client.notifications) == 6)
    cluster.replicas[0].process.kill()
    await eventually(lambda: sum(call.done() for call in running) == 3)

    for _ in range(4):
        assert await client.run("up__echo", {"text": "goes on"}) == "goes on"
    up.gates[None].set()
    outcomes = await asyncio.gather(*running, return_exceptions=True)
    assert Counter(type(each) for each in outcomes) == {dict: 3, aiohttp.ClientPayloadError: 3}
    assert all(each["ok"] for each in outcomes if type(each) is dict)
    assert up.ran.count("hold") == 6


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_retry_whose_replica_is_gone_says_so_and_runs_nothing(cluster, upstream, fate):
    up = await upstream()
    await cluster.start(upstreams={"up": {"url": up.url}})
    owner, other = cluster.replicas

    async def answer_too_late(method, params):
        owner.process.send_signal(fate)
        client.url = f"{other.url}/mcp"
        return ACCEPT

    client = await owner.client(answer=answer_too_late, capabilities=ASKABLE)
    try:
        with pytest.raises(RpcFailure, match="replica that held this request has stopped"):
            await client.execute(("up__ask",), ("up__echo",))
    finally:
        owner.process.kill()
    assert up.ran == ["ask"]


async def test_a_legacy_client_keeps_its_session_through_a_restart_of_everything(cluster, upstream):
    await cluster.start(upstreams={"up": {"url": (await upstream()).url}})
    client = await cluster.client(LEGACY, answer=accept)
    await client.request("logging/setLevel", {"level": "error"})
    await client.run("up__remember", {"value": "kept"})
    for replica in cluster.replicas:
        replica.process.kill()
        replica.process.wait()
    await asyncio.gather(cluster.launch(0), cluster.launch(1))
    await cluster.redis_is_in_use()

    log = {"method": "notifications/message", "params": {"level": "error", "data": "still wanted"}}
    answer = await client.execute(
        ("up__recall",), ("up__ask",), ("up__reply", {"notify": [log], "result": {"content": []}})
    )
    assert [text_of(each) for each in answer["results"]] == ["kept", json.dumps(ACCEPT), ""]
    assert [each["params"] for each in client.notifications] == [log["params"]]


async def test_replicas_start_without_redis_and_take_it_up_later(cluster, upstream):
    await cluster.start(upstreams={"up": {"url": (await upstream()).url}})
    cluster.lose_redis()
    await asyncio.gather(cluster.restart(0), cluster.restart(1))
    client = await cluster.client(answer=accept)
    assert [await client.run("up__echo", {"text": each}) for each in "ab"] == ["a", "b"]
    await cluster.regain_redis()
    assert json.loads(await client.run("up__ask")) == ACCEPT


async def test_the_official_sdks_server_takes_both_replicas_in_one_session(cluster, tmp_path):
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("sdk_server.py"), port]
    with started(command, port, tmp_path / "server.log") as server:
        try:
            up = {"url": f"http://127.0.0.1:{port}/mcp", "protocol": "legacy", "expose": ["*"]}
            await cluster.start(upstreams={"up": up})
            client = await cluster.client()
            answers = await asyncio.gather(*(client.call("up__count") for _ in range(10)))
            assert sorted(int(text_of(each)) for each in answers) == list(range(1, 11))

            await client.call("up__grow", {"name": "fresh"})

            async def both_list_it():
                return all(["up__fresh" in await client.tools() for _ in range(2)])

            await eventually(both_list_it)
        finally:
            server.kill()
