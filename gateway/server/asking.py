"""Asking a legacy client: a request on the call's own stream, answered in a message of its own."""

import asyncio

from gateway.protocol import errors, messages
from gateway.protocol.codec import Json, value_of
from gateway.protocol.errors import Refused, RpcError
from gateway.protocol.messages import Message
from gateway.protocol.questions import is_answer
from gateway.server.caller import ClientCaller
from gateway.server.eras import BadRequest
from gateway.server.replicas import Replicas
from gateway.store import StoreError


class LegacyQuestions:
    timeout: float

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._waiting: dict[tuple[str, str | None, str], asyncio.Future[Json]] = {}
        replicas.handlers["answer"] = self._deliver

    async def ask(self, exchange: ClientCaller, method: str, params: Json) -> Json:
        if exchange.sink.closed:
            raise Refused("The client has left, so it cannot be asked.")
        question_id = self._replicas.new_id()
        key = (exchange.context.identity.id, exchange.session, question_id)
        waiting = self._waiting[key] = asyncio.get_running_loop().create_future()
        exchange.sink.send(messages.request(question_id, method, params))
        try:
            async with asyncio.timeout(self.timeout):
                reply = await waiting
        except TimeoutError:
            raise Refused(f"The client did not answer within {self.timeout:g} s.") from None
        finally:
            del self._waiting[key]
            if waiting.cancelled():
                exchange.notify(messages.CANCELLED, {"requestId": question_id})
        if reply["error"] is not None:
            raise RpcError.of(reply["error"])
        if not is_answer(method, answer := reply["result"]):
            raise RpcError(errors.INVALID_PARAMS, f"The client's answer to {method} is malformed.")
        return dict(answer)

    async def answer(self, identity: str, session: str | None, message: Message) -> None:
        result = {key: value_of(value) for key, value in (message.result or {}).items()}
        reply = {"key": [identity, session, message.id], "result": result, "error": message.error}
        if (owner := self._replicas.owner_of(message.id)) == self._replicas.name:
            self._deliver(reply)
        elif owner:
            try:
                await self._replicas.send(owner, "answer", reply)
            except StoreError as error:  # Only the status can tell the client that its answer did not arrive.
                raise BadRequest(errors.INTERNAL_ERROR, str(error), status=503) from None

    def _deliver(self, reply: Json) -> None:
        if (waiting := self._waiting.get(tuple(reply["key"]))) and not waiting.done():
            waiting.set_result(reply)
