"""The seam between an upstream instance and the protocol that its server speaks.

A backend turns "what do you offer?" and "run this" into its own protocol. Everything else is done
above it, once for all backends: filters, names, pins, policy, limits, retrying a failed listing and
reloading. Listings and results have MCP's shapes, because clients receive them, but nothing here is
JSON-RPC: there are no ids, no handshake and no notifications.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.catalog.listing import RawListing
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.headers import Marks

# The parameters with which a client resumes a request after it has answered the server's questions.
RESUMING = ("requestState", "inputResponses")

OnUpdate = Callable[[Json], None]


@dataclass(slots=True)
class Request:
    """One operation that a caller wants from an upstream.

    A backend that lists only tools receives only ``tools/call``, and needs only ``name``,
    ``arguments`` and ``caller``. The caller travels with each request, so that a backend chooses
    credentials and forwarded headers for that request, and not once for a connection.
    """

    method: str
    params: Json  # These use the upstream's own names, and lack the ``_meta`` keys of the client's hop.
    caller: Caller
    on_progress: Callable[[Json], None]
    marks: Marks = field(default_factory=dict)  # The arguments that the tool also wants as headers.
    # Whether the caller made this very request, and so can take an ``input_required`` result as it is.
    direct: bool = True

    @property
    def name(self) -> str:
        """The upstream's own name for the tool or prompt."""
        return str(self.params["name"])

    @property
    def arguments(self) -> Json:
        return self.params.get("arguments") or {}


@dataclass(frozen=True, slots=True)
class Subscription:
    """One listener's interest in a resource. It outlives reconnections, until it is cancelled."""

    tried: asyncio.Event  # It is set once the upstream has accepted, or has failed to for the first time.
    cancel: Callable[[], None]


class Backend(ABC):
    """Speaks one protocol to one instance of an upstream. Its constructor does no I/O and cannot fail.

    Its errors are those of ``protocol/errors.py``: ``Unavailable`` if a request cannot have run,
    and ``OutcomeUnknown`` if it may have.
    """

    @abstractmethod
    async def list(self, previous: RawListing | None) -> RawListing:
        """Return what the upstream offers now. The instance retries a failure, with back-off."""

    @abstractmethod
    async def call(self, request: Request) -> Json:
        """Run the request and return its result. Cancelling the task cancels the request."""

    async def watch(self, caller: Caller, uri: str, on_update: OnUpdate) -> Subscription:
        """Report each change of a resource. It is asked only of a backend whose listing offers that."""
        raise RpcError(METHOD_NOT_FOUND, "The server offers no subscriptions.")

    @abstractmethod
    async def close(self) -> None:
        """Release every process, connection and task."""
