"""Brings a request about a job to the replica that holds the job, and brings the outcome back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams, RpcError, StoreError
from gateway.server.caller import Sink, as_rpc_error
from gateway.store.bus import Bus, Topic
from gateway.tasks import Tasks

CHECK_INTERVAL = 2.0
# Redis counts a replica whose machine has vanished as listening for minutes, so silence must end the wait.
MAX_UNANSWERED_CHECKS = 5

OWNER_GONE = (
    "The replica that held this request has stopped or cannot be reached. Nothing was run again; "
    "the outcome of what the request had already started is unknown."
)
UNKNOWN_STATE = (
    "This requestState is unknown, used or expired. Nothing was run again; "
    "the outcome of what the request had already started is unknown."
)


@dataclass
class _Forwarded:
    """A request that this replica has sent on, and whose outcome it waits for."""

    sink: Sink
    outcome: asyncio.Future[Json] = field(default_factory=asyncio.Future)
    unanswered_checks: int = 0


@dataclass
class _RemoteSink(Sink):
    """Sends a resumed request's messages to the replica that its client is connected to."""

    messages: Topic
    replica: str
    ticket: str

    def send(self, message: Json) -> None:
        self.messages.post(self.replica, {"ticket": self.ticket, "message": message})


class Forwarding:
    """Owns the requests that this replica has sent to others, and those that it serves for them."""

    def __init__(self, bus: Bus, serve: Callable[[Json, Sink], Awaitable[Json]]) -> None:
        self._bus, self._serve_here = bus, serve
        self._forwarded: dict[str, _Forwarded] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self.tasks = Tasks()
        self._requests = bus.topic("retry", self._on_request)
        self._checks = bus.topic("retry.check", self._on_check)
        self._alive = bus.topic("retry.alive", self._on_alive)
        self._cancellations = bus.topic("retry.cancel", self._on_cancel)
        self._messages = bus.topic("retry.message", self._on_message)
        self._outcomes = bus.topic("retry.outcome", self._on_outcome)

    async def request(self, owner: str, request: Json, sink: Sink, *, repeatable: bool = False) -> Json:
        """A ``repeatable`` request is sent again if it, or its outcome, is lost on the way."""
        if owner == self._bus.name:
            return await self._serve_here(request, sink)
        if not self._bus.has_peers:
            raise InvalidParams(UNKNOWN_STATE)
        ticket = self._bus.new_id()
        forwarded = self._forwarded[ticket] = _Forwarded(sink)
        try:
            if await self._requests.send(owner, {"ticket": ticket, **request}):
                await self._wait(owner, ticket, forwarded)
        finally:
            del self._forwarded[ticket]
            if not forwarded.outcome.done():
                self._cancellations.post(owner, {"ticket": ticket})
        if not forwarded.outcome.done():
            raise InvalidParams(OWNER_GONE)
        if (outcome := forwarded.outcome.result()).get("lost") and repeatable:
            return await self.request(owner, request, sink, repeatable=True)
        if "error" in outcome:
            raise RpcError.of(outcome["error"])
        return dict(outcome["result"])

    async def _wait(self, owner: str, ticket: str, forwarded: _Forwarded) -> None:
        """Wait until the outcome has come, or the replica that holds the work is gone."""
        while not (await asyncio.wait([forwarded.outcome], timeout=CHECK_INTERVAL))[0]:
            forwarded.unanswered_checks += 1
            if forwarded.unanswered_checks > MAX_UNANSWERED_CHECKS:
                return
            with suppress(StoreError):  # The call runs on, and Redis may be back before it ends.
                if not await self._checks.send(owner, {"ticket": ticket}):
                    return

    def _on_alive(self, body: Json) -> None:
        if forwarded := self._forwarded.get(body["ticket"]):
            forwarded.unanswered_checks = 0

    def _on_message(self, body: Json) -> None:
        if forwarded := self._forwarded.get(body["ticket"]):
            forwarded.unanswered_checks = 0
            forwarded.sink.send(body["message"])

    def _on_outcome(self, body: Json) -> None:
        if (forwarded := self._forwarded.get(body["ticket"])) and not forwarded.outcome.done():
            forwarded.outcome.set_result(body)

    def _on_request(self, body: Json) -> None:
        if body["ticket"] not in self._serving:  # A publication is repeated if its connection breaks.
            task = self._serving[body["ticket"]] = self.tasks.spawn(self._serve(body))
            task.add_done_callback(lambda _: self._serving.pop(body["ticket"]))

    async def _serve(self, body: Json) -> None:
        sink = _RemoteSink(self._messages, body["sender"], body["ticket"])
        try:
            self._finish(body, {"result": await self._serve_here(body, sink)})
        except Exception as error:  # noqa: BLE001 (an unexpected one is logged)
            self._finish(body, {"error": as_rpc_error(error, "a forwarded request").body()})

    def _on_check(self, body: Json) -> None:
        if body["ticket"] in self._serving:
            self._alive.post(body["sender"], {"ticket": body["ticket"]})
        else:  # The request, or its outcome, was lost on the way.
            self._finish(body, {"error": InvalidParams(UNKNOWN_STATE).body(), "lost": True})

    def _finish(self, request: Json, outcome: Json) -> None:
        self._outcomes.post(request["sender"], {"ticket": request["ticket"], **outcome}, vital=True)

    def _on_cancel(self, body: Json) -> None:
        if body["ticket"] in self._serving:
            self._serving[body["ticket"]].cancel()
