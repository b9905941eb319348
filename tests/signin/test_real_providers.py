"""Real clients sign in through Chromium at real providers: `oidc-provider`, and Gitea."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from tests.console.chromium import launch
from tests.signin.rig import APP, App
from tests.support.gitea import PASSWORD, Gitea
from tests.support.programs import NODE_PROGRAMS
from tests.support.running import free_port
from tests.support.teams import KEYWORD, knock, whoami

pytestmark = pytest.mark.external

HERE = Path(__file__).parent
AT_THE_CLIENT = r"(?<!/oauth)/callback\?code="
KEY = "7Hq2xVn9RbT4-only-for-tests"
WHOAMI = [{"name": "up__whoami"}]
RULES = [
    {"claims": {"email": ["alice@example.com", "bob@example.com"]}, "allow": "*"},
    {"claims": {"email": "alice@example.com"}, "admin": True},
]


@asynccontextmanager
async def program(*command):
    process = await asyncio.create_subprocess_exec(*map(str, command), stdin=PIPE, stdout=PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def line_from(process, pattern):
    async for line in process.stdout:
        if found := re.match(pattern, line.decode()):
            return found[1]
    raise AssertionError(f"It ended without printing {pattern}")


@dataclass
class Person:
    """Someone at a browser of their own, who does what each page asks."""

    name: str
    page: object

    async def visit(self, url, until):
        """Go on from page to page, until the address matches `until`."""
        await self.page.goto(str(url))
        labels = "^(Sign-in|Sign In|Continue|Authorize Application|Allow|Connect .*)$"
        while not re.search(until, self.page.url):
            button = self.page.get_by_role("button", name=re.compile(labels))
            await button.wait_for()
            if await (password := self.page.locator("[name=password]")).count():
                await self.page.locator("[name=login], [name=user_name]").fill(self.name)
                await password.fill(PASSWORD)
            async with self.page.expect_navigation():
                await button.press("Enter")
        return URL(self.page.url)


@pytest.fixture
async def people():
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright, await launch(playwright) as chromium:
        yield [Person(name, await chromium.new_page()) for name in ("alice", "bob")]


@pytest.fixture
def gitea():
    with Gitea() as running:
        for name in ("alice", "bob"):
            running.add_user(name)
        yield running


@pytest.fixture(params=["oidc-provider", "gitea"])
async def company(request, serve, upstream):
    """A gateway in front of the provider. `await company.remove(name)` removes a user there."""
    up = {"url": (await upstream()).url, "headers": {"X-User": "${caller.name}"}}
    gateway = await serve(upstreams={}, auth={"keys": {"setup": KEY}})
    callback = f"{gateway.url}/oauth/callback"
    async with AsyncExitStack() as stack:
        if request.param == "gitea":
            gitea = request.getfixturevalue("gitea")
            app = gitea.add_app(callback)

            async def remove(name):
                gitea.api("DELETE", f"/admin/users/{name}")
        else:
            node = await stack.enter_async_context(program("node", HERE / "company.mjs", callback))
            app = {"issuer": await line_from(node, "issuer (.*)"), **APP}

            async def remove(name):
                node.stdin.write(f"{name}\n".encode())
                await line_from(node, "(removed)")

        login = {**app, "name_claim": "preferred_username", "rules": RULES}
        gateway.settings = {"upstreams": {"up": up}, "auth": {"login": login}, "tool_search": KEYWORD}
        gateway.remove = remove
        await gateway.reload(gateway.settings)
        yield gateway


@asynccontextmanager
async def python_client(person, gateway, mode):
    """The official Python client, with nothing but the URL. It yields a function that runs a batch."""
    import httpx2
    from mcp import Client
    from mcp.client.oauth import BrowserAuth
    from mcp.client.streamable_http import streamable_http_client
    from mcp.types import ElicitResult

    async with asyncio.TaskGroup() as browsing:

        async def open_url(address):
            browsing.create_task(person.visit(address, until=AT_THE_CLIENT))

        async def elicit(context, params):
            browsing.create_task(person.visit(params.url, until="done=connected"))
            return ElicitResult(action="accept")

        async with (
            httpx2.AsyncClient(
                auth=BrowserAuth("Python SDK", open_url=open_url), trust_env=False, timeout=90
            ) as http,
            Client(
                streamable_http_client(f"{gateway.url}/mcp", http_client=http),
                mode=mode,
                elicitation_callback=elicit,
            ) as client,
        ):

            async def run(calls):
                return (await client.call_tool("execute_tools", {"calls": calls})).content[0].text

            yield run


def user_in(answer):
    return json.loads(json.loads(answer)["results"][0]["content"][0]["text"])["headers"]["X-User"]


async def test_the_official_clients_sign_in_from_the_url_alone_and_so_does_the_console(company, people):
    from playwright.async_api import expect

    alice, bob = people
    async with python_client(alice, company, "auto") as run:
        assert user_in(await run(WHOAMI)) == "alice"
    script = HERE.parent / "node" / "sdk-sign-in.mjs"
    async with program(
        "node", script, f"{company.url}/mcp?max_output_bytes=8000", json.dumps(WHOAMI)
    ) as node:
        await bob.visit(await line_from(node, "(http.*)"), until=AT_THE_CLIENT)
        assert user_in(await line_from(node, "({.*)")) == "bob"

    await bob.page.goto(f"{company.url}/console")
    await expect(bob.page.get_by_role("alert").filter(has_text="admin: true")).to_be_visible()
    await alice.page.context.clear_cookies(name=re.compile("^toolway-"))
    await alice.page.goto(f"{company.url}/console")
    await alice.visit(
        await alice.page.get_by_role("link", name="Sign in").get_attribute("href"), until="/console$"
    )
    await expect(alice.page.get_by_role("status").filter(has_text="Live")).to_be_visible()


async def test_what_is_replayed_or_foreign_is_refused_and_a_removed_user_loses_access(
    company, people, monkeypatch
):
    monkeypatch.setattr("gateway.signin.authorization.RACE_SECONDS", 0)
    alice, _ = people

    async def arrived(request):
        return web.Response(text="Signed in.")

    async def code():
        return (await alice.visit(app.url(), until=r"/back\?code=")).query["code"]

    async def status(tokens):
        return (await knock(company, key=tokens["access_token"]))[0]

    async with RawTestServer(arrived) as client:
        app = await App(company, redirect_uri=f"http://127.0.0.1:{client.port}/back").register()
        answer = await alice.page.goto(str(app.url(redirect_uri=f"http://127.0.0.1:{client.port}/foreign")))
        assert (answer.status, alice.page.url.startswith(company.url)) == (400, True)

        _, tokens = await app.redeem(replayed := await code())
        assert [await status(tokens), (await app.redeem(replayed))[0], await status(tokens)] == [
            200,
            400,
            401,
        ]

        _, first = await app.redeem(await code())
        _, second = await app.refresh(first)
        _, third = await app.refresh(second)
        assert [await status(third), (await app.refresh(second))[0], await status(third)] == [200, 400, 401]

        (_, one), (_, another) = await app.redeem(await code()), await app.redeem(await code())
        assert await status(another) == 200
        await company.remove("alice")
        assert (await app.refresh(one))[1]["error"] == "invalid_grant"
        assert [await status(one), await status(another)] == [401, 401]


@pytest.mark.parametrize("company", ["oidc-provider"], indirect=True)
async def test_two_callers_connect_their_own_gitea_accounts_and_see_only_their_own(company, people, gitea):
    alice, bob = people
    for person in people:
        gitea.api("POST", "/user/repos", {"name": f"{person.name}s-diary", "private": True}, user=person.name)
    company.settings["upstreams"] = {
        "git": {
            "openapi": f"{gitea.url}/swagger.v1.json",
            "url": f"{gitea.url}/api/v1",
            "oauth": gitea.add_app(f"{company.url}/account/callback/git"),
            "identity": "caller",
        }
    }
    await company.reload(company.settings)
    search = [{"name": "git__repoSearch"}]

    async with python_client(alice, company, "auto") as hers:
        hers_before = await hers(search)
        async with python_client(bob, company, "legacy") as his:
            answers = [hers_before, await his(search), await hers(search)]
    found = [set(re.findall(r"\w+-diary", each)) for each in answers]
    assert found == [{"alices-diary"}, {"bobs-diary"}, {"alices-diary"}], answers

    link = next(each.personal.link() for each in company.gateway.pool.instances() if "alice" in each.owner)
    assert (await alice.page.goto(link)).status == 200
    assert (await bob.page.goto(link)).status == 403
    assert "made for someone else" in await bob.page.get_by_role("alert").inner_text()


async def test_the_account_page_works_on_a_phone_and_by_keyboard_alone(serve, upstream, people):
    up = {
        "url": (await upstream()).url,
        "headers": {"X-Key": "${caller.secret.A_RATHER_LONG_NAME_FOR_A_TOKEN}"},
    }
    auth = {"keys": {"alice": KEY}}
    gateway, page = await serve(upstreams={"up": up}, auth=auth, tool_search=KEYWORD), people[0].page
    await page.set_viewport_size({"width": 320, "height": 640})
    await page.goto(f"{gateway.url}/account")
    await page.wait_for_selector("#key:focus")
    for tabs, text in [(0, KEY), (2, "her-own-secret")]:
        for _ in range(tabs):
            await page.keyboard.press("Tab")
        await page.keyboard.type(text)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        assert await page.evaluate("document.documentElement.scrollWidth") == 320
    assert "Saved." in await page.get_by_role("status").inner_text()
    assert (await whoami(await gateway.client(key=KEY)))["headers"]["X-Key"] == "her-own-secret"


@pytest.mark.parametrize("company", ["oidc-provider"], indirect=True)
async def test_the_conformance_suites_authorization_server_scenarios(company, people, tmp_path):
    app, port = await App(company, redirect_uri="http://127.0.0.1/callback").register(), free_port()
    options = [
        "--client-id",
        app.client_id,
        "--port",
        port,
        "--resource",
        f"{company.url}/mcp",
        "-o",
        tmp_path,
    ]
    async with program(
        NODE_PROGRAMS / "conformance", "authorization", "--url", company.url, *options
    ) as suite:
        await people[0].visit(await line_from(suite, "(http.*/oauth/authorize.*)"), until=AT_THE_CLIENT)
        await people[0].page.close()
        await suite.communicate()
    checks = [check for path in tmp_path.rglob("checks.json") for check in json.loads(path.read_text())]
    assert {check["id"]: check["status"] for check in checks} == {
        "authorization-server-metadata": "SUCCESS",
        "authorization-server-metadata-cimd": "SUCCESS",
        "authorization-code-grant": "SUCCESS",
    }
