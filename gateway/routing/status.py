"""How the upstreams are doing, for ``toolway check`` and the console."""

import time
from dataclasses import asdict
from weakref import WeakKeyDictionary

from msgspec import Raw

from gateway.catalog.listing import Listing
from gateway.protocol.codec import Json, compact, encode
from gateway.routing.runtime import Runtime
from gateway.upstreams.instance import Instance

_WORST_FIRST = ("down", "starting", "ready", "idle")

_saved: WeakKeyDictionary[Listing, int] = WeakKeyDictionary()  # An open console asks every few seconds.


def upstream_status(runtime: Runtime) -> list[Json]:
    """Describe each upstream. One with route or caller values is ``unused`` until it has an instance."""
    return [_status(runtime, name) for name in runtime.config.upstreams]


def _status(runtime: Runtime, name: str) -> Json:
    settings, instances = runtime.config.upstreams[name], list(runtime.pool.instances(name))
    instance: Instance | None = min(instances, key=lambda each: _WORST_FIRST.index(each.state), default=None)
    listing = instance.listing if instance else None
    return {
        "name": name,
        "transport": "stdio" if settings.command else "http",
        "state": instance.state if instance else "unused",
        "revision": instance.version if instance else None,
        "tools": len(listing.tools) if listing else 0,
        "exposed": sum(tool.exposed for tool in listing.tools) if listing else 0,
        "withheld": [asdict(each) for each in listing.withheld] if listing else [],
        "bytesSaved": _bytes_saved(listing) if listing else 0,
        "instances": sum(each.open_connections for each in instances),
        "reachedAgo": round(time.monotonic() - instance.last_reached)
        if instance and instance.last_reached
        else None,
        "running": sum(each.calls for each in instances),
        "error": instance.failure if instance else None,
        "lastError": instance.last_failure if instance else None,
    }


def context_bytes(definitions: object) -> int:
    """Count without the spaces and escapes that an upstream sent, which never reach a model."""
    return len(compact(Raw(encode(definitions))))


def _bytes_saved(listing: Listing) -> int:
    """Count the definitions that a model would carry if the tools were listed directly."""
    if listing not in _saved:
        _saved[listing] = sum(context_bytes(tool.definition) for tool in listing.tools if not tool.exposed)
    return _saved[listing]
