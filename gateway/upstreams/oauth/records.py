"""Keeps the SDK's records in the vault, and moves in those that version 1 stored unencrypted."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from mcp.client.oauth import AuthContext, InMemoryOAuthStore, OAuthError, OAuthUnavailableError, StoreKey

from gateway.protocol.errors import StoreError
from gateway.store.vault import Name, Vault

SHARED = "shared"  # The owner of a sign-in that all callers use. Version 1 had no other.
FAILED = "vault_failed"  # The reason of every error raised here.


class _Versioned(msgspec.Struct):
    version: int = 1


class _TokenFile(_Versioned):
    """Version 1's ``tokens.json``: records by owner, upstream and URL, as the SDK wrote them."""

    owners: dict[str, dict[str, dict[str, msgspec.Raw]]] = {}


class Records:
    """The SDK's ``OAuthStore``. Tokens that can be had again without a person stay in memory."""

    def __init__(self, vault: Vault) -> None:
        self._vault, self._memory = vault, InMemoryOAuthStore()

    async def get(self, key: StoreKey) -> str | None:
        if key.kind == "grant_tokens":
            return await self._memory.get(key)
        with _using_vault():
            await self._migrate(key)
            record = await self._vault.get(_name(key))
        return None if record is None else record.decode()

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        if key.kind == "grant_tokens":
            return await self._memory.compare_and_set(key, expected, value, ttl)
        old, new = (None if each is None else each.encode() for each in (expected, value))
        with _using_vault():
            await self._migrate(key)
            return await self._vault.replace(_name(key), old, new, ttl)

    async def _migrate(self, key: StoreKey) -> None:
        """The old copy is deleted last, and never replaces a newer one, so a crash midway loses nothing."""
        if key.kind != "tokens" or key.context is None or key.context.user_id != SHARED:
            return
        vault, path = self._vault, self._vault.state_dir / "tokens.json"
        if vault.store.shared:
            if record := await vault.store.get(f"oauth:{key}"):
                await vault.replace(_name(key), None, record, None)
                await vault.store.put(f"oauth:{key}", b"", 1)
        elif path.exists():
            for old_key, record in await asyncio.to_thread(_read_token_file, path):
                await vault.replace(_name(old_key), None, record, None)
            with _using_file(path):
                path.unlink(missing_ok=True)
                path.with_suffix(".lock").unlink(missing_ok=True)


def _name(key: StoreKey) -> Name:
    """A sign-in is named by our own terms, so that it does not depend on how the SDK spells its keys."""
    if key.kind == "tokens" and (whose := key.context):
        return "tokens", whose.user_id, whose.account or "", whose.server_url
    return "oauth", str(key)


def _read_token_file(path: Path) -> list[tuple[StoreKey, bytes]]:
    with _using_file(path):
        try:
            data = path.read_bytes()
        except FileNotFoundError:  # Another process has just moved it in.
            return []
        if (version := msgspec.json.decode(data, type=_Versioned).version) != 1:
            message = f"{path} has version {version}, and this Toolway reads 1; upgrade Toolway"
            raise OAuthError(message, reason=FAILED)
        owners = msgspec.json.decode(data, type=_TokenFile).owners
    return [
        (
            StoreKey(kind="tokens", context=AuthContext(server_url=url, user_id=owner, account=name)),
            bytes(record),
        )
        for owner, upstreams in owners.items()
        for name, records in upstreams.items()
        for url, record in records.items()
    ]


@contextmanager
def _using_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OAuthUnavailableError(f"cannot use {path}: {error.strerror}", reason=FAILED) from None
    except msgspec.DecodeError:
        raise OAuthError(f"{path} is damaged; delete it, and sign in again", reason=FAILED) from None


@contextmanager
def _using_vault() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise OAuthUnavailableError(str(error).rstrip("."), reason=FAILED) from None
