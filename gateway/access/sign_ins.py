"""Who has signed in to the gateway, from which clients and browsers, and the tokens that prove it.

A *person* is one subject at the company's provider, or one key. Each client that they allow, and each
browser that they use, has a *grant* in their record. Codes, tokens and cookies are sealed references
to a grant, so deleting the grant ends them all.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import msgspec

from gateway.protocol.caller import Identity
from gateway.protocol.errors import IssuerUnavailable, StoreError, Unauthorized
from gateway.store.vault import Vault

ACCESS_TOKEN = "access token"
# A revocation is announced at once. This bounds its delay on a replica that missed the announcement.
RECHECK_SECONDS = 60
MAX_REMEMBERED = 20_000
MAX_GRANTS = 100


class Grant(msgspec.Struct):
    """One client's or one browser's access on a person's behalf."""

    created_at: float
    expires_at: float
    client: str = ""  # A digest of the client's id. A browser has none.
    client_name: str = ""
    destination: str = ""
    path: str | None = None  # The one endpoint that it opens, if the client named one.
    # The code is generation 0, and each refresh token is the next. Only the newest can be redeemed.
    generation: int = 0
    renewed_at: float = 0


class ProviderSession(msgspec.Struct):
    """What the company's provider last said about a person, and the tokens with which to ask again."""

    app: str  # The issuer and the client id under which the person signed in.
    claims: dict[str, Any]
    id_token_only: list[str]  # The claims that the userinfo endpoint does not repeat.
    tokens: str  # The SDK's ``Tokens``, as JSON.
    access_token: str
    renewable: bool
    checked_at: float
    valid_until: float  # After this, the provider has to be asked again.


class Person(msgspec.Struct):
    """The stored record of one person. It has either a key's digest or a session at the provider."""

    key_digest: bytes = b""
    provider: ProviderSession | None = None
    grants: dict[str, Grant] = {}


class Reference(msgspec.Struct, array_like=True):
    """What a code, a token or a session cookie holds."""

    owner: str
    grant: str
    expires_at: float
    generation: int = 0


class People:
    """Reads and changes people's records in the vault."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    async def get(self, owner: str) -> Person:
        record = await self._vault.get(("person", owner))
        person = msgspec.json.decode(record, type=Person) if record else Person()
        person.grants = {name: each for name, each in person.grants.items() if each.expires_at > time.time()}
        return person

    def watch(self, owner: str) -> asyncio.Event:
        return self._vault.watch(("person", owner))

    @asynccontextmanager
    async def editing(self, owner: str) -> AsyncIterator[Person]:
        """Lock a record, and save the changes even after an error: a refusal may have revoked a grant."""
        async with self._vault.lock(("person", owner)):
            before = msgspec.json.encode(person := await self.get(owner))
            try:
                yield person
            finally:
                if msgspec.json.encode(person) != before:
                    await self._save(owner, person)

    async def _save(self, owner: str, person: Person) -> None:
        by_use = sorted(person.grants.items(), key=lambda pair: max(pair[1].created_at, pair[1].renewed_at))
        person.grants = dict(by_use[-MAX_GRANTS:])
        ttl = max((grant.expires_at for grant in person.grants.values()), default=0) - time.time()
        await self._vault.put(("person", owner), msgspec.json.encode(person) if ttl > 0 else None, ttl)
        self._vault.announce(("person", owner))


@dataclass(frozen=True, slots=True)
class _Verified:
    identity: Identity
    path: str | None
    changed: asyncio.Event
    recheck_at: float


class AccessTokens:
    """Verifies the gateway's own access tokens, and remembers them so that a call reads no record.

    ``identify`` gives a person's identity under one config, or raises.
    """

    def __init__(self, vault: Vault, identify: Callable[[Person], Identity]) -> None:
        self._vault, self._people, self._identify = vault, People(vault), identify
        self._verified: dict[bytes, _Verified] = {}

    async def verify(self, token: str, path: str) -> Identity:
        known = self._verified.get(key := hashlib.sha256(token.encode(errors="replace")).digest())
        if known is None or known.changed.is_set() or time.time() >= known.recheck_at:
            try:
                known = await self._read(token)
            except StoreError as error:
                if known is None or known.changed.is_set():
                    message = "The token cannot be checked: the gateway's records are out of reach."
                    raise IssuerUnavailable(message) from error
            self._verified.pop(key, None)
            self._verified[key] = known
            if len(self._verified) > MAX_REMEMBERED:
                del self._verified[next(iter(self._verified))]
        if known.path is not None and known.path != unquote(path).rstrip("/"):
            raise Unauthorized("The token was issued for another endpoint.")
        return known.identity

    async def _read(self, token: str) -> _Verified:
        if (reference := self._vault.unseal(ACCESS_TOKEN, token, Reference)) is None:
            raise Unauthorized("This is neither a known key nor a token of this gateway.")
        if reference.expires_at <= time.time():
            raise Unauthorized("The token has expired.")
        changed = self._people.watch(reference.owner)
        person = await self._people.get(reference.owner)
        if (grant := person.grants.get(reference.grant)) is None:
            raise Unauthorized("The token has been revoked.")
        # The person allowed a client to use tools, and not to open the console or read the metrics.
        identity = replace(self._identify(person), admin=False, expires_at=reference.expires_at)
        recheck_at = reference.expires_at
        if self._vault.store.shared:
            recheck_at = min(recheck_at, time.time() + RECHECK_SECONDS)
        return _Verified(identity, grant.path, changed, recheck_at)
