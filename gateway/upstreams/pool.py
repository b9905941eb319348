"""Every source of every upstream: started from the config or on first use, capped, and stopped when idle."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gateway.catalog.listing import build_listing
from gateway.catalog.pins import Pins
from gateway.config import Config
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.caller import RequestContext
from gateway.store import Store
from gateway.tasks import Tasks
from gateway.upstreams.filling import filled, values_for
from gateway.upstreams.instance import Instance, at_capacity
from gateway.upstreams.lister import Surroundings

SWEEP_INTERVAL = 0.5
MAX_RESETS = 10_000

# Changing these takes no restart, so it costs nobody their state.
_SHAPING = {
    *("description", "prefix", "include", "exclude", "expose", "confirm", "read_only_tools", "tools"),
    *("check_arguments", "limits", "lazy", "idle_timeout", "max_instances"),
}


class _Upstream:
    def __init__(self, settings: UpstreamSettings, isolated: bool, around: Surroundings) -> None:
        self.settings, self.isolated, self.around = settings, isolated, around
        self.sources: dict[tuple[str, ...], Instance] = {}

    def runs_as(self, settings: UpstreamSettings, isolated: bool) -> bool:
        same = self.settings.model_dump(exclude=_SHAPING) == settings.model_dump(exclude=_SHAPING)
        return same and isolated == self.isolated


def _to_give_way(name: str, upstream: _Upstream) -> tuple[str, ...] | None:
    """The key of the source to drop before another starts, if there is no room for both."""
    if len(upstream.sources) < upstream.settings.max_instances:
        return None
    spare = [key for key, source in upstream.sources.items() if source.expendable]
    if not spare:
        raise at_capacity(name, upstream.settings)
    return min(spare, key=lambda key: upstream.sources[key].slots[0].last_used)


@dataclass(frozen=True)
class Plan:
    config: Config
    pins: Pins | None


class Pool:
    def __init__(self, store: Store, state_dir: Path, on_change: Callable[[Instance], None]) -> None:
        self._store, self._state_dir, self._on_change = store, state_dir, on_change
        self._listing_owners: set[str] = set()
        self._upstreams: dict[str, _Upstream] = {}
        self._retiring: set[Instance] = set()
        self._shaping = asyncio.Lock()
        self._tasks = Tasks()
        self._sweeper = self._tasks.spawn(self._sweep())

    def plan(self, config: Config, pins: Pins | None) -> Plan:
        return Plan(config, pins)

    def adopt(self, plan: Plan) -> None:
        config, pins = plan.config, plan.pins
        before, self._upstreams = self._upstreams, {}
        for name, settings in config.upstreams.items():
            isolated = config.access is not None and settings.isolation == "caller"
            own_pins = None if pins is None else pins.get(name, {})
            shape = partial(build_listing, name, config.prefix_of(name), pins=own_pins)
            if name in before and before[name].runs_as(settings, isolated):
                upstream = self._upstreams[name] = before.pop(name)
                if upstream.settings != settings or own_pins != upstream.around.shape.keywords["pins"]:
                    upstream.settings, upstream.around.shape = settings, shape
                    self._reshape(upstream)
                continue
            resets = before[name].around.resets if name in before else {}
            around = Surroundings(self._store, self._state_dir, shape, self._shaping, self._changed, resets)
            upstream = self._upstreams[name] = _Upstream(settings, isolated, around)
            if not settings.blanks:
                upstream.sources[()] = Instance(name, (), settings, None if isolated else "", around)
        for upstream in before.values():
            self._retiring.update(upstream.sources.values())
        self._retire()

    def _retire(self) -> None:
        """Links with replaced settings stop as soon as their calls end, so their owners hear of it next."""
        for source in list(self._retiring):
            if not any(slot.calls for slot in source.slots):
                self._retiring.remove(source)
                self._drop(source)
                continue
            for slot in source.slots[1:]:  # The first is the source's own, and would be opened again.
                if not slot.calls:
                    slot.stop("its settings changed")

    def _changed(self, source: Instance) -> None:
        self._listing_owners = {owner for each in self.instances() for owner in each.own_listings}
        self._on_change(source)

    def listing_owner(self, context: RequestContext) -> str | None:
        """The caller's id if some upstream lists other tools for this caller than for the rest."""
        return context.identity.id if context.identity.id in self._listing_owners else None

    def _reshape(self, upstream: _Upstream) -> None:
        shaping = {key: getattr(upstream.settings, key) for key in _SHAPING}
        for source in upstream.sources.values():
            source.settings = source.settings.model_copy(update=shaping)
            if source.listing:
                # In the foreground: a tool that was just excluded must not be callable for another moment.
                source.listing = upstream.around.shape(source.settings, source.listing.raw)

    def key_of(self, name: str, context: RequestContext) -> tuple[str, ...]:
        """Which of an upstream's sources serves this scope. Raises ``Refused`` for unusable values."""
        upstream = self._upstreams[name]
        values = tuple(values_for(upstream.settings, context, self._state_dir).values())
        return (*values, context.identity.id) if values and upstream.isolated else values

    def instance(self, name: str, context: RequestContext) -> Instance:
        upstream, key = self._upstreams[name], self.key_of(name, context)
        if key not in upstream.sources:
            spare = _to_give_way(name, upstream)
            settings = filled(upstream.settings, dict(zip(upstream.settings.blanks, key, strict=False)))
            closing = self._drop(upstream.sources.pop(spare)) if spare else None
            owner = context.identity.id if upstream.isolated else ""
            upstream.sources[key] = Instance(name, key, settings, owner, upstream.around, closing)
        return upstream.sources[key]

    def _drop(self, source: Instance) -> asyncio.Task[None]:
        source.closed = True
        self._on_change(source)
        return self._tasks.spawn(source.close())

    def instances(self, name: str | None = None) -> Iterator[Instance]:
        for upstream in self._upstreams.values() if name is None else [self._upstreams[name]]:
            yield from upstream.sources.values()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            now = time.monotonic()
            self._retire()
            for upstream in self._upstreams.values():
                for key, source in list(upstream.sources.items()):
                    source.rest(now)
                    if key and not source.listing and now - source.started > upstream.settings.idle_timeout:
                        self._drop(upstream.sources.pop(key))
                while len(resets := upstream.around.resets) > MAX_RESETS:
                    del resets[next(iter(resets))]

    async def close(self) -> None:
        self._sweeper.cancel()
        for source in [*self.instances(), *self._retiring]:
            self._tasks.spawn(source.close())
        await self._tasks.finish()
