"""A retry that reaches another replica than the one where its request is parked."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from gateway.protocol.codec import Json
from gateway.protocol.errors import INTERNAL_ERROR, InvalidParams, RpcError
from gateway.server.caller import Sink
from gateway.server.parking import UNKNOWN_STATE, Parking, Retry
from gateway.server.replicas import Replicas
from gateway.store import StoreError
from gateway.tasks import Tasks

CHECK_INTERVAL = 2.0
# Redis counts a replica whose machine has vanished as listening for minutes, so silence must end the wait.
MAX_UNANSWERED_CHECKS = 5

OWNER_GONE = (
    "The replica that held this request has stopped or cannot be reached. Nothing was run again; "
    "the outcome of what the request had already started is unknown."
)


@dataclass
class _Forwarded:
    sink: Sink
    outcome: asyncio.Future[Json] = field(default_factory=asyncio.Future)
    unanswered_checks: int = 0


@dataclass
class _RemoteSink(Sink):
    replicas: Replicas
    replica: str
    ticket: str

    def send(self, message: Json) -> None:
        self.replicas.post(self.replica, "retry.message", {"ticket": self.ticket, "message": message})

    def finish(self, outcome: Json) -> None:
        self.replicas.post(self.replica, "retry.outcome", {"ticket": self.ticket, **outcome}, vital=True)


class Forwarding:
    def __init__(self, replicas: Replicas, parking: Parking) -> None:
        self._replicas, self._parking = replicas, parking
        self._forwarded: dict[str, _Forwarded] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self.tasks = Tasks()
        replicas.handlers |= {
            "retry": self._on_retry,
            "retry.check": self._on_check,
            "retry.alive": self._on_alive,
            "retry.cancel": self._on_cancel,
            "retry.message": self._on_message,
            "retry.outcome": self._on_outcome,
        }

    async def resume(self, owner: str, retry: Retry, sink: Sink) -> Json:
        if owner == self._replicas.name:
            return await self._parking.resume(retry, sink)
        if not self._replicas.several:
            raise InvalidParams(UNKNOWN_STATE)
        ticket = self._replicas.new_id()
        forwarded = self._forwarded[ticket] = _Forwarded(sink)
        try:
            if await self._replicas.send(owner, "retry", {"ticket": ticket, "retry": retry}):
                await self._wait(owner, ticket, forwarded)
        finally:
            del self._forwarded[ticket]
            if not forwarded.outcome.done():
                self._replicas.post(owner, "retry.cancel", {"ticket": ticket})
        if not forwarded.outcome.done():
            raise InvalidParams(OWNER_GONE)
        if "error" in (outcome := forwarded.outcome.result()):
            raise RpcError.of(outcome["error"])
        return dict(outcome["result"])

    async def _wait(self, owner: str, ticket: str, forwarded: _Forwarded) -> None:
        """Until the outcome has come, or its owner is gone."""
        while not (await asyncio.wait([forwarded.outcome], timeout=CHECK_INTERVAL))[0]:
            forwarded.unanswered_checks += 1
            if forwarded.unanswered_checks > MAX_UNANSWERED_CHECKS:
                return
            with suppress(StoreError):  # The call runs on, and Redis may be back before it ends.
                if not await self._replicas.send(owner, "retry.check", {"ticket": ticket}):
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

    def _on_retry(self, body: Json) -> None:
        if body["ticket"] not in self._serving:  # A publication is repeated if its connection breaks.
            task = self._serving[body["ticket"]] = self.tasks.spawn(self._serve(body))
            task.add_done_callback(lambda _: self._serving.pop(body["ticket"]))

    async def _serve(self, body: Json) -> None:
        sink = _RemoteSink(self._replicas, body["sender"], body["ticket"])
        try:
            sink.finish({"result": await self._parking.resume(Retry(*body["retry"]), sink)})
        except RpcError as error:
            sink.finish({"error": error.body()})
        except StoreError as error:
            sink.finish({"error": RpcError(INTERNAL_ERROR, str(error)).body()})

    def _on_check(self, body: Json) -> None:
        if body["ticket"] in self._serving:
            self._replicas.post(body["sender"], "retry.alive", {"ticket": body["ticket"]})
        else:  # The retry, or its outcome, was lost on the way.
            _RemoteSink(self._replicas, body["sender"], body["ticket"]).finish(
                {"error": InvalidParams(UNKNOWN_STATE).body()}
            )

    def _on_cancel(self, body: Json) -> None:
        if body["ticket"] in self._serving:
            self._serving[body["ticket"]].cancel()
