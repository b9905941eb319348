"""Learning what an upstream offers, and hearing when that changes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog
from msgspec import Raw
from msgspec.json import Decoder
from tenacity import AsyncRetrying, RetryCallState, wait_exponential_jitter

from gateway.catalog.listing import RawListing
from gateway.protocol import errors
from gateway.protocol.codec import Json, MalformedJson, decode, value_of
from gateway.protocol.errors import RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import LIST_CHANGED, object_in
from gateway.telemetry.redaction import redact
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.requests import modern_meta

log = structlog.get_logger()

MAX_PAGES = 1000
MAX_BACKOFF = 30.0
# A server may hold a stream's headers back until it has something to say.
STREAM_PATIENCE = 0.3

_ITEMS: Decoder[list[Raw] | None] = Decoder(list[Raw] | None)  # Go writes an empty list as null.


def until_it_works(on_failure: Callable[[RetryCallState], None] | None = None) -> AsyncRetrying:
    """The one retry policy, for work that is safe to repeat: capped back-off with jitter, without end."""
    return AsyncRetrying(
        wait=wait_exponential_jitter(multiplier=0.25, max=MAX_BACKOFF, jitter=0.25),
        before_sleep=on_failure,
    )


async def _ask(link: Link, method: str, params: Json, on_open: Callable[[], None] | None = None) -> Json:
    if link.modern:
        params = {**params, "_meta": modern_meta(link.settings, None)}
    return await link.request(method, params, on_acknowledged=on_open)


async def fetch_offer(link: Link, previous: RawListing | None) -> RawListing:
    last = previous or RawListing(link.modern, {}, "", [], [], [], [])
    return RawListing(
        link.modern,
        link.capabilities,
        link.instructions,
        await _fetch_tools(link, last.tools),
        await _fetch_others(link, "prompts/list", "prompts", last.prompts),
        await _fetch_others(link, "resources/list", "resources", last.resources),
        await _fetch_others(link, "resources/templates/list", "resourceTemplates", last.templates),
    )


async def _fetch_tools(link: Link, before: list[Raw]) -> list[Raw]:
    """Asked of every server: some have tools and declare nothing."""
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
    if link.capabilities.get(method.partition("/")[0]) is None:
        return []
    try:
        async with asyncio.timeout(link.settings.connect_timeout / 4):
            return await _fetch_pages(link, method, key)
    except (RpcError, TimeoutError) as error:
        if link.failure:
            raise Unavailable(link.failure) from None
        if not (isinstance(error, RpcError) and error.code == errors.METHOD_NOT_FOUND):
            reason = redact(str(error))[:200] or "it timed out"
            log.warning("upstream.list_failed", upstream=link.name, method=method, reason=reason)
        return before


async def _fetch_pages(link: Link, method: str, key: str) -> list[Raw]:
    items: list[Raw] = []
    cursors: list[str] = []
    size = 0
    while True:
        page = await _ask(link, method, {"cursor": cursors[-1]} if cursors else {})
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
        if len(cursors) >= MAX_PAGES or size > link.settings.max_message_bytes:
            raise RpcError(errors.INTERNAL_ERROR, "its pages never end")


async def check_life(link: Link) -> None:
    """Give up a link that stays silent after a timeout. Any message proves life, even an error."""
    try:
        async with asyncio.timeout(link.settings.connect_timeout):
            await _ask(link, "server/discover" if link.modern else "ping", {})
    except RpcError:
        if link.transport.has_streams:  # An HTTP status is an answer too, and other failures pass.
            return
    except TimeoutError:
        pass
    if link.silent and not link.questions:
        link.lost("it stopped answering")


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
            async with asyncio.timeout(STREAM_PATIENCE):
                await settled.wait()
        settled.set()


async def _follow(link: Link, wanted: Json, settled: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def on_open() -> None:
        if settled.is_set():
            link.on_change()  # Whatever changed while it was closed was not announced.
        settled.set()

    async def stream() -> bool:
        started = loop.time()
        try:
            if link.modern:
                await _ask(link, "subscriptions/listen", {"notifications": wanted}, on_open)
            elif not await link.transport.follow(on_open):
                return False
        except RpcError as error:
            if error.code == errors.METHOD_NOT_FOUND:
                return False
        link.on_change()  # Listing again also shows whether the upstream is gone.
        if loop.time() - started < 5:
            settled.set()
            raise Unavailable("its stream ended")
        return True

    while await until_it_works()(stream):
        pass
    settled.set()


async def watch_resource(
    link: Link, uri: str, on_update: Callable[[Json], None], on_open: Callable[[], None]
) -> None:
    """Hold a subscription until cancelled. Raises when the upstream refuses or ends it."""
    link.watchers[uri] = on_update
    try:
        if link.modern:
            await _ask(
                link, "subscriptions/listen", {"notifications": {"resourceSubscriptions": [uri]}}, on_open
            )
        else:
            await link.request("resources/subscribe", {"uri": uri})
            on_open()
            await link.ended.wait()
        raise Unavailable("it ended the subscription")
    finally:
        if link.watchers.get(uri) is on_update:
            del link.watchers[uri]
            if not (link.modern or link.failure or link.shared):
                link.tasks.spawn(_unsubscribe(link, uri))


async def _unsubscribe(link: Link, uri: str) -> None:
    with suppress(RpcError):
        if uri not in link.watchers:
            await link.request("resources/unsubscribe", {"uri": uri})
