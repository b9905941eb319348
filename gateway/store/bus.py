"""Messages between replicas."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.protocol.codec import Json, encode, parse
from gateway.protocol.errors import StoreError
from gateway.protocol.messages import OWN_ID_PREFIX

if TYPE_CHECKING:
    from gateway.store.base import Store

EVERYONE = "all"
MAX_QUEUED = 10_000  # For each topic, so that a flood on one does not displace another's messages.
# A replica that is not listening may only be subscribing again, after a restart of Redis.
SECOND_TRY_AFTER = 0.5
# Format 1 gives the notifications of shared upstream sessions a channel and a spelling of their own.
_UPSTREAM_TOPICS, _UPSTREAM_CHANNEL = "upstream:", "broadcasts"


@dataclass(eq=False)
class Topic:
    """One kind of message, and the function that receives it here. The body gains a ``sender`` on the way."""

    bus: "Bus"
    name: str
    receive: Callable[[Json], object]

    async def send(self, replica: str, body: Json) -> bool:
        """Return whether the replica was listening. Raises ``StoreError``."""
        message = self._encode(replica, body)
        if await self.bus.store.publish(*message):
            return True
        if self.bus.has_peers:
            await asyncio.sleep(SECOND_TRY_AFTER)
        return bool(await self.bus.store.publish(*message))

    def post(self, replica: str, body: Json, *, vital: bool = False) -> None:
        """Send without waiting, in order. While too much is queued, only what is ``vital`` is sent."""
        if self.bus.has_peers:
            self.bus.enqueue(self.name, *self._encode(replica, body), vital=vital)

    def _encode(self, replica: str, body: Json) -> tuple[str, bytes]:
        if self.name.startswith(_UPSTREAM_TOPICS):
            notification = encode([body["method"], body["params"]])
            return _UPSTREAM_CHANNEL, f"{self.bus.name} {self.name} ".encode() + notification
        return f"replica:{replica}", encode([self.bus.name, self.name, body])

    def close(self) -> None:
        self.bus.unsubscribe(self)


class Bus:
    """Owns this replica's name, and carries messages to and from the others over the store's channels.

    Work in flight has an id that names its replica, so that any other replica can forward to it.
    """

    def __init__(self, store: "Store") -> None:
        self.name, self.store, self.has_peers = secrets.token_hex(6), store, store.shared
        self.channels = [f"replica:{self.name}", f"replica:{EVERYONE}", _UPSTREAM_CHANNEL]
        self._topics: dict[str, list[Topic]] = {}
        self._queue: asyncio.Queue[tuple[str, str, bytes]] = asyncio.Queue()
        self._queued: Counter[str] = Counter()

    def new_id(self) -> str:
        return f"{OWN_ID_PREFIX}{self.name}.{secrets.token_urlsafe(18)}"

    @staticmethod
    def owner_of(an_id: object) -> str | None:
        """Return the replica that made this id, or None if no gateway did."""
        if isinstance(an_id, str) and an_id.startswith(OWN_ID_PREFIX) and len(an_id) < 100:
            return an_id.split(".")[1]
        return None

    def topic(self, name: str, receive: Callable[[Json], object]) -> Topic:
        """Subscribe to what other replicas send under this name, until the topic is closed."""
        self._topics.setdefault(name, []).append(topic := Topic(self, name, receive))
        return topic

    def unsubscribe(self, topic: Topic) -> None:
        self._topics[topic.name].remove(topic)
        if not self._topics[topic.name]:
            del self._topics[topic.name]

    def enqueue(self, topic: str, channel: str, data: bytes, *, vital: bool) -> None:
        if vital or self._queued[topic] < MAX_QUEUED:
            self._queued[topic] += 1
            self._queue.put_nowait((topic, channel, data))

    async def run(self) -> None:
        """Receive messages, and publish those that were posted, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.store.listen(self.channels, self._receive))
            while True:
                topic, channel, data = await self._queue.get()
                self._queued -= Counter([topic])
                with suppress(StoreError):  # The store has logged why.
                    await self.store.publish(channel, data)
                self._queue.task_done()

    async def flush(self) -> None:
        await self._queue.join()

    def _receive(self, channel: str, data: bytes) -> None:
        if channel == _UPSTREAM_CHANNEL:
            sender, name, notification = data.decode().split(" ", 2)
            body = dict(zip(("method", "params"), parse(notification), strict=True))
        else:
            sender, name, body = parse(data)
        if sender != self.name:
            for topic in self._topics.get(name, ()):
                topic.receive({**body, "sender": sender})
