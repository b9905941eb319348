"""Wires the parts together from a config, and starts, reloads and stops them."""

import asyncio
import errno
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Self

import structlog
from aiohttp import web

from gateway.access.approvals import Approvals
from gateway.access.holders import Holders, KeyHolders
from gateway.access.identity import Gatekeeper
from gateway.access.limits import Limiter
from gateway.access.webhooks import Webhooks
from gateway.capacity.budget import Budget
from gateway.catalog.pins import Pins, pin_file, read_pins
from gateway.config import Config, ConfigError
from gateway.config.watch import Watch
from gateway.metatools.scripts.workers import Workers
from gateway.protocol.caller import Identity, RequestContext
from gateway.protocol.codec import Json
from gateway.routing.pipeline import Pipeline
from gateway.routing.resources import ResourceLinks
from gateway.routing.restrictions import unmatched
from gateway.routing.router import Router
from gateway.routing.runtime import Current, Runtime
from gateway.routing.subscriptions import Listeners
from gateway.server.dispatcher import Dispatcher
from gateway.server.http import SIGN_IN, HttpFront
from gateway.server.listener import HttpServer
from gateway.server.stdio import StdioFront
from gateway.store import StoreError, open_store
from gateway.store.vault import Vault
from gateway.tasks import Tasks
from gateway.telemetry.activity import Activity
from gateway.telemetry.logs import configure_logs, flush_logs
from gateway.telemetry.redaction import hide, redact
from gateway.upstreams.instance import Instance
from gateway.upstreams.pool import Plan, Pool

if TYPE_CHECKING:
    from gateway.signin.routes import SignInRoutes
    from gateway.telemetry.traces import Tracer

log = structlog.get_logger()

# Indexing waits this long after a change, so that it takes no time from the first calls, and is not
# repeated for each of many upstreams.
INDEX_DELAY = 0.5
FIRST_RETRY, LAST_RETRY = 0.5, 30.0  # The pauses between attempts to read a config that could not be read.
# The failures that say nothing about the file, and can pass without any change to it.
_PASSING = [
    os.strerror(each)
    for each in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO, errno.ESTALE)
]
_OWN_FAILURE = "the gateway failed"


class Gateway:
    """Owns every part that outlives a reload, and replaces the runtime that those parts read.

    It is made inside a running event loop, and its upstreams begin to start at once.
    """

    def __init__(self, config: Config) -> None:
        pins, self._tracer = read_pins(config), _tracer(config)
        try:
            self.store = store = open_store(config.redis)
        except StoreError as error:
            raise ConfigError(f"redis: {error}") from None
        self.vault = Vault(store, config.server.state_dir, config.server.encryption_key)
        self.pool = Pool(store, config.server.state_dir, self.vault, self._instance_changed)
        self._current = current = Current(Runtime(config, self.pool, store, None, {}))
        self.activity = activity = Activity(self._upstreams_up, self.gatekeeper.failures.counter)
        self.budget = budget = Budget(lambda: current.runtime.config.server.max_memory_bytes, activity)
        self._holders = KeyHolders(store, config)
        self.unmatched: list[str] = []  # The restrictions that match nothing.
        links, self._webhooks = ResourceLinks(store), Webhooks()
        self.approvals = Approvals(store, self._webhooks)
        self.script_workers = Workers()
        router = Router(
            current,
            Pipeline(current, links, Limiter(store), self._webhooks, self.approvals, activity, self._tracer),
            self.script_workers,
            activity,
        )
        self._listeners = Listeners(current, links)
        self._dispatcher = Dispatcher(current, router, self._listeners, store, budget)
        pages = {"console": self._console, SIGN_IN: self._sign_in}
        self._front = HttpFront(current, self._dispatcher, budget, pages)
        self._sign_in_routes: SignInRoutes | None = None
        self.rejected: str | None = None  # Why the file's last edit is not in force.
        self.status_token = secrets.token_urlsafe(32)  # This machine's commands read the status with it.
        self._indexes_stale = asyncio.Event()
        self._tasks = Tasks()
        self._swap_in(current.runtime, self.pool.plan(config, pins), pins, {})

    @property
    def runtime(self) -> Runtime:
        return self._current.runtime

    @property
    def config(self) -> Config:
        return self._current.runtime.config

    @property
    def gatekeeper(self) -> Gatekeeper:
        return self._current.runtime.gatekeeper

    async def reload(self, load: Callable[[], Config]) -> None:
        """Build all of the new state beside the old, and swap it in only if nothing failed."""
        try:
            config = await asyncio.to_thread(load)
            pins = await asyncio.to_thread(read_pins, config)
            for key, value in _fixed_at_start(config).items():
                if value != _fixed_at_start(self.config)[key]:
                    raise ConfigError(f"`{key}` cannot change while the gateway runs; restart it")
            if self.config.access and config.auth is None:
                raise ConfigError("the file no longer has `auth`; to let everyone in, say `auth: none`")
            if pins == self._pins and await asyncio.to_thread(_changes_nothing, config, self.config):
                self._note_rejection(None)
                log.info("config.reloaded", changed=False)
                return
            holders = await self._holders.under(config)
            runtime = Runtime(config, self.pool, self.store, self.runtime, holders)
            plan = self.pool.plan(config, pins)
        except ConfigError as error:
            self._note_rejection(str(error))
            log.error("config.rejected", reason=str(error), serving="the previous config")
            return
        configure_logs(config.telemetry.log_level, config.telemetry.log_format)
        self._swap_in(runtime, plan, pins, holders)
        self._note_rejection(None)
        log.info("config.reloaded")
        for kind, name, reason in config.origin.disabled:
            log.error("config.disabled", kind=kind, name=name, reason=reason)
        await self._holders.save()

    def _note_rejection(self, reason: str | None) -> None:
        self.rejected = reason and redact(reason)
        self.activity.config_rejected.set(reason is not None)

    def _swap_in(self, runtime: Runtime, plan: Plan, pins: Pins | None, holders: Holders) -> None:
        """Nothing here waits or can fail, so no request ever sees a mixture of two configs."""
        hide(runtime.config.secrets, lasting=True)
        self._current.replace(runtime)
        self.pool.adopt(plan)
        for owner in self._holders.adopt(holders):
            self.pool.end_caller(owner)
        self._pins = pins
        self.activity.config_disabled.set(len(runtime.config.origin.disabled))
        self._dispatcher.stop_revoked_callers()
        self._listeners.refresh()
        self._indexes_stale.set()

    def _instance_changed(self, instance: Instance) -> None:
        self.runtime.views.changed(instance)
        if instance.outdated or not instance.closed:
            self._listeners.refresh(instance)
            self._indexes_stale.set()

    async def _keep_indexes_built(self) -> None:
        """Build the search indexes before the first search needs them, and again after each change."""
        while await self._indexes_stale.wait():
            await asyncio.sleep(INDEX_DELAY)
            self._indexes_stale.clear()
            try:
                await self._report_unmatched()
                await self.runtime.views.build_indexes()
            except Exception:  # The next change may mend it, and a search builds its own index anyway.
                log.exception("index.failed")

    async def _report_unmatched(self) -> None:
        listings = [each.listing for each in self.pool.instances() if each.listing]
        found = await asyncio.to_thread(unmatched, self.config, listings, with_grants=False)
        reported, self.unmatched = set(self.unmatched), [each.message for each in found]
        for message in self.unmatched:
            if message not in reported:
                log.warning("restriction.unmatched", reason=message)

    def _upstreams_up(self) -> dict[str, bool]:
        instances = self.pool.instances
        return {name: not any(each.failure for each in instances(name)) for name in self.config.upstreams}

    def _running_work(self) -> list[Json]:
        return [job.summary() for job in self._dispatcher.jobs.detached.values()]

    async def _console(self, request: web.BaseRequest) -> web.StreamResponse:
        from gateway.console import Observed, serve_console

        replica = f"{socket.gethostname()}/{self.store.bus.name}" if self.store.shared else None
        observed = Observed(
            self.runtime,
            self.activity,
            self.approvals,
            self.rejected,
            replica,
            self.status_token,
            self.unmatched,
            self._running_work,
        )
        return await serve_console(request, observed, self._identify_at_console)

    async def _identify_at_console(self, request: web.BaseRequest) -> Identity:
        authorization = request.headers.get("Authorization")
        if authorization is None and self.config.has_account_page and (routes := await self._routes()):
            return await routes.identify_browser(request)
        return await self.gatekeeper.identify(authorization, "/console", request.remote)

    async def _sign_in(self, request: web.BaseRequest) -> web.StreamResponse:
        routes = await self._routes()
        return await routes.handle(request) if routes else web.Response(status=404)

    async def _routes(self) -> "SignInRoutes | None":
        """Return the sign-in pages of the current runtime, which are built when they are first needed."""
        if self._sign_in_routes is None:  # Importing the SDK takes long enough to hold up every running call.
            await asyncio.to_thread(import_module, "gateway.signin.routes")
        from gateway.signin.routes import SignInRoutes

        if not self.config.has_account_page:
            return None
        if self._sign_in_routes is None or self._sign_in_routes.runtime is not self.runtime:
            self._sign_in_routes = SignInRoutes(self.runtime, self.vault)
        return self._sign_in_routes

    async def follow(self, watch: Watch, load: Callable[[], Config]) -> None:
        """Reload when the config or the pins change, and keep trying if they could not be read."""
        watch.add(pin_file(self.config))
        await self._holders.save()
        retry_in: float | None = None
        while True:
            await watch.change(retry_in)
            try:
                await self.reload(load)
            except Exception:  # This edit may be the one that revokes a key.
                self._note_rejection(_OWN_FAILURE)
                log.exception("config.rejected", reason=_OWN_FAILURE)
            reasons = " ".join([self.rejected or "", *(each.reason for each in self.config.origin.disabled)])
            may_pass = any(words in reasons for words in (_OWN_FAILURE, *_PASSING))
            retry_in = min(2 * retry_in if retry_in else FIRST_RETRY, LAST_RETRY) if may_pass else None

    @asynccontextmanager
    async def serving_http(self, listening: socket.socket) -> AsyncIterator[None]:
        listener = HttpServer(self._front, self._current, self.activity, listening)
        self._start_serving()
        await listener.start()
        try:
            yield
        finally:
            await self._drain(listener)
            await listener.close(1)

    @asynccontextmanager
    async def serving_stdio(self, context: RequestContext) -> AsyncIterator[StdioFront]:
        front = StdioFront(self._current, self._dispatcher, self.budget, context)
        self._start_serving()
        try:
            yield front
        finally:
            await asyncio.sleep(0)  # The last lines read become requests.
            await self._drain(None)
            await front.finish(self.config.server.drain_timeout)

    def _start_serving(self) -> None:
        self._tasks.spawn(self._keep_indexes_built())
        self._tasks.spawn(self.store.bus.run())

    async def _drain(self, listener: HttpServer | None) -> None:
        self._dispatcher.begin_drain()
        try:
            async with asyncio.timeout(self.config.server.drain_timeout):
                if listener:
                    await listener.stop_accepting()
                await self._dispatcher.drain()
                # A proxy may be sending its next request on the connection whose reply has just ended.
                while listener and (await listener.linger() or self._dispatcher.open):
                    await self._dispatcher.drain()
                if listener:
                    await listener.finish_writing()
        except TimeoutError:
            log.warning("drain.timed_out", cancelled=len(self._dispatcher.open))
        finally:
            await self._dispatcher.close()

    async def __aenter__(self) -> Self:
        """Learn who holds each key, which may need Redis, before anyone is let in."""
        if holders := await self._holders.under(config := self.config):
            runtime = Runtime(config, self.pool, self.store, self.runtime, holders)
            self._swap_in(runtime, self.pool.plan(config, self._pins), self._pins, holders)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._tasks.cancel()
        await self._listeners.close()
        await self.runtime.views.close()
        await self.script_workers.close()
        await self.pool.close()
        await self.approvals.close()
        await self._webhooks.close()
        await self.budget.workers.close()
        await self.store.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)
        flush_logs()


def _tracer(config: Config) -> "Tracer | None":
    if not config.telemetry.traces:
        return None
    try:
        from gateway.telemetry.traces import Tracer
    except ImportError:
        raise ConfigError('`telemetry.traces` needs an extra: pip install "toolway[traces]"') from None
    return Tracer(config.telemetry.traces)


def _changes_nothing(new: Config, old: Config) -> bool:
    """The order of entries counts. A file of trusted certificates may have changed under the same name."""
    rereads_a_file = new.access and new.access.jwt and new.access.jwt.ca_file
    return not rereads_a_file and new == old and repr(new) == repr(old)


def _fixed_at_start(config: Config) -> dict[str, object]:
    return {
        "redis": config.redis,
        "server.state_dir": config.server.state_dir,
        "server.encryption_key": config.server.encryption_key,
        "telemetry.traces": config.telemetry.traces,
    }
