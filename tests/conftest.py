"""The fixtures that every suite shares. `tests/support` has the mock upstream and the client."""

import itertools
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest
import uvloop

from gateway.telemetry import redaction
from gateway.telemetry.logs import flush_logs
from tests.support.client import LEGACY, MODERN
from tests.support.mock import HttpMock
from tests.support.running import NO_MODEL, in_process


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}  # As `toolway serve` runs.


def pytest_xdist_auto_num_workers(config):
    """The external tests run one at a time: they share downloads, and some wait only briefly for a server."""
    return None if config.option.markexpr == "not external" else 0


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """A thread writes the log, so it must catch up before pytest stops capturing."""
    try:
        return (yield)
    finally:
        flush_logs()


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(autouse=True)
def no_download(request, monkeypatch):
    """No gateway loads a model unless its test asks for one, and only an external test may fetch it."""
    for name, value in NO_MODEL.items():
        monkeypatch.setenv(name, value)
    if not request.node.get_closest_marker("external"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(params=[LEGACY, MODERN])
def version(request):
    """A client's revision, one of each era."""
    return request.param


@pytest.fixture(params=["legacy", "modern"])
def era(request):
    """An upstream's era."""
    return request.param


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        yield session


@pytest.fixture
async def upstream():
    """`await upstream(era, tools)` starts a mock HTTP upstream."""
    async with AsyncExitStack() as stack:

        async def start(era="legacy", tools=None, **options):
            mock = await HttpMock(era, tools).start(**options)
            stack.push_async_callback(mock.stop)
            return mock

        yield start


@pytest.fixture
async def serve(tmp_path, upstream, http):
    """`await serve(config)`, or `await serve(upstreams={...}, ...)`, runs a gateway in this process."""
    numbers = itertools.count()
    async with AsyncExitStack() as stack:

        async def start(config=None, environ=None, **keys):
            folder = tmp_path / f"gateway-{next(numbers)}"
            return await stack.enter_async_context(in_process(folder, config or keys, http, environ))

        yield start
        await http.close()


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """The secrets to hide belong to the process, so no test may leave its own behind."""
    for name, empty in [("_lasting", set()), ("_temporary", {}), ("_known", ())]:
        monkeypatch.setattr(redaction, name, empty)


@pytest.fixture
def logged(capfd):
    """`logged()` is the text of the log since it was last asked."""

    def read():
        flush_logs()
        return capfd.readouterr().err

    return read


@pytest.fixture
def events(logged):
    """`events(name)` are the new events of that name. Every line must be JSON."""
    return lambda name: [each for each in map(json.loads, logged().splitlines()) if each["event"] == name]
