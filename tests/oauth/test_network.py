"""Private certificate authorities and proxies, for an upstream and for its authorization server."""

import asyncio
import base64
import os
import ssl
from contextlib import suppress
from functools import partial

import pytest
import trustme
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from gateway.network import proxy_for
from tests.oauth.authority import CLIENT
from tests.support.client import MODERN
from tests.support.issuer import running_issuer
from tests.support.login import browse
from tests.support.running import eventually
from tests.support.teams import knock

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


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("192.0.2.0/24", "192.0.2.7", "198.51.100.7"),
        ("a.test, 2001:db8::/64", "[2001:db8::7]", "[2001:db8:1::7]"),
        (".corp.test", "tools.corp.test", "notcorp.test"),
        ("corp.test:8443", "corp.test:8443", "corp.test:9443"),
    ],
)
@pytest.mark.parametrize("variable", ["https_proxy", "all_proxy"])
def test_no_proxy_is_read_as_curl_and_requests_read_it(monkeypatch, variable, no_proxy, direct, proxied):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(URL(f"https://{direct}/mcp")) is None
    assert proxy_for(URL(f"https://{proxied}/mcp")) == "http://proxy.test:3128"


def as_an_inspecting_proxy_signs(folder):
    """A server's context, whose certificate has no authority key id."""
    key = ec.generate_private_key(ec.SECP256R1())
    usual = x509.load_pem_x509_certificate(CA.issue_cert("127.0.0.1").cert_chain_pems[0].bytes())
    names = usual.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    validity = usual.not_valid_before_utc, usual.not_valid_after_utc
    builder = x509.CertificateBuilder(usual.issuer, usual.subject, key.public_key(), 1, *validity)
    authority_key = serialization.load_pem_private_key(CA.private_key_pem.bytes(), None)
    certificate = builder.add_extension(names, False).sign(authority_key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.pem").write_bytes(private + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context


async def test_a_certificate_without_an_authority_key_id_is_trusted_on_every_python(
    site, upstream, ca_file, tmp_path
):
    mock = await upstream("modern", ssl=as_an_inspecting_proxy_signs(tmp_path))
    site.config["upstreams"]["up"] = {"url": mock.url, "ca_file": ca_file}
    assert await (await site.client()).run("up__echo", HI) == "hi"


async def test_an_intermediate_authority_is_enough_on_every_python(site, upstream, tmp_path):
    intermediate, context = CA.create_child_ca(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    intermediate.issue_cert("127.0.0.1").configure_cert(context)
    intermediate.cert_pem.write_to_path(path := tmp_path / "intermediate.pem")
    site.config["upstreams"]["up"] = {
        "url": (await upstream("modern", ssl=context)).url,
        "ca_file": str(path),
    }
    assert await (await site.client()).run("up__echo", HI) == "hi"


async def test_an_issuer_with_a_private_authority_is_trusted_through_its_ca_file(serve, tls, ca_file):
    async with running_issuer(tls) as issuer:
        for settings, status in [({}, 503), ({"ca_file": ca_file}, 200)]:
            gateway = await serve(upstreams={}, auth=issuer.auth(audience="tools", **settings))
            assert (await knock(gateway, key=issuer.token("tools")))[0] == status


async def test_a_lost_session_that_is_answered_with_401_costs_no_token(site, upstream):
    async def forgetful(request, message):
        if request.headers.get("Mcp-Session-Id") in lost:
            return web.Response(status=401, text="Unauthorized: Session not found")
        return await check_token(request, message)

    mock = site.authority.protect(await upstream())
    site.up["url"] = mock.url
    await site.login()
    client = await site.client()
    await client.run("up__echo", HI)
    lost, check_token, mock.intercept = set(mock.sessions), mock.intercept, forgetful
    mock.requests[:] = mock.requests[-1:]
    assert (await client.execute(("up__echo", HI)))["ok"]
    assert len({request.headers["Authorization"] for request in mock.requests}) == 1
