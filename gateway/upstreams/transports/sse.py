"""The old HTTP+SSE transport: one stream carries everything back, and names the URL to POST to."""

import asyncio
from collections.abc import Mapping

from aiohttp import ClientResponse
from yarl import URL

from gateway.protocol.codec import Json, encode
from gateway.protocol.errors import Rejected, Unavailable, UpstreamError
from gateway.protocol.framing import Events
from gateway.tasks import Tasks
from gateway.upstreams.transports.base import Pending, Receiver, Transport
from gateway.upstreams.transports.client import NETWORK_ERRORS, HttpClient
from gateway.upstreams.transports.http import (
    EVENT_STREAM,
    POST_HEADERS,
    STALE,
    error_body,
    is_stream,
    linger,
    status_error,
)

ENDPOINT_TIMEOUT = 10


class SseTransport(Transport):
    """Owns the one stream on which everything arrives. The session lasts as long as that stream."""

    def __init__(self, client: HttpClient, limit: int, receiver: Receiver) -> None:
        self._client, self._limit, self._receiver = client, limit, receiver
        self._endpoint: URL | None = None
        self._settled = asyncio.Event()
        self._failure: UpstreamError = Rejected("its stream named no endpoint; check its `url`")
        self._tasks = Tasks()

    async def open(self) -> None:
        response = await self._client.request("GET", {"Accept": EVENT_STREAM})
        if response.status != 200 or not is_stream(response):
            response.release()
            raise status_error(response.status if response.status >= 400 else 404)
        self._tasks.spawn(self._read(response))
        timer = asyncio.get_running_loop().call_later(ENDPOINT_TIMEOUT, self._settled.set)
        await self._settled.wait()
        timer.cancel()
        if self._endpoint is None:
            raise self._failure

    async def _read(self, response: ClientResponse) -> None:
        events = Events(self._limit)
        try:
            while chunk := await response.content.readany():
                for event in events.feed(chunk):
                    if event.name == "message":
                        self._receiver.receive(event.data)
                    elif event.name == "endpoint":
                        self._endpoint = self._client.same_origin(
                            event.data.decode(errors="replace"), response.url
                        )
                        self._settled.set()
        except Unavailable as error:
            self._failure = error
        except NETWORK_ERRORS:
            pass
        finally:
            response.close()
            self._settled.set()
            self._receiver.lost("its stream ended")

    async def send(self, message: Json, headers: Mapping[str, str], pending: Pending | None) -> None:
        response = await self._client.request(
            "POST", {**headers, **POST_HEADERS}, encode(message), self._endpoint
        )
        async with response:
            if response.status < 400:
                return await linger(response)
            # Unless it names the session, a 400 is about this message, and must not cost the others theirs.
            if response.status == 400 and not STALE.search((await error_body(response)).decode("latin-1")):
                raise Unavailable("it refused the request with HTTP 400")
            raise status_error(response.status)

    async def close(self) -> None:
        await self._tasks.cancel()
