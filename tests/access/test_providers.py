"""The tokens of well-known providers, shaped as their documents describe."""

import json

from tests.support.running import write_config
from tests.support.teams import command, knock


async def status(gateway, token, path="/mcp"):
    return (await knock(gateway, path, token))[0]


async def test_the_resource_is_the_clients_very_url_with_its_query(serve, issuer, http):
    gateway, path = await serve(upstreams={}, auth=issuer.auth()), "/mcp?max_output_bytes=8000"
    async with http.get((await knock(gateway, path))[1].split('"')[1]) as response:
        assert (await response.json())["resource"] == gateway.url + path
    for audience, expected in [(path, 200), ("/mcp", 200), ("/other?max_output_bytes=8000", 401)]:
        assert await status(gateway, issuer.token(gateway.url + audience), path) == expected
    assert (await knock(gateway, '/mcp?a=",b="'))[1].endswith('/oauth-protected-resource/mcp"')


async def test_entras_short_scope_matches_the_one_that_it_has_to_be_asked_for(serve, issuer):
    auth = issuer.auth({"scope": "api://toolway/tools", "allow": "*"}, audience="the-app")
    gateway = await serve(upstreams={}, auth=auth)
    assert 'scope="api://toolway/tools"' in (await knock(gateway))[1]
    for claims, expected in [({"scp": "a tools"}, 200), ({"scp": "tool"}, 403), ({"scope": "tools"}, 403)]:
        assert await status(gateway, issuer.token("the-app", **claims)) == expected


async def test_cognitos_access_tokens_are_admitted_and_its_id_tokens_are_not(serve, issuer):
    gateway = await serve(upstreams={}, auth=issuer.auth(audience="the-app"))
    for token, expected in [
        (issuer.token(None, token_use="access", client_id="the-app"), 200),
        (issuer.token(None, token_use="access", client_id="another-app"), 401),
        (issuer.token("another-api", token_use="access", client_id="the-app"), 401),
        (issuer.token(None, client_id="the-app"), 401),
        (issuer.token("the-app", token_use="id"), 401),
        (issuer.token("the-app", typ="ID"), 401),
    ]:
        assert await status(gateway, token) == expected


async def test_zitadels_roles_are_the_keys_of_an_object(serve, issuer):
    name = "urn:zitadel:iam:org:project:roles"
    gateway = await serve(upstreams={}, auth=issuer.auth({"claims": {name: "dev"}, "allow": "*"}))
    for roles, expected in [
        ({"dev": {"1": "acme"}}, 200),
        ({"ops": {"dev": "x"}}, 403),
        ({"dev": False}, 403),
    ]:
        assert await status(gateway, issuer.token(f"{gateway.url}/mcp", **{name: roles})) == expected


async def test_check_tries_the_issuer(issuer, tmp_path):
    async def problems(auth):
        done = await command("check", "-c", write_config(tmp_path, {"upstreams": {}, "auth": auth}), "--json")
        found = json.loads(done.stdout)["problems"]
        assert done.exit_code == bool(found)
        return " ".join(found)

    assert await problems(issuer.auth()) == ""
    assert f"it calls itself {issuer.url};" in await problems(issuer.auth(issuer=f"{issuer.url}/"))
    said = await problems({"login": {"issuer": f"{issuer.url}2", "client_id": "x"}})
    assert ("publishes no metadata" in said, "admits nobody" in said) == (True, True)
