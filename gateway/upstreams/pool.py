"""Starts, caps, replaces and stops the instances of every upstream."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import structlog

from gateway.catalog.pins import Pins
from gateway.config import Config
from gateway.config.sandbox import GatewayPrivacy
from gateway.protocol.caller import ANYONE, Identity, RequestContext
from gateway.store import Store
from gateway.store.vault import Vault
from gateway.tasks import Tasks
from gateway.upstreams.backend import at_capacity
from gateway.upstreams.filling import filled, values_for
from gateway.upstreams.instance import Instance, ResetTracker, Upstream
from gateway.upstreams.personal import PersonalAccess
from gateway.upstreams.personal_instance import PersonalInstance
from gateway.upstreams.stand_in import StandIns, can_have_stand_in

log = structlog.get_logger()

SWEEP_INTERVAL = 0.5
MAX_SWEPT = 100  # More instances than this take turns, so that a thousand idle ones cost no more.

Key = tuple[str, ...]
Plan = dict[str, Upstream]


class Pool:
    """Owns every instance.

    An upstream has one instance, which starts with the config. If its settings hold route or caller
    values, it has one for each set of values instead, which starts on first use. ``on_change`` is
    called when an instance has a new listing or has been closed.
    """

    def __init__(
        self, store: Store, state_dir: Path, vault: Vault, on_change: Callable[[Instance], None]
    ) -> None:
        self._store, self._state_dir, self._on_change = store, state_dir, on_change
        self.vault = vault
        self._upstreams: Plan = {}
        self._instances: dict[str, dict[Key, Instance]] = {}
        self._resets: dict[str, ResetTracker] = {}
        self._replaced: set[Instance] = set()  # A reload replaced these, but they still have calls running.
        self._listing_owners: set[str] = set()
        self._stand_ins = StandIns(state_dir)
        self._publishing = asyncio.Lock()  # Several threads at once would only starve the event loop.
        self._tasks = Tasks()
        self._sweeps = 0
        self._sweeper = self._tasks.spawn(self._sweep_forever())

    def plan(self, config: Config, pins: Pins | None) -> Plan:
        """Work out what a config asks for. This changes nothing, so a reload can still be rejected."""
        auth_is_on = config.access is not None
        files = (config.origin.path, *config.origin.secret_files)
        privacy = GatewayPrivacy(files, self._state_dir, config.server.port, auth_is_on)
        return {
            name: Upstream(
                name,
                settings,
                config.prefix_of(name),
                None if pins is None else pins.get(name, {}),
                isolated=auth_is_on and (settings.isolation == "caller" or settings.is_personal),
                privacy=privacy,
                base_url=config.server.base_url if settings.is_personal else None,
            )
            for name, settings in config.upstreams.items()
        }

    def adopt(self, plan: Plan) -> None:
        """Put a plan in force, in one step that cannot fail. Only changed connections are restarted."""
        before, self._upstreams = self._upstreams, plan
        running, self._instances = self._instances, {}
        self._resets = {name: self._resets.get(name) or ResetTracker(name) for name in plan}
        for name, upstream in plan.items():
            kept = name in before and upstream.connects_like(before[name])
            self._instances[name] = running.pop(name) if kept else {}
            for instance in self._instances[name].values():
                instance.update(upstream)
            if not (kept or upstream.settings.blanks):
                self._start(upstream, (), "")
        for instances in running.values():
            self._replaced.update(instances.values())
        self._close_replaced()

    def end_caller(self, owner: str) -> None:
        """Stop the processes and sessions of a caller whose key is gone, once their running calls end."""
        for instances in self._instances.values():
            for key, instance in list(instances.items()):
                if instance.owner == owner:
                    self._replaced.add(instances.pop(key))
                else:
                    instance.backend.end_caller(owner)
        self._close_replaced()

    def key_of(self, name: str, context: RequestContext) -> Key:
        """Which of an upstream's instances serves this request. Raises ``Refused`` for unusable values."""
        upstream = self._upstreams[name]
        values = tuple(values_for(upstream.settings, context, self._state_dir).values())
        return (*values, context.identity.id) if values and upstream.isolated else values

    def instance(self, name: str, context: RequestContext) -> Instance:
        """The instance that serves this request, which is started if need be. Raises ``Refused``."""
        upstream, key = self._upstreams[name], self.key_of(name, context)
        owner = context.identity.id if upstream.isolated else ""
        return self._instances[name].get(key) or self._start(upstream, key, owner, context.identity)

    def instance_to_list(self, name: str, context: RequestContext) -> Instance:
        """Like ``instance``, but a stand-in may answer for a caller whose own process has not started."""
        upstream, key = self._upstreams[name], self.key_of(name, context)
        if key not in self._instances[name] and can_have_stand_in(upstream.settings):
            own_key = (self._stand_ins.folder,)
            stand_in = self._instances[name].get(own_key) or self._start(upstream, own_key, "")
            listing = stand_in.listing
            if self._stand_ins.is_true_for(key[0], listing) if listing else not stand_in.failure:
                return stand_in
        return self.instance(name, context)

    def shared_instances(self) -> list[Instance]:
        return [instances[()] for instances in self._instances.values() if () in instances]

    def is_stand_in(self, instance: Instance) -> bool:
        return instance.key == (self._stand_ins.folder,)

    def instances(self, name: str | None = None) -> Iterator[Instance]:
        for instances in self._instances.values() if name is None else [self._instances[name]]:
            yield from instances.values()

    def listing_owner(self, context: RequestContext) -> str | None:
        """The caller's id if some upstream lists other tools for this caller than for the rest."""
        return context.identity.id if context.identity.id in self._listing_owners else None

    def _start(self, upstream: Upstream, key: Key, owner: str, caller: Identity = ANYONE) -> Instance:
        instances, spare = self._instances[upstream.name], None
        counted = [each for each in instances.values() if not self.is_stand_in(each)]
        if len(counted) >= upstream.settings.capacity and key != (self._stand_ins.folder,):
            expendable = (each for each in counted if each.expendable)
            if (spare := min(expendable, key=lambda each: each.last_used, default=None)) is None:
                last_uses = (each.last_used for each in counted if not each.calls)
                raise at_capacity(upstream.name, upstream.settings, last_uses)
        settings = filled(upstream.settings, dict(zip(upstream.settings.blanks, key, strict=False)))
        make: Callable[..., Instance] = Instance
        personal = None
        if upstream.base_url:
            make = partial(PersonalInstance, on_outdated=self._drop)
            route = settings.oauth.route if settings.oauth else {}
            personal = PersonalAccess(
                upstream.name, caller, route, self.vault, upstream.base_url, upstream.connections
            )
        instances[key] = make(
            upstream,
            key,
            settings,
            owner,
            store=self._store,
            state_dir=self._state_dir,
            vault=self.vault,
            personal=personal,
            resets=self._resets[upstream.name],
            publishing=self._publishing,
            on_change=self._changed,
            after=self._close(instances.pop(spare.key)) if spare else None,
        )
        return instances[key]

    def _changed(self, instance: Instance) -> None:
        upstream = self._upstreams.get(instance.name)
        if upstream and can_have_stand_in(upstream.settings) and instance.listing and not instance.closed:
            self._stand_ins.note_own(instance.key[0], instance.listing)
        if instance.isolates_callers:
            self._listing_owners = {owner for each in self.instances() for owner in each.own_listings}
        self._on_change(instance)

    def _close(self, instance: Instance) -> asyncio.Task[None]:
        closing = self._tasks.spawn(instance.close())
        self._changed(instance)
        return closing

    def _drop(self, instance: Instance) -> None:
        """Close an instance at once, even with calls running, because its credentials were withdrawn."""
        if (instances := self._instances.get(instance.name, {})).get(instance.key) is instance:
            del instances[instance.key]
        self._replaced.discard(instance)
        self._close(instance)

    def _close_replaced(self) -> None:
        for instance in list(self._replaced):
            if instance.calls:
                instance.backend.drain()
            else:
                self._replaced.remove(instance)
                self._close(instance)

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            try:
                self._sweep(time.monotonic())
            except Exception:  # Without the next sweep, idle processes would run for ever.
                log.exception("task.failed")

    def _sweep(self, now: float) -> None:
        self._close_replaced()
        instances, self._sweeps = list(self.instances()), self._sweeps + 1
        turns = len(instances) // MAX_SWEPT + 1
        for instance in instances[self._sweeps % turns :: turns]:
            instance.stop_when_idle(now)
            if (
                instance.key
                and not instance.listing
                and now - instance.started > instance.settings.idle_timeout
            ):
                self._close(self._instances[instance.name].pop(instance.key))

    async def close(self) -> None:
        self._sweeper.cancel()
        for instance in [*self.instances(), *self._replaced]:
            self._tasks.spawn(instance.close())
        await self._tasks.finish()
