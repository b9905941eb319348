"""All that the gateway builds from a config, in one object that a reload replaces whole."""

from collections.abc import Collection

from gateway.access.admission import Admission
from gateway.access.holders import Holders
from gateway.access.identity import Gatekeeper
from gateway.config import Config
from gateway.metatools.saved import SavedResults
from gateway.protocol.caller import RequestContext
from gateway.routing.views import PATIENCE, View, Views
from gateway.store import Quota, Store
from gateway.store.notes import Notes
from gateway.upstreams.pool import Pool


class Runtime:
    """A config and what follows from it. Building one changes nothing else, so a failure leaves no trace.

    ``previous`` is the runtime that it will replace, which hands on what is slow to make again.
    """

    def __init__(
        self, config: Config, pool: Pool, store: Store, previous: "Runtime | None", holders: Holders
    ) -> None:
        self.config, self.pool, saved = config, pool, config.saved_results
        self.admission = Admission(config)
        self.gatekeeper: Gatekeeper = Gatekeeper(
            config, pool.vault, previous.gatekeeper if previous else None, holders
        )
        self.views: Views = Views(config, pool, previous.views if previous else None)
        self.always_allowed = Notes("always-allowed", store, config.server.state_dir)
        self.saved = SavedResults(store, Quota(saved.ttl, saved.max_caller_bytes, saved.max_total_bytes))


class Current:
    """Holds the runtime that is in force.

    The parts that outlive a reload keep this and read ``runtime`` whenever they need a setting, so that
    one assignment changes the config for all of them.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def replace(self, runtime: Runtime) -> None:
        self.runtime = runtime

    async def settled_view(
        self, context: RequestContext, upstreams: Collection[str] | None = None, patience: float = PATIENCE
    ) -> View:
        """Wait briefly for a view's upstreams to start, and return it as the config then has it."""
        while True:
            runtime = self.runtime
            await runtime.views.of(context).settle(upstreams, patience)
            if runtime is self.runtime:
                return runtime.views.of(context)
