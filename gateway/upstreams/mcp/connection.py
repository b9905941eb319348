"""The life of a connection to an MCP server.

    CLOSED --needed--> OPENING --handshake done--> OPEN --link ends--> CLOSED
                        |   ^
             it fails   v   |   needed again
                        FAILED

CLOSED: there is no usable link. The first call, listing or subscription that needs one starts to open it.

OPENING: one task works through ``handshake.ATTEMPTS``, for at most ``connect_timeout``. Everyone who
needs the link waits for that same task, and cancelling one of them does not cancel it.

FAILED: the last opening failed. Nothing was sent, so calls get ``Unavailable``: at once for ``COOLDOWN``
seconds, and after that when a new opening fails too or takes more than ``WAIT_WHEN_DOWN`` seconds.

OPEN: requests share the link. It ends in one of three ways, which decide what becomes of running calls.

- It is *lost*: the process exited, the one stream ended, or a ping after a timeout got no answer. Running
  calls get ``OutcomeUnknown``, and are never sent again.
- It is *rejected*: the server no longer knows the session or the revision. The call that learnt this
  did not run, so the backend sends it once more, on the next link.
- It is *retired* by the gateway, because it was idle, its settings changed or the gateway is stopping.

On Streamable HTTP each request has a stream of its own. If that drops, only its call gets
``OutcomeUnknown``, and the link stays open.

A connection never reopens by itself. The instance's listing loop and each subscription retry with
back-off, and so reopen the connections that they use. Any other waits for its next call.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from gateway.protocol.codec import Json, MalformedJson, digest
from gateway.protocol.errors import Refused, Rejected, RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import RESOURCE_UPDATED, is_error, list_in, text_block
from gateway.sandbox import wrapper_for
from gateway.tasks import Tasks
from gateway.upstreams.backend import Host, OnUpdate, Request, Subscription, until_it_works
from gateway.upstreams.mcp import handshake
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.listing import follow_changes
from gateway.upstreams.mcp.requests import ask, send
from gateway.upstreams.mcp.shared_session import SharedSession
from gateway.upstreams.transports.base import Receiver, Transport
from gateway.upstreams.transports.client import HttpClient
from gateway.upstreams.transports.http import HttpTransport
from gateway.upstreams.transports.sse import SseTransport
from gateway.upstreams.transports.stdio import StdioTransport

COOLDOWN = 0.25
WAIT_WHEN_DOWN = 3.0


@dataclass
class _Watch:
    """The one upstream subscription that all listeners to a resource share."""

    task: asyncio.Task[None]
    tried: asyncio.Event
    listeners: list[OnUpdate] = field(default_factory=list)


class Connection:
    """Gives its users an open link to the server, and opens a new one when the last has ended.

    It owns what outlives a link: the subscriptions, and the knowledge of which era worked.
    """

    def __init__(
        self,
        host: Host,
        client: HttpClient | None,
        tasks: Tasks,
        owner: str,
        *,
        first_attempt: str | None = None,
        on_end: Callable[[Link], None] | None = None,
    ) -> None:
        """``owner`` is the id of the caller whose process or session this is, or "" if it is everyone's."""
        self.owner = owner
        self.link: Link | None = None
        self.version: str | None = None  # What the last link agreed on.
        self.failure: Unavailable | None = None  # Why the last opening failed.
        self.calls = 0
        self.last_used = time.monotonic()
        self.served = False  # Whether the link has had a call, and so may hold state.
        self.watches: dict[str, _Watch] = {}
        self._host, self._client, self._tasks, self._on_end = host, client, tasks, on_end
        self._first_attempt = first_attempt or handshake.first_attempt(host.settings, was_legacy=False)
        self._opening: asyncio.Task[Link | Unavailable] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._failed_at = 0.0
        self._shared = SharedSession(host, owner, self._deliver) if client and host.store.shared else None

    @property
    def busy(self) -> bool:
        return bool(self.calls or self.watches)

    @property
    def live(self) -> bool:
        return bool(self.busy or self._opening or (self.link and not self.link.failure))

    async def call(self, request: Request) -> Json:
        host, link, state, was_reset = self._host, None, None, False
        self.calls += 1
        started = time.monotonic()
        try:
            link = self.link if self.link and not self.link.failure else await self.connect()
            state = link.state
            was_reset = not host.settings.stateless and host.was_reset(request, state)
            self.served = True
            result = await send(link, request)
        except UpstreamError as error:
            if link and isinstance(error, Rejected):
                link.reject(error.message)
            elif link and link.silent and not link.failure and (not self._checking or self._checking.done()):
                self._checking = link.tasks.spawn(_check_life(link))
            raise
        except RpcError as error:
            if link and (cause := link.transport.explain_failure(started)):
                error.message += f" {cause}"
            if not isinstance(error, Refused):
                host.note_answer(request, state, error, was_reset)
            raise
        finally:
            self.calls -= 1
            self.last_used = time.monotonic()
        if "isError" in result and (cause := link.transport.explain_failure(started)) and is_error(result):
            result["content"] = [*list_in(result, "content"), text_block(cause)]
        if was_reset or not request.direct:
            host.note_answer(request, state, result, was_reset)
        return result

    async def connect(self, *, patient: bool = False) -> Link:
        """Return the open link. A ``patient`` user waits for a whole opening, even after a failed one."""
        if self.link and not self.link.failure:
            return self.link
        failure = None if patient else self.failure
        if failure and time.monotonic() - self._failed_at < COOLDOWN:
            raise type(failure)(failure.message)
        opening = self._opening = self._opening or self._tasks.spawn(self._open())
        await asyncio.wait([opening], timeout=WAIT_WHEN_DOWN if failure else None)
        outcome = opening.result() if opening.done() and not opening.cancelled() else failure
        if isinstance(outcome, Link):
            return outcome
        raise type(outcome)(outcome.message) if outcome else Unavailable("it was stopped")

    async def _open(self) -> Link | Unavailable:
        settings, first = self._host.settings, self._first_attempt
        try:
            async with asyncio.timeout(settings.connect_timeout):
                link = await self._try_in_turn(first)
        except TimeoutError:
            failure = Unavailable(f"it did not answer within {settings.connect_timeout:g} s")
        except RpcError as error:  # No call was sent, whatever became of the handshake.
            failure = error if isinstance(error, Unavailable) else Unavailable(error.message)
        except MalformedJson as error:
            failure = Unavailable(f"its greeting cannot be read: {error}")
        else:
            self.link, self.version, self.failure = link, link.version, None
            if first != "legacy too":
                self._first_attempt = handshake.first_attempt(settings, was_legacy=not link.modern)
            self._tasks.spawn(self._close_when_ended(link))
            return link
        finally:
            if self._opening is asyncio.current_task():  # After ``stop``, another may have begun.
                self._opening = None
        if first == "was legacy":
            self._first_attempt = "unknown"
        self.failure, self._failed_at = failure, time.monotonic()
        return failure

    async def _try_in_turn(self, name: str) -> Link:
        attempt = handshake.ATTEMPTS[name]
        try:
            return await self._try(attempt)
        except (Rejected, handshake.ProbeFailed) as error:
            following = attempt.if_rejected if isinstance(error, Rejected) else attempt.if_probe_failed
            if following and following != "sse":
                return await self._try_in_turn(following)
            if following and self._client and self._host.settings.transport == "auto":
                with suppress(Rejected):  # If HTTP+SSE is refused too, the first refusal says more.
                    return await self._try_in_turn("sse")
            raise

    async def _try(self, attempt: handshake.Attempt) -> Link:
        link = Link(self._host, partial(self._transport, attempt.old_transport), self._announced)
        try:
            await link.transport.open()
            if self._shared and attempt.old_transport and not self._host.settings.stateless:
                raise UpstreamError(
                    "replicas cannot share an HTTP+SSE session; say `stateless: true` if it keeps no state, "
                    "or run it behind a one-replica Toolway"
                )
            await handshake.greet(link, attempt, self._initialize)
            await follow_changes(link)
        except BaseException:
            await link.close()
            raise
        return link

    async def _initialize(self, link: Link) -> None:
        if self._shared and link.transport.has_streams:
            await self._shared.join(link, self.link)
        else:
            await handshake.initialize(link)

    def _transport(self, old: bool, receiver: Receiver) -> Transport:
        settings = self._host.settings
        if self._client is None:
            host, owner = self._host, digest([self.owner, self._host.key])[:16]
            wrapper = wrapper_for(host.name, settings.sandbox, host.privacy, owner, host.caller_dir)
            return StdioTransport(host.name, settings, wrapper, receiver)
        return (SseTransport if old else HttpTransport)(self._client, settings.max_message_bytes, receiver)

    async def _close_when_ended(self, link: Link) -> None:
        await link.ended.wait()
        self._host.forget_own_listing(self.owner)
        if self._on_end:
            self._on_end(link)
        self.served = False
        await link.close()

    def stop(self, reason: str) -> None:
        if self._opening:
            self._opening.cancel()
            self._opening = None
        for watch in self.watches.values():
            watch.task.cancel()
        if self.link:
            self.link.retire(reason)

    def _announced(self, method: str, params: Json) -> None:
        self._deliver(method, params)
        if self._shared:
            self._shared.tell_replicas(method, params)

    def _deliver(self, method: str, params: Json) -> None:
        if method != RESOURCE_UPDATED:
            self._host.listing_changed(self.owner)
            return
        uri = str(params.get("uri"))
        for watched, watch in self.watches.items():
            if uri == watched or uri.startswith(watched.rstrip("/") + "/"):
                for listener in watch.listeners:
                    listener(params)

    def subscribe(self, uri: str, listener: OnUpdate) -> Subscription:
        if (watch := self.watches.get(uri)) is None:
            tried = asyncio.Event()
            retrying = until_it_works(self._host.name, "subscription", lambda _: tried.set())
            task: asyncio.Task[None] = self._tasks.spawn(retrying(self._watch, uri, tried))
            watch = self.watches[uri] = _Watch(task, tried)
        watch.listeners.append(listener)
        return Subscription(watch.tried, partial(self._unsubscribe, uri, listener))

    def _unsubscribe(self, uri: str, listener: OnUpdate) -> None:
        self.watches[uri].listeners.remove(listener)
        if not self.watches[uri].listeners:
            self.watches.pop(uri).task.cancel()

    async def _watch(self, uri: str, tried: asyncio.Event) -> None:
        """Hold a subscription until cancelled. This raises when the upstream refuses or ends it."""
        link = await self.connect()
        try:
            if link.modern:
                wanted = {"notifications": {"resourceSubscriptions": [uri]}}
                await ask(link, "subscriptions/listen", wanted, tried.set)
            else:
                await ask(link, "resources/subscribe", {"uri": uri})
                tried.set()
                await link.ended.wait()
            raise Unavailable("it ended the subscription")
        finally:
            if not (link.modern or link.failure or link.shared):
                link.tasks.spawn(self._end_subscription(link, uri))

    async def _end_subscription(self, link: Link, uri: str) -> None:
        if uri not in self.watches:  # Someone may have subscribed again meanwhile.
            with suppress(RpcError):
                await ask(link, "resources/unsubscribe", {"uri": uri})


async def _check_life(link: Link) -> None:
    """Give up a link that stays silent after a timeout. Any message proves life, even an error."""
    try:
        async with asyncio.timeout(link.host.settings.connect_timeout):
            await ask(link, "server/discover" if link.modern else "ping", {})
    except RpcError:
        if link.transport.has_streams:  # An HTTP status is an answer too, and other failures pass.
            return
    except TimeoutError:
        pass
    if link.silent and not link.questions:
        link.lost("it stopped answering")
