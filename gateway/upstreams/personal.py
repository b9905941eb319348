"""One person's own credentials for one upstream: what they have stored, and the link at which they do."""

import asyncio
import hashlib
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlencode

import msgspec

from gateway.config.upstream import SECRET, UpstreamSettings
from gateway.config.variables import fill
from gateway.network import SharedConnections
from gateway.protocol.caller import Identity
from gateway.protocol.errors import NotConnected, StoreError, Unavailable
from gateway.store.vault import Name, Vault
from gateway.telemetry.redaction import spellings

# A change is announced at once. This bounds its delay on a replica that missed the announcement.
RECHECK_SECONDS = 60
MAX_TOKENS_HIDDEN = 3


class Setup(msgspec.Struct):
    """What a person has set up for an upstream on the account page. OAuth tokens have their own records."""

    secrets: dict[str, str] = {}
    routes: list[dict[str, str]] = []  # The route values of each URL at which they have signed in.
    revision: str = ""


def _name(person: str, upstream: str) -> Name:
    return "setup", person, upstream


async def read_setup(vault: Vault, person: str, upstream: str) -> Setup:
    record = await vault.get(_name(person, upstream))
    return msgspec.json.decode(record, type=Setup) if record else Setup()


@asynccontextmanager
async def editing_setup(vault: Vault, person: str, upstream: str) -> AsyncIterator[Setup]:
    """Save the changes, and have every replica restart this person's instances of the upstream."""
    async with vault.lock(name := _name(person, upstream)):
        yield (setup := await read_setup(vault, person, upstream))
        setup.revision = secrets.token_hex(8)
        await vault.put(name, msgspec.json.encode(setup))
    vault.announce(name)


def addressee(identity: Identity) -> str:
    """Mark whom a link is for. It grants nothing: the page compares it with whoever has signed in there."""
    return hashlib.sha256(identity.person.encode()).hexdigest()[:12]


class PersonalAccess:
    """Ties an instance to the one person whom it serves, and to their credentials as they were at its start.

    When those change, the pool replaces the instance. So a process, a session or a listing never
    outlives the account that it belongs to.
    """

    def __init__(
        self,
        upstream: str,
        caller: Identity,
        route: Mapping[str, str],
        vault: Vault,
        base_url: str,
        connections: SharedConnections,
    ) -> None:
        self.person, self.connections = caller.person, connections
        self.hidden: list[str] = []  # This person's secrets, in each spelling, longest first.
        self._upstream, self._caller, self._vault = upstream, caller, vault
        query = {"for": addressee(caller), **{f"route.{name}": value for name, value in route.items()}}
        self._link = f"{base_url}/account/connect/{upstream}?{urlencode(query)}"
        self._changed = vault.watch(_name(self.person, upstream))
        self._setup: Setup | None = None
        self._tokens: deque[str] = deque(maxlen=MAX_TOKENS_HIDDEN)

    def link(self, scopes: Sequence[str] = ()) -> str:
        return f"{self._link}&{urlencode({'scope': ' '.join(scopes)})}" if scopes else self._link

    @property
    def refusal(self) -> str:
        return f"the user has to connect their own account at {self._link}"

    async def load(self, secret_names: Sequence[str]) -> None:
        """Read what the person has set up. Raises ``NotConnected`` if one of these secrets is missing."""
        try:
            self._setup = await read_setup(self._vault, self.person, self._upstream)
        except StoreError as error:
            raise Unavailable(str(error).rstrip(".")) from None
        if not self._setup.secrets.keys() >= set(secret_names):
            raise NotConnected(self.refusal)
        self._collect_hidden()

    def with_secrets(self, settings: UpstreamSettings) -> UpstreamSettings:
        stored = self._setup.secrets if self._setup else {}

        def filled(texts: Mapping[str, str]) -> dict[str, str]:
            return {
                key: fill(text, lambda blank: stored[blank.removeprefix(SECRET)])
                for key, text in texts.items()
            }

        return settings.model_copy(update={"env": filled(settings.env), "headers": filled(settings.headers)})

    def hide(self, token: str) -> None:
        """These stay out of the gateway's list, where one person's choice could censor everyone's errors."""
        if token not in self._tokens:
            self._tokens.append(token)
            self._collect_hidden()

    def _collect_hidden(self) -> None:
        values = [*self._tokens, *(self._setup.secrets.values() if self._setup else ())]
        self.hidden = sorted({form for value in values for form in spellings(value)}, key=len, reverse=True)

    def note_caller(self, caller: Identity) -> None:
        """Keep the identity whose token lasts longest, since an exchange needs one that is still valid."""
        if (caller.expires_at or 0) > (self._caller.expires_at or 0):
            self._caller = caller

    def provider_token(self) -> str:
        return self._caller.provider_token

    @property
    def token_expired(self) -> bool:
        return self._caller.expires_at is not None and self._caller.expires_at <= time.time()

    async def wait_for_change(self) -> None:
        """Return when the person has connected, disconnected or entered another secret, on any replica."""
        while not self._changed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_SECONDS if self._vault.store.shared else None):
                    await self._changed.wait()
                    return
            with suppress(StoreError):  # The store has logged why.
                current = await read_setup(self._vault, self.person, self._upstream)
                if self._setup and current.revision != self._setup.revision:
                    return
