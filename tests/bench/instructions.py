"""Count the instructions of one call with callgrind, beside the bare proxy's. The count ignores other load.

    python -m tests.bench.instructions stdio --work echo "batch of 1"

It needs valgrind. The kernel's work is not counted, so confirm a gain with `tests.bench.compare`.
"""

import argparse
import asyncio
import re
import subprocess
from dataclasses import replace
from functools import partial

import uvloop

from tests.bench.calls import echo, mock_target
from tests.bench.clients import ELICITING
from tests.bench.contenders import FLOOR, TOOLWAY, mock_config, toolway_serving
from tests.bench.load import CONCURRENCY, WORK

ROUNDS = 10


def toolway(target, port, home):
    """The keyword ranker builds no vectors in the background."""
    return toolway_serving({**mock_config(target), "tool_search": {"ranking": "keyword"}}, port, home)


def under_callgrind(command):
    options = ["--tool=callgrind", "--instr-atstart=no", "--callgrind-out-file=counts", "--quiet"]
    return lambda *arguments: ["valgrind", *options, *command(*arguments)]


async def control(instance, *options):
    command = ["callgrind_control", *options, str(instance.process.pid)]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)


async def count(instance, call):
    async def rounds(number):
        for _ in range(number):
            await asyncio.gather(*(call() for _ in range(CONCURRENCY)))
        await asyncio.sleep(0.1)  # The audit events are written later.

    await rounds(3)
    await control(instance, "--zero")
    await rounds(ROUNDS)
    await control(instance, "--dump")
    dump = max(instance.home.glob("counts.*"), key=lambda path: int(path.suffix[1:]))
    return int(re.search(r"(?m)^totals: (\d+)", dump.read_text())[1]) // (ROUNDS * CONCURRENCY)


async def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("upstream", choices=("HTTP", "stdio"))
    parser.add_argument("--work", choices=WORK, nargs="+", default=["echo"])
    parser.add_argument("--without-floor", action="store_true")
    args = parser.parse_args()
    contenders = [replace(TOOLWAY, command=toolway), FLOOR][: 1 if args.without_floor else 2]
    async with mock_target(args.upstream) as target:
        for contender in contenders:
            async with replace(contender, command=under_callgrind(contender.command)).start(
                target
            ) as instance:
                eras = contender.eras if contender is FLOOR else (*contender.eras, ELICITING)
                clients = {era: await instance.connect(echo(contender.prefix), era) for era in eras}
                await control(instance, "--instr=on")
                for name in [each for each in args.work if contender is not FLOOR or not WORK[each].batch]:
                    for era, client in clients.items():
                        prefix = "hidden__" if WORK[name].batch else contender.prefix
                        instructions = await count(instance, partial(WORK[name], client, prefix))
                        print(f"{contender.name:12}{name:20}{era:10}{instructions:>12,}")


if __name__ == "__main__":
    uvloop.run(main())
