"""The official Python SDK signs in to the gateway through a real OpenID provider."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import aiohttp
import pytest

from tests.support.teams import KEYWORD

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def provider():
    command = ["node", Path(__file__).with_name("oidc-server.mjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield next(line.split()[1] for line in process.stdout if line.startswith("issuer "))


async def browse(url, user):
    """What a person does in the browser: sign in, and consent."""
    async with aiohttp.ClientSession(
        cookie_jar=aiohttp.CookieJar(unsafe=True), raise_for_status=True
    ) as browser:
        page = await (await browser.get(url)).text()
        for form in ({"prompt": "login", "login": user, "password": "any"}, {"prompt": "consent"}):
            page = await (await browser.post(re.search(r'action="(.+?)"', page)[1], data=form)).text()


async def run_as(user, url, mode, *calls):
    """The texts that the calls give, to a client that starts with nothing but the URL."""
    import httpx2
    from mcp import Client
    from mcp.client.oauth import BrowserAuth
    from mcp.client.streamable_http import streamable_http_client

    async with asyncio.TaskGroup() as browsing:

        async def open_url(address):
            browsing.create_task(browse(address, user))

        async with (
            httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            result = await client.call_tool("execute_tools", {"calls": list(calls)})
    return [entry["content"][0]["text"] for entry in json.loads(result.content[0].text)["results"]]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_sdk_discovers_registers_signs_in_and_gets_its_own_tools(serve, upstream, provider, mode):
    up = await upstream()
    gateway = await serve(
        upstreams={"up": {"url": up.url + "/${route.organisation}", "headers": {"X-User": "${caller.name}"}}},
        endpoints={"org": {"path": "/mcp/{organisation}"}},
        auth={
            "jwt": {"issuer": provider, "rules": [{"scope": "tools", "allow": "up/*", "deny": "up/reply"}]}
        },
        tool_search=KEYWORD,
    )
    seen, denied = await run_as(
        "alice", f"{gateway.url}/mcp/acme", mode, {"name": "up__whoami"}, {"name": "up__reply"}
    )
    headers = json.loads(seen)["headers"]
    assert (headers["X-User"], headers["path"], "Authorization" in headers) == ("alice", "/mcp/acme", False)
    assert denied.startswith("Tool [up__reply] was not found")

    with pytest.raises(ExceptionGroup) as raised:
        await run_as("bob", f"{gateway.url}/mcp/acme", mode, {"name": "up__echo"})
    assert raised.group_contains(Exception, match="claim does not allow this route value")
    assert up.ran == ["whoami"]
