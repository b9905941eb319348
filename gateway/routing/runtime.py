"""All that the gateway builds from a config, in one object that a reload replaces whole."""

from gateway.access.admission import Admission
from gateway.access.identity import Gatekeeper
from gateway.config import Config


class Runtime:
    """A config and what follows from it. Building one changes nothing else, so a failure leaves no trace."""

    def __init__(self, config: Config, previous: "Runtime | None") -> None:
        self.config = config
        self.admission = Admission(config)
        self.gatekeeper: Gatekeeper = Gatekeeper(config, previous.gatekeeper if previous else None)


class Current:
    """Holds the runtime that is in force.

    The parts that outlive a reload keep this and read ``runtime`` whenever they need a setting, so that
    one assignment changes the config for all of them.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def replace(self, runtime: Runtime) -> None:
        self.runtime = runtime
