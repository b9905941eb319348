"""Small values that hold no secret, and that must outlive a restart."""

import asyncio
from pathlib import Path

from gateway.protocol.codec import digest
from gateway.protocol.errors import StoreError
from gateway.store.base import Store
from gateway.store.files import write_private


class Notes:
    """Keeps one kind of note: in Redis if replicas share one, and otherwise in a folder of ``state_dir``.

    Unlike a secret, a note needs no encryption key, so it works with no setting. A note's name is any
    JSON value. Both methods may raise ``StoreError``.
    """

    def __init__(self, kind: str, store: Store | None, state_dir: Path) -> None:
        self._kind, self._folder = kind, state_dir / kind
        self._shared = store if store and store.shared else None

    async def get(self, name: object) -> bytes | None:
        if self._shared:
            return await self._shared.get(f"{self._kind}:{digest(name)}")
        try:
            return (self._folder / digest(name)).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StoreError(f"Cannot read {self._folder}: {error.strerror}.") from None

    async def put(self, name: object, value: bytes) -> None:
        if self._shared:
            return await self._shared.put(f"{self._kind}:{digest(name)}", value, None)
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            await asyncio.to_thread(write_private, self._folder / digest(name), value)
        except OSError as error:
            raise StoreError(f"Cannot write to {self._folder}: {error.strerror}.") from None
