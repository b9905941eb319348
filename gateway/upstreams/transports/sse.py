"""The old HTTP+SSE transport: one stream carries everything back, and names the URL to POST to."""

import asyncio
from collections.abc import Mapping

from aiohttp import ClientResponse
from yarl import URL

from gateway.protocol.codec import Json
from gateway.protocol.errors import Rejected, Unavailable, UpstreamError
from gateway.protocol.framing import Events
from gateway.upstreams.transports.base import NO_HEADERS, Pending, Receiver
from gateway.upstreams.transports.client import HttpClient
from gateway.upstreams.transports.http import PostingTransport, linger
from gateway.upstreams.transports.refusals import Refusal

ENDPOINT_TIMEOUT = 10


class SseTransport(PostingTransport):
    """Owns the one stream on which everything arrives. The session lasts as long as that stream."""

    def __init__(self, client: HttpClient, limit: int, receiver: Receiver) -> None:
        super().__init__(client, limit, receiver)
        self._settled = asyncio.Event()
        self._failure: UpstreamError = Rejected("its stream named no endpoint; check its `url`")

    async def open(self) -> None:
        self._tasks.spawn(self._read(await self._open_stream(NO_HEADERS)))
        timer = asyncio.get_running_loop().call_later(ENDPOINT_TIMEOUT, self._settled.set)
        await self._settled.wait()
        timer.cancel()
        if self._endpoint is None:
            raise self._failure

    async def _read(self, response: ClientResponse) -> None:
        try:
            await self._read_events(response, Events(self._limit), None)
        except Unavailable as error:
            self._failure = error
        finally:
            self._settled.set()
            self._receiver.lost("its stream ended")

    def _on_endpoint(self, reference: str, base: URL) -> None:
        self._endpoint = self._client.same_origin(reference, base)
        self._settled.set()

    async def send(self, message: Json, headers: Mapping[str, str], pending: Pending | None) -> None:
        response = await self._post(message, headers, pending.caller if pending else None)
        if isinstance(response, Refusal):
            raise await self._judge(response, message)
        await linger(response)
