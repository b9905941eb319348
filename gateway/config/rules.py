"""Rules that span several parts of the file. Each problem says how to fix it."""

import fnmatch
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import urlsplit

from yarl import URL

from gateway.config.document import Location, strings_in
from gateway.config.models import Config, is_loopback
from gateway.config.upstream import UpstreamSettings
from gateway.config.variables import blanks

Problems = Iterator[tuple[Location, str]]

_FILLABLE = {"url", "headers", "args", "env", "cwd", "roots", "sandbox"}


def misplaced_blanks(data: Any) -> Problems:
    for location, text in strings_in(data):
        fillable = len(location) > 2 and location[0] == "upstreams" and location[2] in _FILLABLE
        fillable = fillable or location[:5:2] == ("upstreams", "tools", "arguments")
        if (names := blanks(text)) and not fillable:
            where = "url, headers, args, env, cwd, roots, sandbox or fixed arguments"
            yield location, f"${{{names[0]}}} can only be used in an upstream's {where}"


def conflicts(config: Config, written: Collection[str]) -> Problems:
    """``written`` names every upstream in the file, the disabled ones too."""
    yield from _upstream_conflicts(config)
    yield from _endpoint_conflicts(config, written)
    yield from _auth_conflicts(config, written)
    yield from _sign_in_conflicts(config)


def _upstream_conflicts(config: Config) -> Problems:
    for name, upstream in config.upstreams.items():
        here = ("upstreams", name)
        if config.prefix_of(name).lower() == "gateway":
            yield here, "the prefix `gateway` is reserved; rename the upstream or give it a `prefix`"
        if not any(upstream.route_params <= set(each.params) for each in config.endpoints.values()):
            path = "/mcp/" + "/".join(f"{{{param}}}" for param in sorted(upstream.route_params))
            yield here, f"no endpoint supplies its route values; add one with the path {path}"
        for index, guard in enumerate(upstream.guards):
            if guard.then == "approve" and not config.access:
                yield (
                    (*here, "guards", index),
                    "approval needs a second person, so it needs `auth` with an admin",
                )
        if config.redis and upstream.command and not upstream.stateless:
            yield (
                here,
                "with `redis`, each replica would start its own copy and split a caller's state; say "
                "`stateless: true` if it keeps none, or run it behind a one-replica Toolway "
                "and give its `url`",
            )
        if upstream.is_personal:
            yield from ((here, problem) for problem in _personal_problems(config, upstream))
        if not (upstream.oauth and upstream.oauth.in_browser) or upstream.identity == "caller":
            continue
        if any(blank.startswith("caller.") for blank in blanks(upstream.url or "")):
            problem = "`toolway login` signs in for all callers, so this cannot hold a caller's value"
            yield (*here, "url"), problem
        if config.access and upstream.identity != "shared":
            yield (
                (*here, "oauth"),
                "every caller would act as the person who ran `toolway login`; say `identity: caller` to "
                "give each their own sign-in, or say `identity: shared` if that is what you want",
            )


def _personal_problems(config: Config, upstream: UpstreamSettings) -> Iterator[str]:
    if (auth := config.access) is None:
        yield "personal credentials need `auth`, to tell one caller from another"
    elif upstream.oauth and upstream.oauth.exchanges and not (auth.jwt or auth.provider):
        yield f"`{upstream.oauth.grant}` trades a provider's token, so it needs `auth.login` or `auth.jwt`"
    elif (
        upstream.needs_setup and auth.jwt and not (auth.provider and auth.provider.issuer == auth.jwt.issuer)
    ):
        yield "callers with a JWT could not connect it at /account; add `auth.login` with the same issuer"


def _sign_in_conflicts(config: Config) -> Problems:
    server, upstreams = config.server, config.upstreams.values()
    keeps_tokens = config.has_account_page or any(each.oauth and each.oauth.in_browser for each in upstreams)
    if config.redis and keeps_tokens and not server.encryption_key:
        yield (
            ("redis",),
            "sign-ins are encrypted in Redis, so give every replica the same `server.encryption_key`; "
            "make one with `openssl rand -hex 32`",
        )
    if not config.has_account_page:
        return
    url = URL(server.base_url)
    if not is_loopback(url.host if server.public_url and url.host else server.host) and url.scheme != "https":
        yield (
            ("server", "public_url"),
            "people sign in here, so set `server.public_url` to an https:// address",
        )
    for name, endpoint in config.endpoints.items():
        if endpoint.segments and (first := endpoint.segments[0][2]) in ("account", "oauth"):
            yield ("endpoints", name, "path"), f"/{first} is the gateway's own path while people sign in here"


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


def _strangers(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each setting that lets in someone who is not on this machine, and who that is."""
    server = config.server
    if not is_loopback(server.host):
        yield "host", f"anyone who can reach {server.host}"
    elif server.public_url and not is_loopback(urlsplit(server.public_url).hostname or ""):
        yield "public_url", "anyone who can reach this URL"
    elif not all(map(is_loopback, server.allowed_hosts)):
        yield "allowed_hosts", "anyone who can reach these hosts"
    elif {"*", "null"} & set(server.allowed_origins):
        yield "allowed_origins", "any web page"


def _auth_conflicts(config: Config, written: Collection[str]) -> Problems:
    for setting, who in _strangers(config) if config.auth is None else ():
        yield (
            ("server", setting),
            f"{who} could run your tools; set TOOLWAY_KEY, add `auth.keys`, or say `auth: none`",
        )
    if not config.access:
        return
    for name, key in config.access.keys.items():
        yield from _stray_globs(("auth", "keys", name, "deny"), key.deny, written)
    if config.access.jwt and not config.server.public_url and not is_loopback(config.server.host):
        yield ("auth", "jwt"), "set `server.public_url`: tokens must name it as their audience"
    for section_key, section in config.access.rule_sections.items():
        for index, rule in enumerate(section.rules):
            yield from _stray_globs(("auth", section_key, "rules", index, "deny"), rule.deny, written)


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
