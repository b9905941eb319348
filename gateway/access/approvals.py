"""Calls that wait for a second person, and that person's decisions.

A call waits on the replica that received it. What an administrator needs in order to decide is in the store,
so any replica's console can show it and take the decision:

    approvals               the ids of the calls that may be waiting, oldest first
    approval:ID             the request; its replica keeps renewing it, so it lapses if that replica dies
    approval:ID:decision    written once, under the request's lock

A request ends when it is decided, expires, or its call is cancelled. Expiry takes the same lock, so an
administrator is never told "approved" about a call that had already expired.
"""

import asyncio
import html
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from gateway.access.webhooks import WebhookFailed, Webhooks
from gateway.config import Config
from gateway.config.controls import Webhook
from gateway.protocol.caller import Caller, Identity
from gateway.protocol.codec import Json, encode, parse
from gateway.protocol.errors import Forbidden, LimitReached, Refused, StoreError
from gateway.store import Store
from gateway.store.bus import EVERYONE
from gateway.tasks import Tasks

log = structlog.get_logger()

MAX_PER_CALLER = 20
MAX_ARGUMENT_BYTES = 2**18
MAX_LISTED = 100
RENEW_EVERY, LAPSE_AFTER = 5.0, 20.0
_INDEX = "approvals"


@dataclass(frozen=True)
class Decision:
    """What an administrator answered."""

    approved: bool
    by: str
    note: str = ""


class Approvals:
    """Owns the waits of this replica, and reads and decides those of all replicas. It outlives reloads."""

    def __init__(self, store: Store, webhooks: Webhooks) -> None:
        self._store, self._webhooks, self._tasks = store, webhooks, Tasks()
        self._waiting: dict[str, asyncio.Event] = {}
        self._topic = store.bus.topic("approval", lambda message: self._wake(message["id"]))

    async def wait_for(
        self, caller: Caller, tool: str, arguments: Json, why: str, config: Config
    ) -> Decision | None:
        """Return the decision, or None if none came in time. Raises ``Refused`` and ``StoreError``."""
        if len(encode(arguments)) > MAX_ARGUMENT_BYTES:
            raise Refused(
                f"Tool [{tool}] was not run: it needs approval, and nobody can review more than "
                f"{MAX_ARGUMENT_BYTES} bytes of arguments."
            )
        context, now, key = caller.context, time.time(), secrets.token_hex(12)
        request = {
            "id": key,
            "owner": context.identity.id,
            "caller": context.identity.name,
            "who": context.identity.display_name,
            "endpoint": context.endpoint,
            "route": context.route,
            "tool": tool,
            "arguments": arguments,
            "why": why,
            "at": now,
            "expiresAt": now + config.approvals.timeout,
        }
        self._waiting[key], telling = asyncio.Event(), None
        try:
            await self._add(request)
            log.info("approval.requested", id=key, caller=context.identity.name, name=tool)
            if webhook := config.approvals.webhook:
                telling = self._tasks.spawn(self._tell(webhook, request, f"{config.server.base_url}/console"))
            with caller.waiting_for(f"Tool [{tool}] is waiting for an administrator's approval."):
                caller.detach()
                return await self._decision_on(request, caller)
        finally:
            del self._waiting[key]
            if telling:
                telling.cancel()
            self._tasks.spawn(self._withdraw(key))

    async def _add(self, request: Json) -> None:
        async with self._store.lock(_INDEX):
            # Only this caller's entries are looked up, so the cost does not grow with other callers' calls.
            owner, index = request["owner"], []
            for key, its_owner, expires_at in await self._index():
                if expires_at > time.time() and (its_owner != owner or await self._request(key)):
                    index.append([key, its_owner, expires_at])
            if sum(entry[1] == owner for entry in index) >= MAX_PER_CALLER:
                raise LimitReached(f"{MAX_PER_CALLER} of your calls already wait for approval.", 60)
            index.append([request["id"], owner, request["expiresAt"]])
            await self._store.put(f"approval:{request['id']}", encode(request), LAPSE_AFTER)
            await self._store.put(_INDEX, encode(index), max(entry[2] for entry in index) - time.time() + 1)

    async def _decision_on(self, request: Json, caller: Caller) -> Decision | None:
        key = request["id"]
        while (left := request["expiresAt"] - time.time()) > 0 and not caller.stopped:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, RENEW_EVERY)):
                    await self._waiting[key].wait()
            self._waiting[key].clear()
            with suppress(StoreError):  # The store has logged why, and may be back before the call expires.
                if decision := await self._decision(key):
                    return decision
                await self._store.put(f"approval:{key}", encode(request), LAPSE_AFTER)
        if caller.stopped:
            raise Refused(
                f"Tool [{request['tool']}] was not run: the client left, or lost its access.", reason="policy"
            )
        async with self._store.lock(f"approval:{key}"):
            await self._store.put(f"approval:{key}", b"", 1)
            return await self._decision(key)

    async def _withdraw(self, key: str) -> None:
        with suppress(StoreError):  # The request then lapses by itself.
            await self._store.put(f"approval:{key}", b"", 1)
            async with self._store.lock(_INDEX):
                index = [entry for entry in await self._index() if entry[0] != key]
                latest = max((entry[2] for entry in index), default=0)
                await self._store.put(_INDEX, encode(index), max(latest - time.time(), 0) + 1)

    async def _tell(self, webhook: Webhook, request: Json, console: str) -> None:
        """A chat channel has more readers than the console, so the arguments are left out."""
        # Chat services read `text`, and take <...> in it for mentions and links.
        text = html.escape(f"{request['who']} asks to run {request['tool']}.", quote=False)
        told = ("id", "caller", "who", "endpoint", "tool", "why", "expiresAt")
        body = {name: request[name] for name in told}
        body |= {"event": "approval.requested", "url": console, "text": f"{text} Decide at {console}"}
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(WebhookFailed),
            stop=stop_after_attempt(4),
            wait=wait_exponential(),
            after=lambda state: log.warning(
                "approval.webhook_failed", reason=str(state.outcome and state.outcome.exception())
            ),
            retry_error_callback=lambda state: None,
        )
        await retrying(self._webhooks.post, webhook, body, 2**20)

    async def pending(self) -> tuple[list[Json], int]:
        """The oldest requests that wait on any replica, and how many more there may be."""
        keys = [key for key, _, expires_at in await self._index() if expires_at > time.time()]
        requests = await asyncio.gather(*map(self._request, keys[:MAX_LISTED]))
        return [request for request in requests if request], len(keys[MAX_LISTED:])

    async def decide(self, key: str, admin: Identity, approved: bool, note: str) -> bool:
        """Return false if the request no longer waits. Raises ``Forbidden`` for approving one's own call."""
        async with self._store.lock(f"approval:{key}"):
            if (request := await self._request(key)) is None:
                return False
            if approved and request["owner"] == admin.id:
                raise Forbidden("Nobody can approve their own call.")
            decision = encode(asdict(Decision(approved, admin.name, note)))
            await self._store.put(
                f"approval:{key}:decision", decision, request["expiresAt"] - time.time() + 60
            )
        log.info("approval.decided", id=key, by=admin.name, approved=approved)
        self._wake(key)
        self._topic.post(EVERYONE, {"id": key})
        return True

    def _wake(self, key: str) -> None:
        if waiting := self._waiting.get(key):
            waiting.set()

    async def _index(self) -> list[list[Any]]:
        return list(parse(await self._store.get(_INDEX) or b"[]"))

    async def _request(self, key: str) -> Json | None:
        """The request, if it still waits for a decision."""
        request: Json | None = parse(await self._store.get(f"approval:{key}") or b"null")
        waits = request and request["expiresAt"] > time.time() and not await self._decision(key)
        return request if waits else None

    async def _decision(self, key: str) -> Decision | None:
        saved = await self._store.get(f"approval:{key}:decision")
        return Decision(**parse(saved)) if saved else None

    async def close(self) -> None:
        await self._tasks.finish()
