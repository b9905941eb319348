import json
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

from gateway.upstreams.transports import stdio
from tests.support import unruly
from tests.support.client import MODERN, text_of
from tests.support.running import eventually


@pytest.fixture(params=unruly.KINDS)
def kind(request):
    """An upstream's transport and era."""
    return request.param


@pytest.fixture
def short_grace(monkeypatch):
    """Children that ignore the end of their input are killed sooner. Name it before `front`."""
    monkeypatch.setattr(stdio, "GRACE", 0.1)


@dataclass
class Fronted:
    """A gateway in front of one upstream, whose tools are listed under their own names."""

    gateway: object
    client: object
    mock: object  # None on stdio.

    @property
    def source(self):
        return next(self.gateway.gateway.pool.instances("up"))

    async def text(self, tool, /, **arguments):
        return text_of(await self.client.call(tool, arguments))

    async def json(self, tool, /, **arguments):
        return json.loads(await self.text(tool, **arguments))

    async def failure(self):
        return await eventually(lambda: self.source.failure)


@pytest.fixture
async def mock_of():
    """`await mock_of(kind)` starts an unruly upstream on HTTP."""
    async with AsyncExitStack() as stack:

        async def start(kind):
            mock = await unruly.make(kind).start()
            stack.push_async_callback(mock.stop)
            return mock

        yield start


@pytest.fixture
def front(mock_of, serve):
    """`await front(upstream, **settings)`, where `upstream` is a kind, a running mock or None."""

    async def start(upstream=None, version=MODERN, client=None, config=None, **settings):
        if isinstance(upstream, str) and upstream.startswith("stdio"):
            upstream, settings = None, unruly.stdio(upstream, **settings)
        elif upstream:
            upstream = await mock_of(upstream) if isinstance(upstream, str) else upstream
            settings = {"url": upstream.url, **settings}
        gateway = await serve(
            upstreams={"up": {"prefix": "", "expose": "*", **settings}},
            tool_search={"ranking": "keyword"},
            **config or {},
        )
        return Fronted(gateway, await gateway.client(version, **client or {}), upstream)

    return start
