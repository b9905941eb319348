"""Which clients may ask a person for access, and where their answer may go."""

import ssl

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gateway.signin.clients import is_public
from tests.signin.rig import App
from tests.support.teams import keys


@pytest.fixture
async def gateway(serve):
    return await serve(upstreams={}, auth={"login": True, **keys("alice")})


async def test_the_well_known_clients_redirects_are_accepted_and_named(gateway, browser):
    await browser.sign_in(f"{gateway.url}/account", "alice-key")
    for registered, asked, named in [
        ("https://claude.ai/api/mcp/auth_callback", None, "claude.ai"),
        ("https://chatgpt.com/connector_platform_oauth_redirect", None, "chatgpt.com"),
        ("cursor://anysphere.cursor-mcp/oauth/callback", None, "The app that opens cursor: links"),
        ("http://localhost/callback", "http://localhost:51234/callback", "A program on this computer"),
        ("http://[::1]:33418", "http://[::1]:40000", "A program on this computer"),
        ("https://vscode.dev/redirect?a=b", None, "vscode.dev"),
    ]:
        app = await App(gateway, redirect_uri=asked or registered).register(redirect_uris=[registered])
        assert f"Access goes to {named}" in (await browser.open(app.url())).text
        back = await browser.press("Allow")
        assert back.headers["Location"].startswith(app.redirect_uri)
        assert (await app.redeem(back.url.query["code"]))[0] == 200


async def test_a_redirect_that_could_run_or_mislead_cannot_be_registered(gateway):
    for uris in [
        ["http://client.example/callback"],
        ["http://127.0.0.1.client.example/"],
        ["javascript://x/%0aalert(1)"],
        ["data:/text/html,x"],
        ["https://claude.ai@client.example/"],
        ["https://client.example\\@claude.ai/"],
        ["https://client.example/#fragment"],
        ["https://client.example/\r\nSet-Cookie: a=b"],
        ["https://clаude.ai/"],
        ["https:/client.example"],
        ["/relative"],
        [],
        [f"https://client.example/{'x' * 800}"],
    ]:
        status, answer = await App(gateway).post("register", json={"redirect_uris": uris})
        assert (status, answer["error"]) == (400, "invalid_redirect_uri"), uris


async def test_registering_stores_nothing(gateway):
    for _ in range(5):
        await App(gateway).register()
    stored = {path.name for path in gateway.gateway.config.server.state_dir.iterdir()}
    assert stored == {"encryption.key", ".gitignore"}


@pytest.fixture
async def publisher(monkeypatch):
    """An HTTPS server on loopback that the gateway trusts, whose `answer` tests may replace."""
    authority, serving, trusting = (
        trustme.CA(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("localhost", "127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    monkeypatch.setattr("gateway.signin.clients.trust", lambda _: trusting)

    async def handle(request):
        server.fetched += 1
        return server.answer()

    server = RawTestServer(handle)
    await server.start_server(ssl=serving)
    server.fetched, server.client_id = 0, f"https://localhost:{server.port}/client.json"
    server.document = {
        "client_id": server.client_id,
        "client_name": "Chat",
        "redirect_uris": [App.redirect_uri],
    }
    server.answer = lambda: web.json_response(server.document)
    yield server
    await server.close()


async def test_a_document_is_never_fetched_from_a_private_address(gateway, browser, publisher):
    await browser.sign_in(f"{gateway.url}/account", "alice-key")
    for client_id in (publisher.client_id, publisher.client_id.replace("localhost", "127.0.0.1")):
        assert (await browser.open(App(gateway, client_id).url())).status == 400
    assert publisher.fetched == 0


def test_an_address_is_judged_by_what_it_stands_for():
    private = [
        "10.0.0.1",
        "100.64.0.1",
        "::1",
        "fd00::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ]
    assert [each for each in [*private, "224.0.1.1", "8.8.8.8", "2606:4700::1"] if is_public(each)] == [
        "8.8.8.8",
        "2606:4700::1",
    ]


async def test_a_client_is_known_by_its_own_document(gateway, browser, publisher, monkeypatch):
    monkeypatch.setattr("gateway.signin.clients.is_public", lambda _: True)
    app, document = App(gateway, publisher.client_id), publisher.document
    await browser.open(app.url())
    assert publisher.fetched == 0  # A stranger causes no request.
    await browser.sign_in(f"{gateway.url}/account", "alice-key")
    for publisher.answer in [
        lambda: web.json_response({**document, "client_id": "https://other.example/client.json"}),
        lambda: web.json_response({**document, "token_endpoint_auth_method": "client_secret_post"}),
        lambda: web.json_response({**document, "padding": "x" * 40_000}),
        lambda: web.json_response(document, status=302, headers={"Location": "/elsewhere"}),
        lambda: web.Response(text="<html>"),
    ]:
        assert (await browser.open(app.url())).status == 400
    assert publisher.fetched == 5

    publisher.answer = lambda: web.json_response(document)
    assert f"Published by localhost:{publisher.port}" in (await browser.open(app.url())).text
    assert (await browser.open(app.url(redirect_uri="https://other.example/"))).status == 400
    assert (await app.refresh(await app.sign_in(browser)))[0] == 200
    assert publisher.fetched == 6
