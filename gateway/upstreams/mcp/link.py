"""JSON-RPC on one process or session: pairs requests with replies, and routes all other messages."""

import asyncio
import itertools
import re
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

import structlog
from msgspec import Raw

from gateway.protocol import errors, messages
from gateway.protocol.account import LARGE, Given
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, MalformedJson, decode_leniently, decoder, deeper_than, value_of
from gateway.protocol.errors import LimitReached, OutcomeUnknown, Rejected, RpcError
from gateway.protocol.framing import Oversized
from gateway.protocol.mending import read_reply
from gateway.protocol.messages import (
    LOG_LEVELS,
    MAX_DEPTH,
    MESSAGE,
    SERVER_INFO_KEY,
    Message,
    RequestId,
    object_in,
)
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.tasks import Tasks
from gateway.telemetry.redaction import redact_value
from gateway.upstreams.backend import Host
from gateway.upstreams.mcp.questions import OpenQuestions
from gateway.upstreams.transports.base import NO_HEADERS, MakeTransport, OnProgress, Pending

log = structlog.get_logger()

MAX_REQUEST_SECONDS = 3600
# How long a cancelled or timed-out call is taken to be still running.
ABANDONED_SECONDS = 300

_NUMBER = re.compile(r"[0-9]{1,18}")
_ANSWER_START = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"(?:result|error)"\s*:\s*\{')
_NOT_JSON_RPC = "it is not JSON-RPC 2.0"
_ARRAY = decoder(list[Raw])
_ARRAY_START = re.compile(rb"\s*\[\s*\{")


class Link:
    """Owns one transport, the terms agreed on it, and the requests that wait for replies.

    A link is used once. After ``retire``, ``reject`` or ``lost`` it takes no further request, and its
    connection makes a new one. Only the link's own methods change its state.
    """

    def __init__(
        self, host: Host, make_transport: MakeTransport, on_change: Callable[[str, Json], None]
    ) -> None:
        """``on_change`` is given each notification that a list or a resource has changed."""
        self.host, self._on_change = host, on_change
        self.version = self.instructions = ""
        self.modern = False
        self.server_info: dict[str, str] = {}
        self.capabilities: Json = {}
        self.shared = False  # Whether other replicas use the same session.
        self.silent = False  # A call timed out, and no message has come since.
        self.failure: str | None = None
        self.rejected = False
        self.ended = asyncio.Event()
        self.tasks, self._cancellations = Tasks(), Tasks()
        self.questions = OpenQuestions(host, self.tasks, self.post, self._count_question)
        self._log_level: str | None = None
        self._name = secrets.token_hex(8)
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._pending: dict[RequestId | None, Pending] = {}
        self._abandoned: dict[tuple[str, str | None], float] = {}
        self._identities: set[str] = set()  # The first two that have made calls on it.
        self.transport = make_transport(self)

    @property
    def state(self) -> str | None:
        """A name for the process or session in which the server keeps state, or None if it keeps none."""
        transport = self.transport
        if self.host.settings.stateless or (transport.has_streams and not transport.session):
            return None
        return transport.session if self.shared else self._name

    def agree(self, version: str, greeting: Json) -> None:
        """Record the outcome of the handshake."""
        self.version = self.transport.version = version
        self.modern = version == MODERN
        self.capabilities = object_in(greeting, "capabilities")
        instructions = value_of(greeting.get("instructions"))
        self.instructions = instructions if isinstance(instructions, str) else ""
        info = object_in(greeting, "serverInfo") or object_in(object_in(greeting, "_meta"), SERVER_INFO_KEY)
        self.server_info = {key: info[key] for key in ("title", "description") if type(info.get(key)) is str}

    def share(self, session: str | None) -> None:
        """Use a session together with other replicas, or with None, stop using it."""
        self.transport.session, self.shared = session, session is not None
        self._ids = itertools.count(secrets.randbelow(2**52))  # The replicas' request ids must not collide.

    async def lower_log_level(self, caller: Caller, wanted: str) -> None:
        """A legacy session has one level, the lowest that anyone wants. ``Caller.relay`` filters the rest."""
        level = "debug" if self.shared else wanted  # Other replicas set it too.
        low_enough = LOG_LEVELS[: LOG_LEVELS.index(level) + 1]
        if "logging" in self.capabilities and self._log_level not in low_enough:
            self._log_level = level
            with suppress(RpcError):
                await self.request("logging/setLevel", {"level": level}, caller)

    async def request(
        self,
        method: str,
        params: Json,
        caller: Caller | None = None,
        on_progress: OnProgress | None = None,
        headers: Mapping[str, str] = NO_HEADERS,
        on_acknowledged: Callable[[], None] | None = None,
        after_answer: Callable[[], Awaitable[None]] | None = None,
    ) -> Json:
        """Send a request and wait for its result. Cancelling the task cancels the request upstream.

        Only a request with a ``caller`` times out here; the gateway's own set their own limits.
        """
        if self.failure:
            raise Rejected(self.failure)
        request_id = next(self._ids)
        if caller and len(self._identities) < 2:
            self._identities.add(caller.context.identity.id)
        if on_progress:
            params["_meta"]["progressToken"] = request_id
        task = asyncio.current_task(self._loop)
        assert task
        pending = Pending(
            request_id, self._loop.create_future(), task, caller, on_progress, on_acknowledged, after_answer
        )
        self._pending[request_id] = pending
        self._restart_timer(pending)
        try:
            await self.transport.send(messages.request(request_id, method, params), headers, pending)
            if isinstance(outcome := await pending.reply, Given):
                outcome = await self._read_large_reply(method, pending, outcome)
        except RpcError as error:
            outcome = error
        except asyncio.CancelledError:
            if not (caller and pending.timed_out) or task.uncancel():
                self._abandon(pending)
                raise
            self.silent = True
            outcome = OutcomeUnknown(
                self.overdue(caller) or f"it timed out after {self.host.settings.timeout:g} s of silence"
            )
        finally:
            del self._pending[request_id]
            if pending.timer:
                pending.timer.cancel()
            if caller and pending.room:
                caller.context.account.give_back(pending.room)
            if pending.questions:
                self.questions.drop(pending)
        if not isinstance(outcome, RpcError):
            return outcome
        if isinstance(outcome, OutcomeUnknown):
            self._abandon(pending)
        elif outcome.code == errors.HEADER_MISMATCH or (
            self.version in LEGACY and outcome.code in errors.MODERN_CODES
        ):
            # The server's own use of the code. Passed on, it would tell a client to send the call again.
            outcome.code = errors.INTERNAL_ERROR
        elif outcome.code == errors.UNSUPPORTED_VERSION:
            outcome = errors.version_refused(outcome)
        raise outcome

    async def make_room(self, pending: Pending, size: int) -> None:
        if pending.caller and size > pending.room:
            try:
                await pending.caller.context.account.take(size - pending.room)
            except LimitReached:
                why = "its answer was dropped, since your share of `server.max_memory_bytes` is in use"
                raise OutcomeUnknown(why) from None
            pending.room = size
        if pending.caller:
            await pending.caller.context.account.pace()

    async def _read_large_reply(self, method: str, pending: Pending, data: Given) -> Json | RpcError:
        """Have a worker read it, in the caller's own task and at the caller's expense."""
        assert pending.caller
        account, size = pending.caller.context.account, data.size
        if pending.room < size:  # It came unannounced, on a stream that all callers share.
            with self.transport.paused():
                await self.make_room(pending, size)
        account.give_back(pending.room - size)
        pending.room = 0
        self._restart_timer(pending)
        try:
            message = await account.run(size, read_reply, method, data)
        except (MalformedJson, MemoryError) as error:
            return OutcomeUnknown(f"its answer cannot be read: {error}")
        if self._named(message.id) is not pending:
            return OutcomeUnknown("its answer cannot be read: it has two ids")
        return _outcome_of(message)

    def _seconds_left(self, caller: Caller) -> float:
        """How long the client's whole request, which may be a batch, can still run."""
        return caller.started + max(MAX_REQUEST_SECONDS, self.host.settings.timeout) - self._loop.time()

    def overdue(self, caller: Caller) -> str | None:
        """Return the reason if the client's whole request has run for as long as it may."""
        if self._seconds_left(caller) > 0.01:
            return None
        return f"the request reached its limit of {max(MAX_REQUEST_SECONDS, self.host.settings.timeout):g} s"

    def _restart_timer(self, pending: Pending) -> None:
        """Time the server's silence. The time that a user takes to answer a question does not count."""
        if pending.timer:
            pending.timer.cancel()
        if (
            pending.caller
            and pending.id in self._pending
            and not (pending.questions or pending.timed_out or pending.reply.done())
        ):
            seconds = min(self.host.settings.timeout, self._seconds_left(pending.caller))
            pending.timer = self._loop.call_later(seconds, _time_out, pending)

    def _count_question(self, pending: Pending, change: int) -> None:
        pending.questions += change
        self._restart_timer(pending)

    def _abandon(self, pending: Pending) -> None:
        """Tell the server to stop a request, and remember that it may still send messages about it."""
        if caller := pending.caller:
            self._abandoned.pop(who := (caller.context.identity.id, caller.session), None)
            self._abandoned[who] = self._loop.time()
            if len(self._abandoned) > 2:  # Two are enough to show that someone else's call may be running.
                del self._abandoned[next(iter(self._abandoned))]
        # On modern HTTP, closing the request's stream was the cancellation.
        if self.version and not self.failure and not (self.modern and self.transport.has_streams):
            cancellation = messages.notification(messages.CANCELLED, {"requestId": pending.id})
            self.finish_before_closing(self.post(cancellation))

    def finish_before_closing(self, cancellation: Coroutine[Any, Any, None]) -> None:
        """Send a cancellation in the background. Closing the link waits briefly for it."""
        self._cancellations.spawn(cancellation)

    async def post(self, message: Json) -> None:
        """Send a message that has no reply. If it is lost, the next request will find out why."""
        with suppress(RpcError, TimeoutError):
            async with asyncio.timeout(10):
                await self.transport.send(message, NO_HEADERS, None)

    def receive(self, data: bytes, during: Pending | None = None) -> None:
        if type(data) is Oversized:
            why = f"it is larger than `max_message_bytes` ({self.host.settings.max_message_bytes})"
            return self._unreadable(data, during, why)
        large = self._pending.get(messages.salvage_id(data)) if len(data) > LARGE else None
        if large and large.caller and during in (None, large):
            self.silent = False
            return _settle(large, Given(data, len(data)))
        try:
            message = decode_leniently(data, MESSAGE, nan_as_null=True)
        except MalformedJson as error:
            return self._unreadable(data, during, str(error))
        if message.result is None and deeper_than(MAX_DEPTH, data):
            return self._unreadable(data, during, "JSON is nested too deeply")
        if message.jsonrpc != "2.0" and (during is None or message.method):
            return self._unreadable(data, during, _NOT_JSON_RPC)  # A log line, most likely.
        self.silent = False
        if message.method is None:
            self._on_reply(message, during)
        elif message.id is None:
            self._on_notification(message.method, message.params or {}, during)
        else:
            call = during or self._only_call()
            if not self.questions.take(message.id, message.method, message.params or {}, call) and call:
                _settle(call, OutcomeUnknown("it asked too many questions at once, or two under one id"))
        return None

    def _unreadable(self, data: bytes, during: Pending | None, why: str) -> None:
        oversized = type(data) is Oversized
        if not oversized and _ARRAY_START.match(data):  # 2025-03-26 allows an array of messages.
            with suppress(MalformedJson):
                for item in map(bytes, decode_leniently(data, _ARRAY, nan_as_null=True)):
                    if item.startswith(b"{"):
                        self.receive(item, during)
                return
        request_id = messages.salvage_id(data)
        pending = during if during and oversized else self._pending.get(request_id)
        if request_id is None and why != _NOT_JSON_RPC and _ANSWER_START.match(data):
            pending = during or self._sole_running_call()
        if pending and during in (None, pending):
            _settle(pending, OutcomeUnknown(f"its answer cannot be read: {why}"))
        elif data.strip():
            log.debug("upstream.noise", upstream=self.host.name, bytes=len(data))

    def _on_reply(self, message: Message, during: Pending | None) -> None:
        pending = during if message.id is None and message.error else self._named(message.id)
        if message.id is None and pending is None:
            return self._on_reply_without_id(message, during)
        if pending is None or (during and during is not pending):
            return None
        if message.is_response or message.jsonrpc:
            _settle(pending, _outcome_of(message))
        return None

    def _on_reply_without_id(self, message: Message, during: Pending | None) -> None:
        error = RpcError.of(message.error) if message.error else None
        # Other errors without an id are how some servers answer a notification.
        could_not_read = error and error.code in (errors.PARSE_ERROR, errors.INVALID_REQUEST)
        if (message.result is not None or could_not_read) and (
            pending := during or self._sole_running_call()
        ):
            said = f", and says: {error.message[:200]}" if error else ""
            _settle(pending, OutcomeUnknown(f"its answer has no id{said}"))

    def _on_notification(self, method: str, params: Json, during: Pending | None) -> None:
        if method == messages.PROGRESS:
            pending = self._named(params.get("progressToken"))
            if pending and pending.on_progress and not pending.reply.done():
                self._restart_timer(pending)
                pending.on_progress(redact_value(params))
        elif method in messages.LIST_CHANGED.values() or method == messages.RESOURCE_UPDATED:
            self._on_change(method, params)
        elif method == messages.ACKNOWLEDGED:
            pending = during or self._named(object_in(params, "_meta").get(messages.SUBSCRIPTION_KEY))
            if pending and pending.on_acknowledged:
                pending.on_acknowledged()
        elif method.startswith("notifications/tasks"):
            pass  # Tasks are polled, and this one may be another caller's.
        elif method == messages.CANCELLED:
            self._on_cancelled(params.get("requestId"))
        elif (pending := during or self._call_to_notify()) and pending.caller and not pending.reply.done():
            pending.caller.relay(method, redact_value(params))
        else:
            log.debug("upstream.notification", upstream=self.host.name, method=method[:100])

    def _named(self, request_id: object) -> Pending | None:
        if type(request_id) is str and _NUMBER.fullmatch(request_id):  # Some servers echo ids as strings.
            request_id = int(request_id)
        return self._pending.get(request_id) if type(request_id) is int else None

    def _on_cancelled(self, request_id: object) -> None:
        if isinstance(request_id, int | str) and not self.modern:
            self.questions.withdraw(request_id)
        elif (pending := self._named(request_id)) and pending.on_acknowledged:
            _settle(pending, {})  # A modern server ends a subscription this way.

    def _sole_running_call(self) -> Pending | None:
        running = (each for each in self._pending.values() if each.caller and not each.reply.done())
        calls = list(itertools.islice(running, 2))
        return calls[0] if len(calls) == 1 else None

    def _only_call(self) -> Pending | None:
        """The call that a message which names no request must belong to, if that is certain."""
        call = self._sole_running_call()
        if call is None or call.caller is None or self.shared:
            return None
        who, recently = (
            (call.caller.context.identity.id, call.caller.session),
            self._loop.time() - ABANDONED_SECONDS,
        )
        return None if any(at > recently and other != who for other, at in self._abandoned.items()) else call

    def _call_to_notify(self) -> Pending | None:
        """A notification may be about a call that ended long ago, so one caller's must not reach another."""
        return self._only_call() if len(self._identities) < 2 else None

    def retire(self, reason: str) -> None:
        """Take no further request. Those that have their own streams still get their answers."""
        self.failure = self.failure or reason
        self.ended.set()

    def reject(self, reason: str) -> None:
        """The upstream no longer knows this link, so there is no session left to end."""
        self.rejected = self.rejected or not self.failure
        self.retire(reason)

    def lost(self, reason: str) -> None:
        """Nothing more will arrive, so the outcome of every waiting request is unknown."""
        self.retire(reason)
        for pending in self._pending.values():
            _settle(pending, OutcomeUnknown(reason))

    async def close(self) -> None:
        self.retire("it was stopped")
        try:
            await self.tasks.cancel()
            with suppress(TimeoutError):  # A call whose cancellation is lost would run on.
                async with asyncio.timeout(1):
                    await self._cancellations.finish()
            await self._cancellations.cancel()
        finally:  # Even if this is cancelled, no process stays behind.
            await self.transport.close()
        if not (self.shared or self.rejected):
            await self.transport.end_session()


def _outcome_of(reply: Message) -> Json | RpcError:
    if reply.error is not None:
        return RpcError.of(reply.error)
    if reply.result is None:
        return OutcomeUnknown("its answer has neither a result nor an error")
    return reply.result


def _settle(pending: Pending, outcome: Json | RpcError | Given) -> None:
    if not pending.reply.done():
        pending.reply.set_result(outcome)


def _time_out(pending: Pending) -> None:
    pending.timed_out = True
    pending.task.cancel()
