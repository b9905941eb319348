"""What the page shows. Each function answers one data route, from the runtime and the URL's query."""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Raw

from gateway import __version__
from gateway.access.approvals import Approvals
from gateway.catalog.catalog import Catalog
from gateway.config import Config
from gateway.config.snippets import CLIENTS, snippet
from gateway.metatools.definitions import DEFAULT_LIMIT
from gateway.metatools.search import search_tools
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.codec import Json, compact, encode, parse, value_of
from gateway.protocol.revisions import MODERN
from gateway.routing.description import listed_tools
from gateway.routing.runtime import Runtime
from gateway.routing.status import context_bytes, upstream_status
from gateway.routing.views import View
from gateway.telemetry.activity import Activity
from gateway.telemetry.redaction import redact, redact_value

Query = Mapping[str, str]

_SCHEMAS = {"inputSchema": "Input schema", "outputSchema": "Output schema"}
_POINTERS = 20

_revisions: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_next_revision = itertools.count(int(time.time() * 1000))  # A page may stay open across a restart.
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
    running: Callable[[], list[Json]]  # Describes the work that has outlived its request.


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
            "revision": _revision(runtime),
            "rejected": observed.rejected,
            "unmatched": observed.unmatched,
            "disabled": [each._asdict() for each in config.origin.disabled],
        },
        "endpoints": {name: each.path for name, each in config.endpoints.items()},
        "endpoint": {
            "name": name,
            "revision": _revision(view.catalog),
            "searched": list(view.searched),
            "leftOut": _with_blanks(runtime, name),
            **_context(view),
        },
        "upstreams": upstream_status(runtime),
        "running": observed.running(),
        "weakSearches": [search._asdict() for search in reversed(activity.weak_searches)],
        "totals": activity.totals(),
        "calls": [call._asdict() for call in reversed(activity.recent)],
    }


async def search(observed: Observed, query: Query) -> Json:
    """The answer of ``search_tools`` itself, and the exposed tools that it leaves out although they match."""
    view = _view(observed.runtime, _endpoint(observed.runtime, query))
    arguments = {key: query[key] for key in ("query", "server", "offset", "detail") if key in query}
    result = await search_tools(arguments, view, view.settings.max_output_bytes)
    words = query.get("query", "").strip()
    exposed = _matching(view, [tool.definition for tool in view.catalog.exposed], words) if words else []
    names = [value_of(definition["name"]) for definition in exposed[:_POINTERS]]
    return {**_page(view, result["content"][0]["text"].encode()), "exposed": names}


async def listed(observed: Observed, query: Query) -> Json:
    """A page of ``tools/list``, in the shape of a search's answer. ``query`` filters it."""
    view = _view(observed.runtime, _endpoint(observed.runtime, query))
    if not (offset := query.get("offset", "0")).isdecimal() or len(offset) > 9:
        raise BadQuery("`offset` must be a whole number.")
    tools = _matching(view, listed_tools(view, MODERN), query.get("query", ""))
    start, end = int(offset), int(offset) + DEFAULT_LIMIT
    return _page(view, encode({"ok": True, "tools": tools[start:end], "hasMore": end < len(tools)}))


async def tool(observed: Observed, query: Query) -> Json:
    """One whole tool, however large. Its schemas are text, so that the page cannot round their numbers."""
    view, name = _view(observed.runtime, _endpoint(observed.runtime, query)), query.get("name", "")
    candidates = [found.definition] if (found := view.catalog.tools.get(name)) else listed_tools(view, MODERN)
    if (definition := next((each for each in candidates if value_of(each["name"]) == name), None)) is None:
        raise BadQuery("This tool is no longer offered.")
    schemas = {
        title: msgspec.json.format(compact(redact_value(Raw(encode(definition[field]))))).decode()
        for field, title in _SCHEMAS.items()
        if field in definition
    }
    return {
        "description": redact(_description(definition)),
        "schemas": schemas,
        "bytes": context_bytes(definition),
    }


def _page(view: View, answer: bytes) -> Json:
    """An answer, with the servers' own names of those tools whose published names do not show them."""
    page = parse(answer)
    shown = (view.catalog.tools.get(each["name"]) for each in page.get("tools", ()))
    originals = {each.name: each.original for each in shown if each and not each.name.endswith(each.original)}
    if "tools" in page:  # A server may quote its own credentials in a definition, and screens get shared.
        page["tools"] = [{**redact_value(each), "name": each["name"]} for each in page["tools"]]
    return {"answer": page, "bytes": len(answer), "originals": originals}


def _matching(view: View, definitions: list[Json], query: str) -> list[Json]:
    """The tools that have every word of the query in their names or their description."""

    def text_of(definition: Json) -> str:
        published = view.catalog.tools.get(name := value_of(definition["name"]))
        return f"{name} {published.original if published else ''} {_description(definition)}".casefold()

    if not (words := set(query.casefold().split())):
        return definitions
    return [each for each in definitions if all(map(text_of(each).__contains__, words))]


def _description(definition: Json) -> str:
    return str(value_of(definition.get("description") or definition.get("title", "")))


async def connect(observed: Observed, query: Query) -> Json:
    """``base`` is where the browser reached the gateway: a better guess than the address it listens on."""
    runtime = observed.runtime
    config = runtime.config
    base = config.server.public_url or query.get("base") or config.server.local_url
    if "all" in query:
        return {"endpoints": {name: _snippets(config, name, base) for name in config.endpoints}}
    return _snippets(config, _endpoint(runtime, query), base)


def _snippets(config: Config, endpoint_name: str, base: str) -> Json:
    endpoint = config.endpoints[endpoint_name]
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


def _revision(state: object) -> int:
    """A number that changes when a catalog or a runtime is replaced, so that the page knows to ask again."""
    if state not in _revisions:
        _revisions[state] = next(_next_revision)
    return _revisions[state]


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
