"""Rules that span several parts of the file. Each problem says how to fix it."""

import fnmatch
from collections.abc import Collection, Iterator
from typing import Any

from gateway.config.document import Location, strings_in
from gateway.config.models import Config, is_loopback
from gateway.config.variables import blanks

Problems = Iterator[tuple[Location, str]]

_FILLABLE = {"url", "headers", "args", "env", "cwd", "roots", "sandbox"}


def misplaced_blanks(data: Any) -> Problems:
    for location, text in strings_in(data):
        fillable = len(location) > 2 and location[0] == "upstreams" and location[2] in _FILLABLE
        if (names := blanks(text)) and not fillable:
            where = "url, headers, args, env, cwd, roots or sandbox"
            yield location, f"${{{names[0]}}} can only be used in an upstream's {where}"


def conflicts(config: Config, written: Collection[str]) -> Problems:
    """``written`` names every upstream in the file, the disabled ones too."""
    yield from _upstream_conflicts(config)
    yield from _endpoint_conflicts(config, written)
    yield from _auth_conflicts(config, written)


def _upstream_conflicts(config: Config) -> Problems:
    for name, upstream in config.upstreams.items():
        here = ("upstreams", name)
        if config.prefix_of(name).lower() == "gateway":
            yield here, "the prefix `gateway` is reserved; rename the upstream or give it a `prefix`"
        if not any(upstream.route_params <= set(each.params) for each in config.endpoints.values()):
            path = "/mcp/" + "/".join(f"{{{param}}}" for param in sorted(upstream.route_params))
            yield here, f"no endpoint supplies its route values; add one with the path {path}"
        if config.redis and upstream.command and not upstream.stateless:
            yield (
                here,
                "with `redis`, each replica would start its own copy and split a caller's state; say "
                "`stateless: true` if it keeps none, or run it behind a one-replica Toolway "
                "and give its `url`",
            )
        personal = upstream.oauth and upstream.oauth.in_browser
        if personal and any(blank.startswith("caller.") for blank in blanks(upstream.url or "")):
            problem = "`toolway login` signs in for all callers, so this cannot hold a caller's value"
            yield (*here, "url"), problem
        if personal and config.access and upstream.identity != "shared":
            yield (
                (*here, "oauth"),
                "every caller would act as the person who ran `toolway login`; "
                "say `identity: shared` if that is what you want",
            )


def _endpoint_conflicts(config: Config, written: Collection[str]) -> Problems:
    shapes: dict[tuple[tuple[str, str], ...], str] = {}
    for name, endpoint in config.endpoints.items():
        here = ("endpoints", name)
        first = shapes.setdefault(tuple(segment[1:] for segment in endpoint.segments), name)
        if first != name:
            yield (*here, "path"), f"the endpoint {first} has the same path"
        for upstream in endpoint.upstreams or ():
            if upstream not in written:
                problem = f"no upstream is named {upstream}; there are: {', '.join(written)}"
                yield (*here, "upstreams"), problem
        for upstream in config.upstreams_of(endpoint):
            for param in config.upstreams[upstream].route_params - set(endpoint.params):
                yield (*here, "path"), f"the upstream {upstream} needs {{{param}}} in this path"
        for param in set(endpoint.open_params) - set(endpoint.params):
            yield (*here, "open_params"), f"the path has no {{{param}}}"
        yield from _stray_globs((*here, "include"), endpoint.include, written)
        yield from _stray_globs((*here, "exclude"), endpoint.exclude, written)


def _auth_conflicts(config: Config, written: Collection[str]) -> Problems:
    if config.auth is None and not is_loopback(config.server.host):
        yield (
            ("server", "host"),
            f"anyone who can reach {config.server.host} could run your tools; "
            "set TOOLWAY_KEY, add `auth.keys`, or say `auth: none`",
        )
    if not config.access:
        return
    for name, key in config.access.keys.items():
        yield from _stray_globs(("auth", "keys", name, "deny"), key.deny, written)
    if jwt := config.access.jwt:
        if not config.server.public_url and not is_loopback(config.server.host):
            yield ("auth", "jwt"), "set `server.public_url`: tokens must name it as their audience"
        for index, rule in enumerate(jwt.rules):
            yield from _stray_globs(("auth", "jwt", "rules", index, "deny"), rule.deny, written)


def _stray_globs(location: Location, globs: Collection[str], upstreams: Collection[str]) -> Problems:
    """A misspelt upstream, or its prefix in its place, would silently keep nothing out."""
    names = [name.lower() for name in upstreams]
    for glob in globs:
        upstream, slash, _ = glob.lower().partition("/")
        if not (fnmatch.filter(names, upstream) if slash and upstream != "*" else glob.startswith("*")):
            yield (
                location,
                f'"{glob}" names no upstream; globs match upstream/name, for: {", ".join(upstreams)}',
            )
