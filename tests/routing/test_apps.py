"""MCP Apps work with no setting for a client that declares the extension, and change nothing for others."""

import asyncio

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.chromium import launch
from tests.support.client import META, listening, text_of
from tests.support.mock import tool
from tests.support.programs import NODE_PROGRAMS, output_of
from tests.support.running import eventually, toolway, write_config
from tests.support.teams import callers, keys, refusal

SHOWS_APPS = {"extensions": {META + "ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
META_TOOLS = {"search_tools": ["model"], "execute_tools": ["model"]}
TOOLS = [
    tool("chart", _meta={"ui": {"resourceUri": "ui://charts/page"}}),
    tool("zoom", _meta={"ui": {"visibility": ["app"]}}),
    tool("export", _meta={"ui": {"visibility": ["model"]}}),
    tool("execute_tools"),
]


async def audiences(client):
    """Each listed tool, with those to whom a host offers it, or None for everyone."""
    tools = await client.tools()
    return {name: each.get("_meta", {}).get("ui", {}).get("visibility") for name, each in tools.items()}


async def is_unknown(client, name):
    return "was not found" in (await refusal(client, "tools/call", {"name": name})).message


async def test_a_host_sees_the_tool_with_a_page_and_the_names_that_the_page_calls(serve, upstream, version):
    plain = {"url": (await upstream()).url, "expose": "echo"}
    gateway = await serve(upstreams={"up": {"url": (up := await upstream(tools=TOOLS)).url}, "plain": plain})
    host = await gateway.client(version, capabilities=SHOWS_APPS)
    assert text_of(await host.call("zoom")) == "zoom ok"  # Before any list, as after a restart.
    only_for_the_model = {"plain__echo": ["model"], **META_TOOLS}
    assert await audiences(host) == {
        "up__chart": None,
        "chart": ["app"],
        "zoom": ["app"],
        **only_for_the_model,
    }
    assert [text_of(await host.call(name)) for name in ("up__chart", "chart")] == ["chart ok"] * 2
    assert (await host.request("resources/read", {"uri": "ui://charts/page"}))["contents"]
    assert await is_unknown(host, "export")
    assert "was not found in the catalog" in await host.run("up__zoom")
    assert up.ran == ["zoom", "chart", "chart"]


@pytest.mark.parametrize("expose", [[], "*"])
async def test_another_client_cannot_see_or_call_an_app_only_tool(serve, upstream, version, expose):
    gateway = await serve(upstreams={"up": {"url": (await upstream(tools=TOOLS)).url, "expose": expose}})
    client = await gateway.client(version)
    assert not {"zoom", "up__zoom", "chart"} & (await client.tools()).keys()
    assert [await is_unknown(client, name) for name in ("zoom", "up__zoom", "chart")] == [True] * 3


async def test_policy_and_confirmation_hold_for_a_pages_calls(serve, upstream):
    up = await upstream(tools=TOOLS)
    auth = keys("cy", ann={"deny": "up/zoom"}, bob={"deny": "up/chart"})
    gateway = await serve(upstreams={"up": {"url": up.url, "confirm": "zoom"}}, auth=auth)
    ann, bob, cy = await callers(gateway, "ann", "bob", "cy", capabilities=SHOWS_APPS)
    assert (await ann.tools()).keys() == {"up__chart", "chart", *META_TOOLS}
    assert (await bob.tools()).keys() == META_TOOLS.keys()
    assert [await is_unknown(each, "zoom") for each in (ann, bob)] == [True, True]
    assert "needs the user's confirmation" in text_of(await cy.call("zoom"))
    assert up.ran == []


async def test_a_name_that_two_servers_pages_use_reaches_neither(serve, upstream, tmp_path):
    other = [tool("map", _meta={"ui/resourceUri": "ui://maps/page"}), tool("zoom")]
    upstreams = {
        "up": {"url": (await upstream(tools=TOOLS)).url},
        "maps": {"url": (await upstream(tools=other)).url},
    }
    host = await (await serve(upstreams=upstreams)).client(capabilities=SHOWS_APPS)
    assert (await host.tools()).keys() == {"up__chart", "chart", "maps__map", "map", *META_TOOLS}
    assert await is_unknown(host, "zoom")
    checked = await toolway("check", "-c", write_config(tmp_path / "check.yaml", {"upstreams": upstreams}))
    assert "No app's page can call zoom" in checked.stdout


async def test_a_host_hears_of_a_new_tool_for_a_page(serve, upstream, version):
    up = await upstream(tools=[*TOOLS, tool("add_tool")])
    host = await (await serve(upstreams={"up": {"url": up.url}})).client(version, capabilities=SHOWS_APPS)
    await host.tools()
    async with listening(host) as heard:
        await host.run("up__add_tool", {"name": "pan"})
        assert await heard() == ("tools/list_changed", {})
    assert "pan" in await host.tools()


@pytest.mark.external
async def test_the_official_example_is_rendered_and_used_in_chromium(serve, tmp_path):
    bundle, source = tmp_path / "host.js", NODE_PROGRAMS.parents[1] / "app-host.mjs"
    await asyncio.to_thread(
        output_of, NODE_PROGRAMS / "rolldown", source, "-p", "browser", "-f", "iife", "-o", bundle
    )
    example = {"command": str(NODE_PROGRAMS / "mcp-server-basic-vanillajs"), "args": ["--stdio"]}
    gateway = await serve(upstreams={"clock": example})
    async with async_playwright() as playwright:
        page = await (await launch(playwright)).new_page()
        await page.goto(f"{gateway.url}/healthz")  # Any page of this origin will do as the host's.
        await page.add_script_tag(path=bundle)
        shown = await page.evaluate("url => showApp(url)", f"{gateway.url}/mcp")
        assert shown["forModel"] == ["search_tools", "execute_tools", "clock__get-time"]

        app = page.frame_locator("iframe")
        await expect(app.locator("#server-time")).to_have_text(shown["text"], timeout=30_000)
        await app.get_by_role("button", name="Get Server Time").click()
        await expect(app.locator("#server-time")).not_to_have_text(shown["text"], timeout=30_000)
        await expect(app.locator("#server-time")).to_contain_text(shown["text"][:4])
        await page.screenshot(path=tmp_path / "app.png")
    recent = gateway.gateway.activity.recent
    await eventually(
        lambda: [each.outcome for each in recent if each.name == "clock__get-time"] == ["ok", "ok"]
    )
