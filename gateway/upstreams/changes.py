"""Learning what an upstream offers, and hearing when that changes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw
from tenacity import AsyncRetrying, RetryCallState, wait_exponential_jitter

from gateway.catalog.listing import Offer
from gateway.protocol import errors
from gateway.protocol.codec import Json, MalformedJson, decode, decoder, value_of
from gateway.protocol.errors import RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import LIST_CHANGED, object_in
from gateway.upstreams.calling import modern_meta
from gateway.upstreams.link import Link

MAX_PAGES = 1000
MAX_BACKOFF = 30.0
# A server may hold a stream's headers back until it has something to say.
STREAM_PATIENCE = 0.3

_ITEMS = decoder(list[Raw])
_LISTS = (
    ("tools", "tools/list", "tools"),
    ("prompts", "prompts/list", "prompts"),
    ("resources", "resources/list", "resources"),
    ("resources", "resources/templates/list", "resourceTemplates"),
)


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


async def fetch_offer(link: Link, previous: Offer | None) -> Offer:
    lists: list[list[Raw]] = []
    earlier = (
        [previous.tools, previous.prompts, previous.resources, previous.templates] if previous else [[]] * 4
    )
    for (capability, method, key), before in zip(_LISTS, earlier, strict=True):
        declared = link.capabilities.get(capability) is not None
        try:
            # Some servers have tools and declare nothing.
            lists.append(await _fetch_pages(link, method, key) if declared or key == "tools" else [])
        except UpstreamError:
            raise
        except RpcError as error:
            if key == "tools" and declared and error.code != errors.METHOD_NOT_FOUND:
                raise Unavailable(f"it answered {method} with an error: {error.message}") from None
            lists.append(before)
    return Offer(link.modern, link.capabilities, link.instructions, *lists)


async def _fetch_pages(link: Link, method: str, key: str) -> list[Raw]:
    items: list[Raw] = []
    cursors: list[str] = []
    size = 0
    while True:
        page = await _ask(link, method, {"cursor": cursors[-1]} if cursors else {})
        try:
            items += decode(page[key], _ITEMS)
            cursor = value_of(page.get("nextCursor"))
        except (KeyError, MalformedJson):
            raise RpcError(errors.INTERNAL_ERROR, f"there is no list named `{key}` in it") from None
        if not isinstance(cursor, str) or cursor in cursors:
            return items
        cursors.append(cursor)
        size += len(page[key])
        if len(cursors) >= MAX_PAGES or size > link.settings.max_message_bytes:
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
