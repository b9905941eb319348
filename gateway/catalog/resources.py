"""Which upstream a resource URI belongs to. A URI is changed only when two upstreams claim it."""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Protocol
from urllib.parse import unquote

from pydantic import AnyUrl

from gateway.catalog.listing import Item, Listing, Skill
from gateway.catalog.names import Names
from gateway.protocol.codec import Json

_WRAPPED = re.compile(r"toolway://([\w-]+)/(.+)|(ui|skill)://toolway/([\w-]+)/(.+)", re.ASCII | re.DOTALL)
_EXPRESSION = re.compile(r"\{[^{}]*\}")


class Permissions(Protocol):
    """What a catalog needs to know of a caller's policy."""

    def permits(self, names: Names) -> bool: ...

    def permits_resource(self, upstream: str, names: Sequence[str], aliases: Sequence[str]) -> bool: ...


def wrap(upstream: str, uri: str) -> str:
    """Hosts know an MCP App and a skill by the scheme, so that is kept."""
    scheme, _, rest = uri.partition("://")
    if scheme in ("ui", "skill"):
        return f"{scheme}://toolway/{upstream}/{rest}"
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


def _top_folder(uri: str) -> str:
    return "/".join(uri.split("/", 3)[:3])


class Resources:
    """Holds the resources and templates of a catalog, and finds the upstream that a URI belongs to."""

    def __init__(self, listings: Sequence[Listing], policy: Permissions) -> None:
        self._listings = [listing for listing in listings if listing.supports("resources")]
        self._policy = policy
        self.upstreams = [listing.upstream for listing in self._listings]
        self._claims: dict[str, dict[str, None]] = {}
        self._by_path: dict[tuple[str, str], list[Item]] = {}
        self._skill_folders: dict[str, dict[str, str]] = {}  # By top folder and upstream, a skill in it.
        self._patterns: list[tuple[Item, re.Pattern[str]]] = []
        for listing in self._listings:
            self._add(listing)

    def _add(self, listing: Listing) -> None:
        apps = [tool.app_uri for tool in listing.tools if tool.app_uri]
        for uri in [*apps, *(item.original for item in [*listing.resources, *listing.templates])]:
            self._claims.setdefault(uri, {})[listing.upstream] = None
        for item in listing.resources:
            self._by_path.setdefault((item.upstream, normalised(item.original).lower()), []).append(item)
        for skill in listing.skills:
            self._skill_folders.setdefault(_top_folder(skill.uri), {})[listing.upstream] = skill.uri
            for uri in {skill.uri, *skill.files}:
                file = Item(listing.upstream, uri, skill.name, {})  # So policy can name a whole skill.
                self._by_path.setdefault((listing.upstream, normalised(uri).lower()), []).append(file)
        for item in listing.templates:
            # As a glob, since fnmatch's patterns never backtrack without bound.
            pattern = fnmatch.translate("*".join(map(glob.escape, _EXPRESSION.split(item.original))))
            self._patterns.append((item, re.compile(pattern, re.IGNORECASE)))

    def listed(self) -> list[Json]:
        return self._published([item for each in self._listings for item in each.resources], "uri")

    def templates(self) -> list[Json]:
        return self._published([item for item, _ in self._patterns], "uriTemplate")

    @cached_property
    def skills(self) -> list[Skill]:
        return [skill for listing in self._listings for skill in listing.skills if self.permits_skill(skill)]

    def permits_skill(self, skill: Skill) -> bool:
        """A skill is of no use without all of its files, and its entry would name those that are denied."""
        return all(self.permitted(skill.upstream, uri) for uri in {skill.uri, *skill.files})

    def publish_skill(self, skill: Skill) -> Json:
        """Return a skill's entry. Only its URIs may change, so the digests of its files still hold."""
        if all(self.publish(skill.upstream, uri) == uri for uri in {skill.uri, *skill.files}):
            return skill.entry
        entry = {**skill.entry, "uri": wrap(skill.upstream, skill.uri)}
        if skill.files:
            files = skill.entry["resources"]
            entry["resources"] = [{**file, "uri": wrap(skill.upstream, file["uri"])} for file in files]
        return entry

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
        """The upstreams that list this URI or, if none does, have a skill or a template for it."""
        if uri not in self._claims and (owners := self._with_skills_beside(uri)):
            return owners
        claims = self._claims.get(uri) or {
            item.upstream: None for item, fits in self._patterns if fits.match(uri)
        }
        return [upstream for upstream in claims if self.permitted(upstream, uri)]

    def _with_skills_beside(self, uri: str) -> list[str]:
        owners = self._skill_folders.get(_top_folder(uri), {}) if self._skill_folders else {}
        return [upstream for upstream, skill in owners.items() if self.permitted(upstream, skill)]

    def publish(self, upstream: str, uri: str) -> str:
        """A skill's files move together, so two upstreams with skills in one top folder contest all of it."""
        contested = self.unwrap(uri) or not {upstream}.issuperset(
            [*self.claimants(uri), *self._with_skills_beside(uri)]
        )
        return wrap(upstream, uri) if contested else uri

    def unwrap(self, uri: str) -> tuple[str, str] | None:
        if not (match := _WRAPPED.fullmatch(uri)):
            return None
        upstream, original = (match[1], match[2]) if match[1] else (match[4], f"{match[3]}://{match[5]}")
        return (upstream, original) if upstream in self.upstreams else None


def _names(items: list[Item]) -> list[str]:
    return [name for item in items for name in (item.label, item.original)]
