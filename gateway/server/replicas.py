"""Messages between replicas. What is in flight has an id that names its owner, and others forward to it."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

from gateway.protocol.codec import Json, encode, parse
from gateway.protocol.messages import OWN_ID_PREFIX
from gateway.store import Store, StoreError

EVERYONE = "all"
MAX_QUEUED = 10_000
# A replica that nobody hears may only be subscribing again, after a restart of Redis.
SECOND_TRY_AFTER = 0.5


class Replicas:
    def __init__(self, store: Store) -> None:
        self.name = secrets.token_hex(6)
        self.several = store.shared
        self.handlers: dict[str, Callable[[Json], object]] = {}
        self._store = store
        self._queue: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()

    def new_id(self) -> str:
        return f"{OWN_ID_PREFIX}{self.name}.{secrets.token_urlsafe(18)}"

    @staticmethod
    def owner_of(an_id: object) -> str | None:
        """None if no gateway made this id."""
        if isinstance(an_id, str) and an_id.startswith(OWN_ID_PREFIX) and len(an_id) < 100:
            return an_id.split(".")[1]
        return None

    async def send(self, replica: str, kind: str, body: Json) -> bool:
        """Whether anyone was listening. Raises ``StoreError``."""
        letter = self._letter(replica, kind, body)
        if await self._store.publish(*letter):
            return True
        if self.several:
            await asyncio.sleep(SECOND_TRY_AFTER)
        return bool(await self._store.publish(*letter))

    def post(self, replica: str, kind: str, body: Json, *, vital: bool = False) -> None:
        """Send without waiting, in order. While too much is waiting, only what is ``vital`` goes."""
        if self.several and (vital or self._queue.qsize() < MAX_QUEUED):
            self._queue.put_nowait(self._letter(replica, kind, body))

    def _letter(self, replica: str, kind: str, body: Json) -> tuple[str, bytes]:
        return f"replica:{replica}", encode([self.name, kind, body])

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(
                self._store.listen([f"replica:{self.name}", f"replica:{EVERYONE}"], self._receive)
            )
            while True:
                letter = await self._queue.get()
                with suppress(StoreError):
                    await self._store.publish(*letter)
                self._queue.task_done()

    async def flush(self) -> None:
        await self._queue.join()

    def _receive(self, data: bytes) -> None:
        sender, kind, body = parse(data)
        if sender != self.name and kind in self.handlers:
            self.handlers[kind]({**body, "sender": sender})
