"""Finding the globs of a config that match nothing, since a misspelt restriction restricts nothing."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from gateway.catalog.listing import Listing
from gateway.catalog.names import Names
from gateway.config import Config
from gateway.config.fields import matcher


class Unmatched(NamedTuple):
    """A glob that matches nothing. ``restricts`` tells a guard that fails from a grant that is idle."""

    message: str
    restricts: bool


def unmatched(
    config: Config, listings: Sequence[Listing], *, with_rules: bool = True, with_grants: bool = True
) -> list[Unmatched]:
    """Judge each glob that can be judged: every upstream that it could match must have been listed.

    The rules of endpoints and callers span upstreams, so they can be judged only on a whole config.
    """
    offered: dict[str, _Offered] = {}
    for listing in listings:
        if listing.upstream in config.upstreams:
            offered.setdefault(listing.upstream, _Offered()).add(listing)
    found = [each for name in offered for each in _of_upstream(config, name, offered[name].tools)]

    @cache
    def matches_nothing(glob: str, restricts: bool) -> bool:
        start, slash, _ = glob.partition("/")
        reached = list(filter(matcher((start if slash and "*" not in start else "*",)), config.upstreams))
        word = _longest_word(glob)
        return bool(reached) and all(
            name in offered and not offered[name].matches(glob, word, restricts) for name in reached
        )

    for where, globs, restricts in _rules(config) if with_rules else ():
        if not (restricts or with_grants):
            continue
        idle = [glob for glob in globs if glob != "*" and matches_nothing(glob, restricts)]
        found += [Unmatched(f'{where}: "{glob}" matches nothing', restricts) for glob in idle]
    return [each for each in dict.fromkeys(found) if each.restricts or with_grants]


def _longest_word(glob: str) -> str:
    """Return some text that every name which the glob matches must hold, in lower case."""
    return "" if "[" in glob else max(re.findall(r"\w+", glob, re.ASCII), key=len, default="").lower()


class _Offered:
    """All that the instances of one upstream list, before any filter."""

    def __init__(self) -> None:
        self.tools: set[Names] = set()
        self._named: set[Names] = set()  # Tools and prompts.
        self._paths: set[str] = set()  # `upstream/name`, by the upstream's own names.
        self._has_resources = False

    def add(self, listing: Listing) -> None:
        upstream, items = listing.upstream, [*listing.resources, *listing.templates]
        prompts = [Names.of(upstream, listing.prefix, each.original) for _, each in listing.prompts]
        self.tools.update(listing.names)
        self._named.update(listing.names, prompts)
        self._paths.update(f"{upstream}/{each.original}" for each in (*listing.names, *prompts))
        self._paths.update(f"{upstream}/{name}" for each in items for name in (each.original, each.label))
        self._has_resources |= listing.supports("resources")

    @cached_property
    def _text(self) -> str:
        names = (name for each in self._named for name in (*each.bare, *each.prefixed))
        return "\n".join([*self._paths, *names]).lower()

    def matches(self, glob: str, word: str, restricts: bool) -> bool:
        if self._has_resources and ":" in glob:  # A server can read URIs that it does not list.
            return True
        if word not in self._text and self._text.isascii():  # It spares a test of each name.
            return False
        if any(map(matcher((glob,)), self._paths)):
            return True
        test = Names.path_restricted_by if restricts else Names.path_granted_by
        return any(test(each, (glob,)) for each in self._named if "__" in glob or len(each.bare) > 1)


def _of_upstream(config: Config, name: str, tools: set[Names]) -> Iterator[Unmatched]:
    settings = config.upstreams[name]
    restrictions = {"exclude": settings.exclude, "confirm": settings.confirm}
    restrictions["guards"] = tuple(glob for guard in settings.guards for glob in guard.tools)
    grants = {
        "include": settings.include,
        "expose": settings.expose,
        "read_only_tools": settings.read_only_tools,
    }
    for key, globs in (restrictions | grants).items():
        test = Names.restricted_by if key in restrictions else Names.granted_by
        for glob in globs or ():
            if glob != "*" and not any(test(each, (glob,)) for each in tools):
                yield Unmatched(f'{name}: "{glob}" in `{key}` matches no tool', key in restrictions)
    originals = {each.original for each in tools}
    for original, override in settings.tools.items():
        if original not in originals:
            yield Unmatched(f'{name}: "{original}" in `tools` matches no tool', bool(override.arguments))


def _rules(config: Config) -> Iterator[tuple[str, tuple[str, ...], bool]]:
    """Yield each list of globs on ``upstream/name``, with its place and whether it restricts."""
    for name, endpoint in config.endpoints.items():
        yield f"endpoints.{name}", endpoint.include, False
        yield f"endpoints.{name}", endpoint.exclude, True
    if auth := config.access:
        for name, key in auth.keys.items():
            yield f"auth.keys.{name}", key.allow, False
            yield f"auth.keys.{name}", key.deny, True
        for section, settings in auth.rule_sections.items():
            for index, rule in enumerate(settings.rules):
                yield f"auth.{section}.rules.{index}", rule.allow, False
                yield f"auth.{section}.rules.{index}", rule.deny, True
