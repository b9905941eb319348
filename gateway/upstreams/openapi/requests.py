"""Builds the HTTP request for one call. Whatever the arguments are, it goes to that operation at ``url``."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from yarl import URL

from gateway.network import as_written
from gateway.protocol.codec import Json
from gateway.protocol.errors import Refused
from gateway.upstreams.openapi import bodies, styles
from gateway.upstreams.openapi.operations import BODY, CONTENT_TYPE, Operation
from gateway.upstreams.openapi.service import Service, Site
from gateway.upstreams.openapi.styles import BadValue, Parameter

# Java servers drop what follows a semicolon, and Windows servers take a backslash for a slash.
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:[/\\;]|\Z)")


@dataclass(slots=True)
class HttpRequest:
    url: URL
    headers: dict[str, str]
    body: bytes | None


class RequestBuilder:
    """Knows what the config fixes for every request, and adds one call's arguments to that."""

    def __init__(self, url: str, headers: dict[str, str], forwarded: tuple[str, ...]) -> None:
        self._url = as_written(url)
        # A URL with no path takes the file's. To mean the root whatever the file says, it ends in "/.".
        self._base_path = None if urlsplit(url).path in ("", "/") else self._url.raw_path.rstrip("/")
        self._cookie = next(
            ((name, text) for name, text in headers.items() if name.lower() == "cookie"), None
        )
        cookies = self._cookie[1].split(";") if self._cookie else []
        configured = [
            *(("header", name) for name in (*headers, *forwarded)),
            *(("query", name) for name in self._url.query),
            *(("cookie", each.partition("=")[0].strip()) for each in cookies),
        ]
        host = urlsplit(url).netloc.rpartition("@")[2]
        self.site = Site(host, frozenset((location, name.lower()) for location, name in configured))

    def build(self, service: Service, operation: Operation, arguments: Json) -> HttpRequest:
        """Raises ``Refused`` for arguments that cannot be sent as they are."""
        _check_names(operation, arguments)
        headers = {} if ("header", "accept") in self.site.configured else {"Accept": operation.accept}
        in_path: dict[str, str] = {}
        pairs = {"query": [self._url.raw_query_string, operation.fixed_query], "cookie": []}
        body, argument = None, ""
        try:
            for argument, parameter in operation.parameters.items():
                if (value := arguments.get(argument)) is None:
                    continue
                styles.check_size(value)
                if parameter.location == "path":
                    in_path[parameter.name] = styles.in_path(parameter, value)
                elif parameter.location == "header":
                    headers[parameter.name] = styles.in_header(parameter, value)
                else:
                    pairs[parameter.location] += self._pairs(service, operation, parameter, value)
            if operation.bodies and arguments.get(argument := BODY) is not None:
                headers["Content-Type"], body = _body(operation, arguments)
        except BadValue as error:
            raise _invalid(f"{argument}: {error}") from None
        if pairs["cookie"]:
            name, *configured = self._cookie or ("Cookie",)
            headers[name] = "; ".join([*configured, *pairs["cookie"]])
        base_path = operation.base_path if self._base_path is None else self._base_path
        url = URL.build(
            scheme=self._url.scheme,
            authority=self._url.raw_authority,
            path=base_path + _path(service, operation, in_path),
            query_string="&".join(filter(None, pairs["query"])),
            encoded=True,
        )
        return HttpRequest(url, headers, body)

    def _pairs(self, service: Service, operation: Operation, parameter: Parameter, value: Any) -> list[str]:
        pairs = styles.as_pairs(parameter, value)
        if type(value) is dict and parameter.explode and parameter.style == "form":
            # The object's keys become parameters of their own, so they must not pose as others.
            taken = {each.name.lower() for each in operation.parameters.values() if each is not parameter}
            taken |= {name for _, name in self.site.configured} | service.credential_names | {"_method"}
            taken |= {pair.partition("=")[0].lower() for pair in operation.fixed_query.split("&")}
            for key in value.keys() - (parameter.keys or set()):
                if key.partition("[")[0].lower() in taken:
                    raise BadValue(f"its key {key[:80]!r} would be taken for another parameter")
        return styles.percent_encoded(parameter, pairs)

    def with_credentials(self, url: URL) -> URL:
        """Add the user and the query of the configured URL to another on the same origin."""
        if url.user is None:
            url = url.with_user(self._url.user).with_password(self._url.password)
        return url.update_query(self._url.query) if self._url.query else url

    def link(self, base: URL, reference: str) -> str:
        """A link from the service as an absolute URL, without any key that it repeats from the config."""
        try:
            url = base.join(URL(reference.encode(errors="replace").decode(), encoded=True))
            return str(url.with_user(None).without_query_params(*self._url.query))
        except ValueError:
            return "(a malformed URL)"


def _invalid(problem: str) -> Refused:
    return Refused(f"Invalid arguments; the request was not sent. {problem}.")


def _check_names(operation: Operation, arguments: Json) -> None:
    """The schema says the same, but checking against it can be switched off."""
    known = [*operation.parameters, *((BODY, CONTENT_TYPE) if operation.bodies else ())]
    if unknown := arguments.keys() - known:
        raise _invalid(f"There is no argument {min(unknown)[:80]!r}; there are: {', '.join(known) or 'none'}")
    required = [name for name, each in operation.parameters.items() if each.required]
    for name in [*required, BODY] if operation.body_required else required:
        if arguments.get(name) is None:
            raise _invalid(f"{name} is required")


def _path(service: Service, operation: Operation, values: dict[str, str]) -> str:
    pieces = list(operation.template)
    pieces[1::2] = [values[name] for name in pieces[1::2]]
    path = "".join(pieces)
    if values:
        if _DOT_SEGMENT.search(unquote(path)):
            raise _invalid("A value in the path cannot have . or .. as a segment")
        if any("" in unquote(text).split("/")[:-1] for text in values.values()) or not all(values.values()):
            raise _invalid("A value in the path cannot be empty, start with a slash, or have two in a row")
        if service.routes.other_than(operation.name, operation.method, path):
            raise _invalid(f"With these values the path is {path[:200]}, which belongs to another operation")
    return path


def _body(operation: Operation, arguments: Json) -> tuple[str, bytes]:
    media_type = arguments.get(CONTENT_TYPE) or next(iter(operation.bodies))
    if type(media_type) is not str or media_type not in operation.bodies:
        raise BadValue(f"its {CONTENT_TYPE} must be one of: {', '.join(operation.bodies)}")
    return bodies.written(operation.bodies[media_type], arguments[BODY])
