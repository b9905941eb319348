"""The seeded chaos run: mixed calls to `toolway serve` while its upstreams, clients and config misbehave.

    python -m tests.bench.chaos [--calls 200000] [--clients 200] [--seed 1]

The seed fixes each call and each fault; how they overlap is up to the machine. Linux only.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import uvloop

from tests.bench.chaos_stage import CALLERS, MAX_MESSAGE_BYTES, stage
from tests.bench.processes import scratch_folder
from tests.support.client import ASKABLE, LEGACY, MODERN, Client, RpcFailure
from tests.support.unruly import KINDS

CALLS_PER_FAULT = 1000
PATIENCE = 60  # A call with no answer by then is taken to hang.
WARM_UP_CALLS = 2000
# What may remain after the run. The allocator keeps some of the pages that it has freed.
SPARE = {"tasks": 0, "descriptors": 0, "children": 0, "objects": 20_000, "megabytes": 32}

ANSWER = '{"jsonrpc":"2.0","id":$ID,"result":'
NOISE = ["Reloading \xff", "", '{"level":"error","id":$ID}', '{"jsonrpc":"2.0","id":-1,"result":{}}']
UNREADABLE = [ANSWER + '{"content":[', ANSWER + "7}", [ANSWER, '{"a":', ["[", 5000]]]
OVERSIZED = [ANSWER, '{"a":"', ["x", MAX_MESSAGE_BYTES], '"}}']


class Traffic:
    """Makes the calls and judges their answers. Each side effect is a unique entry in one ledger."""

    MIX = (
        ("direct", 500),
        ("batch", 380),
        ("search", 40),
        ("question", 30),
        ("garbage", 20),
        ("disconnect", 29),
        ("stop_reading", 1),
    )

    def __init__(self, ledger, seed):
        self.ledger, self.seed = ledger, seed
        self.outcomes, self.problems = Counter(), []
        self.ran, self.did_not_run = set(), set()

    async def run(self, url, numbers, clients, before_call=lambda number: None):
        async def work(http, index):
            key = CALLERS[index // 2 % len(CALLERS)]
            client = Client(http, url, (LEGACY, MODERN)[index % 2], key, capabilities=ASKABLE)
            await client.connect()
            for number in numbers:
                before_call(number)
                await self.call(client, number)

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(*(work(http, index) for index in range(clients)))

    async def call(self, client, number):
        chance = random.Random(f"{self.seed} {number}")
        (kind,) = chance.choices(*zip(*self.MIX, strict=True))
        client.notifications.clear()
        client.answer = self.answer(f"{number}.")
        try:
            async with asyncio.timeout(PATIENCE):
                self.outcomes[await getattr(self, kind)(client, f"{number}.", chance)] += 1
            for notification in client.notifications:
                assert notification["params"].get("message", f"{number}.").startswith(f"{number}."), (
                    notification
                )
        except (AssertionError, LookupError, TypeError, RpcFailure, aiohttp.ClientError, OSError) as error:
            self.problems.append(f"call {number} ({kind}): {error!r:.300}")

    @staticmethod
    def answer(entry):
        async def answer(method, params):
            assert params["message"] == entry, params
            return {"action": "accept", "content": {"entry": entry}}

        return answer

    def arguments(self, entry, chance, **more):
        pause, steps = chance.choice([0] * 9 + [0.05]), chance.choice([0, 0, 0, 2])
        return {"ledger": str(self.ledger), "entry": entry, "pause": pause, "steps": steps, **more}

    def judge(self, result, expected, entry=None):
        said = result["content"][0]["text"]
        if not result.get("isError"):
            assert said == expected, said
            self.ran.add(entry)
            return "answered"
        if "is not available" in said or "restarted during this batch" in said:
            self.did_not_run.add(entry)
            return "refused, and did not run"
        assert "Its outcome is unknown" in said, said
        return "outcome unknown"

    async def direct(self, client, entry, chance):
        arguments = self.arguments(entry, chance, hang_up=chance.random() < 0.0002)
        result = await client.call(f"{chance.choice(KINDS)}__commit_directly", arguments, progressToken=1)
        return self.judge(result, entry, entry)

    async def batch(self, client, entry, chance):
        entries = [f"{entry}{index}" for index in range(chance.randint(1, 3))]
        calls = [(f"{chance.choice(KINDS)}__commit", self.arguments(each, chance)) for each in entries]
        results = (await client.execute(*calls, progressToken=1))["results"]
        outcomes = [self.judge(result, each, each) for result, each in zip(results, entries, strict=False)]
        assert set(outcomes[:-1]) <= {"answered"}, outcomes
        assert len(results) == len(entries) or outcomes[-1] != "answered", outcomes
        self.did_not_run.update(entries[len(results) :])
        return outcomes[-1]

    async def search(self, client, entry, chance):
        name = f"{chance.choice(KINDS)}__commit"
        found = await client.search(name, limit=1)
        if [tool["name"] for tool in found["tools"]] == [name]:
            return "answered"
        assert name.partition("__")[0] in found["unavailable"], found
        return "refused, and did not run"

    async def question(self, client, entry, chance):
        asked = {"params": {"message": entry, "requestedSchema": {"type": "object", "properties": {}}}}
        upstream = chance.choice(["http-legacy", "http-modern", "stdio-modern"])
        (result,) = (await client.execute((f"{upstream}__ask", asked)))["results"]
        client.notifications.clear()  # A question may be withdrawn.
        return self.judge(result, json.dumps({"action": "accept", "content": {"entry": entry}}))

    async def garbage(self, client, entry, chance):
        fatal = chance.choices([[], [chance.choice(UNREADABLE)], [OVERSIZED]], [60, 39, 1])[0]
        call = (f"{chance.choice(KINDS)}__say", {"lines": NOISE + fatal, "wait": bool(fatal)})
        outcome = self.judge((await client.execute(call))["results"][0], "said")
        return "garbage reported" if fatal and outcome == "outcome unknown" else outcome

    async def disconnect(self, client, entry, chance):
        arguments = self.arguments(entry, chance) | {"pause": 0.5}
        with suppress(TimeoutError):
            async with asyncio.timeout(chance.uniform(0, 0.4)):
                result = await client.call(f"{chance.choice(KINDS)}__commit_directly", arguments)
                return self.judge(result, entry, entry)
        return "client left"

    async def stop_reading(self, client, entry, chance):
        arguments = self.arguments(entry, chance, padding=MAX_MESSAGE_BYTES - 1000) | {"steps": 200}
        name = f"{chance.choice(KINDS)}__commit_directly"
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": 1}}
        async with client.post(client.message("tools/call", params)) as response:
            await asyncio.sleep(2)
            response.close()
        return "client left"

    def check_ledger(self):
        effects = Counter(self.ledger.read_text().split())
        wrong = {
            "ran twice": [entry for entry, times in effects.items() if times > 1],
            "was answered, but did not run": self.ran - effects.keys() - {None},
            "ran, though its answer denies it": self.did_not_run & effects.keys(),
        }
        self.problems += [f"{entry} {what}" for what, entries in wrong.items() for entry in entries]
        return len(effects)


async def chaos(folder, calls, clients, seed, calls_per_fault=CALLS_PER_FAULT):
    """The run's figures. `problems` is empty if everything held."""
    traffic, faults, injected = Traffic(folder / "ledger", seed), [], Counter()
    async with stage(folder) as gateway:
        await traffic.run(gateway.url, iter(range(-WARM_UP_CALLS, 0)), clients)
        before = await gateway.at_rest()
        traffic.outcomes.clear()

        def before_call(number):
            if number % calls_per_fault == 0:
                chance = random.Random(f"{seed} fault {number}")
                fault = gateway.faults[number // calls_per_fault % len(gateway.faults)]
                injected[fault.__name__] += 1
                faults.append(asyncio.create_task(fault(chance.choice(KINDS), chance)))

        started = time.monotonic()
        await traffic.run(gateway.url, iter(range(calls)), clients, before_call)
        seconds = time.monotonic() - started
        await asyncio.gather(*faults)
        traffic.problems += await gateway.not_recovered()
        after = await gateway.at_rest(like=before)
    traffic.problems += gateway.complaints()
    traffic.problems += [
        f"{key} went from {before[key]} to {after[key]}"
        for key, spare in SPARE.items()
        if after[key] > before[key] + spare
    ]
    return {
        "seconds": round(seconds),
        "faults": dict(injected),
        "outcomes": dict(traffic.outcomes),
        "side effects": traffic.check_ledger(),
        "before": before,
        "after": after,
        "problems": traffic.problems,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"calls": 200_000, "clients": 200, "seed": 1}.items():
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
