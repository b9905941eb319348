"""Which of the settings' values are secrets."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import parse_qsl, unquote, urlsplit

from gateway.config.models import Config

# Hiding anything shorter would blank out ordinary words and numbers.
_SHORTEST = 6
_SECRET_NAME = re.compile(r"key|token|secret|pass|credential|auth|cookie|signature|dsn|(?<![a-z])pat\b", re.I)
_PLACE_NAME = re.compile(r"(^|_)(HOME|PWD|USER|PATH|DIR|ROOT|FILE|HOST|PORT|LEVEL|TZ|TIMEZONE)$", re.I)


def looks_secret(name: str) -> bool:
    """Whether a header, variable or flag of this name usually holds a secret."""
    return bool(_SECRET_NAME.search(name))


def secrets_of(config: Config, variables: Mapping[str, str]) -> frozenset[str]:
    from_environment = [value for name, value in variables.items() if not _PLACE_NAME.search(name)]
    values = (value.strip() for value in [*from_environment, *_written_secrets(config)])
    public = (config.server.host, config.server.public_url, *config.upstreams)
    return frozenset(value for value in values if len(value) >= _SHORTEST and value not in public)


def _written_secrets(config: Config) -> Iterator[str]:
    yield from _in_url(config.redis)
    if config.access:
        yield from (settings.key for settings in config.access.keys.values())
    for upstream in config.upstreams.values():
        for url in (upstream.url, upstream.proxy, *upstream.args, *upstream.env.values()):
            yield from _in_url(url)
        yield from (value.rpartition(" ")[2] for value in upstream.headers.values())
        yield from (value for name, value in upstream.env.items() if looks_secret(name))
        for before, argument in zip(("", *upstream.args), upstream.args, strict=False):
            name, _, value = argument.partition("=")
            if value and looks_secret(name):
                yield value
            elif before.startswith("-") and "=" not in before and looks_secret(before):
                yield argument
        if upstream.oauth and upstream.oauth.client_secret:
            yield upstream.oauth.client_secret


def _in_url(url: str | None) -> Iterator[str]:
    try:
        parts = urlsplit(url or "")
    except ValueError:  # An argument that is not a URL.
        return
    if parts.netloc:
        yield from (parts.password or "", unquote(parts.password or ""), parts.query)
        yield from (value for _, value in parse_qsl(parts.query))
