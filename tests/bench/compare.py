"""Measure Toolway beside a bare proxy and other gateways, in one run, and print its targets with verdicts.

    python -m tests.bench.compare
    python -m tests.bench.compare --only http batch --without-peers

It needs Linux with `unshare` and `ip`, and npm for the peers. It exits with 1 if something could not be
measured; a missed target is not an error.
"""

import os
import platform
import resource
import sys
import time

import uvloop

from tests.bench import namespace
from tests.bench.calls import measure_calls, measure_start
from tests.bench.catalogs import measure_large, measure_memory
from tests.bench.commands import above_zero, parser_for
from tests.bench.contenders import FLOOR, PEERS, TOOLWAYS
from tests.bench.load import CONCURRENCY
from tests.bench.packages import use_sentence_model
from tests.bench.rounds import Run
from tests.bench.targets import print_tables

ROWS = ("http", "stdio", "batch", "report", "latency", "scale", "start", "memory", "search")
# Each stage, its arguments, and the rows that need it.
STAGES = [
    (measure_calls, ["HTTP"], {"http", "batch", "report", "latency"}),
    (measure_calls, ["stdio"], {"stdio", "batch", "report", "latency"}),
    (measure_start, ["HTTP"], {"start"}),
    (measure_start, ["stdio"], {"start"}),
    (measure_large, [], {"scale", "memory", "search"}),
    (measure_memory, [], {"memory"}),
]


def parse_arguments():
    parser = parser_for(__doc__, ROWS, rounds=7)
    parser.add_argument(
        "--seconds", type=above_zero(float, 60), default=0.25, help="of a turn; default: 0.25"
    )
    parser.add_argument("--peer", choices=[peer.name for peer in PEERS], help="only this one of the peers")
    parser.add_argument("--without-peers", action="store_true", help="only Toolway and the bare proxy")
    return parser.parse_args()


async def measure(run):
    for stage, arguments, rows in STAGES:
        if rows & run.rows:
            name = " ".join([stage.__name__.replace("measure_", ""), *arguments])
            print(f"{time.strftime('%X')} Measuring: {name}", file=sys.stderr)
            with run.failures.attempt(name):
                await stage(run, *arguments)


def main():
    args = parse_arguments()
    peers = [] if args.without_peers else [peer for peer in PEERS if args.peer in (None, peer.name)]
    for peer in peers:
        peer.package.install()
    use_sentence_model()
    namespace.enter()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # For the idle streams.

    began, load = time.monotonic(), os.getloadavg()[0]
    run = Run(set(args.only), [*TOOLWAYS, FLOOR, *peers], args.rounds, args.seconds)
    uvloop.run(measure(run))
    print_tables(run)
    print(
        f"Medians of {run.rounds} rounds of {run.seconds} s; CPU figures with {CONCURRENCY} calls in flight."
    )
    print(f"Peers: {', '.join(str(peer.package) for peer in peers) or 'none'}.")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {load:.1f} before the run.")
    print(f"It took {time.monotonic() - began:.0f} s.")
    run.failures.exit_if_any()


if __name__ == "__main__":
    main()
