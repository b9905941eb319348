"""What the benchmark commands share: their options, and going on after a failure."""

import argparse
import sys
from contextlib import contextmanager

import aiohttp
import msgspec

from tests.bench.clients import BenchError


def above_zero(kind, most):
    def number(text):
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {most}")
        return value

    return number


def parser_for(description, rows, rounds):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help=", ".join(rows))
    parser.add_argument("--rounds", type=above_zero(int, 1000), default=rounds, help="default: %(default)s")
    return parser


class Failures(list):
    @contextmanager
    def attempt(self, what):
        """A failure is reported and fails the command, but the other measurements go on."""
        try:
            yield
        except (BenchError, aiohttp.ClientError, msgspec.DecodeError, KeyError, OSError) as error:
            self.append(what)
            print(f"FAILED {what}: {type(error).__name__} {error}", file=sys.stderr)

    def exit_if_any(self):
        if self:
            sys.exit("Could not be measured: " + "; ".join(self))
