"""Two replicas that requests alternate between: for real, and in this process for the default suite."""

import asyncio
import itertools
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass

import pytest

from gateway.store import MemoryStore, StoreError
from gateway.store.bus import Bus
from tests.support.client import MODERN, Client
from tests.support.programs import Valkey, nginx
from tests.support.running import as_process, eventually, free_port


class Cluster:
    """Two `toolway serve` behind nginx, sharing a Valkey."""

    def __init__(self, folder, http, stack):
        self.folder, self.http, self.stack = folder, http, stack
        self.valkey = stack.enter_context(Valkey(folder))
        self.ports, self.replicas = [free_port(), free_port()], [None, None]

    async def start(self, **config):
        self.config = {**config, "redis": self.valkey.url}
        await asyncio.gather(self.launch(0), self.launch(1))
        self.url = self.stack.enter_context(nginx(self.folder, self.ports))
        await self.redis_is_in_use()

    async def launch(self, index):
        serving = as_process(self.folder / f"replica-{index}", self.config, self.http, port=self.ports[index])
        self.replicas[index] = await asyncio.to_thread(self.stack.enter_context, serving)

    async def restart(self, index):
        process = self.replicas[index].process
        process.terminate()
        assert await asyncio.to_thread(process.wait) == 0
        await self.launch(index)

    async def client(self, version=MODERN, **options):
        return await Client(self.http, f"{self.url}/mcp", version, **options).connect()

    async def redis_is_in_use(self):
        def both_listen():
            return self.valkey.ask("PUBSUB", "NUMSUB", "toolway:1:replica:all").endswith("\n2")

        await eventually(both_listen)

    def lose_redis(self):
        self.valkey.kill()

    async def regain_redis(self):
        self.valkey.start()
        await self.redis_is_in_use()
        await eventually(
            lambda: all(
                len(each.events("redis.reachable")) == len(each.events("redis.unreachable"))
                for each in self.replicas
            )
        )


class StoreInCommon(MemoryStore):
    """Stands in for Redis."""

    shared = True

    def __init__(self):
        super().__init__()
        self.listeners, self.down = [], False

    def __getattribute__(self, name):
        if name in ("get", "put", "count", "save_blob", "read_blob", "publish") and self.down:
            raise StoreError("Redis cannot be reached.")
        return super().__getattribute__(name)

    async def publish(self, channel, message):
        receivers = [receive for channels, receive in self.listeners if channel in channels]
        for receive in receivers:
            asyncio.get_running_loop().call_soon(receive, channel, message)
        return len(receivers)

    async def listen(self, channels, receive):
        self.listeners.append((channels, receive))
        try:
            await asyncio.Event().wait()
        finally:
            self.listeners.remove((channels, receive))


class OneReplicasStore:
    """The store in common, with a bus of this replica's own."""

    def __init__(self, common):
        self.common, self.bus = common, Bus(common)

    def __getattr__(self, name):
        return getattr(self.common, name)


@dataclass
class RoundRobin:
    """Stands in for nginx, in a client's hands."""

    http: object
    urls: object

    def post(self, url, **options):
        return self.http.post(next(self.urls), **options)


class Pair:
    """The same as a `Cluster`, without other programs."""

    def __init__(self, serve, http):
        self.serve, self.http, self.store = serve, http, StoreInCommon()

    async def start(self, **config):
        self.replicas = [await self.serve(**config, redis="redis://127.0.0.1") for _ in range(2)]
        self.front = RoundRobin(self.http, itertools.cycle([f"{each.url}/mcp" for each in self.replicas]))
        await eventually(lambda: len(self.store.listeners) == 2)

    async def client(self, version=MODERN, **options):
        return await Client(self.front, "", version, **options).connect()

    def lose_redis(self):
        self.store.down = True

    async def regain_redis(self):
        self.store.down = False


@asynccontextmanager
async def real_cluster(folder, http):
    stack = ExitStack()
    try:
        yield (cluster := Cluster(folder, http, stack))
    finally:
        await http.close()
        await asyncio.to_thread(stack.close)  # The mocks in this process go on answering meanwhile.
    for replica in filter(None, cluster.replicas):
        assert '"level":"error"' not in replica.log.read_text()


@pytest.fixture
async def cluster(tmp_path, upstream, http):
    async with real_cluster(tmp_path, http) as cluster:
        yield cluster


@pytest.fixture
def pair(serve, http, monkeypatch):
    pair = Pair(serve, http)
    monkeypatch.setattr("gateway.app.open_store", lambda url: OneReplicasStore(pair.store))
    return pair


@pytest.fixture(params=["pair", pytest.param("cluster", marks=pytest.mark.external)])
async def either(request, pair, tmp_path, http):
    async with nullcontext(pair) if request.param == "pair" else real_cluster(tmp_path, http) as replicas:
        yield replicas
