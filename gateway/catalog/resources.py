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
from gateway.protocol.codec import Json

_WRAPPED = re.compile(r"toolway://([\w-]+)/(.+)|ui://toolway/([\w-]+)/(.+)", re.ASCII | re.DOTALL)
_EXPRESSION = re.compile(r"\{[^{}]*\}")


class Permits(Protocol):
    """Says whether a policy lets its caller use the thing that has these names."""

    def __call__(self, upstream: str, *names: str, aliases: Sequence[str] = ()) -> bool: ...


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


class Resources:
    """Holds the resources and templates of a catalog, and finds the upstream that a URI belongs to."""

    def __init__(self, listings: Sequence[Listing], permits: Permits) -> None:
        self._listings = [listing for listing in listings if listing.supports("resources")]
        self._permits = permits
        self.upstreams = [listing.upstream for listing in self._listings]
        self._claims: dict[str, dict[str, None]] = {}
        self._labels: dict[tuple[str, str], list[str]] = {}
        self._patterns: list[tuple[Item, re.Pattern[str]]] = []
        for listing in self._listings:
            self._add(listing)

    def _add(self, listing: Listing) -> None:
        apps = [tool.app_uri for tool in listing.tools if tool.app_uri]
        for uri in [*apps, *(item.original for item in [*listing.resources, *listing.templates])]:
            self._claims.setdefault(uri, {})[listing.upstream] = None
        for item in listing.resources:
            labels = self._labels.setdefault((item.upstream, normalised(item.original).lower()), [])
            labels += item.label, item.original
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
        """Policy matches a resource by its URI and by its name, however the URI is spelt."""
        plain = normalised(uri)
        names = [
            plain,
            *self._labels.get((upstream, plain.lower()), ()),
            *self._templates_of(upstream, plain),
        ]
        return self._permits(upstream, *names, aliases=[uri, *self._templates_of(upstream, uri)])

    def label(self, upstream: str, uri: str) -> str:
        """The name of the resource, or of its template."""
        labels = self._labels.get((upstream, normalised(uri).lower())) or self._templates_of(upstream, uri)
        return labels[0] if labels else "unlisted"

    def _templates_of(self, upstream: str, uri: str) -> list[str]:
        fitting = (item for item, fits in self._patterns if item.upstream == upstream and fits.match(uri))
        return [name for item in fitting for name in (item.label, item.original)]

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
