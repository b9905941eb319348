"""What the gateway has been doing: one audit event a call, the metrics, and the console's recent calls."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Literal, NamedTuple

import structlog
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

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
        self._seconds = Histogram(
            "toolway_call_seconds",
            "Calls and their time",
            ["upstream", "outcome"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._seconds_of = cache(self._seconds.labels)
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
        self.rebind_log()

    def rebind_log(self) -> None:
        """Follow a change of the log settings. Binding once saves a look-up on every call."""
        self._log = structlog.get_logger().bind()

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
        for _, caller, endpoint, upstream, method, name, outcome, ms, details, _ in calls:
            self._seconds_of(upstream, outcome).observe(ms / 1000)
            self._log.info(
                "call",
                caller=caller,
                endpoint=endpoint,
                upstream=upstream,
                method=method,
                name=name,
                outcome=outcome,
                ms=ms,
                **details,
            )

    def shortage(self, resource: str, action: Literal["waited", "refused", "dropped"], caller: str) -> None:
        """Note that a caller's share of something ran out. Each is counted, and a flood is logged in part."""
        self._shortages.labels(resource, action).inc()
        now, logged_at = time.monotonic(), self._shortage_logged_at.get((resource, action), -math.inf)
        if now - logged_at >= SHORTAGE_LOG_INTERVAL:
            self._shortage_logged_at[resource, action] = now
            self._log.warning("capacity.short", resource=resource, action=action, caller=caller)

    def totals(self) -> dict[str, int]:
        """The counts since the start, over all upstreams."""
        samples = [sample for metric in self._seconds.collect() for sample in metric.samples]
        calls = [sample for sample in samples if sample.name.endswith("_count")]
        return {
            "calls": int(sum(each.value for each in calls)),
            "failed": int(sum(each.value for each in calls if each.labels["outcome"] not in _NOT_FAILURES)),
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
