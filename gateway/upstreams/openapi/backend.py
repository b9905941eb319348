"""The backend of a REST service: loads its OpenAPI file, and makes one HTTP request for each call."""

import asyncio
import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from gateway.catalog.listing import RawListing
from gateway.network import read_body
from gateway.protocol.account import LARGE, Account
from gateway.protocol.codec import Json
from gateway.protocol.errors import LimitReached, OutcomeUnknown, Refused, Unavailable
from gateway.upstreams.backend import Backend, Host, Request
from gateway.upstreams.openapi.document import MAX_BYTES, Unusable
from gateway.upstreams.openapi.operations import READING_METHODS, Operation
from gateway.upstreams.openapi.requests import HttpRequest, RequestBuilder
from gateway.upstreams.openapi.responses import HttpResponse, result_of
from gateway.upstreams.openapi.service import Service, Site
from gateway.upstreams.transports.client import NETWORK_ERRORS, HttpClient, broken

# How long a body of unknown length is read, unless the config sets a `timeout`. Clients wait 60 s for a call.
STREAM_SECONDS = 30

# Files are converted one at a time, so the instances of one upstream find each other's result here.
_converting = ThreadPoolExecutor(1, "openapi")
_services: WeakValueDictionary[tuple[bytes, Site], Service] = WeakValueDictionary()


class OpenApiBackend(Backend):
    """Owns the converted file and the connections to ``url``. The service keeps no state for a caller."""

    def __init__(self, host: Host) -> None:
        self._host = host
        settings = host.settings
        self._client = HttpClient(host.name, settings, host.vault, host.personal, host.listing_changed)
        self._builder = RequestBuilder(settings.url or "", settings.headers, settings.forward_headers)
        self._service: Service | None = None

    @property
    def version(self) -> str | None:
        return self._service.version if self._service else None

    async def list(self, previous: RawListing | None) -> RawListing:
        source, seconds = self._host.settings.openapi, self._host.settings.connect_timeout
        try:
            async with asyncio.timeout(seconds):
                content = source if isinstance(source, Path) else await self._download(URL(source or ""))
            loop = asyncio.get_running_loop()
            service = await loop.run_in_executor(_converting, _load, content, self._builder.site)
        except TimeoutError:
            raise Unavailable(f"its OpenAPI file did not arrive in {seconds:g} s") from None
        except Unusable as error:
            raise Unavailable(f"its OpenAPI file cannot be used: {error}") from None
        unchanged, self._service = service is self._service, service
        return previous if unchanged and previous and previous.tools is service.tools else _listing(service)

    async def _download(self, url: URL) -> bytes:
        """The file gets the upstream's credentials only if the service itself serves it."""
        host = self._host
        if url.origin() == self._client.url.origin():
            return await _get(self._client, self._builder.with_credentials(url))
        anonymous = host.settings.model_copy(update={"url": str(url), "headers": {}, "oauth": None})
        client = HttpClient(host.name, anonymous, host.vault, None, host.listing_changed)
        try:
            return await _get(client, url)
        finally:
            await client.close()

    async def call(self, request: Request) -> Json:
        if self._host.closed:
            raise Unavailable("its settings have just changed; try again")
        if self._service is None:  # The tools in use are those remembered from an earlier run.
            raise Unavailable("its OpenAPI file could not be read since the gateway started")
        if (operation := self._service.operations.get(request.name)) is None:
            raise Refused(f"The OpenAPI file no longer has the operation {request.name}.")
        outgoing = self._builder.build(self._service, operation, request.arguments)
        outgoing.headers |= request.forwarded_headers(self._host.settings)
        try:
            return await self._send(operation, outgoing, request.caller.context.account)
        except OutcomeUnknown as error:
            if operation.method in READING_METHODS:  # Nothing was changed, so the caller may try again.
                raise Unavailable(error.message) from None
            raise

    async def _send(self, operation: Operation, outgoing: HttpRequest, account: Account) -> Json:
        settings, response = self._host.settings, None
        body = io.BytesIO()
        try:
            async with asyncio.timeout(settings.timeout) as deadline:
                response = await self._client.request(
                    operation.method, outgoing.headers, outgoing.body, outgoing.url, rest=True
                )
                if not response.content.is_eof() and self._is_stream(response):
                    deadline.reschedule(asyncio.get_running_loop().time() + STREAM_SECONDS)
                cut_short = await _read(response, body, settings.max_message_bytes, account)
        except TimeoutError:
            if response is None:
                raise OutcomeUnknown(f"it was silent for {settings.timeout:g} s") from None
            seconds = STREAM_SECONDS if self._is_stream(response) else settings.timeout
            cut_short = f"The response was still going on after {seconds:g} s (`timeout`)."
        except NETWORK_ERRORS as error:
            raise broken(error) from None
        finally:
            if response is not None:
                response.release()  # It closes the connection if the body is not at its end.
        links = ",".join(response.headers.getall("Link", ()))
        received = HttpResponse(response.status, response.headers, links, body.getvalue(), cut_short)
        return await result_of(operation, received, partial(self._builder.link, response.url), account)

    def _is_stream(self, response: aiohttp.ClientResponse) -> bool:
        return response.content_length is None and "timeout" not in self._host.settings.model_fields_set

    async def close(self) -> None:
        await self._client.close()


async def _read(response: aiohttp.ClientResponse, body: io.BytesIO, limit: int, account: Account) -> str:
    """Add the response to ``body``, where it outlives a timeout. Return why it is incomplete, if it is."""
    room = 0
    try:
        while not response.content.at_eof():
            chunk = await response.content.readany()
            if body.write(chunk[: limit - body.tell()]) < len(chunk):
                return f"The response is longer than {limit} bytes (`max_message_bytes`)."
            if body.tell() > LARGE:
                if not room:
                    await account.take(limit)
                    room = limit
                await account.pace()
    except LimitReached as error:
        return f"The rest of the response was not read. {error.message}"
    finally:
        if room:
            account.give_back(room - body.tell())
    return ""


async def _get(client: HttpClient, url: URL) -> bytes:
    accept = {"Accept": "application/json, application/yaml, */*;q=0.5"}
    try:
        async with await client.request("GET", accept, None, url, rest=True) as response:
            if 300 <= response.status < 400:
                raise Unusable("its URL redirects to another origin; if you trust that, use it as `openapi`")
            if response.status != 200:
                raise Unusable(f"its URL answers HTTP {response.status}")
            if (data := await read_body(response.content, MAX_BYTES)) is None:
                raise Unusable(f"it is larger than {MAX_BYTES} bytes")
    except NETWORK_ERRORS as error:
        raise broken(error) from None
    return data


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Unusable(f"it is larger than {MAX_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise Unusable(f"{path}: {error.strerror}") from None


def _load(source: Path | bytes, site: Site) -> Service:
    content = _read_file(source) if isinstance(source, Path) else source
    key = hashlib.sha256(content).digest(), site
    if (service := _services.get(key)) is None:
        service = _services[key] = Service(content, site)
    return service


def _listing(service: Service) -> RawListing:
    wanted = "; or ".join(service.credentials)
    return RawListing(
        modern=True,
        capabilities={"tools": {}},
        instructions="",
        title=service.title,
        description=service.description,
        tools=service.tools,
        prompts=[],
        resources=[],
        templates=[],
        tags=service.tags,
        skipped=service.skipped,
        note=f"its OpenAPI file asks for {wanted}" if wanted else "its OpenAPI file names no credential",
    )
