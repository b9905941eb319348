"""A retry that reaches another replica than the one where its request is parked."""

import asyncio
from dataclasses import dataclass

from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams, RpcError
from gateway.server.exchange import Sink
from gateway.server.parking import UNKNOWN_STATE, Parking, Retry
from gateway.server.replicas import Replicas
from gateway.tasks import Tasks

CHECK_INTERVAL = 2.0


@dataclass
class _RemoteSink(Sink):
    replicas: Replicas
    replica: str
    ticket: str

    def send(self, message: Json) -> None:
        self.replicas.post(self.replica, "retry.message", {"ticket": self.ticket, "message": message})

    def finish(self, outcome: Json) -> None:
        self.replicas.post(self.replica, "retry.outcome", {"ticket": self.ticket, **outcome})


class Forwarding:
    def __init__(self, replicas: Replicas, parking: Parking) -> None:
        self._replicas, self._parking = replicas, parking
        self._forwarded: dict[str, tuple[Sink, asyncio.Future[Json]]] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self.tasks = Tasks()
        replicas.handlers |= {
            "retry": self._on_retry,
            "retry.check": self._on_check,
            "retry.cancel": self._on_cancel,
            "retry.message": self._on_message,
            "retry.outcome": self._on_outcome,
        }

    async def resume(self, owner: str, retry: Retry, sink: Sink) -> Json:
        if owner == self._replicas.name:
            return await self._parking.resume(retry, sink)
        ticket, outcome = self._replicas.new_id(), asyncio.get_running_loop().create_future()
        self._forwarded[ticket] = (sink, outcome)
        try:
            alive = await self._replicas.send(owner, "retry", {"ticket": ticket, "retry": retry})
            while alive and not (await asyncio.wait([outcome], timeout=CHECK_INTERVAL))[0]:
                alive = await self._replicas.send(owner, "retry.check", {"ticket": ticket})
        finally:
            del self._forwarded[ticket]
            if not outcome.done():
                self._replicas.post(owner, "retry.cancel", {"ticket": ticket})
        if not outcome.done():
            raise InvalidParams(UNKNOWN_STATE)
        if "error" in outcome.result():
            raise RpcError.of(outcome.result()["error"])
        return dict(outcome.result()["result"])

    def _on_message(self, body: Json) -> None:
        if body["ticket"] in self._forwarded:
            self._forwarded[body["ticket"]][0].send(body["message"])

    def _on_outcome(self, body: Json) -> None:
        if body["ticket"] in self._forwarded and not (outcome := self._forwarded[body["ticket"]][1]).done():
            outcome.set_result(body)

    def _on_retry(self, body: Json) -> None:
        task = self._serving[body["ticket"]] = self.tasks.spawn(self._serve(body))
        task.add_done_callback(lambda _: self._serving.pop(body["ticket"], None))

    async def _serve(self, body: Json) -> None:
        sink = _RemoteSink(self._replicas, body["sender"], body["ticket"])
        try:
            sink.finish({"result": await self._parking.resume(Retry(*body["retry"]), sink)})
        except RpcError as error:
            sink.finish({"error": error.body()})

    def _on_check(self, body: Json) -> None:
        if body["ticket"] not in self._serving:  # The retry, or its outcome, was lost on the way.
            _RemoteSink(self._replicas, body["sender"], body["ticket"]).finish(
                {"error": InvalidParams(UNKNOWN_STATE).body()}
            )

    def _on_cancel(self, body: Json) -> None:
        if body["ticket"] in self._serving:
            self._serving[body["ticket"]].cancel()
