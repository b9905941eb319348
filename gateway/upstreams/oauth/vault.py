"""Where the SDK's records are kept: in the token file, or in the store that replicas share."""

import asyncio
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from mcp.client.oauth import (
    AuthContext,
    InMemoryOAuthStore,
    OAuthError,
    OAuthStore,
    OAuthUnavailableError,
    StoreKey,
)

from gateway.store import Store, StoreError
from gateway.store.files import write_private

VERSION = 1
FAILED = "vault_failed"  # The reason of every error raised here.


class _Versioned(msgspec.Struct):
    version: int = VERSION


class _Contents(_Versioned):
    # By owner, upstream and URL. The SDK compares records as text, so they stay as it wrote them.
    owners: dict[str, dict[str, dict[str, msgspec.Raw]]] = {}


def open_vault(store: Store, state_dir: Path) -> OAuthStore:
    return SharedVault(store) if store.shared else TokenFile(state_dir / "tokens.json")


class TokenFile:
    """Holds sign-ins, for every process that uses the folder. What can be had again stays in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._memory = InMemoryOAuthStore()

    async def get(self, key: StoreKey) -> str | None:
        if key.kind != "tokens" or key.context is None:
            return await self._memory.get(key)
        with self._using_file():
            records = _records_in(await asyncio.to_thread(self._read), key.context)
        return _text(records.get(key.context.server_url))

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        if key.kind != "tokens" or key.context is None:
            return await self._memory.compare_and_set(key, expected, value, ttl)
        with self._using_file():
            return await asyncio.to_thread(self._replace, key.context, expected, value)

    @contextmanager
    def _using_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OAuthUnavailableError(f"cannot use {self._path}: {error.strerror}", reason=FAILED) from None
        except msgspec.DecodeError:
            message = f"{self._path} is damaged; delete it, and sign in again"
            raise OAuthError(message, reason=FAILED) from None

    def _read(self) -> _Contents:
        try:
            data = self._path.read_bytes()
        except FileNotFoundError:
            return _Contents()
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            message = f"{self._path} has version {version}, and this Toolway reads {VERSION}; upgrade Toolway"
            raise OAuthError(message, reason=FAILED)
        return msgspec.json.decode(data, type=_Contents)

    def _replace(self, whose: AuthContext, expected: str | None, value: str | None) -> bool:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # The file itself cannot carry the lock, since each write replaces it.
        with os.fdopen(os.open(self._path.with_suffix(".lock"), os.O_CREAT | os.O_WRONLY, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            records = _records_in(contents := self._read(), whose)
            if _text(records.pop(whose.server_url, None)) != expected:
                return False
            if value is not None:
                records[whose.server_url] = msgspec.Raw(value)
            write_private(self._path, msgspec.json.encode(contents) + b"\n")
            return True


def _records_in(contents: _Contents, whose: AuthContext) -> dict[str, msgspec.Raw]:
    return contents.owners.setdefault(whose.user_id, {}).setdefault(whose.account or "", {})


def _text(record: msgspec.Raw | None) -> str | None:
    return None if record is None else bytes(record).decode()


class SharedVault:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, key: StoreKey) -> str | None:
        with _using_store():
            value = await self._store.get(f"oauth:{key}")
        return value.decode() if value else None

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        with _using_store():
            async with self._store.lock(f"oauth:{key}"):
                if await self.get(key) != expected:
                    return False
                # A store only forgets what expires, so an empty value stands for none until then.
                await self._store.put(f"oauth:{key}", (value or "").encode(), ttl if value else 1)
                return True


@contextmanager
def _using_store() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise OAuthUnavailableError(str(error).rstrip("."), reason=FAILED) from None
