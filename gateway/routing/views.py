"""A view: one endpoint as one policy sees it, with its route and caller values filled in."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from weakref import WeakValueDictionary

from gateway.access.policy import Policy
from gateway.catalog.catalog import Catalog, Visibility
from gateway.catalog.listing import Listing
from gateway.catalog.tools import Tool
from gateway.config import Config
from gateway.config.endpoint import EndpointSettings
from gateway.metatools.definitions import InvalidInput, Search
from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import Json
from gateway.protocol.errors import Refused
from gateway.search import has_terms
from gateway.search.cache import EndpointSearch, Found, SearchCaches
from gateway.search.skills import find_skills
from gateway.upstreams.instance import Instance
from gateway.upstreams.pool import Pool

MAX_VIEWS = 2048
# How long after an upstream began to start a list or a search still waits for it.
PATIENCE = 8.0


class View:
    """The instances and the catalog that serve callers with the same endpoint, policy and values.

    It lasts until the next reload, and holds only the upstreams that its policy reaches, so a change to
    any other costs it nothing. Its catalog is made on first use, and again after a listing changes.
    """

    def __init__(
        self,
        config: Config,
        context: RequestContext,
        pool: Pool,
        search: EndpointSearch,
        visibility: Visibility,
    ) -> None:
        self.config = config
        self.endpoint = config.endpoints[context.endpoint]
        self.read_only = self.endpoint.read_only or context.identity.read_only
        self.settings = config.tool_search_of(self.endpoint)
        self.instances: dict[str, Instance] = {}
        self.stand_ins: set[str] = set()  # The upstreams whose instance here may list, but not be called.
        self.followed: set[tuple[str, object]] = (
            set()
        )  # The name and key of each instance that matters to it.
        self.refused: dict[str, str] = {}
        self.created = time.monotonic()
        self._context, self._pool, self._search, self._visibility = context, pool, search, visibility
        self._owner = pool.listing_owner(context)
        policy = Policy(context.identity)
        self.upstreams = [name for name in config.upstreams_of(self.endpoint) if policy.reaches(name)]
        for name in self.upstreams:
            try:
                self._use(pool.instance_to_list(name, context))
            except Refused as refusal:
                self.refused[name] = refusal.message

    def _use(self, instance: Instance) -> None:
        name = instance.name
        if instance is not self.instances.get(name):
            self.instances[name] = instance
            self.followed.add((name, instance.key))
            self.stand_ins.discard(name)
            if self._pool.is_stand_in(instance):
                self.stand_ins.add(name)
                self.followed.add((name, self._pool.key_of(name, self._context)))
            self.forget_catalog()

    @cached_property
    def catalog(self) -> Catalog:
        listings = [found for each in self.instances.values() if (found := each.listing_for(self._owner))]
        return Catalog(listings, self._visibility)

    def forget_catalog(self) -> None:
        self.__dict__.pop("catalog", None)
        self.__dict__.pop("searched", None)

    @cached_property
    def searched(self) -> dict[str, str]:
        """Return the upstreams that are behind the meta-tools, with their descriptions."""
        settings, own = (
            self.config.upstreams,
            {each.upstream: each.description for each in self.catalog.listings},
        )
        return {
            name: settings[name].description or own.get(name, "")
            for name in self.upstreams
            if "*" not in settings[name].expose
        }

    @cached_property
    def has_meta_tools(self) -> bool:
        every = self.config.upstreams_of(self.endpoint)
        return not every or any("*" not in self.config.upstreams[name].expose for name in every)

    async def settle(self, upstreams: Iterable[str] | None = None, patience: float = PATIENCE) -> None:
        """Wait briefly for the upstreams that are still on their first attempt to start."""
        for name in self.upstreams if upstreams is None else upstreams:
            if (instance := self.instances.get(name)) and not instance.settled.is_set():
                await instance.wait_until_settled(patience)
            # Only now is it known whether a stand-in works, and whether its listing is true for this caller.
            if name in self.stand_ins and not self.instances[name].closed:
                with suppress(Refused):
                    self._use(self._pool.instance_to_list(name, self._context))
                if self.instances[name] is not instance:
                    await self.instances[name].wait_until_settled(patience)

    async def start_own_instance(self, upstream: str, patience: float = PATIENCE) -> bool:
        """Replace a stand-in before a call. If there was one, the call must find its target again."""
        if upstream not in self.stand_ins:
            return False
        if not self.instances[upstream].closed:
            self._use(self._pool.instance(upstream, self._context))
            await self.instances[upstream].wait_until_settled(patience)
        return True

    def unavailable(self) -> dict[str, str]:
        """Return the upstreams that cannot be used now, and why."""
        reasons = {}
        for name in self.upstreams:
            instance = self.instances.get(name)
            if instance is None:
                reasons[name] = self.refused[name]
            elif instance.not_connected:
                reasons[name] = f"Its server [{name}] is not connected: {instance.not_connected}"
            elif instance.failure:
                reasons[name] = f"Its server [{name}] is down: {instance.failure}."
            elif not instance.listing:
                reasons[name] = f"Its server [{name}] is still starting."
        return reasons

    def links_to_connect(self) -> dict[str, str]:
        """Return the link of each personal upstream that this caller has yet to connect."""
        instances = (self.instances[name] for name in self.upstreams if name in self.instances)
        return {each.name: each.personal.link() for each in instances if each.personal and each.not_connected}

    async def find(self, query: str, server: str, count: int) -> Found:
        upstream = self._upstream_called(server) if server else ""
        await self.settle([upstream] if upstream else self.searched)
        while True:
            # An upstream that comes up meanwhile would be neither searched nor reported as unavailable.
            missing = self.unavailable().keys()
            found = await self._rank(query, upstream, count)
            if not missing or missing <= self.unavailable().keys():
                return found

    async def _rank(self, query: str, upstream: str, count: int) -> Found:
        catalog, shared = self.catalog, _shared_listings(self.config, self.endpoint, self._pool)
        if not catalog.has_masks:
            await asyncio.to_thread(catalog.masks)
        if not has_terms(query):
            return Found(catalog.searchable_in(upstream)[:count], weak=False)
        return await self._search.find(catalog, shared, query, upstream, count)

    async def find_skills(self, query: str, server: str) -> list[Json]:
        catalog, upstream = self.catalog, self._upstream_called(server) if server else ""
        listings = [each for each in catalog.listings if each.skills and upstream in ("", each.upstream)]
        if not (listings and has_terms(query)):
            return []
        resources = catalog.resources
        return [
            {
                "name": skill.name,
                "description": skill.description[:250],
                "uri": resources.publish_skill(skill)["uri"],
            }
            for skill in await find_skills(listings, resources.skills, query, self.settings.ranking)
        ]

    def _upstream_called(self, server: str) -> str:
        names = {self.config.prefix_of(name).lower(): name for name in self.upstreams}
        names |= {name.lower(): name for name in self.upstreams}
        if server not in self.upstreams and server.lower() not in names:
            raise InvalidInput(
                f"server: there is none named [{server[:50]}]; there are {', '.join(self.searched)}",
                Search.shape,
            )
        return server if server in self.upstreams else names[server.lower()]


def _keeps(endpoint: EndpointSettings, policy: Policy, tool: Tool) -> bool:
    return (
        (tool.read_only or not (endpoint.read_only or policy.read_only))
        and tool.names.path_granted_by(endpoint.include)
        and not tool.names.path_restricted_by(endpoint.exclude)
        and policy.permits(tool.names)
    )


def _shared_listings(config: Config, endpoint: EndpointSettings, pool: Pool) -> list[Listing]:
    """Return the endpoint's listings that do not depend on a route or a caller, whoever may see them."""
    names = set(config.upstreams_of(endpoint))
    return [each.listing for each in pool.shared_instances() if each.listing and each.name in names]


class Views:
    """Keeps the views of one config, so that a call finds its own in one look-up."""

    def __init__(self, config: Config, pool: Pool, previous: "Views | None") -> None:
        self._config, self._pool = config, pool
        self._searches: SearchCaches = (
            previous._searches if previous else SearchCaches(config.server.state_dir)
        )
        self._views: dict[tuple[object, ...], View] = {}
        self._visibilities: WeakValueDictionary[tuple[object, ...], Visibility] = WeakValueDictionary()
        self._templated = {
            name: [each for each in config.upstreams_of(endpoint) if config.upstreams[each].blanks]
            for name, endpoint in config.endpoints.items()
        }

    def of(self, context: RequestContext) -> View:
        if (templated := self._templated.get(context.endpoint)) is None:
            raise Refused("This endpoint has been removed.")
        identity = context.identity
        owner = self._pool.listing_owner(context) if self._config.access else None
        key: tuple[object, ...] = (context.endpoint, identity.allow, identity.deny, identity.read_only, owner)
        if templated:
            key += tuple(self._instance_key(name, context) for name in templated)
        view = self._views.get(key)
        if view is None or (view.refused and time.monotonic() - view.created > 1):
            search, visibility = self._search_of(context.endpoint), self._visibility(context)
            view = self._views[key] = View(self._config, context, self._pool, search, visibility)
            if len(self._views) > MAX_VIEWS:
                del self._views[next(iter(self._views))]
        return view

    def _search_of(self, endpoint: str) -> EndpointSearch:
        return self._searches.of(endpoint, self._config.tool_search_of(self._config.endpoints[endpoint]))

    def _visibility(self, context: RequestContext) -> Visibility:
        identity = context.identity
        key = (context.endpoint, identity.allow, identity.deny, identity.read_only)
        if (visibility := self._visibilities.get(key)) is None:
            policy = Policy(context.identity)
            keeps = partial(_keeps, self._config.endpoints[context.endpoint], policy)
            visibility = self._visibilities[key] = Visibility(keeps, policy)
        return visibility

    def _instance_key(self, upstream: str, context: RequestContext) -> object:
        try:
            return self._pool.key_of(upstream, context)
        except Refused as refusal:
            return refusal.message

    def changed(self, instance: Instance) -> None:
        followed = instance.name, instance.key
        for key, view in [pair for pair in self._views.items() if followed in pair[1].followed]:
            view.forget_catalog()
            if instance.closed or instance.name in view.stand_ins:
                del self._views[key]

    async def build_indexes(self) -> None:
        """Build each endpoint's shared index, and let go of what no endpoint uses any more."""
        searches = {name: self._search_of(name) for name in self._config.endpoints}
        await self._searches.keep_only(list(searches.values()))
        for name, search in searches.items():
            await search.prepare(_shared_listings(self._config, self._config.endpoints[name], self._pool))

    async def close(self) -> None:
        await self._searches.keep_only([])
