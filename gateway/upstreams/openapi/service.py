"""A whole OpenAPI file as tools: their names, where they are served, and the credentials asked for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from msgspec import Raw

from gateway.catalog.names import published_name
from gateway.protocol.codec import Json, encode, value_of
from gateway.upstreams.openapi.document import Document, Unusable, as_list, as_object, as_text
from gateway.upstreams.openapi.operations import PLACEHOLDER, Converter, Operation, tags_of
from gateway.upstreams.openapi.routes import Routes

MAX_OPERATIONS = 50_000
# Each tool carries every schema that it reaches, so in a file where all schemas refer to each other the
# total would grow with the square of its size. The first limit is within what argument checking accepts.
MAX_SCHEMA_BYTES = 400_000
MAX_TOTAL_SCHEMA_BYTES = 128 * 2**20

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "query")


@dataclass(frozen=True, slots=True)
class Site:
    """What the config says that changes the tools. It holds no secret, so callers can share the result."""

    host: str = ""  # With its port, if the URL has one.
    configured: frozenset[tuple[str, str]] = frozenset()  # See ``Converter``.


class Service:
    """Everything that is kept of one file. It never changes, and the document is dropped once it is built."""

    def __init__(self, data: bytes, site: Site) -> None:
        """This takes a while for a large file, so call it in a worker thread. Raises ``Unusable``."""
        self.operations: dict[str, Operation] = {}
        self.tools: list[Raw] = []
        self.tags: dict[str, tuple[str, ...]] = {}
        self.skipped: dict[str, str] = {}  # The reason, by the name that the tool would have had.
        self.routes = Routes()
        document = Document(data)
        self.version = document.version
        try:
            info = as_object(document.get("info"))
            self.title, self.description = as_text(info.get("title")), as_text(info.get("description"))
            schemes = _security_schemes(document)
            self._convert(document, site)
        except (ValueError, RecursionError) as error:
            raise Unusable(_reason(error)) from None
        in_order = sorted(schemes, key=lambda each: each.get("in") == "query")  # A header is the safer way.
        self.credentials = list(dict.fromkeys(filter(None, map(_credential, in_order))))
        self.credential_names = frozenset(as_text(each.get("name")).lower() for each in schemes) - {""}

    def _convert(self, document: Document, site: Site) -> None:
        found = list(self._operations_in(document))
        if not found and not self.skipped:
            raise Unusable("it has no operations under `paths`")
        schema_bytes = min(MAX_SCHEMA_BYTES, MAX_TOTAL_SCHEMA_BYTES // max(len(found), 1))
        converter = Converter(document, site.configured, schema_bytes)
        servers = _servers_of(document)
        taken: set[str] = set()
        room = 2 * MAX_TOTAL_SCHEMA_BYTES  # The other half is for what the tools hold outside `$defs`.
        for method, path, item, node in found:
            name = _unused_name(as_text(node.get("operationId")), method, path, taken)
            self.tags[name] = tags_of(node)
            self.routes.add(method, path, name)
            try:
                base_path = _base_path(_urls(node.get("servers") or item.get("servers")), servers, site.host)
                operation, tool = converter.convert(
                    name, method, path, base_path, node, item.get("parameters")
                )
                self.tools.append(Raw(encode(tool)))
                self.operations[name] = operation
            except (ValueError, RecursionError) as error:
                self.skipped[name] = _reason(error)
            else:
                if (room := room - len(self.tools[-1])) < 0:
                    raise Unusable(f"its tools come to more than {2 * MAX_TOTAL_SCHEMA_BYTES} bytes")

    def _operations_in(self, document: Document) -> Iterator[tuple[str, str, Json, Json]]:
        count = 0
        for path, undecoded in list(document.members("paths").items()):
            if path.startswith("x-"):
                continue
            try:
                item = document.resolve(value_of(undecoded))
            except ValueError as error:
                self.skipped[path] = str(error)
                continue
            for method in (key for key in item if key.lower() in _METHODS):
                if (count := count + 1) > MAX_OPERATIONS:
                    raise Unusable(f"it has more than {MAX_OPERATIONS} operations")
                if type(item[method]) is dict:
                    yield method.upper(), path, item, item[method]
                else:
                    self.skipped[f"{method.upper()} {path}"] = "it is not an object"


def _unused_name(operation_id: str, method: str, path: str, taken: set[str]) -> str:
    """``taken`` holds names as they are published, where ``a/b`` and ``a.b`` are the same."""
    by_route = "_".join([method.lower(), *re.findall(r"[^\W_]+", path)])
    name = operation_id or by_route
    if operation_id and published_name("", name) in taken:
        name = f"{name}_{by_route}"
    while published_name("", name) in taken:
        name = f"{name}_{len(taken)}"
    taken.add(published_name("", name))
    return name


def _reason(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _servers_of(document: Document) -> list[str]:
    if document.is_swagger:
        return ["/" + as_text(document.get("basePath")).lstrip("/")]
    return _urls(document.get("servers")) or ["/"]


def _urls(servers: Any) -> list[str]:
    """The servers' addresses, with each variable at its default."""

    def url_of(server: Json) -> str:
        variables = as_object(server.get("variables"))
        return PLACEHOLDER.sub(
            lambda match: str(as_object(variables.get(match[1])).get("default", "")),
            as_text(server.get("url")),
        )

    return [url_of(as_object(server)) for server in as_list(servers)]


def _base_path(own_servers: list[str], file_servers: list[str], host: str) -> str:
    """The path that the file puts before an operation's. No host in the file is ever connected to."""
    servers = [urlsplit(url) for url in own_servers or file_servers]
    usual_hosts = {"", *(urlsplit(url).netloc for url in file_servers)}
    usable = [each for each in servers if each.netloc == host]
    usable += [each for each in servers if each.netloc in usual_hosts]
    if not usable:
        other = servers[0].hostname
        raise Unusable(f"it is served by another host, {other}; add an upstream with that as its `url`")
    segments = [segment for segment in usable[0].path.split("/") if segment not in ("", ".", "..")]
    return "".join(f"/{quote(segment, safe='%:@')}" for segment in segments)


def _security_schemes(document: Document) -> list[Json]:
    found = document.members("securityDefinitions") or document.members("components", "securitySchemes")
    return [as_object(value_of(each)) for each in found.values()]


def _credential(scheme: Json) -> str:
    """How to give the credential that a security scheme describes."""
    kind, name = as_text(scheme.get("type")), as_text(scheme.get("name"))
    if kind == "apiKey":
        if scheme.get("in") == "query":
            return f"the query parameter {name}, in `url`"
        return f"the {'cookie' if scheme.get('in') == 'cookie' else 'header'} {name}, in `headers`"
    if kind in ("http", "basic"):
        return f"`Authorization: {as_text(scheme.get('scheme')).title() or 'Basic'} ...`, in `headers`"
    if kind in ("oauth2", "openIdConnect"):
        return "an OAuth token, from `oauth` or in `headers`"
    return "a client certificate, which is not supported" if kind == "mutualTLS" else ""
