"""The gateway as its clients' authorization server."""

import asyncio
import base64

import pytest
from joserfc.jwk import ECKey

from tests.signin.rig import CALLBACK, App
from tests.support.client import strong
from tests.support.teams import KEYWORD, keys, knock, whoami


@pytest.fixture
async def gateway(serve, provider):
    return await serve(upstreams={}, auth=provider.login())


@pytest.fixture
async def app(gateway):
    return await App(gateway).register()


async def status_of(gateway, tokens, path="/mcp"):
    return (await knock(gateway, path, tokens["access_token"]))[0]


def error_of(answer):
    return answer[0], answer[1].get("error")


async def test_a_client_finds_the_server_from_the_url_and_its_token_carries_the_claims(
    serve, upstream, provider, browser, http
):
    up = {"url": (await upstream()).url, "headers": {"X-Who": "${caller.name} ${caller.unit}"}}
    rules = {"claims": {"groups": "staff"}, "allow": "up/*", "deny": "up/echo", "admin": True}
    gateway = await serve(upstreams={"up": up}, auth=provider.login(rules), tool_search=KEYWORD)
    address = (await knock(gateway))[1].split('"')[1]
    async with http.get(address) as response:
        assert (await response.json())["authorization_servers"] == [gateway.url]
    async with http.get(f"{gateway.url}/.well-known/oauth-authorization-server") as response:
        assert (await response.json())["issuer"] == gateway.url

    app = await App(gateway).register(client_name="<b>Editor</b>\u202e")
    consent = await browser.open(app.url(resource=f"{gateway.url}/mcp?max_output_bytes=8000"))
    assert "Let <b>Editor</b> use your tools?" in consent.text
    assert "Access goes to client.example" in consent.text
    assert "frame-ancestors 'none'" in consent.headers["Content-Security-Policy"]
    back = (await browser.press("Allow")).url
    assert (str(back.with_query(None)), back.query["state"], back.query["iss"]) == (
        CALLBACK,
        "a b&c",
        gateway.url,
    )
    _, tokens = await app.redeem(back.query["code"])

    assert (provider.asked[0]["scope"], tokens["expires_in"] in range(590, 601)) == (
        "openid email offline_access",
        True,
    )
    client = await gateway.client(key=tokens["access_token"])
    sent = (await whoami(client))["headers"]
    assert (sent["X-Who"], "Authorization" in sent) == ("alice x", False)
    assert "up__echo" not in await client.found()
    # The person is an administrator, and the client that they allowed is not.
    assert (await browser.open(f"{gateway.url}/console/api/status")).status == 200
    _, everywhere = await app.redeem(await app.code(browser))
    for path in ("/metrics", "/console/api/status"):
        headers = {"Authorization": f"Bearer {everywhere['access_token']}"}
        async with http.get(gateway.url + path, headers=headers) as response:
            assert response.status == 403


async def test_consent_is_asked_every_time_and_only_its_own_browser_can_give_it(app, browsers, provider):
    alice, bob, stranger = browsers(), browsers(), browsers()
    await app.sign_in(alice)
    consent = await alice.open(app.url())
    assert ("Allow" in consent.buttons, len(provider.asked)) == (True, 1)
    provider.next_user = "bob"
    await bob.open(app.url())

    bob.page = stranger.page = consent
    assert (await bob.press("Allow")).status == 403
    assert "code" not in (await stranger.press("Allow")).url.query
    assert (await alice.press("Allow", origin="http://127.0.0.1:1")).status == 403
    alice.page = consent
    assert dict((await alice.press("Deny")).url.query).items() >= {
        ("error", "access_denied"),
        ("state", "a b&c"),
    }


async def test_the_providers_answer_counts_only_in_the_browser_that_asked(app, gateway, browsers):
    sender, other = browsers(), browsers()
    answer = (await sender.open(app.url(), stop_at="/oauth/callback")).url
    assert "was not started in this browser" in (await other.open(answer)).text
    await other.open(app.url(), stop_at="/oauth/callback")
    assert (await other.open(answer)).status == 403
    assert (await other.open(f"{gateway.url}/console/api/status")).status == 401
    assert "Allow" in (await sender.open(answer)).buttons


async def test_an_id_token_that_is_not_for_this_sign_in_is_refused(app, provider, browsers):
    for change, said in [
        ({"nonce": "another"}, "no ID token for this sign-in"),
        ({"audience": "another-app"}, "made for another app"),
        ({"audience": ["toolway", "other"], "azp": "other"}, "made for another app"),
        ({"iss": "https://other.example"}, "not from the issuer"),
        ({"exp": 1}, "has expired"),
        ({"sub": "bob"}, "does not confirm who this is"),
        ({"key": ECKey.generate_key("P-256", {"kid": "first"})}, "not signed by"),
    ]:
        provider.id_token = change
        page = await browsers().open(app.url())
        assert (page.status, said in page.text) == (403, True), page.text


async def test_a_faulty_request_is_shown_and_never_redirected(app, gateway, browser, provider):
    for change in [
        {"redirect_uri": "https://other.example/callback"},
        {"redirect_uri": f"{CALLBACK}/more"},
        {"redirect_uri": f"{CALLBACK}?more"},
        {"redirect_uri": "https://client.example:8443/callback"},
        {"client_id": "made-up"},
        {"client_id": None},
        {"code_challenge": None},
        {"code_challenge_method": "plain"},
        {"response_type": "token"},
        {"resource": "https://other.example/mcp"},
        {"resource": f"{gateway.url}0/mcp"},
        {"resource": f"{gateway.url}/console"},
        {"state": "x" * 3000},
    ]:
        page = await browser.open(app.url(**change))
        assert (page.status, "Location" in page.headers) == (400, False), change
    assert (await browser.open(f"{app.url()}&redirect_uri=https://other.example")).status == 400
    for elsewhere in ("https://other.example", "//other.example", "@other.example", "/account/../x"):
        assert (await browser.open(f"{gateway.url}/account/sign-in?next={elsewhere}")).status == 400
    assert provider.asked == []


async def test_a_code_needs_its_client_verifier_and_redirect_and_works_once(
    app, gateway, browser, skip_ahead
):
    code, other = await app.code(browser), await App(gateway, verifier=app.verifier).register()
    for answer in (
        await app.redeem(code, code_verifier="x" * 43),
        await app.redeem(code, code_verifier=""),
        await app.redeem(code, redirect_uri="https://other.example/callback"),
        await other.redeem(code),
        await app.refresh({"refresh_token": code}),
    ):
        assert error_of(answer) == (400, "invalid_grant")
    assert (await knock(gateway, key=code))[0] == 401
    _, tokens = await app.redeem(code)
    assert await status_of(gateway, tokens) == 200
    assert (await knock(gateway, key=tokens["refresh_token"]))[0] == 401
    assert error_of(await app.refresh({"refresh_token": tokens["access_token"]})) == (400, "invalid_grant")

    assert error_of(await app.redeem(code)) == (400, "invalid_grant")
    assert await status_of(gateway, tokens) == 401
    late = await app.code(browser)
    skip_ahead(121)
    assert error_of(await app.redeem(late)) == (400, "invalid_grant")


async def test_refresh_tokens_rotate_and_a_reused_one_ends_the_grant(
    app, gateway, browser, provider, skip_ahead
):
    first = await app.sign_in(browser)
    assert await status_of(gateway, first) == 200
    skip_ahead(601)
    assert await status_of(gateway, first) == 401
    racing = await asyncio.gather(*(app.refresh(first) for _ in range(3)))
    assert [await status_of(gateway, tokens) for _, tokens in racing] == [200] * 3
    assert provider.grants == ["authorization_code", "refresh_token"]

    skip_ahead(6)
    assert error_of(await app.refresh(first)) == (400, "invalid_grant")
    assert await status_of(gateway, racing[0][1]) == 401
    assert error_of(await app.refresh(racing[0][1])) == (400, "invalid_grant")


@pytest.mark.parametrize("how", ["removed", "out of the group"])
async def test_a_leaver_loses_every_client_and_the_browser(app, gateway, browser, provider, how):
    one, another = await app.sign_in(browser), await app.sign_in(browser)
    assert await status_of(gateway, another) == 200
    provider.users = {} if how == "removed" else {"alice": {}}
    assert error_of(await app.refresh(one)) == (400, "invalid_grant")
    assert await status_of(gateway, another) == (401 if how == "removed" else 403)
    assert "Your clients" not in (await browser.open(f"{gateway.url}/account")).text


@pytest.mark.parametrize("path", ["/token", "/userinfo"])
async def test_an_outage_of_the_provider_renews_nothing_and_costs_no_sign_in(app, browser, provider, path):
    tokens = await app.sign_in(browser)
    provider.down = {path}
    assert error_of(await app.refresh(tokens)) == (503, "temporarily_unavailable")
    provider.down = set()
    assert (await app.refresh(tokens))[0] == 200


async def test_without_the_providers_refresh_token_there_is_none_of_ours(
    app, gateway, browser, provider, skip_ahead
):
    provider.refreshes = False
    tokens = await app.sign_in(browser)
    assert ("refresh_token" in tokens, tokens["expires_in"] > 3500) == (False, True)
    skip_ahead(3601)
    assert await status_of(gateway, tokens) == 401
    await browser.open(app.url())
    assert len(provider.asked) == 2


async def test_a_token_opens_the_endpoint_that_was_allowed_until_it_is_revoked(serve, provider, browser):
    endpoints = {"main": {"path": "/mcp"}, "unit": {"path": "/units/{unit}"}}
    gateway = await serve(upstreams={}, endpoints=endpoints, auth=provider.login())
    app = await App(gateway).register()
    tokens = await app.sign_in(browser, resource=f"{gateway.url}/units/x")
    assert [await status_of(gateway, tokens, path) for path in ("/units/x", "/units/y", "/mcp")] == [
        200,
        401,
        401,
    ]
    assert error_of(await app.refresh(tokens, resource=f"{gateway.url}/mcp")) == (400, "invalid_target")
    for client, status in [(await App(gateway).register(), 200), (app, 401)]:
        form = {"client_id": client.client_id, "token": tokens["refresh_token"]}
        assert await client.post("revoke", data=form) == (200, {})
        assert await status_of(gateway, tokens, "/units/x") == status


async def test_a_person_signs_in_with_a_key_for_as_long_as_it_is_theirs(serve, browser):
    config = {"upstreams": {}, "auth": {"login": True, **keys("alice", scraper={"metrics": True})}}
    gateway = await serve(config)
    app = await App(gateway).register()
    for key in ("wrong", strong("scraper-key"), ""):
        assert (await browser.sign_in(app.url(), key)).status == 403
    await browser.open(app.url())
    assert (
        await browser.press("Sign in", {"key": strong("alice-key")}, origin="http://127.0.0.1:1")
    ).status == 403
    _, tokens = await app.refresh(await app.sign_in(browser, f" {strong('alice-key')} "))
    assert await status_of(gateway, tokens) == 200
    browser.http.cookie_jar.clear()
    assert (await browser.sign_in(app.url(), tokens["access_token"])).status == 403

    config["auth"]["keys"]["alice"]["key"] = "the-key-of-another-alice"
    await gateway.reload(config)
    assert await status_of(gateway, tokens) == 401
    assert error_of(await app.refresh(tokens)) == (400, "invalid_grant")


async def test_a_reload_applies_new_rules_and_another_app_ends_the_sign_ins(app, gateway, browser, provider):
    tokens = await app.sign_in(browser)
    for auth, status in [
        (provider.login({"claims": {"groups": "board"}, "allow": "*"}), 403),
        ({**provider.login(rules=None), **provider.auth({"allow": "*"})}, 200),
        (provider.login(client_id="another"), 401),
        (provider.auth(), 401),
    ]:
        await gateway.reload({"upstreams": {}, "auth": auth})
        assert await status_of(gateway, tokens) == status, auth


async def test_a_client_that_registered_with_a_secret_has_to_show_it(gateway, browser):
    app = await App(gateway).register(token_endpoint_auth_method="client_secret_basic")
    code, secret = await app.code(browser), app.registration["client_secret"]
    for wrong in ({}, {"client_secret": "wrong"}):
        assert error_of(await app.redeem(code, **wrong)) == (401, "invalid_client")
    _, tokens = await app.redeem(code, client_secret=secret)
    basic = {"Authorization": "Basic " + base64.b64encode(f"{app.client_id}:{secret}".encode()).decode()}
    form = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
    assert (await app.post("token", data=form, headers=basic))[0] == 200


async def test_input_of_any_shape_is_a_refusal_and_never_a_failure(app, gateway):
    def segment(text):
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    _, *rest = app.client_id.split(".")
    headers = [
        "[]",
        "1",
        "{}",
        '{"alg":[],"enc":{}}',
        '{"alg":"dir","enc":"A256CBC-HS512","crit":5}',
        "[" * 700,
    ]
    for text in ["....", "ä.ö.ü.ß.é", *(".".join([segment(each), *rest]) for each in headers)]:
        assert (await knock(gateway, key=text))[0] == 401
        assert error_of(await app.redeem(text)) == (400, "invalid_grant")
    for body in (b"\xff", b"a=%ff", b"a=1&a=2", b"a=1&" * 200):
        assert error_of(await app.post("token", data=body)) == (400, "invalid_request")
    assert (await app.post("token", data=b"x" * 70_000))[0] == 413
    assert (await app.post("token", headers={"Authorization": "Basic ä"}))[0] == 401
    assert error_of(await app.token(grant_type="password")) == (400, "unsupported_grant_type")
    for body in (b"", b"[]", b"[" * 50_000, b'{"redirect_uris": [[]]}', b'{"redirect_uris": "x"}'):
        assert (await app.post("register", data=body))[0] == 400


async def test_behind_https_cookies_are_host_only_and_addresses_are_public(serve, provider, http):
    public = "https://mcp.example.com/team"
    gateway = await serve(upstreams={}, server={"public_url": public}, auth=provider.login())
    async with http.get(f"{gateway.url}/.well-known/oauth-authorization-server/team") as response:
        assert (await response.json())["token_endpoint"] == f"{public}/oauth/token"
    async with http.get(f"{gateway.url}/account/sign-in", allow_redirects=False) as response:
        name, *attributes = response.headers["Set-Cookie"].split("; ")
    assert name.startswith("__Host-")
    assert set(attributes) == {"HttpOnly", "Max-Age=1800", "Path=/", "SameSite=Lax", "Secure"}


async def test_without_login_the_paths_are_free_for_endpoints(serve):
    gateway = await serve(upstreams={}, endpoints={"main": {"path": "/account"}}, auth=keys("alice"))
    assert (await knock(gateway, "/account", "alice-key"))[0] == 200
