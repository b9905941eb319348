"""What the gateway has been doing: one audit event a call, the metrics, and the console's recent calls."""

import asyncio
import math
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Literal, NamedTuple

import structlog
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from structlog.typing import EventDict

from gateway.telemetry.logs import log_many

log = structlog.get_logger()

Outcome = Literal["ok", "tool_error", "protocol_error", "refused", "unavailable", "unknown", "cancelled"]

RECENT_CALLS, RECENT_WEAK_SEARCHES = 200, 50
SHORTAGE_LOG_INTERVAL = 10
_NOT_FAILURES = ("ok", "cancelled")
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)


class CallRecord(NamedTuple):
    """One finished call, as the audit log and the console show it."""

    at: float  # Unix time.
    caller: str
    endpoint: str
    upstream: str
    method: str
    name: str
    outcome: Outcome
    ms: float
    details: Mapping[str, object]  # The fields that only some calls have, such as `reason`.
    error: str  # The start of what a failed call's caller was told. It may quote arguments: never log it.


class WeakSearch(NamedTuple):
    """A search that found no good match. Its query is kept only if the operator asked for that."""

    at: float  # Unix time.
    caller: str
    endpoint: str
    query: str | None
    best: str | None  # The name of the tool that came first, if any did.


class CallSeconds(Collector):
    """The histogram of calls. Only the event loop writes it, so it does without the library's locks."""

    def __init__(self) -> None:
        self.buckets: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0] * (len(_BUCKETS) + 1))
        self._sums: defaultdict[tuple[str, str], float] = defaultdict(float)

    def observe(self, upstream: str, outcome: str, seconds: float) -> None:
        self.buckets[upstream, outcome][bisect_left(_BUCKETS, seconds)] += 1
        self._sums[upstream, outcome] += seconds

    def collect(self) -> list[HistogramMetricFamily]:
        family = HistogramMetricFamily(
            "toolway_call_seconds", "Calls and their time", labels=["upstream", "outcome"]
        )
        bounds = [*(str(float(bound)) for bound in _BUCKETS), "+Inf"]
        for labels, counts in self.buckets.items():
            family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), self._sums[labels])
        return [family]


class Activity:
    """Owns the metrics and the recent calls, and writes each call's audit event. It outlives reloads."""

    def __init__(self, upstreams_up: Callable[[], Mapping[str, bool]], auth_failures: Counter) -> None:
        self.started_at = time.time()
        self.recent: deque[CallRecord] = deque(maxlen=RECENT_CALLS)
        self.weak_searches: deque[WeakSearch] = deque(maxlen=RECENT_WEAK_SEARCHES)
        self._unwritten: list[CallRecord] = []
        self._loop, self._upstreams_up = asyncio.get_running_loop(), upstreams_up
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        # Labels come from the config or from a fixed set, never from a request.
        self._seconds = CallSeconds()
        registry.register(self._seconds)
        self._up = Gauge(
            "toolway_upstream_up", "1 unless the upstream is down", ["upstream"], registry=registry
        )
        self.searches = Counter("toolway_searches", "Searches", registry=registry)
        self._weak = Counter("toolway_weak_searches", "Searches with no good match", registry=registry)
        self.overflows = Counter("toolway_overflows", "Answers over the byte limit", registry=registry)
        self.mirror_bytes = Counter("toolway_mirror_saved_bytes", "Mirrored text dropped", registry=registry)
        self.open_requests = Gauge(
            "toolway_open_requests", "Requests and streams in flight", registry=registry
        )
        self.config_rejected = Gauge(
            "toolway_config_rejected",
            "1 while the config file's last edit is not in force",
            registry=registry,
        )
        self.config_disabled = Gauge(
            "toolway_config_disabled",
            "Keys and upstreams that are off for lack of a variable",
            registry=registry,
        )
        registry.register(auth_failures)
        self.held_bytes = Gauge("toolway_held_bytes", "The memory budget in use", ["part"], registry=registry)
        self._shortages = Counter(
            "toolway_shortages", "Work that found no room", ["resource", "action"], registry=registry
        )
        self._shortage_logged_at: dict[tuple[str, str], float] = {}

    def record(
        self,
        caller: str,
        endpoint: str,
        upstream: str,
        method: str,
        name: str,
        outcome: Outcome,
        seconds: float,
        details: Mapping[str, object],
        error: str = "",
    ) -> None:
        """Note a finished call. It is logged and counted on the loop's next turn, after its answer."""
        if not self._unwritten:
            self._loop.call_soon(self._write)
        ms = round(seconds * 1000, 2)
        self._unwritten.append(
            CallRecord(time.time(), caller, endpoint, upstream, method, name, outcome, ms, details, error)
        )

    def record_weak_search(self, caller: str, endpoint: str, query: str | None, best: str | None) -> None:
        self._weak.inc()
        self.weak_searches.append(WeakSearch(time.time(), caller, endpoint, query, best))

    def _write(self) -> None:
        calls, self._unwritten = self._unwritten, []
        self.recent += calls
        events: list[EventDict] = []
        for _, caller, endpoint, upstream, method, name, outcome, ms, details, _ in calls:
            self._seconds.observe(upstream, outcome, ms / 1000)
            events.append(
                {
                    "caller": caller,
                    "endpoint": endpoint,
                    "upstream": upstream,
                    "method": method,
                    "name": name,
                    "outcome": outcome,
                    "ms": ms,
                    **details,
                }
            )
        log_many("call", events)

    def shortage(self, resource: str, action: Literal["waited", "refused", "dropped"], caller: str) -> None:
        """Note that a caller's share of something ran out. Each is counted, and a flood is logged in part."""
        self._shortages.labels(resource, action).inc()
        now, logged_at = time.monotonic(), self._shortage_logged_at.get((resource, action), -math.inf)
        if now - logged_at >= SHORTAGE_LOG_INTERVAL:
            self._shortage_logged_at[resource, action] = now
            log.warning("capacity.short", resource=resource, action=action, caller=caller)

    def totals(self) -> dict[str, int]:
        """The counts since the start, over all upstreams."""
        counts = [(outcome, sum(buckets)) for (_, outcome), buckets in self._seconds.buckets.items()]
        return {
            "calls": sum(count for _, count in counts),
            "failed": sum(count for outcome, count in counts if outcome not in _NOT_FAILURES),
            "searches": _count(self.searches),
            "weakSearches": _count(self._weak),
            "overflows": _count(self.overflows),
            "mirrorBytes": _count(self.mirror_bytes),
        }

    def exposition(self) -> bytes:
        self._up.clear()
        for name, up in self._upstreams_up().items():
            self._up.labels(name).set(up)
        return generate_latest(self._registry)


def _count(counter: Counter) -> int:
    return int(next(iter(counter.collect())).samples[0].value)
