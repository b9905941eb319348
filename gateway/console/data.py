"""What the page shows. Each function answers one data route, from the runtime and the URL's query."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from msgspec import Raw

from gateway import __version__
from gateway.access.approvals import Approvals
from gateway.catalog.catalog import Catalog
from gateway.config.snippets import CLIENTS, snippet
from gateway.metatools.definitions import DEFAULT_LIMIT
from gateway.metatools.search import search_tools
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.codec import Json, encode
from gateway.protocol.revisions import MODERN
from gateway.routing.description import listed_tools
from gateway.routing.runtime import Runtime
from gateway.routing.status import context_bytes, upstream_status
from gateway.routing.views import View
from gateway.telemetry.activity import Activity

Query = Mapping[str, str]

_contexts: WeakKeyDictionary[Catalog, Json] = WeakKeyDictionary()


@dataclass(frozen=True)
class Observed:
    """The gateway as one request to the console finds it."""

    runtime: Runtime
    activity: Activity
    approvals: Approvals
    rejected: str | None  # Why the config file's last edit is not in force.
    replica: str | None  # Which one this is, if there may be others.
    status_token: str
    unmatched: list[str]  # The restrictions that match nothing.


class BadQuery(Exception):
    """The message says what is wrong with the URL's query."""


async def status(observed: Observed, query: Query) -> Json:
    """An endpoint that a reload removed gives way to the first, so that an open page carries on."""
    runtime, activity = observed.runtime, observed.activity
    config = runtime.config
    name = query.get("endpoint", "")
    name = name if name in config.endpoints else next(iter(config.endpoints))
    view = _view(runtime, name)
    return {
        "version": __version__,
        "approvals": config.has_approvals,
        "now": time.time(),
        "startedAt": activity.started_at,
        "replica": observed.replica,
        "config": {
            "rejected": observed.rejected,
            "unmatched": observed.unmatched,
            "disabled": [each._asdict() for each in config.origin.disabled],
        },
        "endpoints": {name: each.path for name, each in config.endpoints.items()},
        "endpoint": {
            "name": name,
            "searched": list(view.searched),
            "leftOut": _with_blanks(runtime, name),
            **_context(view),
        },
        "upstreams": upstream_status(runtime),
        "totals": activity.totals(),
        "calls": [call._asdict() for call in reversed(activity.recent)],
    }


async def search(observed: Observed, query: Query) -> Json:
    """The answer of ``search_tools`` itself, and its size."""
    runtime = observed.runtime
    view = _view(runtime, _endpoint(runtime, query))
    arguments = {key: query[key] for key in ("query", "server", "offset", "detail") if key in query}
    arguments["limit"] = str(DEFAULT_LIMIT)  # The console shows pages of whole tools.
    result = await search_tools(arguments, view, view.settings.max_output_bytes)
    text = result["content"][0]["text"].encode()
    return {"answer": Raw(text), "bytes": len(text)}


async def listed(observed: Observed, query: Query) -> Json:
    """A page of ``tools/list``, in the shape of a search's answer."""
    runtime = observed.runtime
    tools = listed_tools(_view(runtime, _endpoint(runtime, query)), MODERN)
    if not (offset := query.get("offset", "0")).isdecimal() or len(offset) > 9:
        raise BadQuery("`offset` must be a whole number.")
    start, end = int(offset), int(offset) + DEFAULT_LIMIT
    text = encode({"ok": True, "tools": tools[start:end], "hasMore": end < len(tools)})
    return {"answer": Raw(text), "bytes": len(text)}


async def connect(observed: Observed, query: Query) -> Json:
    """``base`` is where the browser reached the gateway: a better guess than the address it listens on."""
    runtime = observed.runtime
    config = runtime.config
    endpoint = config.endpoints[_endpoint(runtime, query)]
    base = config.server.public_url or query.get("base") or config.server.local_url
    url = base.rstrip("/") + endpoint.path_with({name: name.upper() for name in endpoint.params})
    needs_key = bool(config.access and config.access.clients_need_a_key)
    fill_in = [f"Replace {name.upper()} in the URL." for name in endpoint.params]
    try:
        clients = [
            {
                "title": client.title,
                "file": client.file,
                "snippet": snippet(name, url, needs_key),
                "notes": fill_in + [client.key_advice] * needs_key,
            }
            for name, client in CLIENTS.items()
        ]
    except ValueError:
        raise BadQuery("`base` must be a URL.") from None
    return {"url": url, "clients": clients}


def _endpoint(runtime: Runtime, query: Query) -> str:
    names = runtime.config.endpoints
    if (name := query.get("endpoint") or next(iter(names))) not in names:
        raise BadQuery(f"No endpoint is named [{name[:100]}]; there are: {', '.join(names)}.")
    return name


def _with_blanks(runtime: Runtime, endpoint: str) -> list[str]:
    config = runtime.config
    return [name for name in config.upstreams_of(config.endpoints[endpoint]) if config.upstreams[name].blanks]


def _view(runtime: Runtime, endpoint: str) -> View:
    """All of an endpoint but the upstreams that need a route or a caller: a view would start those."""
    onlooker = replace(ANYONE, deny=tuple(f"{name}/*" for name in _with_blanks(runtime, endpoint)))
    return runtime.views.of(RequestContext(onlooker, endpoint, {}))


def _context(view: View) -> Json:
    """The bytes of tool definitions that a model carries, and would carry if every tool were listed."""
    if (catalog := view.catalog) not in _contexts:
        tools = [*catalog.exposed, *catalog.searchable]
        _contexts[catalog] = {
            "tools": len(tools),
            "exposed": len(catalog.exposed),
            "directBytes": context_bytes([tool.definition for tool in tools]),
            "listedBytes": context_bytes(listed_tools(view, MODERN)),
        }
    return _contexts[catalog]
