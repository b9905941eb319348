"""Which upstream a resource URI belongs to. A URI is changed only when two upstreams claim it."""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol
from urllib.parse import unquote

from pydantic import AnyUrl

from gateway.catalog.listing import Item, Listing
from gateway.catalog.names import Names
from gateway.protocol.codec import Json

_WRAPPED = re.compile(r"toolway://([\w-]+)/(.+)|ui://toolway/([\w-]+)/(.+)", re.ASCII | re.DOTALL)
_EXPRESSION = re.compile(r"\{[^{}]*\}")


class Permissions(Protocol):
    """What a catalog needs to know of a caller's policy."""

    def permits(self, names: Names) -> bool: ...

    def permits_resource(self, upstream: str, names: Sequence[str], aliases: Sequence[str]) -> bool: ...


def wrap(upstream: str, uri: str) -> str:
    """Hosts know an MCP App by its scheme, so that one is kept."""
    if uri.startswith("ui://"):
        return f"ui://toolway/{upstream}/{uri.removeprefix('ui://')}"
    return f"toolway://{upstream}/{uri}"


def normalised(uri: str) -> str:
    """The spelling that policy sees, without escapes, dot segments, a query or a fragment."""
    with suppress(ValueError):  # As servers parse it: `file:/etc`, a default port, a tab in the middle.
        uri = str(AnyUrl(uri))
    scheme, separator, rest = re.split("[?#]", uri.strip())[0].partition("://")
    if not separator:
        return unquote(scheme)
    host, slash, path = unquote(rest).replace("\\", "/").partition("/")
    return f"{scheme}://{host}{slash and posixpath.normpath('/' + path.lstrip('/'))}"


def _query_of(uri: str) -> str:
    """Return the query and the fragment, with the mark that begins them."""
    found = re.search("[?#].*", uri.strip(), re.DOTALL)
    return found[0] if found else ""


class Resources:
    """Holds the resources and templates of a catalog, and finds the upstream that a URI belongs to."""

    def __init__(self, listings: Sequence[Listing], policy: Permissions) -> None:
        self._listings = [listing for listing in listings if listing.supports("resources")]
        self._policy = policy
        self.upstreams = [listing.upstream for listing in self._listings]
        self._claims: dict[str, dict[str, None]] = {}
        self._by_path: dict[tuple[str, str], list[Item]] = {}
        self._patterns: list[tuple[Item, re.Pattern[str]]] = []
        for listing in self._listings:
            self._add(listing)

    def _add(self, listing: Listing) -> None:
        apps = [tool.app_uri for tool in listing.tools if tool.app_uri]
        for uri in [*apps, *(item.original for item in [*listing.resources, *listing.templates])]:
            self._claims.setdefault(uri, {})[listing.upstream] = None
        for item in listing.resources:
            self._by_path.setdefault((item.upstream, normalised(item.original).lower()), []).append(item)
        for item in listing.templates:
            # As a glob, since fnmatch's patterns never backtrack without bound.
            pattern = fnmatch.translate("*".join(map(glob.escape, _EXPRESSION.split(item.original))))
            self._patterns.append((item, re.compile(pattern, re.IGNORECASE)))

    def listed(self) -> list[Json]:
        return self._published([item for each in self._listings for item in each.resources], "uri")

    def templates(self) -> list[Json]:
        return self._published([item for item, _ in self._patterns], "uriTemplate")

    def _published(self, items: list[Item], key: str) -> list[Json]:
        return [
            {**item.definition, key: self.publish(item.upstream, item.original)}
            for item in items
            if self.permitted(item.upstream, item.original)
        ]

    def permitted(self, upstream: str, uri: str) -> bool:
        """Policy matches a resource by its URI, its name and its templates, however the URI is spelt.

        A server may or may not ignore a query. So ``allow`` must hold for the URI with its query, while
        ``deny`` also sees it without, and sees every listed resource that differs only in the query.
        """
        plain, query = normalised(uri), _query_of(uri)
        similar = self._by_path.get((upstream, plain.lower()), [])
        same = [item for item in similar if _query_of(item.original) == query]
        by_path = self._templates_of(upstream, plain)
        templates = by_path
        if query:
            fitting = self._templates_of(upstream, plain + query)
            templates = [item for item in fitting if item in by_path or _query_of(item.original)]
        names = [plain + query, *_names(same + templates)]
        aliases = [uri, plain, *_names(similar + by_path + self._templates_of(upstream, uri))]
        return self._policy.permits_resource(upstream, names, aliases)

    def label(self, upstream: str, uri: str) -> str:
        """The name of the resource, or of its template."""
        similar = self._by_path.get((upstream, normalised(uri).lower()), [])
        items = (
            [item for item in similar if item.original == uri] or similar or self._templates_of(upstream, uri)
        )
        return items[0].label if items else "unlisted"

    def _templates_of(self, upstream: str, uri: str) -> list[Item]:
        return [item for item, fits in self._patterns if item.upstream == upstream and fits.match(uri)]

    def claimants(self, uri: str) -> list[str]:
        """The upstreams that list this URI or, if none does, have a template for it."""
        claims = self._claims.get(uri) or {
            item.upstream: None for item, fits in self._patterns if fits.match(uri)
        }
        return [upstream for upstream in claims if self.permitted(upstream, uri)]

    def publish(self, upstream: str, uri: str) -> str:
        contested = self.unwrap(uri) or any(other != upstream for other in self.claimants(uri))
        return wrap(upstream, uri) if contested else uri

    def unwrap(self, uri: str) -> tuple[str, str] | None:
        if not (match := _WRAPPED.fullmatch(uri)):
            return None
        upstream, original = (match[1], match[2]) if match[1] else (match[3], f"ui://{match[4]}")
        return (upstream, original) if upstream in self.upstreams else None


def _names(items: list[Item]) -> list[str]:
    return [name for item in items for name in (item.label, item.original)]
