"""One live connection to an upstream: pairs requests with replies, and sends all else where it belongs."""

import asyncio
import itertools
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress

import structlog
from msgspec import Raw

from gateway.alarms import Alarms
from gateway.config.upstream import UpstreamSettings
from gateway.protocol import errors, messages
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, MalformedJson, decode_leniently, decoder, deeper_than
from gateway.protocol.errors import OutcomeUnknown, Rejected, RpcError
from gateway.protocol.framing import Oversized
from gateway.protocol.messages import MAX_DEPTH, MESSAGE, Message, RequestId, object_in
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.tasks import Tasks
from gateway.upstreams.mcp.questions import OpenQuestions
from gateway.upstreams.transports.base import NO_HEADERS, MakeTransport, OnProgress, Pending

log = structlog.get_logger()

MAX_REQUEST_SECONDS = 3600
# How long a cancelled or timed-out call is taken to be still running.
ABANDONED_SECONDS = 300

_ARRAY = decoder(list[Raw])
_ARRAY_START = re.compile(rb"\s*\[\s*\{")


class Link:
    def __init__(
        self, name: str, settings: UpstreamSettings, make: MakeTransport, on_change: Callable[[], None]
    ) -> None:
        self.name, self.settings, self.on_change = name, settings, on_change
        self.transport = make(self)
        self.version = self.instructions = ""
        self.capabilities: Json = {}
        self.log_level: str | None = None
        self.shared = False  # Whether other replicas use the same session.
        self.tell_replicas: Callable[[str, Json], None] = lambda method, params: None
        self.silent = False  # A call timed out, and no message has come since.
        self.watchers: dict[str, Callable[[Json], None]] = {}
        self.failure: str | None = None
        self.rejected = False
        self.ended = asyncio.Event()
        self.tasks, self._cancellations = Tasks(), Tasks()
        self.questions = OpenQuestions(settings, self.tasks, self.post, self._restart_timer)
        self._loop = asyncio.get_running_loop()
        self._alarms = Alarms()
        self._ids = itertools.count(1)
        self._pending: dict[RequestId | None, Pending] = {}
        self._abandoned: dict[tuple[str, str | None], float] = {}

    @property
    def modern(self) -> bool:
        return self.version == MODERN

    def share(self) -> None:
        """Other replicas number their requests in this session too, so start far from them."""
        self.shared = True
        self._ids = itertools.count(secrets.randbelow(2**52))

    async def request(
        self,
        method: str,
        params: Json,
        caller: Caller | None = None,
        on_progress: OnProgress | None = None,
        headers: Mapping[str, str] = NO_HEADERS,
        on_acknowledged: Callable[[], None] | None = None,
    ) -> Json:
        """Only a caller's request has a timeout here. It is cancelled upstream when its task is."""
        if self.failure:
            raise Rejected(self.failure)
        request_id = next(self._ids)
        if on_progress:
            params["_meta"]["progressToken"] = request_id
        task = asyncio.current_task(self._loop)
        assert task
        pending = Pending(request_id, self._loop.create_future(), task, caller, on_progress, on_acknowledged)
        self._pending[request_id] = pending
        self._restart_timer(pending)
        try:
            await self.transport.send(messages.request(request_id, method, params), headers, pending)
            outcome = await pending.reply
        except RpcError as error:
            outcome = error
        except asyncio.CancelledError:
            if not (caller and pending.timed_out) or task.uncancel():
                self._abandon(pending)
                raise
            self.silent = True
            outcome = OutcomeUnknown(self._why_it_timed_out(caller))
        finally:
            del self._pending[request_id]
            self._alarms.clear(pending.time_out)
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

    def _seconds_left(self, caller: Caller) -> float:
        """Of the whole request."""
        return caller.started + max(MAX_REQUEST_SECONDS, self.settings.timeout) - self._loop.time()

    def _why_it_timed_out(self, caller: Caller) -> str:
        if self._seconds_left(caller) <= 0.01:
            return f"the request reached its limit of {max(MAX_REQUEST_SECONDS, self.settings.timeout):g} s"
        return f"it timed out after {self.settings.timeout:g} s of silence"

    def _restart_timer(self, pending: Pending) -> None:
        if pending.questions:
            self._alarms.clear(pending.time_out)
        elif pending.caller and pending.id in self._pending and not pending.timed_out:
            self._alarms.set(pending.time_out, min(self.settings.timeout, self._seconds_left(pending.caller)))

    def _abandon(self, pending: Pending) -> None:
        if caller := pending.caller:
            self._abandoned.pop(who := (caller.context.identity.id, caller.session), None)
            self._abandoned[who] = self._loop.time()
            if len(self._abandoned) > 2:  # Two are enough to show that someone else's call may be running.
                del self._abandoned[next(iter(self._abandoned))]
        # On modern HTTP, closing the request's stream was the cancellation.
        if self.version and not self.failure and not (self.modern and self.transport.has_streams):
            cancellation = messages.notification(messages.CANCELLED, {"requestId": pending.id})
            self._cancellations.spawn(self.post(cancellation))

    async def post(self, message: Json) -> None:
        """Send a message that has no reply. If it is lost, the next request will find out why."""
        with suppress(RpcError, TimeoutError):
            async with asyncio.timeout(10):
                await self.transport.send(message, NO_HEADERS, None)

    def receive(self, data: bytes, during: Pending | None = None) -> None:
        if type(data) is Oversized:
            why = f"it is larger than `max_message_bytes` ({self.settings.max_message_bytes})"
            return self._unreadable(data, during, why)
        try:
            message = decode_leniently(data, MESSAGE, nan_as_null=True)
        except MalformedJson as error:
            return self._unreadable(data, during, str(error))
        if message.result is None and deeper_than(MAX_DEPTH, data):
            return self._unreadable(data, during, "JSON is nested too deeply")
        if message.jsonrpc != "2.0" and (during is None or message.method):
            return self._unreadable(data, during, "it is not JSON-RPC 2.0")  # A log line, most likely.
        self.silent = False
        if message.method is None:
            self._on_reply(message, during)
        elif message.id is None:
            self._on_notification(message.method, message.params or {}, during)
        else:
            self.questions.take(message.id, message.method, message.params or {}, during or self._only_call())
        return None

    def _unreadable(self, data: bytes, during: Pending | None, why: str) -> None:
        oversized = type(data) is Oversized
        if not oversized and _ARRAY_START.match(data):  # 2025-03-26 allows an array of messages.
            with suppress(MalformedJson):
                for item in map(bytes, decode_leniently(data, _ARRAY, nan_as_null=True)):
                    if item.startswith(b"{"):
                        self.receive(item, during)
                return
        pending = during if during and oversized else self._pending.get(messages.salvage_id(data))
        if pending and during in (None, pending):
            pending.settle(OutcomeUnknown(f"its answer cannot be read: {why}"))
        elif data.strip():
            log.debug("upstream.noise", upstream=self.name, bytes=len(data))

    def _on_reply(self, message: Message, during: Pending | None) -> None:
        pending = during if message.id is None and message.error else self._pending.get(message.id)
        if pending is None or (during and during is not pending):
            return
        if message.error is not None:
            pending.settle(RpcError.of(message.error))
        elif message.result is not None:
            pending.settle(message.result)
        elif message.jsonrpc:
            pending.settle(OutcomeUnknown("its answer has neither a result nor an error"))

    def _on_notification(self, method: str, params: Json, during: Pending | None) -> None:
        if method == messages.PROGRESS:
            pending = self._named(params.get("progressToken"))
            if pending and pending.on_progress and not pending.reply.done():
                self._restart_timer(pending)
                pending.on_progress(params)
        elif method in messages.LIST_CHANGED.values() or method == messages.RESOURCE_UPDATED:
            self.changed(method, params)
            self.tell_replicas(method, params)
        elif method == messages.ACKNOWLEDGED:
            pending = during or self._named(object_in(params, "_meta").get(messages.SUBSCRIPTION_KEY))
            if pending and pending.on_acknowledged:
                pending.on_acknowledged()
        elif method == messages.CANCELLED:
            self._on_cancelled(params.get("requestId"))
        elif (pending := during or self._only_call()) and pending.caller and not pending.reply.done():
            pending.caller.relay(method, params)
        else:
            log.debug("upstream.notification", upstream=self.name, method=method[:100])

    def changed(self, method: str, params: Json) -> None:
        if method != messages.RESOURCE_UPDATED:
            self.on_change()
            return
        uri = str(params.get("uri"))
        for watched, on_update in self.watchers.items():
            if uri == watched or uri.startswith(watched.rstrip("/") + "/"):
                on_update(params)

    def _named(self, request_id: object) -> Pending | None:
        return self._pending.get(request_id) if type(request_id) is int else None

    def _on_cancelled(self, request_id: object) -> None:
        if isinstance(request_id, int | str) and not self.modern:
            self.questions.withdraw(request_id)
        elif (pending := self._named(request_id)) and pending.on_acknowledged:
            pending.settle({})  # A modern server ends a subscription this way.

    def _only_call(self) -> Pending | None:
        """The call that a message without a request's name must belong to, if that is certain."""
        running = (each for each in self._pending.values() if each.caller and not each.reply.done())
        calls = list(itertools.islice(running, 2))
        if len(calls) != 1 or self.shared or (caller := calls[0].caller) is None:
            return None
        recently, who = self._loop.time() - ABANDONED_SECONDS, (caller.context.identity.id, caller.session)
        return (
            None if any(at > recently and other != who for other, at in self._abandoned.items()) else calls[0]
        )

    def retire(self, reason: str) -> None:
        """Take no further request. Those that have their own streams still get their answers."""
        self.failure = self.failure or reason
        self.ended.set()

    def reject(self, reason: str) -> None:
        """The upstream no longer knows this link, so there is no session left to end."""
        self.rejected = self.rejected or not self.failure
        self.retire(reason)

    def lost(self, reason: str) -> None:
        self.retire(reason)
        for pending in self._pending.values():
            pending.settle(OutcomeUnknown(reason))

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
