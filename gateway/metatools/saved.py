"""Keeps the results of a batch or a script for a while, so that no call has to run again to be read."""

import secrets
from collections.abc import Sequence

from gateway.metatools.definitions import Reading
from gateway.metatools.paging import ReadRange, read_page
from gateway.metatools.results import Result
from gateway.metatools.saved_format import DIGITS, INDEX, Part, pack, selection_text, unpack
from gateway.protocol.account import LARGE, Account, Given
from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import decode, digest
from gateway.protocol.errors import Refused
from gateway.store import Quota, Store


class SavedResults:
    """Keeps a batch's results in the store, under an id that only the same caller can use."""

    def __init__(self, store: Store, quota: Quota) -> None:
        self._store, self._quota = store, quota

    @staticmethod
    def _key(context: RequestContext, result_id: str) -> str:
        """The owner is part of the key, so another caller's id is simply not there."""
        return digest([*context.owner, result_id])

    async def save(
        self, context: RequestContext, results: Sequence[tuple[Result, Result]], result_id: str | None = None
    ) -> str:
        """Each result comes whole, and as pages are to show it, with markers in place of its media."""
        result_id = result_id or secrets.token_urlsafe(16)
        size = sum(whole.size() for whole, _ in results)
        self._quota.check(size // 2)  # What is plainly too large is not worth a worker's time.
        blob = await context.account.run(size, pack, list(results))
        await self._store.save_blob(context.identity.id, self._key(context, result_id), blob, self._quota)
        return result_id

    async def save_outcome(self, context: RequestContext, job_id: str, outcome: bytes) -> None:
        """Keep how a detached job ended, within its caller's share."""
        key = self._key(context, f"outcome of {job_id}")
        await self._store.save_blob(context.identity.id, key, outcome, self._quota)

    async def outcome(self, context: RequestContext, job_id: str) -> bytes | None:
        return await self._store.read_blob(
            self._key(context, f"outcome of {job_id}"), 0, self._quota.owner_bytes
        )

    async def result(self, context: RequestContext, result_id: str, call: int | None) -> Result:
        """A saved call's result, which has the same data as it had when it was new."""
        read, part = await self._locate(context, result_id, call)
        span = (part.end, part.end + part.entry_size) if part.entry_size else (part.start, part.data_end)
        if (size := span[1] - span[0]) > LARGE:
            await context.account.take(size)
        return await context.account.run(size, unpack, part, Given(await read(*span), size))

    async def page(self, context: RequestContext, reading: Reading, room: int) -> Result:
        """A page of a saved call's text or of the matches in it, as an entry of at most ``room`` bytes."""
        read, part = await self._locate(context, reading.id, reading.call)
        return await read_page(
            context.account,
            lambda start, end: read(part.start + start, part.start + end),
            part.end - part.start,
            reading,
            room,
        )

    async def _locate(
        self, context: RequestContext, result_id: str, call: int | None
    ) -> tuple[ReadRange, Part]:
        """A call's place, and a function that reads the blob at the offsets of that place."""
        key = self._key(context, result_id)
        base = DIGITS + int(await self._slice(key, 0, DIGITS))
        parts = decode(await self._slice(key, DIGITS, base), INDEX)
        if not 0 <= (call or 0) < len(parts):
            raise Refused(f"This saved batch has calls 0 to {len(parts) - 1}.")
        return lambda start, end: self._slice(key, base + start, base + end), parts[
            -1 if call is None else call
        ]

    async def _slice(self, key: str, start: int, end: int) -> bytes:
        if (data := await self._store.read_blob(key, start, end)) is None:
            raise Refused(
                "This resultId has expired, or was never yours. Run the call again if that is safe."
            )
        return data


async def page_of_selection(account: Account, selection: bytes, reading: Reading, room: int) -> Result:
    """A page of a selection, which is laid out as it would be if it were saved."""
    text = await account.run(len(selection), selection_text, selection)

    async def read(start: int, end: int) -> bytes:
        return bytes(text[start:end])

    return await read_page(account, read, len(text), reading, room)
