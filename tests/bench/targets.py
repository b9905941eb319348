"""Toolway's speed targets, and the two tables: what was measured, and the verdicts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tests.bench.calls import DIRECT
from tests.bench.clients import ELICITING
from tests.bench.contenders import FASTMCP_PROXY, FLOOR, PEERS, TOOLWAYS
from tests.bench.tables import number, print_table

ALL_PEERS = [peer.name for peer in PEERS]
FASTMCP = [FASTMCP_PROXY.name]
SAME = 1.1  # Two costs count as the same within a tenth.


@dataclass(frozen=True)
class Target:
    """`value(contender's name)` must be at most `must`, and should be at most `goal`. NaN is not measured."""

    row: str
    label: str
    value: Callable
    must: float | None = None
    goal: float | None = None


class Targets:
    def __init__(self, medians):
        self.medians = medians

    def least(self, labels, names):
        found = [
            row[name] for label in labels for name in names if name in (row := self.medians.get(label, {}))
        ]
        return min(found, default=math.nan)

    def figure(self, label, scale=1, less=0):
        return lambda who: (self.least([label], [who]) - less) / scale

    def ratio(self, label, other, calls=1):
        return lambda who: self.least([label], [who]) / calls / self.least([other], [who])

    def small_calls(self, upstream):
        labels = {era: f"{upstream}, echo, {era} client: CPU µs" for era in ("modern", "legacy")}
        # A peer is taken at its best in either era: the fastest of them speaks only one.
        peer, fastmcp = (self.least(labels.values(), names) for names in (ALL_PEERS, FASTMCP))
        asked = self.figure(f"{upstream}, echo, {ELICITING} client: CPU µs", peer)
        yield Target(
            upstream.lower(),
            f"Small call, {upstream} upstream, {ELICITING} client: CPU / fastest peer",
            asked,
            1,
        )
        for era, label in labels.items():
            row, name = upstream.lower(), f"Small call, {upstream} upstream, {era} client: CPU"
            to_peer = self.figure(label, peer)
            to_floor = self.figure(label, self.least([label], [FLOOR.name]))
            if upstream == "HTTP":
                yield Target(row, f"{name} / fastest peer", to_peer, 0.36, 0.33)
                yield Target(row, f"{name} / bare proxy", to_floor, 1.6)
            else:
                yield Target(row, f"{name} / fastest peer", to_peer, 0.65, 0.5)
                yield Target(row, f"{name} / FastMCP's best", self.figure(label, fastmcp), 1 / 5)
                yield Target(row, f"{name} / bare proxy", to_floor, 2.5)

    def batches(self, upstream):
        name, direct = f"execute_tools, {upstream} upstream", f"{upstream}, echo, modern client: CPU µs"
        one, ten = (self.ratio(f"{upstream}, batch of {n}: CPU µs", direct, n) for n in (1, 10))
        yield Target("batch", f"{name}, batch of 1: CPU / direct call", one, 1.3)
        yield Target("batch", f"{name}, batch of 10: CPU a call / direct call", ten, goal=0.6)

    def reports(self, upstream):
        name = f"30 KB report, {upstream} upstream"
        peer = self.least([f"{upstream}, report: CPU µs"], ALL_PEERS)
        direct = self.figure(f"{upstream}, report: CPU µs", peer)
        batch = self.figure(f"{upstream}, report in a batch: CPU µs", peer)
        yield Target("report", f"{name}, direct: CPU / fastest peer", direct, 1, 1 / 2)
        yield Target("report", f"{name}, mirror dropped: CPU / fastest peer", batch, 1, 0.33)

    def latencies(self, upstream):
        name = f"One client, {upstream} upstream"
        for share in ("p50", "p99"):
            label = f"{upstream}, one client: {share} ms"
            peer = self.least([label], ALL_PEERS)
            yield Target("latency", f"{name}: {share} / fastest peer", self.figure(label, peer), 1)
        label = f"{upstream}, one client: p50 ms"
        own, peer = self.least([label], [DIRECT]), self.least([label], ALL_PEERS)
        yield Target(
            "latency", f"{name}: added p50 / fastest peer's", self.figure(label, peer - own, own), goal=0.5
        )

    def starts(self, upstream):
        label = f"{upstream}, start to the first good call: ms"
        seconds = self.figure(label, 1e3, less=self.least([label], [DIRECT]))
        yield Target("start", f"Start, {upstream} upstream, less its own: s", seconds, 1, 0.5)

    def sizes(self):
        cost = self.ratio("10,000 tools, echo: CPU µs", "3 tools, echo: CPU µs")
        yield Target("scale", "100 upstreams, 10,000 tools: CPU / with 3 tools", cost, SAME)
        stall = self.figure("10,000 tools, refresh: longest stall ms")
        yield Target("scale", "All 100 refresh at once: longest stall, ms", stall, goal=50)
        yield Target("memory", "Memory, 500 tools: MB", self.figure("500 tools: RSS MB"), 160)
        yield Target("memory", "Memory, 10,000 tools: MB", self.figure("10,000 tools: RSS MB"), 250)
        yield Target("memory", "Memory, an idle stream: KB", self.figure("idle stream: RSS KB"), goal=40)
        label = "10,000 tools, search: p50 ms"
        search = self.figure(label, self.least([label], FASTMCP))
        yield Target("search", "search_tools, 10,000 tools: p50 / FastMCP's best", search, 1 / 20)

    def __iter__(self):
        for kind in (self.small_calls, self.batches, self.reports, self.latencies, self.starts):
            for upstream in ("HTTP", "stdio"):
                yield from kind(upstream)
        yield from self.sizes()


def verdict(values, limit):
    """A limit is met only if it is met both with and without a key."""
    if limit is None:
        return ""
    if any(map(math.isnan, values)):
        return f"{number(limit)}: not measured"
    return f"{number(limit)}: {'met' if max(values) <= limit else 'MISSED'}"


def print_tables(run):
    medians, ours = run.medians(), [contender.name for contender in TOOLWAYS]
    everyone = [contender.name for contender in run.contenders] + [DIRECT]
    names = [name for name in everyone if any(name in row for row in medians.values())]
    figures = [[label, *(row.get(name, math.nan) for name in names)] for label, row in medians.items()]
    print_table(["Measured, a request", *names], figures)
    verdicts = []
    for target in Targets(medians):
        if target.row in run.rows:
            values = [target.value(who) for who in ours]
            limits = [verdict(values, limit) for limit in (target.must, target.goal)]
            verdicts.append([target.label, *values, *limits])
    print_table(["Target", *ours, "Must, at most", "Goal, at most"], verdicts)
