"""The seeded chaos run: mixed calls to two replicas while everything around them misbehaves.

    python -m tests.bench.chaos [--calls 200000] [--clients 200] [--seed 1] [--calls-per-fault 1000]

The seed fixes each call and each fault; how they overlap is up to the machine. It needs Linux, valkey-server
and what `sandbox` needs.
"""

import argparse
import asyncio
import itertools
import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import aiohttp
import uvloop

from tests.bench.chaos_stage import (
    CALLERS,
    MAX_MESSAGE_BYTES,
    MCP_UPSTREAMS,
    SANDBOXED,
    UPSTREAMS,
    WAIT_SECONDS,
    stage,
)
from tests.bench.processes import scratch_folder
from tests.support.client import ASKABLE, LEGACY, META, MODERN, Client, RpcFailure, envelope

CALLS_PER_FAULT = 1000
PATIENCE = 60  # A call with no answer by then is taken to hang.
WARM_UP_CALLS = 2000
# By what share each may have grown after the run. The allocator keeps some of the pages that it has freed.
GROWTH = {"tasks": 0, "descriptors": 0, "children": 0, "objects": 0.05, "megabytes": 0.1}

ANSWERED, REFUSED, UNKNOWN = "answered", "refused, and did not run", "outcome unknown"
LOST = "lost with Valkey or a replica"

# It commits some entries side by side and goes on after their failures, and then commits a last one.
SCRIPT = """
calls = {calls!r}
first = await asyncio.gather(*[call(name, given) for name, given in calls[:-1]], return_exceptions=True)
last = await call(*calls[-1])
return [[isinstance(each, Exception), str(each)] for each in [*first, last]]
"""

ANSWER = '{"jsonrpc":"2.0","id":$ID,"result":'
NOISE = ["Reloading \xff", "", '{"level":"error","id":$ID}', '{"jsonrpc":"2.0","id":-1,"result":{}}']
UNREADABLE = [ANSWER + '{"content":[', ANSWER + "7}", [ANSWER, '{"a":', ["[", 5000]]]
OVERSIZED = [ANSWER, '{"a":"', ["x", MAX_MESSAGE_BYTES], '"}}']


class Outage(Exception):
    """A request failed as a whole, which only the loss of Valkey or of a replica excuses."""


class Balancer:
    """Stands for a client's HTTP session, and sends its requests to the listening replicas in turn."""

    def __init__(self, http, replicas):
        self.http, self.replicas = http, itertools.cycle(replicas)

    def post(self, url, **options):
        url = next(each.url for each in self.replicas if each.listening)
        return self.http.post(url, raise_for_status=self.check, **options)

    @staticmethod
    async def check(response):
        if response.status == 503:
            raise Outage(await response.text())


def kind_of(answer):
    return answer.get("error", {}).get("kind")


class Traffic:
    """Makes the calls and judges their answers. Each side effect is a unique entry in one ledger."""

    MIX = (
        ("direct", 450),
        ("batch", 350),
        ("script", 60),
        ("long_call", 12),
        ("task", 8),
        ("search", 40),
        ("question", 30),
        ("garbage", 20),
        ("disconnect", 29),
        ("stop_reading", 1),
    )

    def __init__(self, stage, seed):
        self.stage, self.seed = stage, seed
        self.outcomes, self.answered, self.problems = Counter(), Counter(), []
        self.ran, self.did_not_run = set(), set()

    async def run(self, numbers, clients, before_call=lambda number: None):
        async def work(client):
            for number in numbers:
                before_call(number)
                await self.call(client, number)

        def client(http, index):
            key, balancer = CALLERS[index // 2 % len(CALLERS)], Balancer(http, self.stage.replicas)
            return Client(balancer, "", (LEGACY, MODERN)[index % 2], key, capabilities=ASKABLE).connect()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            connected = await asyncio.gather(*(client(http, index) for index in range(clients)))
            await asyncio.gather(*map(work, connected))

    async def call(self, client, number):
        chance, began = random.Random(f"{self.seed} {number}"), time.monotonic()
        (kind,) = chance.choices(*zip(*self.MIX, strict=True))
        client.notifications.clear()
        client.answer = self.answer(f"{number}.")
        try:
            async with asyncio.timeout(PATIENCE):
                self.outcomes[outcome := await getattr(self, kind)(client, f"{number}.", chance)] += 1
            self.answered[kind] += outcome == ANSWERED
            for notification in client.notifications:
                assert notification["params"].get("message", f"{number}.").startswith(f"{number}."), (
                    notification
                )
        except (Outage, RpcFailure, aiohttp.ClientError) as error:
            if began < self.stage.outage_ends:
                self.outcomes[LOST] += 1
            else:
                self.problems.append(f"call {number} ({kind}), with no outage: {error!r:.600}")
        except (AssertionError, LookupError, TypeError, OSError) as error:
            self.problems.append(f"call {number} ({kind}): {error!r:.600}")

    @staticmethod
    def answer(entry):
        async def answer(method, params):
            assert params["message"] == entry, params
            return {"action": "accept", "content": {"entry": entry}}

        return answer

    def arguments(self, entry, chance, **more):
        pause, steps = chance.choice([0] * 9 + [0.05]), chance.choice([0, 0, 0, 2])
        return {"ledger": str(self.stage.ledger), "entry": entry, "pause": pause, "steps": steps, **more}

    def commits(self, entry, count, chance, **more):
        return [
            (f"{chance.choice(UPSTREAMS)}__commit", self.arguments(f"{entry}{index}", chance, **more))
            for index in range(count)
        ]

    def judge(self, result, expected, entry=None):
        return self.judge_text(result.get("isError"), result["content"][0]["text"], expected, entry)

    def judge_text(self, failed, said, expected, entry):
        if not failed:
            assert said == expected, said
            self.ran.add(entry)
            return ANSWERED
        if "is not available" in said or "restarted during this" in said:
            self.did_not_run.add(entry)
            if "toolway login" in said:
                raise Outage(said)
            return REFUSED
        assert "Its outcome is unknown" in said, said
        return UNKNOWN

    def judge_batch(self, answer, calls):
        entries, results = [arguments["entry"] for _, arguments in calls], answer.get("results", [])
        outcomes = [self.judge(result, each, each) for result, each in zip(results, entries, strict=False)]
        if kind_of(answer) == "Cancelled":
            self.did_not_run.update(entries[len(results) + len(answer.get("unfinished", ())) :])
            return "cancelled"
        assert set(outcomes[:-1]) <= {ANSWERED}, outcomes
        assert len(results) == len(entries) or outcomes[-1] != ANSWERED, answer
        self.did_not_run.update(entries[len(results) :])
        return outcomes[-1]

    @staticmethod
    async def collected(client, answer, **more):
        """The last answer of a batch or script, however long it runs."""
        reading = {"id": answer.get("resultId"), **more}
        while kind_of(answer) in ("StillRunning", "NotCollected"):
            await asyncio.sleep(0.2 * (kind_of(answer) == "NotCollected"))  # Valkey is away.
            answer = await client.execute(("gateway__read_result", reading))
            names = [result["name"] for result in answer.get("results", ())]
            if kind_of(answer) == "OutcomeUnknown" or "gateway__read_result" in names:
                raise Outage(answer)
        return answer

    async def execute(self, client, *calls, **meta):
        return await self.collected(client, await client.execute(*calls, **meta))

    async def direct(self, client, entry, chance):
        arguments = self.arguments(entry, chance, hang_up=chance.random() < 0.0005)
        result = await client.call(f"{chance.choice(UPSTREAMS)}__commit_directly", arguments, progressToken=1)
        return self.judge(result, entry, entry)

    async def batch(self, client, entry, chance):
        calls = self.commits(entry, chance.randint(1, 3), chance)
        return self.judge_batch(await self.execute(client, *calls, progressToken=1), calls)

    async def long_call(self, client, entry, chance):
        calls = self.commits(entry, 3, chance, pause=0.6 * WAIT_SECONDS)
        first = await client.execute(*calls, progressToken=1)
        return self.judge_batch(await self.collected(client, first, cancel=chance.random() < 0.3), calls)

    async def task(self, client, entry, chance):
        client = replace(
            client, version=MODERN, session=None, capabilities={"extensions": {META + "tasks": {}}}
        )
        arguments = self.arguments(entry, chance, pause=1.3 * WAIT_SECONDS)
        result = await client.call(f"{chance.choice(UPSTREAMS)}__commit_directly", arguments)
        while "content" not in result:
            await asyncio.sleep(0.2)
            result = await client.request("tasks/get", {"taskId": result["taskId"]})
            assert result["status"] in ("working", "completed"), result
            result = result.get("result", result)
        return self.judge(result, entry, entry)

    async def script(self, client, entry, chance):
        long = {"pause": 0.6 * WAIT_SECONDS} if chance.random() < 0.05 else {}
        calls = self.commits(entry, chance.randint(1, 5), chance, **long)
        entries = [arguments["entry"] for _, arguments in calls]
        first = await client.call("execute_tools", {"script": SCRIPT.format(calls=calls)}, progressToken=1)
        answer = await self.collected(client, envelope(first))
        if answer["ok"]:
            judged = zip(answer["value"], entries, strict=True)
            return max([self.judge_text(*said, each, each) for said, each in judged])
        if not answer.get("calls"):  # Too many scripts run at once, or an upstream's tools are not known yet.
            assert "scripts" in answer["error"]["message"] or "is not available" in str(answer), answer
            self.did_not_run.update(entries)
            return REFUSED
        assert answer["calls"] == len(answer["ran"]) == len(calls), answer
        for listed in answer["ran"]:
            noted = {"ok": self.ran, "not run": self.did_not_run, "unknown": set()}[listed["outcome"]]
            noted.add(entries[listed["call"]])
        return self.judge_text(True, answer["error"]["message"], None, entries[-1])

    async def search(self, client, entry, chance):
        name = f"{chance.choice(UPSTREAMS)}__commit"
        found = await client.search(name, limit=1)
        if [tool["name"] for tool in found["tools"]] == [name]:
            return ANSWERED
        assert name.partition("__")[0] in found["unavailable"], found
        return REFUSED

    async def question(self, client, entry, chance):
        asked = {"params": {"message": entry, "requestedSchema": {"type": "object", "properties": {}}}}
        upstream = chance.choice(["http-legacy", "http-modern", "stdio-modern", SANDBOXED])
        (result,) = (await self.execute(client, (f"{upstream}__ask", asked)))["results"]
        client.notifications.clear()  # A question may be withdrawn.
        return self.judge(result, json.dumps({"action": "accept", "content": {"entry": entry}}))

    async def garbage(self, client, entry, chance):
        fatal = chance.choices([[], [chance.choice(UNREADABLE)], [OVERSIZED]], [60, 39, 1])[0]
        call = (f"{chance.choice(MCP_UPSTREAMS)}__say", {"lines": NOISE + fatal, "wait": bool(fatal)})
        outcome = self.judge((await self.execute(client, call))["results"][0], "said")
        return "garbage reported" if fatal and outcome == UNKNOWN else outcome

    async def disconnect(self, client, entry, chance):
        arguments = self.arguments(entry, chance, pause=0.5)
        with suppress(TimeoutError):
            async with asyncio.timeout(chance.uniform(0, 0.4)):
                if chance.random() < 0.2:
                    script = SCRIPT.format(calls=self.commits(entry, 3, chance, pause=0.5))
                    await client.call("execute_tools", {"script": script})
                    return REFUSED  # Nothing else ends so soon.
                result = await client.call(f"{chance.choice(UPSTREAMS)}__commit_directly", arguments)
                return self.judge(result, entry, entry)
        return "client left"

    async def stop_reading(self, client, entry, chance):
        arguments = self.arguments(entry, chance, padding=MAX_MESSAGE_BYTES - 1000, steps=200)
        name = f"{chance.choice(UPSTREAMS)}__commit_directly"
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": 1}}
        async with client.post(client.message("tools/call", params)) as response:
            await asyncio.sleep(2)
            response.close()
        return "client left"

    def check_ledger(self):
        effects = Counter(self.stage.ledger.read_text().split())
        wrong = {
            "ran twice": [entry for entry, times in effects.items() if times > 1],
            "was answered, but did not run": self.ran - effects.keys() - {None},
            "ran, though its answer denies it": self.did_not_run & effects.keys(),
        }
        self.problems += [f"{entry} {what}" for what, entries in wrong.items() for entry in entries]
        return len(effects)


async def chaos(folder, calls, clients, seed, calls_per_fault=CALLS_PER_FAULT):
    """The run's figures. `problems` is empty if everything held."""
    faults, injected = [], Counter()
    async with stage(folder) as built:
        traffic = Traffic(built, seed)
        await traffic.run(iter(range(-WARM_UP_CALLS, 0)), clients)
        traffic.problems += await built.not_recovered()
        before = await built.at_rest()
        traffic.outcomes.clear()
        traffic.answered.clear()

        def before_call(number):
            if number % calls_per_fault == 0:
                fault = built.faults[number // calls_per_fault % len(built.faults)]
                injected[fault.__name__] += 1
                faults.append(asyncio.create_task(fault(random.Random(f"{seed} fault {number}"))))

        started = time.monotonic()
        await traffic.run(iter(range(calls)), clients, before_call)
        seconds = time.monotonic() - started
        await asyncio.gather(*faults)
        traffic.problems += await built.not_recovered()
        after = await built.at_rest(like=before)
    for replica, earlier, later in zip(built.replicas, before, after, strict=True):
        traffic.problems += replica.complaints()
        traffic.problems += [
            f"{key} of the {replica.folder.name} replica went from {earlier[key]} to {later[key]}"
            for key, share in GROWTH.items()
            if later[key] > earlier[key] * (1 + share)
        ]
    return {
        "seconds": round(seconds),
        "faults": dict(injected),
        "outcomes": dict(traffic.outcomes),
        "answered": dict(+traffic.answered),
        "token refreshes": built.authority.grants.count("refresh_token"),
        "side effects": traffic.check_ledger(),
        "before": before,
        "after": after,
        "problems": traffic.problems,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    defaults = {"calls": 200_000, "clients": 200, "seed": 1, "calls-per-fault": CALLS_PER_FAULT}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with scratch_folder() as folder:
        figures = uvloop.run(chaos(folder, **vars(parser.parse_args())))
    problems = figures.pop("problems")
    for name, value in figures.items():
        print(f"{name}: {value}")
    print(f"problems: {len(problems)}", *problems[:30], sep="\n  ")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
