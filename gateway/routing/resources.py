"""Keeping the resource URIs inside results readable, and finding the upstream behind a URI."""

from contextlib import suppress
from typing import Any

from gateway.catalog.resources import Resources, wrap
from gateway.protocol.caller import RequestContext
from gateway.protocol.codec import Json, digest, encode
from gateway.protocol.errors import RESOURCE_NOT_FOUND, InvalidParams, RpcError
from gateway.protocol.messages import list_in
from gateway.routing.views import View
from gateway.store import Store, StoreError

REMEMBERED_SECONDS = 24 * 3600
# Beyond this many in one result, an unlisted link names its upstream instead of being remembered.
MAX_REMEMBERED = 200

_LISTS = {"tools/call": "content", "prompts/get": "messages", "resources/read": "contents"}


def _key(context: RequestContext, uri: str) -> str:
    return "link:" + digest([*context.owner, uri])


def _holder(item: Any) -> Json | None:
    """Return the object with the URI, in a content block, a prompt's message or a resource's contents."""
    for key in ("content", "resource"):
        if type(item) is dict and type(item.get(key)) is dict:
            item = item[key]
    return item if type(item) is dict and type(item.get("uri")) is str else None


class ResourceLinks:
    """Remembers which upstream gave a caller each unlisted URI, so that the URI can stay as it is."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def publish(
        self, view: View, context: RequestContext, upstream: str, method: str, result: Json
    ) -> None:
        resources, key = view.catalog.resources, _LISTS.get(method, "")
        if len(resources.upstreams) < 2 or key not in result or b'"uri"' not in encode(result[key]):
            return
        items = list_in(result, key)
        for count, holder in enumerate(filter(None, map(_holder, items))):
            uri = holder["uri"]
            published = resources.publish(upstream, uri)
            unlisted = published == uri and not resources.claimants(uri)
            if unlisted and (count >= MAX_REMEMBERED or not await self._remember(context, upstream, uri)):
                published = wrap(upstream, uri)
            if published != uri:
                holder["uri"], result[key] = published, items

    async def _remember(self, context: RequestContext, upstream: str, uri: str) -> bool:
        with suppress(StoreError):
            if await self._store.get(key := _key(context, uri)) in (None, upstream.encode()):
                await self._store.put(key, upstream.encode(), REMEMBERED_SECONDS, context.identity.id)
                return True
        return False

    async def locate(self, view: View, context: RequestContext, uri: Any) -> tuple[str, str]:
        """Return the upstream that has this resource, and its own URI for it."""
        if type(uri) is not str:
            raise InvalidParams("`uri` must be a string.")
        resources = view.catalog.resources
        found = resources.unwrap(uri) or (await self._owner(resources, context, uri), uri)
        if found[0] in view.upstreams and resources.permitted(*found):
            return found
        raise not_found(uri)

    async def _owner(self, resources: Resources, context: RequestContext, uri: str) -> str:
        owners = resources.claimants(uri)
        if len(owners) > 1:
            choices = " or ".join(wrap(owner, uri) for owner in owners)
            raise InvalidParams(f"Several servers have this resource; ask for {choices}.")
        if owners or len(resources.upstreams) == 1:
            return (owners or resources.upstreams)[0]
        return (await self._store.get(_key(context, uri)) or b"").decode()


def not_found(uri: str) -> RpcError:
    return RpcError(RESOURCE_NOT_FOUND, "Resource not found", {"uri": uri})
