"""The proxy, between a real HTTP client and servers on loopback."""

import asyncio
import socket
import ssl
from contextlib import AsyncExitStack

import aiohttp
import pytest
import trustme

from gateway.config.sandbox import HostRule
from gateway.sandbox.hosts import AllowList
from gateway.sandbox.proxy import PROXY_ADDRESS, Proxy


@pytest.fixture
async def proxy():
    """`await proxy(*entries)` gives a proxy and a URL at which it is served."""
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:

        async def start(*entries, outer=None, registries=None):
            served = Proxy("up", AllowList(tuple(map(HostRule.parse, entries)), 0), outer or {}, registries)
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            loop.add_reader(listener.fileno(), lambda: served.serve(listener.accept()[0], *PROXY_ADDRESS))
            stack.callback(loop.remove_reader, listener.fileno())
            stack.push_async_callback(served.close)
            return served, f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield start


async def test_tls_and_a_large_body_pass_to_a_listed_host_only(proxy, site, http):
    authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(serving)
    authority.configure_trust(trusting := ssl.create_default_context())
    (port, _), (other, requests) = await site(ssl_context=serving), await site(ssl_context=serving)
    served, url = await proxy(f"localhost:{port}")
    async with http.post(
        f"https://localhost:{port}", proxy=url, ssl=trusting, data="x" * 900_000
    ) as response:
        assert (await response.text()).count("x") == 900_000
    with pytest.raises(aiohttp.ClientHttpProxyError, match="403"):
        await http.get(f"https://localhost:{other}", proxy=url, ssl=trusting)
    assert (requests, served.refused_since(0)) == ([], [f"localhost:{other}"])


async def test_a_plain_request_goes_to_the_host_of_its_url_and_no_further(proxy, site, http):
    (port, requests), (other, to_other) = await site(), await site()
    _, url = await proxy(f"127.0.0.1:{port}")
    for its_port, status in ((port, 200), (other, 403), (port, 200)):
        headers = {"Host": "another.example", "Proxy-Authorization": "secret"}
        async with http.get(f"http://127.0.0.1:{its_port}/a?b=c", proxy=url, headers=headers) as response:
            assert response.status == status
    assert (requests[0].host, requests[0].path_qs, to_other) == (f"127.0.0.1:{port}", "/a?b=c", [])
    assert "Proxy-Authorization" not in requests[0].headers


async def test_a_pattern_does_not_admit_a_name_that_resolves_to_loopback(proxy, site, http):
    port, requests = await site()
    _, url = await proxy(f"*:{port}")
    async with http.get(f"http://localhost:{port}", proxy=url) as response:
        assert (response.status, requests) == (403, [])


async def test_the_registry_is_open_only_until_the_server_is_installed(proxy, site):
    port, _ = await site()
    registries = asyncio.get_running_loop().create_future()
    registries.set_result(frozenset({("127.0.0.1", port)}))
    served, url = await proxy(registries=registries)

    async def tunnel():
        reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
        writer.write(b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n\r\n" % port)
        return (await reader.readuntil(b"\r\n\r\n")).split()[1], reader, writer

    before, reader, first = await tunnel()
    served.end_installation()
    assert await reader.read() == b""
    after, _, second = await tunnel()
    first.close()
    second.close()
    assert (before, after) == (b"200", b"403")


async def test_the_gateways_own_proxy_is_used_for_a_listed_host(proxy, http, monkeypatch):
    heads = []

    async def company_proxy(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
        writer.close()

    async def unresolved(self, host):
        return []

    monkeypatch.setattr(Proxy, "_resolve", unresolved)  # No test asks a real name server.
    async with await asyncio.start_server(company_proxy, "127.0.0.1", 0) as server:
        outer = {"http": f"user:pw@127.0.0.1:{server.sockets[0].getsockname()[1]}"}
        _, url = await proxy("api.example", outer=outer)
        async with http.get("http://api.example/", proxy=url) as response:
            assert response.status == 204
    assert heads[0].startswith(b"CONNECT api.example:80 ")
    assert b"Proxy-Authorization: Basic dXNlcjpwdw==" in heads[0]


@pytest.mark.parametrize(
    "line", [b"GET / HTTP/1.1", b"nonsense", b"CONNECT a:b HTTP/1.1", b"\xff \xff \xff", b""]
)
async def test_a_malformed_request_is_answered_as_such(proxy, line):
    _, url = await proxy()
    reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
    writer.write(line + b"\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 400")
    writer.close()
