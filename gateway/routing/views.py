"""A view: one endpoint as one policy sees it, with its route and caller values filled in."""

import time
from collections.abc import Iterable
from functools import cached_property
from weakref import WeakValueDictionary

from gateway.access.policy import Policy
from gateway.catalog.catalog import Catalog
from gateway.catalog.tools import Tool
from gateway.config import Config
from gateway.config.fields import matcher
from gateway.metatools.definitions import InvalidInput, Search
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.errors import Refused
from gateway.search import has_terms
from gateway.search.cache import IndexCache
from gateway.upstreams.instance import Instance
from gateway.upstreams.pool import Pool

MAX_VIEWS = 2048
# How long after an upstream began to start a list or a search still waits for it.
PATIENCE = 8.0

Catalogs = WeakValueDictionary[tuple[object, ...], Catalog]


class View:
    """The instances and the catalog that serve callers with the same endpoint, policy and values.

    It lasts until the next reload. Its catalog is built on first use, and again after a listing changes.
    """

    def __init__(
        self, config: Config, context: RequestContext, pool: Pool, indexes: IndexCache, catalogs: Catalogs
    ) -> None:
        self.config = config
        self.endpoint = config.endpoints[context.endpoint]
        self.settings = config.tool_search_of(self.endpoint)
        self.policy = Policy(context.identity)
        self.instances: dict[str, Instance] = {}
        self.refused: dict[str, str] = {}
        self.created = time.monotonic()
        self._owner = pool.listing_owner(context)
        every = config.upstreams_of(self.endpoint)
        self.upstreams = [name for name in every if self.policy.reaches(name)]
        for name in every:
            # One that is running anyway is included even if hidden, so that all policies share an index.
            if name in self.upstreams or not config.upstreams[name].blanks:
                try:
                    self.instances[name] = pool.instance(name, context)
                except Refused as refusal:
                    self.refused[name] = refusal.message
        self._indexes, self._catalogs = indexes, catalogs
        self._terms = (context.endpoint, context.identity.allow, context.identity.deny)

    @cached_property
    def catalog(self) -> Catalog:
        listings = [found for each in self.instances.values() if (found := each.listing_for(self._owner))]
        key = (*self._terms, *map(id, listings))
        catalog = self._catalogs.get(key) or Catalog(listings, self._keeps, self.policy.permits)
        self._catalogs[key] = catalog
        return catalog

    def forget_catalog(self) -> None:
        self.__dict__.pop("catalog", None)

    def _keeps(self, tool: Tool) -> bool:
        endpoint, path = self.endpoint, f"{tool.upstream}/{tool.original}"
        return (
            (tool.read_only or not endpoint.read_only)
            and bool(matcher(endpoint.include)(path))
            and not matcher(endpoint.exclude)(path)
            and self.policy.permits(tool.upstream, tool.original, aliases=[tool.short_name])
        )

    @cached_property
    def searched(self) -> dict[str, str]:
        """Return the upstreams that are behind the meta-tools, with their descriptions."""
        settings = self.config.upstreams
        return {
            name: settings[name].description for name in self.upstreams if "*" not in settings[name].expose
        }

    @cached_property
    def has_meta_tools(self) -> bool:
        every = self.config.upstreams_of(self.endpoint)
        return not every or any("*" not in self.config.upstreams[name].expose for name in every)

    async def settle(self, upstreams: Iterable[str] | None = None, patience: float = PATIENCE) -> None:
        """Wait briefly for the upstreams that are still on their first attempt to start."""
        for name in self.upstreams if upstreams is None else upstreams:
            instance = self.instances.get(name)
            if instance and name in self.upstreams and not instance.settled.is_set():
                await instance.wait_until_settled(patience)

    def unavailable(self) -> dict[str, str]:
        """Return the upstreams that cannot be used now, and why."""
        reasons = {}
        for name in self.upstreams:
            instance = self.instances.get(name)
            if instance is None:
                reasons[name] = self.refused[name]
            elif instance.failure:
                reasons[name] = f"Its server [{name}] is down: {instance.failure}."
            elif not instance.listing:
                reasons[name] = f"Its server [{name}] is still starting."
        return reasons

    async def find(self, query: str, server: str, count: int) -> list[Tool]:
        upstream = self._upstream_called(server) if server else ""
        await self.settle([upstream] if upstream else self.searched)
        catalog = self.catalog
        if not has_terms(query):
            return [tool for tool in catalog.searchable if upstream in ("", tool.upstream)][:count]
        return (await self._indexes.index_of(catalog)).rank(catalog, query, upstream, count)

    def _upstream_called(self, server: str) -> str:
        names = {self.config.prefix_of(name).lower(): name for name in self.upstreams}
        names |= {name.lower(): name for name in self.upstreams}
        if server not in self.upstreams and server.lower() not in names:
            raise InvalidInput(
                f"server: there is none named [{server[:50]}]; there are {', '.join(self.searched)}",
                Search.shape,
            )
        return server if server in self.upstreams else names[server.lower()]

    async def build_index(self) -> None:
        if self.catalog.searchable:
            await self._indexes.index_of(self.catalog)


class Views:
    """Keeps the views of one config, so that a call finds its own in one look-up."""

    def __init__(self, config: Config, pool: Pool, previous: "Views | None") -> None:
        self._config, self._pool = config, pool
        self._indexes: dict[str, IndexCache] = (
            previous._indexes if previous else {name: IndexCache(name) for name in ("hybrid", "keyword")}
        )
        self._views: dict[tuple[object, ...], View] = {}
        self._catalogs: Catalogs = WeakValueDictionary()
        self._templated = {
            name: [each for each in config.upstreams_of(endpoint) if config.upstreams[each].blanks]
            for name, endpoint in config.endpoints.items()
        }

    def of(self, context: RequestContext) -> View:
        if (templated := self._templated.get(context.endpoint)) is None:
            raise Refused("This endpoint has been removed.")
        identity = context.identity
        owner = self._pool.listing_owner(context) if self._config.access else None
        key: tuple[object, ...] = (context.endpoint, identity.allow, identity.deny, owner)
        if templated:
            key += tuple(self._instance_key(name, context) for name in templated)
        view = self._views.get(key)
        if view is None or (view.refused and time.monotonic() - view.created > 1):
            ranking = self._config.tool_search_of(self._config.endpoints[context.endpoint]).ranking
            view = self._views[key] = View(
                self._config, context, self._pool, self._indexes[ranking], self._catalogs
            )
            if len(self._views) > MAX_VIEWS:
                del self._views[next(iter(self._views))]
        return view

    async def build_indexes(self) -> None:
        """Build the search index of each endpoint that is the same for all callers."""
        shared = [name for name, templated in self._templated.items() if not templated]
        for view in [self.of(RequestContext(ANYONE, name, {})) for name in shared]:
            await view.build_index()

    def _instance_key(self, upstream: str, context: RequestContext) -> object:
        try:
            return self._pool.key_of(upstream, context)
        except Refused as refusal:
            return refusal.message

    def changed(self, instance: Instance) -> None:
        for key, view in list(self._views.items()):
            if view.instances.get(instance.name) is instance:
                view.forget_catalog()
                if instance.closed:
                    del self._views[key]
