"""Which parts of the settings' values are secrets: logs hide them, and ``import`` never copies them."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from gateway.config.variables import blanks

if TYPE_CHECKING:
    from gateway.config.models import Config

# Hiding anything shorter would blank out ordinary words and numbers.
_SHORTEST = 6
_SECRET_NAME = re.compile(
    r"key(?!board|cloak|word)|token|secret|(?<!by)pass(?!ive|through)|pwd|credential|auth(?!or(?!iz))"
    r"|cookie|signature|dsn|(?<![a-z])(pat|sig|pw)(?![a-z])",
    re.I,
)
_NAME_ABOUT_A_SECRET = re.compile(
    r"^(old)?pwd$(?<=(?-i:PWD))|^--(no|use|enable|disable)-|max.?tokens|[_-](mode|type|method|file|path|dir|ur[il]|port)$",
    re.I,
)
_PLACE_NAME = re.compile(
    r"^PWD$|(^|_)(HOME|USER|PATH|DIR|FOLDER|ROOT|FILE|HOST|PORT|LEVEL|TZ|TIMEZONE)$", re.I
)
_PLAIN_HEADER = re.compile(r"accept(-.*)?|content-type|user-agent|.*-version|x-mcp-(toolsets|readonly)", re.I)
_PLAIN_VALUE = re.compile(r"true|false|[~.]?/[\w./ -]+\.[a-z]{2,5}", re.I)
_PATH = re.compile(r"(~|\.{1,2}|[A-Za-z]:)[/\\]|/[a-zA-Z]{1,12}/")

_PAIR_FLAGS = {"--header": ":", "-H": ":", "--env": "=", "-e": "="}
_SCHEME = r"(?:(?:bearer|basic|token) +)?"
_WHOLE = re.compile(rf"\s*+{_SCHEME}(.*\S)", re.I | re.S)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]++)"
_NAMED_VALUES = [
    re.compile(pattern, re.I)
    for pattern in (
        rf"^(?P<name>--[\w.-]++)={_SCHEME}(?P<value>.+)",
        rf"""{_NAME}(?:=|\\?["']\s*:\s*| )\\?(?P<quote>["']){_SCHEME}(?P<value>.*?)\\?(?P=quote)""",
        r"""(?:^|;)\s*+(?P<name>pwd|password)\s*+=\s*+(?P<brace>\{)?(?P<value>(?(brace)[^}]++|[^;"'\s][^;]*+))""",
        rf"""{_NAME}=(?P<value>[^\s&;"'=][^\s&;"']*)""",
        r"""(?<!\S)(?P<name>--[\w-]++) +(?P<value>[^\s"'-]\S*)""",
        rf"""(?:^|(?<=["']))(?P<name>[\w-]++): +{_SCHEME}(?P<value>[^"']+)""",
    )
]
_SECRET_BY_PLACE = {
    "password": re.compile(r"://[^\s:/@\[]*+:(?!\d+[/?])([^\s/]{1,4096}|(?:(?!://)[^\s@])++)@"),
    "token": re.compile(r"""\bBearer +([^\s"'\\]+)"""),
}
_LOGIN = re.compile(r"https?://([^/?#:\s]*):?([^/?#\s]*)@", re.I)
_WORD = re.compile(r"(?<![\w.~+%@-])(?<!sha256:)[\w.~+%-]{16,}+=*", re.ASCII)
_TOKEN = re.compile(
    r"^(gh[opsur]_|github_pat_|glpat-|xox[a-z]-|[sr]k[-_]|AKIA|AIza|eyJ)"
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}"
)


class Found(NamedTuple):
    """Where a secret stands in a value, and what it is called there."""

    start: int
    end: int
    name: str


def looks_secret(name: str) -> bool:
    """Whether a variable, flag or parameter of this name usually holds a secret."""
    return bool(_SECRET_NAME.search(name)) and not _NAME_ABOUT_A_SECRET.search(name)


def in_value(name: str, text: str) -> Iterator[Found]:
    """The secrets in the value of the variable or flag ``name``. They may overlap, or hold blanks."""
    separator = _PAIR_FLAGS.get(name)
    if separator and (at := text.find(separator) + 1):
        find = in_header if separator == ":" else in_value
        yield from (
            Found(at + start, at + end, label) for start, end, label in find(text[: at - 1], text[at:])
        )
    elif looks_secret(name) and not _PLAIN_VALUE.fullmatch(text) and (whole := _WHOLE.match(text)):
        yield Found(*whole.span(1), name)
    for pattern in _NAMED_VALUES:
        for match in pattern.finditer(text):
            if (
                match["value"]
                and looks_secret(match["name"].lower())
                and not _PLAIN_VALUE.fullmatch(match["value"])
            ):
                yield Found(*match.span("value"), match["name"])
    for kind, pattern in _SECRET_BY_PLACE.items():
        yield from (Found(*match.span(1), kind) for match in pattern.finditer(text))
    if not _PATH.match(text):
        words = (word for word in _WORD.finditer(text) if _TOKEN.search(word[0]))
        yield from (Found(*word.span(), name if word[0] == text and name else "token") for word in words)


def in_header(name: str, text: str) -> Iterator[Found]:
    if not _PLAIN_HEADER.fullmatch(name) and (whole := _WHOLE.match(text)):
        label = "token" if name.lower() == "authorization" else re.sub("^[xX]-", "", name)
        yield Found(*whole.span(1), label)
    yield from in_value("", text)


def flagged(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each argument, after the flag whose value it may be."""
    for before, argument in zip(("", *args), args, strict=False):
        is_value = before.startswith("-") and "=" not in before and not argument.startswith("--")
        yield before if is_value else "", argument


def secrets_of(config: "Config", variables: Mapping[str, str]) -> frozenset[str]:
    """Every value from outside the file is a secret, and so is every credential that is written in it."""
    from_environment = [value for name, value in variables.items() if not _PLACE_NAME.search(name)]
    # An upstream may quote only a part, such as the password of a connection string.
    from_environment += [part for text in variables.values() for part in _parts(text, in_value("", text))]
    found = [*from_environment, *_written_secrets(config), *_sent_values(config)]
    values = {form.strip() for value in found for form in (value, unquote(value)) if not blanks(form)}
    # An OAuth client id is no secret, and a server's "sign in first" error has it in a link.
    env = (pair for upstream in config.upstreams.values() for pair in upstream.env.items())
    client_ids = (value for name, value in env if name.upper().endswith("CLIENT_ID"))
    public = (
        "localhost",
        "127.0.0.1",
        config.server.host,
        config.server.public_url,
        *config.upstreams,
        *client_ids,
    )
    return frozenset(value for value in values if len(value) >= _SHORTEST and value not in public)


def logins_in(text: str) -> Iterator[str]:
    """The passwords of the URLs in a text, and their user names if they have none, as they may be sent."""
    for login in _LOGIN.finditer(text):
        if len(secret := login[2] or login[1]) >= _SHORTEST:
            yield from (secret, unquote(secret))
        # As `Authorization: Basic` sends it.
        yield base64.b64encode(unquote(f"{login[1]}:{login[2]}").encode("latin-1", "replace")).decode()


def _written_secrets(config: "Config") -> Iterator[str]:
    if config.access:
        yield from (settings.key for settings in config.access.keys.values())
        if config.access.login and config.access.login.client_secret:
            yield config.access.login.client_secret
    if config.server.encryption_key:
        yield config.server.encryption_key
    for upstream in config.upstreams.values():
        for name, text in [*flagged(upstream.args), *upstream.env.items(), *upstream.headers.items()]:
            yield from _parts(text, in_value(name, text))
        if upstream.oauth and upstream.oauth.client_secret:
            yield upstream.oauth.client_secret
    for url in _urls(config):
        yield from _parts(url, in_value("", url))
        yield from logins_in(url)


def _sent_values(config: "Config") -> Iterator[str]:
    """Headers and queries often carry a secret under a name that does not say so."""
    for headers in [each.headers for each in config.upstreams.values()] + [
        each.headers for each in config.webhooks
    ]:
        for name, text in headers.items():
            yield from _parts(text, in_header(name, text))
    for url in _urls(config):
        query = url.partition("?")[2]
        yield from (query, *(pair.partition("=")[2] for pair in query.split("&")))


def _urls(config: "Config") -> Iterator[str]:
    addresses = (url for each in config.upstreams.values() for url in (each.url, each.proxy, each.openapi))
    of_upstreams = (url for url in addresses if isinstance(url, str))
    return filter(
        None, [config.redis, config.telemetry.traces, *of_upstreams, *(each.url for each in config.webhooks)]
    )


def _parts(text: str, found: Iterator[Found]) -> Iterator[str]:
    return (text[start:end] for start, end, _ in found)
