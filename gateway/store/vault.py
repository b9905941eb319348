"""Encrypted records that outlive a restart: in a SQLite file, or in the Redis that replicas share."""

import asyncio
import hashlib
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary

import msgspec

from gateway.config.fields import MIN_ENCRYPTION_KEY_LENGTH
from gateway.protocol.errors import StoreError
from gateway.store.base import Store
from gateway.store.bus import EVERYONE

if TYPE_CHECKING:
    from gateway.store.cipher import Cipher

T = TypeVar("T")
# A record's name says what it is and whose, as in ("secrets", owner, upstream).
Name = tuple[str, ...]

FILE_VERSION = 2  # Version 1 was `tokens.json`.


class Vault:
    """Owns the encryption key, and every token and personal secret that the gateway keeps.

    A record is encrypted for its name, and stored under a hash of that name. So whoever reads the
    file or Redis learns neither its contents nor its owner, and cannot move it to another owner.
    Nothing is imported, read or created until the first use. Every method may raise ``StoreError``.
    """

    def __init__(self, store: Store, state_dir: Path, encryption_key: str | None) -> None:
        self.store, self.state_dir, self._encryption_key = store, state_dir, encryption_key
        self._records = _SharedRecords(store) if store.shared else _FileRecords(state_dir / "vault.db")
        self._watched: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._changes = store.bus.topic("vault", lambda message: self._wake(message["id"]))

    @cached_property
    def _cipher(self) -> "Cipher":
        from gateway.store.cipher import Cipher, secret_in

        if self._encryption_key:
            return Cipher(self._encryption_key)
        if self.store.shared:
            raise StoreError("Replicas need the same `server.encryption_key`, and none is set.")
        path = self.state_dir / "encryption.key"
        with _using(path):
            secret = secret_in(path)
        if len(secret) < MIN_ENCRYPTION_KEY_LENGTH:
            raise StoreError(f"{path} is damaged; restore it from a backup.")
        return Cipher(secret)

    async def get(self, name: Name) -> bytes | None:
        return self._decrypt(name, await self._records.get(_id(name)))

    async def replace(self, name: Name, old: bytes | None, new: bytes | None, ttl: float | None) -> bool:
        """Store ``new`` if the record still holds ``old``, and return whether it did. None is no record."""
        stored = await self._records.get(_id(name))
        if self._decrypt(name, stored) != old:
            return False
        encrypted = None if new is None else self._cipher.encrypt(_id(name), new)
        return await self._records.replace(_id(name), stored, encrypted, ttl)

    async def put(self, name: Name, value: bytes | None, ttl: float | None = None) -> None:
        """Store a value, or delete the record. One that cannot be decrypted is never overwritten."""
        while not await self.replace(name, await self.get(name), value, ttl):
            pass  # Another writer came between the two steps.

    def lock(self, name: Name) -> AbstractAsyncContextManager[object]:
        """Exclude the others who read, change and write this record, on any replica."""
        return self.store.lock(f"vault-update:{_id(name)}")

    def _decrypt(self, name: Name, stored: str | None) -> bytes | None:
        if stored is None:
            return None
        if (value := self._cipher.decrypt(_id(name), stored)) is None:
            raise StoreError(
                f"A record in {self._records.place} is damaged, or was encrypted with another key; "
                "restore that key, or delete the records and sign in again."
            )
        return value

    def seal(self, purpose: str, value: object) -> str:
        """Encrypt a value that a client or a browser keeps for us, so that we need not store it."""
        return self._cipher.encrypt(purpose, msgspec.json.encode(value))

    def unseal(self, purpose: str, text: str, kind: type[T]) -> T | None:
        """Return None unless this gateway sealed the text for this purpose."""
        data = self._cipher.decrypt(purpose, text)
        return None if data is None else msgspec.json.decode(data, type=kind)

    def watch(self, name: Name) -> asyncio.Event:
        """Return an event that the next ``announce`` of this name sets. Take it before reading.

        An announcement is lost while Redis is down, so a cache must also expire by itself.
        """
        return self._watched.setdefault(_id(name), asyncio.Event())

    def announce(self, name: Name) -> None:
        self._wake(_id(name))
        self._changes.post(EVERYONE, {"id": _id(name)})

    def _wake(self, record_id: str) -> None:
        if changed := self._watched.pop(record_id, None):
            changed.set()


def _id(name: Name) -> str:
    return hashlib.sha256(msgspec.json.encode(name)).hexdigest()


@contextmanager
def _using(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Cannot use {path}: {error.strerror}.") from None
    except sqlite3.Error as error:
        raise StoreError(f"Cannot use {path}: {error}.") from None


class _FileRecords:
    """Keeps records in SQLite, which lets the gateway and `toolway login` write at the same time."""

    def __init__(self, path: Path) -> None:
        self._path, self.place = path, str(path)

    async def get(self, record_id: str) -> str | None:
        return await asyncio.to_thread(self._get, record_id)

    async def replace(self, record_id: str, old: str | None, new: str | None, ttl: float | None) -> bool:
        return await asyncio.to_thread(self._replace, record_id, old, new, ttl)

    def _get(self, record_id: str) -> str | None:
        with self._connection() as database:
            return self._select(database, record_id)

    def _replace(self, record_id: str, old: str | None, new: str | None, ttl: float | None) -> bool:
        with self._connection() as database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("BEGIN IMMEDIATE")
            if self._select(database, record_id) != old:
                return False
            database.execute("DELETE FROM records WHERE id = ? OR expires_at <= ?", (record_id, time.time()))
            if new is not None:
                expires_at = None if ttl is None else time.time() + ttl
                database.execute("INSERT INTO records VALUES (?, ?, ?)", (record_id, new, expires_at))
            return True

    @staticmethod
    def _select(database: sqlite3.Connection, record_id: str) -> str | None:
        query = "SELECT value FROM records WHERE id = ? AND (expires_at IS NULL OR expires_at > ?)"
        row = database.execute(query, (record_id, time.time())).fetchone()
        return str(row[0]) if row else None

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with _using(self._path):
            if not self._path.exists():
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._path.touch(0o600)
            with closing(sqlite3.connect(self._path, timeout=10)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version == 0:
                    database.executescript(_SCHEMA)
                elif version != FILE_VERSION:
                    raise StoreError(
                        f"{self._path} has version {version}, and this Toolway reads {FILE_VERSION}; "
                        "upgrade Toolway."
                    )
                yield database


_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (id TEXT PRIMARY KEY, value TEXT NOT NULL, expires_at REAL);
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires_at);
PRAGMA user_version = {FILE_VERSION};
COMMIT;
"""


class _SharedRecords:
    """Keeps records in the store that replicas share."""

    place = "Redis (`toolway:1:vault:*`)"

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, record_id: str) -> str | None:
        value = await self._store.get(f"vault:{record_id}")
        return value.decode(errors="replace") if value else None

    async def replace(self, record_id: str, old: str | None, new: str | None, ttl: float | None) -> bool:
        async with self._store.lock(f"vault:{record_id}"):
            if await self.get(record_id) != old:
                return False
            # A store only forgets what expires, so an empty value stands for none until then.
            await self._store.put(f"vault:{record_id}", (new or "").encode(), ttl if new else 1)
            return True
