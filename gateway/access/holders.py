"""Telling apart the people who have held a key of the same name, one after another."""

import asyncio
from collections.abc import Mapping

import msgspec
import structlog

from gateway.config import Config
from gateway.config.load import ADMIN_KEY_NAME
from gateway.protocol.errors import StoreError
from gateway.store import Store
from gateway.store.notes import Notes

log = structlog.get_logger()

# A revocation must not wait for a Redis that is down.
STORE_SECONDS = 2.0


class Holder(msgspec.Struct, frozen=True):
    """The last person to hold a key's name."""

    id: str  # The identity under which their processes, results, folder and answers are kept.
    key: str  # The start of their key's digest.
    removed: bool = False


Holders = Mapping[str, Holder]


def first_id(name: str) -> str:
    return f"key:{name}"


class KeyHolders:
    """Remembers who holds each key's name, across reloads, restarts and replicas.

    A name that stays in the config keeps its identity when its key changes, which is a rotation. A name
    that was removed and comes back with another key is another person, and gets an identity of its own.
    That identity follows from the key, so replicas agree on it without asking each other.
    """

    def __init__(self, store: Store, config: Config) -> None:
        state_dir = config.server.state_dir
        self._name = config.origin.path.name  # Configs in one folder share their `state_dir`.
        # With Redis, the file is a second copy for the times when Redis is down.
        stores = [store, None] if store.shared else [None]
        self._places = [Notes("key-holders", each, state_dir) for each in stores]
        self.current: Holders = {}

    async def under(self, config: Config) -> Holders:
        """Work out the holders that a config leads to. This changes nothing."""
        keys = config.access.keys if config.access else {}
        if not (keys.keys() - {ADMIN_KEY_NAME} or self.current):
            return {}
        # Other replicas may have seen edits that this one missed. Alone, it knows best itself.
        before = (
            self.current if self.current and len(self._places) == 1 else await self._stored() or self.current
        )
        holders = {name: Holder(each.id, each.key, removed=True) for name, each in before.items()}
        unknown = {each.name for each in config.origin.disabled if each.kind == "key"}
        for name in keys.keys() - {ADMIN_KEY_NAME}:
            key, last = keys[name].digest[:8].hex(), before.get(name)
            if last is None:
                holders[name] = Holder(first_id(name), key)
            elif name in unknown:
                holders[name] = last
            else:
                holders[name] = Holder(
                    f"{first_id(name)}#{key}" if last.removed and last.key != key else last.id, key
                )
        return holders

    def adopt(self, holders: Holders) -> set[str]:
        """Put holders in force, and return the identities that have just lost their key."""
        before, self.current = self.current, holders
        return _present(before) - _present(holders)

    async def save(self) -> None:
        for notes in self._places if self.current else ():
            try:
                async with asyncio.timeout(STORE_SECONDS):
                    await notes.put(self._name, msgspec.json.encode(self.current))
            except (StoreError, TimeoutError) as error:
                log.warning("keys.not_recorded", reason=str(error) or "Redis did not answer.")

    async def _stored(self) -> Holders | None:
        for notes in self._places:
            try:
                async with asyncio.timeout(STORE_SECONDS):
                    if stored := await notes.get(self._name):
                        return msgspec.json.decode(stored, type=dict[str, Holder])
            except (StoreError, TimeoutError, msgspec.DecodeError) as error:
                log.warning("keys.not_recorded", reason=str(error) or "Redis did not answer.")
        return None


def _present(holders: Holders) -> set[str]:
    return {each.id for each in holders.values() if not each.removed}
