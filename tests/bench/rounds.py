"""One run's settings and figures, and the interleaved rounds that fill them."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.bench.commands import Failures
from tests.bench.load import CONCURRENCY, measure

UNITS = {"cpu_us": "CPU µs", "p50_ms": "p50 ms", "p99_ms": "p99 ms"}


@dataclass(frozen=True)
class Case:
    """One contender doing one kind of work. `kept` names the figures of a round that matter for it."""

    label: str
    who: str
    call: Callable
    pid: int | None = None
    concurrency: int = CONCURRENCY
    kept: tuple = ("cpu_us",)


@dataclass
class Run:
    rows: set
    contenders: list
    rounds: int
    seconds: float
    samples: dict = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    failures: Failures = field(default_factory=Failures)

    @property
    def long_rounds(self):
        """How often to repeat what takes seconds: a start or a refresh."""
        return (self.rounds + 1) // 2

    def record(self, label, who, value):
        self.samples[label][who].append(value)

    def medians(self):
        """The figures by label, then by contender."""
        return {
            label: {who: statistics.median(values) for who, values in row.items()}
            for label, row in self.samples.items()
        }

    async def interleave(self, cases):
        """Give each case one short turn a round, in a new order, so that drift hits all alike."""
        turns, order = {case: [] for case in cases}, random.Random(0)
        for _ in range(1 + self.rounds):  # The first only warms up.
            for case in order.sample(list(turns), len(turns)):
                done = turns.pop(case)  # A case that fails stays out, with all its rounds.
                with self.failures.attempt(f"{case.who}: {case.label}"):
                    done.append(await measure(case.call, case.concurrency, self.seconds, case.pid))
                    turns[case] = done
        for case in cases:
            for turn in turns.get(case, [])[1:]:
                for name in case.kept:
                    self.record(f"{case.label}: {UNITS[name]}", case.who, getattr(turn, name))
