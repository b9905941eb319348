"""Private certificate authorities and proxies, for an upstream and for its authorization server."""

import asyncio
import base64
import ssl
from contextlib import suppress
from functools import partial

import pytest
import trustme
from yarl import URL

from tests.oauth.authority import CLIENT
from tests.support.client import MODERN
from tests.support.login import browse
from tests.support.running import eventually

HI = {"text": "hi"}
CA = trustme.CA()
# Only the proxy knows where this is.
INTERNAL = "tools.internal.test"


@pytest.fixture(scope="module")
def tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert("127.0.0.1", INTERNAL).configure_cert(context)
    return context


@pytest.fixture
def ca_file(tmp_path):
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    return str(tmp_path / "ca.pem")


class Proxy:
    """Tunnels to loopback, whatever host it is asked for."""

    def __init__(self):
        self.targets, self.password, self.tasks = set(), None, set()
        self.heard = ""

    async def handle(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        self.heard += head
        if self.password and base64.b64encode(f"me:{self.password}".encode()).decode() not in head:
            writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            writer.close()
            return
        self.targets.add(target := head.split()[1])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(target.rpartition(":")[2]))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer))

    @staticmethod
    async def copy(reader, writer):
        try:
            with suppress(OSError, RuntimeError):
                while data := await reader.read(65536):
                    writer.write(data)
        finally:
            writer.close()


@pytest.fixture
async def proxy():
    proxy = Proxy()
    server = await asyncio.start_server(proxy.handle, "127.0.0.1", 0)
    proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield proxy
    server.close()
    for task in proxy.tasks:
        task.cancel()
    await asyncio.gather(*proxy.tasks, return_exceptions=True)


@pytest.fixture
async def private(site, upstream, tls):
    """The site, with an upstream that needs no sign-in and has a private certificate."""
    site.mock = await upstream("modern", ssl=tls)
    site.config["upstreams"]["up"] = {"url": site.mock.url}
    return site


async def test_a_private_authority_is_trusted_only_by_the_upstream_that_names_it(private, ca_file):
    private.config["upstreams"]["trusting"] = {"url": private.mock.url, "ca_file": ca_file}
    served = await private.start()
    wary, _ = served.gateway.pool.instances()
    assert wary.failure.endswith("its certificate is not trusted; a private authority goes in `ca_file`")
    assert await (await served.client()).run("trusting__echo", HI) == "hi"


async def test_a_ca_file_is_read_again_until_it_is_right(private, tmp_path):
    path = tmp_path / "ca.pem"
    private.up["ca_file"] = str(path)
    (source,) = (await private.start()).gateway.pool.instances()
    assert source.failure == f"its `ca_file`, {path}, cannot be read: No such file or directory"
    path.write_text("")
    assert await private.failure() == f"its `ca_file`, {path}, holds no PEM certificate"
    trustme.CA().cert_pem.write_to_path(path)
    await eventually(lambda: "not trusted" in source.failure)
    CA.cert_pem.write_to_path(path)
    await eventually(lambda: source.state == "ready")


async def test_a_proxy_with_a_password_carries_the_upstreams_traffic(proxy, private, ca_file):
    proxy.password = "proxy-password"
    private.up.update(url=private.mock.url.replace("127.0.0.1", INTERNAL), ca_file=ca_file)
    private.up["proxy"] = f"http://me:a-wrong-secret@{proxy.address}"
    assert (await private.failure()).endswith("the proxy answered HTTP 407")

    private.up["proxy"] = f"http://me:proxy-password@{proxy.address}"
    assert await (await private.client()).run("up__echo", HI) == "hi"
    assert proxy.targets == {f"{INTERNAL}:{private.mock.port}"}
    assert not any("Proxy-Authorization" in request.headers for request in private.mock.requests)


async def test_a_proxy_never_sees_the_headers_of_an_https_upstream(proxy, private, ca_file):
    headers = {"X-Door": "the-door-key", "mcp-protocol-version": "not-the-configs-to-set"}
    private.up.update(ca_file=ca_file, proxy=f"http://{proxy.address}", headers=headers)
    assert await private.failure() is None
    assert {request.headers["X-Door"] for request in private.mock.requests} == {"the-door-key"}
    assert private.mock.requests[0].headers.getall("MCP-Protocol-Version") == [MODERN]
    assert proxy.heard.startswith("CONNECT")
    assert "the-door-key" not in proxy.heard


async def test_the_environments_proxy_is_used_except_for_loopback(proxy, private, ca_file, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy.address)
    monkeypatch.setenv("no_proxy", "elsewhere.test")
    private.up["ca_file"] = ca_file
    private.config["upstreams"]["far"] = {
        **private.up,
        "url": private.mock.url.replace("127.0.0.1", INTERNAL),
    }
    client = await private.client()
    assert [await client.run(f"{name}__echo", HI) for name in ("up", "far")] == ["hi", "hi"]
    assert proxy.targets == {f"{INTERNAL}:{private.mock.port}"}


async def test_signing_in_uses_the_upstreams_authority_and_proxy(proxy, private, authorities, tls, ca_file):
    authority = await authorities(ssl=tls)
    authority.protect(private.mock)
    private.up["oauth"] = {"grant": "client_credentials", "issuer": authority.url, **CLIENT}
    assert (await private.failure()).endswith("a private authority goes in `ca_file`")

    private.up.update(oauth=True, ca_file=ca_file, proxy=f"http://{proxy.address}")
    assert await private.login(browser=partial(browse, trust=ssl.create_default_context(cafile=ca_file))) == 0
    assert proxy.targets == {URL(url).authority for url in (authority.url, private.mock.url)}
    assert await (await private.client()).run("up__echo", HI) == "hi"
