"""Learning what an upstream offers, and hearing when that changes."""

import asyncio
from contextlib import suppress

import structlog
from msgspec import Raw
from msgspec.json import Decoder

from gateway.catalog.listing import RawListing
from gateway.protocol import errors
from gateway.protocol.codec import Json, MalformedJson, decode, value_of
from gateway.protocol.errors import RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import LIST_CHANGED, SKILLS, declares, object_in
from gateway.telemetry.redaction import redact
from gateway.upstreams.backend import until_it_works
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.requests import ask

log = structlog.get_logger()

MAX_PAGES = 1000
# A server may hold a stream's headers back until it has something to say.
STREAM_OPEN_TIMEOUT = 0.3

_ITEMS: Decoder[list[Raw] | None] = Decoder(list[Raw] | None)  # Go writes an empty list as null.


async def fetch_listing(link: Link, previous: RawListing | None) -> RawListing:
    last = previous or RawListing(link.modern, {}, "", [], [], [], [])
    return RawListing(
        link.modern,
        link.capabilities,
        link.instructions,
        await _fetch_tools(link, last.tools),
        await _fetch_others(link, "prompts/list", "prompts", last.prompts),
        await _fetch_others(link, "resources/list", "resources", last.resources),
        await _fetch_others(link, "resources/templates/list", "resourceTemplates", last.templates),
        skills=await _fetch_others(link, "skills/list", "skills", last.skills),
        description=link.server_info.get("description", ""),
        title=link.server_info.get("title", ""),
    )


async def _fetch_tools(link: Link, before: list[Raw]) -> list[Raw]:
    """Every server is asked for its tools, because some have them without declaring the capability."""
    try:
        return await _fetch_pages(link, "tools/list", "tools")
    except UpstreamError:
        raise
    except RpcError as error:
        if link.capabilities.get("tools") is not None and error.code != errors.METHOD_NOT_FOUND:
            raise Unavailable(f"it answered tools/list with an error: {error.message}") from None
        return before


async def _fetch_others(link: Link, method: str, key: str, before: list[Raw]) -> list[Raw]:
    """One of these lists that fails, or never comes, does not cost the server its tools."""
    kind = method.partition("/")[0]
    if not (
        declares(link.capabilities, SKILLS) if kind == "skills" else link.capabilities.get(kind) is not None
    ):
        return []
    try:
        async with asyncio.timeout(link.host.settings.connect_timeout / 4):
            return await _fetch_pages(link, method, key)
    except (RpcError, TimeoutError) as error:
        if link.failure:
            raise Unavailable(link.failure) from None
        if not (isinstance(error, RpcError) and error.code == errors.METHOD_NOT_FOUND):
            reason = redact(str(error))[:200] or "it timed out"
            log.warning("upstream.list_failed", upstream=link.host.name, method=method, reason=reason)
        return before


async def _fetch_pages(link: Link, method: str, key: str) -> list[Raw]:
    items: list[Raw] = []
    cursors: list[str] = []
    size = 0
    while True:
        page = await ask(link, method, {"cursor": cursors[-1]} if cursors else {})
        try:
            listed = decode(page[key], _ITEMS)
            cursor = value_of(page.get("nextCursor"))
        except (KeyError, MalformedJson):
            raise RpcError(errors.INTERNAL_ERROR, f"there is no list named `{key}` in it") from None
        items += listed or []
        if not isinstance(cursor, str) or cursor in cursors:
            return items
        cursors.append(cursor)
        size += len(page[key])
        if len(cursors) >= MAX_PAGES or size > link.host.settings.max_message_bytes:
            raise RpcError(errors.INTERNAL_ERROR, "its pages never end")


async def follow_changes(link: Link) -> None:
    """Keep open the stream that announces changes, and that brings a legacy server's own messages."""
    wanted = {
        f"{kind}ListChanged": True
        for kind in LIST_CHANGED
        if object_in(link.capabilities, kind).get("listChanged")
    }
    if wanted if link.modern else link.transport.has_streams:
        settled = asyncio.Event()
        link.tasks.spawn(_follow(link, wanted, settled))
        with suppress(TimeoutError):
            async with asyncio.timeout(STREAM_OPEN_TIMEOUT):
                await settled.wait()
        settled.set()


async def _follow(link: Link, wanted: Json, settled: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def on_open() -> None:
        if settled.is_set():
            link.host.listing_changed()  # Whatever changed while it was closed was not announced.
        settled.set()

    async def stream() -> bool:
        started, reason = loop.time(), "its stream ended"
        try:
            if link.modern:
                await ask(link, "subscriptions/listen", {"notifications": wanted}, on_open)
            elif not await link.transport.follow(on_open):
                return False
        except RpcError as error:
            if error.code == errors.METHOD_NOT_FOUND:
                return False
            reason = error.message
        link.host.listing_changed()  # Listing again also shows whether the upstream is gone.
        if loop.time() - started < 5:
            raise Unavailable(reason)
        return True

    while await until_it_works(link.host.name, "notifications", lambda _: settled.set())(stream):
        pass
    settled.set()
