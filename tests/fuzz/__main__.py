"""Fuzz our own parsers, each for some seconds of CPU time.

    python -m tests.fuzz [NAME...] [--seconds 40] [--first 0]

Cases are numbered, and the number is the seed: `--first N --seconds 0` repeats case N alone.
"""

import argparse
import itertools
import sys
import time
import traceback

import uvloop

from tests.bench.processes import scratch_folder
from tests.fuzz import FUZZERS, chance_for

SLOW_SECONDS = 1  # Of CPU time for one case. No input is larger than a few kilobytes.


async def fuzz(name, first, seconds):
    """Print the first few cases that fail at each place, and return how many failed."""
    finds = {}
    with scratch_folder() as folder:
        async with FUZZERS[name](folder) as case:
            end = time.process_time() + seconds
            for number in itertools.count(first):
                began = time.process_time()
                try:
                    await case(chance_for(name, number))
                    assert time.process_time() - began < SLOW_SECONDS or number == first, "It was slow."
                except Exception as error:  # noqa: BLE001 (any error is a find)
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    place = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                    finds.setdefault(place, []).append(f"case {number}: {error!s:.700}")
                if time.process_time() >= end:
                    break
    print(f"{name}: {number + 1 - first} cases, {(failed := sum(map(len, finds.values())))} failed")
    for place, cases in finds.items():
        print(
            f"  {len(cases)} of {place}", *(ascii(each) for each in sorted(cases, key=len)[:5]), sep="\n    "
        )
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=FUZZERS, help=", ".join(FUZZERS))
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--first", type=int, default=0)
    args = parser.parse_args()
    failures = [uvloop.run(fuzz(name, args.first, args.seconds)) for name in args.names]
    sys.exit(any(failures))


main()
