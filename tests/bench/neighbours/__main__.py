"""Measure what a heavy caller costs a second client that makes small calls.

    python -m tests.bench.neighbours
    python -m tests.bench.neighbours --only nan selects --through Toolway --scale 0.1

It needs Linux with `unshare`, `ip` and `prlimit`, npm for the peers, and up to 4 GB of memory for them. It
exits with 1 if something could not be measured; a missed target is not an error.
"""

import argparse
import os
import resource
import sys

import uvloop

from tests.bench import namespace
from tests.bench.commands import Failures, above_zero
from tests.bench.contenders import PEERS, TOOLWAY
from tests.bench.neighbours.loads import FOR_PEERS, LOADS
from tests.bench.neighbours.stage import stage_for
from tests.bench.tables import number, print_table

TARGETS = {"p99 ms": 20, "Worst ms": 250, "Failed": 1, "Revoked in ms": 1000}  # Each figure stays below.
CONTENDERS = {each.name: each for each in (TOOLWAY, *PEERS) if each.name in ("Toolway", "mcp-hub", "FastMCP")}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    rows = "\n".join(f"{name}: {load.__doc__}" for name, load in LOADS.items())
    parser.add_argument("--only", nargs="+", choices=LOADS, default=LOADS, metavar="ROW", help=rows)
    parser.add_argument("--through", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="default: all")
    parser.add_argument("--scale", type=above_zero(float, 1), default=1, help="of each size; default: 1")
    return parser.parse_args()


async def measure(rows, contenders, scale, failures):
    measured = {}
    for row in rows:
        for contender in contenders if row in FOR_PEERS else [TOOLWAY] * (TOOLWAY in contenders):
            with failures.attempt(f"{row}, {contender.name}"):
                async with stage_for(contender, scale) as stage:
                    await LOADS[row](stage)
                measured[row, contender.name] = stage.figures
                shown = (each if isinstance(each, str) else number(each) for each in stage.figures.values())
                print(row, contender.name, *shown, sep=" | ", file=sys.stderr)
    return measured


def main():
    args = parse_arguments()
    contenders = [CONTENDERS[name] for name in args.through]
    for contender in contenders:
        if contender.package:
            contender.package.install()
    namespace.enter()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    failures, load = Failures(), os.getloadavg()[0]
    if measured := uvloop.run(measure(args.only, contenders, args.scale, failures)):
        columns = list(next(iter(measured.values())))
        print_table(["Row", "Through", *columns], [[*key, *each.values()] for key, each in measured.items()])
    for (row, name), figures in measured.items():
        for column, target in TARGETS.items():
            if name == TOOLWAY.name and figures[column] >= target:
                print(f"Missed in {row}: {column} is {figures[column]:.0f}, and should be under {target}.")
    print(f"{os.cpu_count()} cores, load {load:.1f} before the run.")
    failures.exit_if_any()


if __name__ == "__main__":
    main()
