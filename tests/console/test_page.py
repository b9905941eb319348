"""The page, in Chromium."""

import json

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.chromium import launch
from tests.support.mock import TOOLS, Failure, tool
from tests.support.running import eventually

pytestmark = pytest.mark.external

KEYS = {"ops": {"key": "the-admin-key-7Hq2xVn9", "admin": True}, "user": "the-users-key-7Hq2xVn9"}
KEYWORD = {"ranking": "keyword"}
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'

expect.set_options(timeout=30_000)


@pytest.fixture
async def page(serve):
    """It fails the test on a script's error, a breach of the page's policy, or a request to another host."""
    async with async_playwright() as playwright:
        browser = await launch(playwright)
        page = await browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        errors, requested = [], []
        page.on("pageerror", errors.append)
        page.on("console", lambda said: "Failed to load resource" in said.text or errors.append(said.text))
        page.on("request", lambda request: requested.append(request.url))
        yield page
        await browser.close()
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") and "-key" not in url for url in requested)


@pytest.fixture
def visit(serve, upstream, page):
    """Opens the console of a gateway, which by default has one upstream, `mock`."""

    async def start(**config):
        config.setdefault("upstreams", {"mock": {"url": (await upstream("modern")).url}})
        served = await serve(**{"tool_search": KEYWORD, **config})
        await page.goto(f"{served.url}/console")
        return served

    return start


def names(page):
    return page.locator(".tool summary code")


async def tab_to(page, target):
    for _ in range(40):
        await page.keyboard.press("Tab")
        if await target.evaluate("(node) => node === document.activeElement"):
            return
    pytest.fail(f"The Tab key never reaches {target}")


async def assert_fits(page, width):
    await page.set_viewport_size({"width": width, "height": 700})
    too_wide = """[document.documentElement, ...document.querySelectorAll(".card, .scrolls")]
        .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.outerHTML.slice(0, 99))"""
    assert await page.evaluate(too_wide) == []


async def test_it_follows_upstreams_and_calls_without_a_reload(visit, upstream, page):
    mock, late = await upstream("modern"), await upstream("legacy", [tool("arrive")])
    await late.stop()
    served = await visit(upstreams={"mock": {"url": mock.url}, "late": {"url": late.url}})
    rows = page.locator("#upstream-rows tr")
    await expect(rows).to_contain_text(["down", "connect", f"ready2026-07-28{len(TOOLS)}"])
    await expect(page.locator("#catalog-note")).to_have_text("Unavailable: late.")
    await expect(page.locator("#call-rows")).to_have_text("No calls yet.")

    await late.start(late.port)
    await expect(rows).to_contain_text(["mock", "ready", "Last error: "])
    await expect(page.locator("#catalog-summary")).to_contain_text(f"{len(TOOLS) + 1} tools")
    await expect(page.locator("#catalog-note")).to_be_hidden()

    await (await served.client()).execute(("mock__echo", {}), ("late__arrive", {}), ("nothing", {}))
    await expect(page.locator("#call-rows code")).to_have_text(["nothing", "late__arrive", "mock__echo"])
    await expect(page.get_by_role("img", name="Latency of 3 calls").locator("rect")).to_have_count(3)
    await expect(page.locator("#call-note")).to_contain_text("1 failed")
    await page.get_by_label("Failed only").check()
    await expect(page.locator("#call-rows tr")).to_contain_text(["refused"])
    await expect(page.locator("#plot rect")).to_have_count(1)


async def test_the_keyboard_alone_searches_opens_a_schema_and_copies_a_snippet(visit, page):
    served = await visit()
    await expect(names(page)).to_have_count(10)
    await page.keyboard.press("/")
    await page.keyboard.type("unchanged text")
    await expect(names(page)).to_have_text(await (await served.client()).found("unchanged text"))
    await tab_to(page, summary := page.locator(".tool summary").first)
    await page.keyboard.press("Enter")
    schema = page.locator(".tool[open] pre")
    assert json.loads(await schema.inner_text()) == TOOLS[0]["inputSchema"]

    await (await served.client()).run("mock__echo")
    await expect(page.locator("#call-count")).to_have_text("1")
    await expect(summary).to_be_focused()
    await expect(schema).to_be_visible()

    await tab_to(page, page.get_by_role("radio", name="Claude Code"))
    await page.keyboard.press("ArrowRight")
    await expect(page.locator("#snippet")).to_contain_text("mcp-remote")
    await tab_to(page, page.get_by_role("button", name="Copy"))
    await page.keyboard.press("Space")
    copied = await eventually(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert f"{served.url}/mcp" in json.loads(copied)["mcpServers"]["toolway"]["args"]


async def test_with_auth_it_asks_for_an_admin_key_and_forgets_a_revoked_one(visit, page):
    served = await visit(auth={"keys": KEYS})

    async def enter(key):
        await expect(page.get_by_label("Admin key")).to_be_focused()
        await page.keyboard.insert_text(key)
        await page.keyboard.press("Enter")

    async def assert_locked():
        await expect(page.get_by_label("Admin key")).to_be_visible()
        assert "mock" not in await page.content()
        assert await page.evaluate("sessionStorage.length + localStorage.length") == 0

    for key, refusal in [("ключ", "not known"), ("the-users-key-7Hq2xVn9", "admin: true")]:
        await enter(key)
        await expect(page.locator("#refusal")).to_contain_text(refusal)
        await assert_locked()
    await enter("the-admin-key-7Hq2xVn9")
    await expect(names(page)).to_have_count(10)
    await page.reload()
    await expect(names(page)).to_have_count(10)
    assert "the-admin-key-7Hq2xVn9" not in await page.content()

    await page.get_by_role("button", name="Lock").click()
    await assert_locked()
    await enter("the-admin-key-7Hq2xVn9")
    await expect(names(page)).to_have_count(10)
    await served.reload(served.config.read_text().replace("the-admin-key-7Hq2xVn9", "a-newer-key-7Hq2xVn9"))
    await assert_locked()


async def test_what_peers_send_stays_text_and_shows_no_secret(visit, upstream, page):
    secret, long = "header-secret-1", "w" * 900
    odd = [
        tool("markup", f"{MARKUP} {secret} \u202egnp.exe {long}", {MARKUP: {"description": MARKUP + long}}),
        {"name": "odd", "description": {"not": "text"}, "annotations": [1], "inputSchema": {}},
    ]
    mock, broken = await upstream("modern", odd), await upstream("modern")

    async def refuse(params, emit):
        raise Failure({"code": 1, "message": f"{MARKUP} {secret} {long}"})

    broken.handlers["tools/list"] = refuse
    served = await visit(
        upstreams={"mock": {"url": mock.url, "headers": {"X-Key": secret}}, "broken": {"url": broken.url}}
    )
    await (await served.client()).run(MARKUP)
    await page.locator(".tool summary").first.click()
    await expect(page.locator(".tool[open] summary")).to_contain_text(
        rf"{MARKUP} [redacted] \u{{202e}}gnp.exe"
    )
    await expect(page.locator(".tool[open] pre")).to_contain_text(json.dumps(MARKUP))
    await expect(page.locator("#upstream-rows")).to_contain_text(f"{MARKUP} [redacted]")
    await expect(page.locator("#call-rows")).to_contain_text(MARKUP)
    assert await page.locator("main img, main script").count() == 0
    assert await page.evaluate("window.ran") is None
    assert secret not in await page.content()
    for width in (320, 768, 1280):
        await assert_fits(page, width)


async def test_the_theme_follows_the_system_until_one_is_chosen(visit, page):
    await visit()
    body, light, dark = page.locator("body"), "rgb(244, 246, 247)", "rgb(12, 17, 20)"
    await expect(body).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(body).to_have_css("background-color", dark)
    await page.get_by_label("Theme").select_option("Light")
    await page.reload()
    await expect(body).to_have_css("background-color", light)


async def test_each_endpoint_has_its_own_catalog_and_snippets(visit, upstream, page):
    mock = await upstream("modern", [tool("huge", "word " * 200), tool("small")])
    served = await visit(
        upstreams={"mock": {"url": mock.url}, "open": {"url": mock.url, "expose": ["*"]}},
        endpoints={
            "tight": {"path": "/tight", "upstreams": ["mock"], "tool_search": {"max_output_bytes": 500}},
            "direct": {"path": "/direct", "upstreams": ["open"]},
        },
    )
    await expect(page.locator("#tools")).to_contain_text("[mock__huge] does not fit")
    await page.get_by_role("button", name="Next").click()
    await expect(names(page)).to_have_text(["mock__small"])
    await page.get_by_role("radio", name="Listed").check()
    await expect(names(page)).to_have_text(["search_tools", "execute_tools"])

    await page.get_by_label("Endpoint").select_option("direct")
    await expect(names(page)).to_have_text(["open__huge", "open__small"])
    await expect(page.locator("#snippet")).to_contain_text(f"{served.url}/direct")
    await expect(page.locator("#saved")).to_have_text("None")


async def test_it_says_when_the_gateway_is_out_of_reach_and_recovers(visit, page):
    await visit()
    await expect(names(page)).to_have_count(10)
    await page.context.set_offline(True)
    await page.get_by_label("Search tools").fill("unchanged")
    await expect(page.locator("#tools")).to_have_text("The gateway does not answer.")
    await expect(page.locator("#link")).to_have_text("Offline")
    await page.context.set_offline(False)
    await expect(names(page)).to_have_text(["mock__echo"])
    await expect(page.locator("#trouble")).to_be_hidden()


async def test_a_hundred_upstreams_and_ten_thousand_tools_make_a_small_page(visit, upstream, page):
    mock = await upstream("modern", [tool(f"tool_{n}", f"Does job {n}.") for n in range(100)])
    await visit(upstreams={f"server{n}": {"url": mock.url} for n in range(100)})
    await expect(page.locator("#catalog-summary")).to_contain_text("10,000 tools")
    await expect(page.locator("#upstream-summary")).to_have_text("100 ready")
    assert await page.locator("*").count() < 2000
    await assert_fits(page, 360)

    await page.get_by_label("Filter upstreams").fill("server42")
    await expect(page.locator("#upstream-rows b")).to_have_text(["server42"])
    await page.get_by_label("Server", exact=True).select_option("server42")
    await expect(names(page).first).to_have_text("server42__tool_0")
    await page.get_by_role("button", name="Next").click()
    await expect(names(page).first).to_have_text("server42__tool_10")
    await page.get_by_role("button", name="Previous").click()
    await expect(names(page).first).to_have_text("server42__tool_0")
