"""Personal credentials, restarts and `toolway add`, with a REST service as the upstream."""

import json
import re

from aiohttp import web

from tests.openapi.rig import INTEGER, document, operation, parameter
from tests.signin.conftest import browsers  # noqa: F401
from tests.support.running import in_process, toolway
from tests.support.teams import callers, keys

SHOP = document({"/pets": {"get": operation("pets/list", parameter("page", schema=INTEGER))}})


async def test_each_person_sends_their_own_secret(serve, entry, service, browsers):  # noqa: F811
    upstream = entry(SHOP, headers={"X-Key": "${caller.secret.KEY}"})
    gateway = await serve(upstreams={"api": upstream}, auth=keys("alice", "bob"))
    for client, secret in zip(
        await callers(gateway, "alice", "bob"), ("her-secret", "his-secret"), strict=True
    ):
        link = re.search(r"http://\S+/account/connect/\S+", await client.run("api__pets_list"))[0]
        await (browser := browsers()).sign_in(link, client.key)
        await browser.press("Save api", {"secret.KEY": secret})
        assert (await client.execute(("api__pets_list", {})))["ok"]
    assert [seen.headers["X-Key"] for seen in service.seen] == ["her-secret", "his-secret"]


async def test_toolway_add_writes_an_entry_that_works(serve, service, tmp_path):
    service.answers["/openapi.json"] = lambda request: web.json_response(SHOP)
    config = tmp_path / "config.yaml"
    config.write_text("upstreams:\n")
    added = await toolway("add", "api", f"{service.url}/openapi.json", "--url", service.url, "-c", config)
    assert added.returncode == 0, added.stderr
    client = await (await serve(config.read_text())).client()
    assert '"done": true' in json.dumps(await client.execute(("api__pets_list", {})))


async def test_remembered_tools_run_after_a_restart_or_say_why_not(entry, tmp_path, http):
    config = {"upstreams": {"api": entry(SHOP, lazy=True)}}

    async def answer_of_a_new_gateway():
        async with in_process(tmp_path / "gateway", config, http) as gateway:
            return json.dumps(await (await gateway.client()).execute(("api__pets_list", {})))

    for _ in range(2):
        assert '"done": true' in await answer_of_a_new_gateway()
    (tmp_path / "openapi.json").unlink()
    assert "its OpenAPI file" in await answer_of_a_new_gateway()
