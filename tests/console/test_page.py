"""The page, in Chromium and in Firefox."""

import json

import pytest
from playwright.async_api import async_playwright, expect

from tests.console import chromium, firefox
from tests.support.issuer import running_issuer
from tests.support.mock import TOOLS, Failure, tool
from tests.support.running import eventually

pytestmark = pytest.mark.external

KEYS = {"ops": {"key": "the-admin-key-7Hq2xVn9", "admin": True}, "user": "the-users-key-7Hq2xVn9"}
KEYWORD = {"ranking": "keyword"}
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'

expect.set_options(timeout=30_000)


@pytest.fixture(params=["chromium", "firefox"])
async def page(serve, request):
    """It fails the test on a script's error, a breach of the page's policy, or a request to another host."""
    async with async_playwright() as playwright:
        if request.param == "firefox":
            page = await (browser := await firefox.launch(playwright)).new_page()
        else:
            browser = await chromium.launch(playwright)
            page = await browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        errors, requested = [], []
        page.on("pageerror", lambda error: errors.append(error))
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
    if page.context.browser.browser_type.name == "firefox":  # Its driver cannot change the system's theme.
        await page.get_by_label("Theme").select_option("Dark")
    else:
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
    await page.get_by_text("too large for the model").click()
    await expect(page.locator(".tool[open] summary p")).to_have_text("word " * 200)
    await expect(page.locator(".tool[open] pre")).to_contain_text('"type": "object"')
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


async def test_a_jwt_admin_is_told_of_a_rejected_config_failed_calls_and_weak_searches(visit, upstream, page):
    mock = await upstream("modern")
    async with running_issuer() as issuer:
        config = {
            "upstreams": {"mock": {"url": mock.url}},
            "endpoints": {"main": {"path": "/mcp"}, "other": {"path": "/other"}},
            "auth": issuer.auth(
                {"claims": {"sub": "root"}, "admin": True}, {"allow": "*"}, audience="gateway"
            ),
            "tool_search": {**KEYWORD, "wait": "50ms"},
        }
        served = await visit(**config)
        for who in ("ann", "root"):
            await page.get_by_label("Admin key").fill(issuer.token("gateway", sub=who))
            await page.keyboard.press("Enter")
            await expect(page.locator("#refusal" if who == "ann" else "#link")).to_contain_text(
                "admin: true" if who == "ann" else "Live"
            )

        ann = await served.client(path="/other", key=issuer.token("gateway", sub="ann"))
        failure = {"content": [{"type": "text", "text": "The disk is full."}], "isError": True}
        await ann.execute(("mock__reply", {"result": failure}))
        await ann.execute(*[("mock__echo", {})] * 30)
        await ann.search("zzqxj salary")
        await ann.execute(("mock__hold", {}))
        await page.set_viewport_size({"width": 360, "height": 700})
        rows = page.locator("#call-rows tr")
        await expect(rows).to_contain_text(["refused", "ann \u00b7 otherThe disk is full."])
        await expect(rows.last.locator(".origin")).to_be_visible()
        await expect(page.locator("#running-rows")).to_contain_text("mock__hold")
        await expect(page.locator("#weak-summary")).to_have_text("1 of 1 search found no good match")
        assert "salary" not in await page.content()
        await assert_fits(page, 360)
        mock.gates[None].set()
        await expect(page.locator("#running")).to_be_hidden()

        await served.reload({**config, "telemetri": {}})
        await expect(page.locator("#link")).to_have_text("Config rejected")
        await expect(page.locator("#notices")).to_contain_text("previous config still serves")
        await expect(page.locator("#notices")).to_contain_text("did you mean `telemetry`?")
        await served.reload({**config, "telemetry": {"keep_queries": True}})
        await ann.search("zzqxj holiday")
        await expect(page.locator("#weak-rows")).to_contain_text("zzqxj holiday")
        await expect(page.locator("#notices")).to_be_hidden()


async def test_tools_are_shown_as_their_servers_define_them(visit, upstream, page):
    exact = {"id": {"type": "integer", "maximum": 1234567890123456789}}
    mock = await upstream("modern", [tool("天気予報", "First text.", exact), tool("削除")])
    many = await upstream("modern", [tool(f"direct_{n}") for n in range(500)])
    await visit(upstreams={"big": {"url": mock.url}, "open": {"url": many.url, "expose": "direct_*"}})
    await expect(page.locator(".tool bdi")).to_have_text(["天気予報", "削除"])
    await page.locator(".tool summary").first.click()
    await expect(page.locator(".tool[open] pre")).to_contain_text("1234567890123456789")
    mock.tools[0] = tool("天気予報", "Other text.", exact)
    mock.announce("tools/list_changed")
    await expect(page.locator(".tool[open] summary")).to_contain_text("Other text.")

    await page.get_by_label("Search tools").fill("direct_437")
    await expect(page.locator("#exposed-note")).to_contain_text("open__direct_437")
    await page.get_by_role("button", name="Show").click()
    await expect(names(page)).to_have_text(["open__direct_437"])


async def test_offline_it_looks_so_anywhere_and_still_copies_the_chosen_endpoint(visit, page):
    served = await visit(endpoints={"one": {"path": "/one"}, "two": {"path": "/two"}})
    await expect(page.locator("#url")).to_have_text(f"{served.url}/one")
    await page.context.set_offline(True)
    await page.get_by_label("Endpoint").select_option("two")
    await page.get_by_role("button", name="Copy").click()
    assert f"{served.url}/two" in await eventually(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert await page.evaluate("scrollY") > 0
    await expect(page.locator("#trouble")).to_be_in_viewport()
    await page.context.set_offline(False)
    await page.reload()
    await expect(page.get_by_label("Endpoint")).to_have_value("two")
    await expect(page.locator("#url")).to_have_text(f"{served.url}/two")


async def test_a_remote_server_that_has_been_silent_is_not_shown_as_ready(visit, page):
    served = await visit()
    await expect(page.locator("#upstream-rows .state.good")).to_have_text("ready")
    (instance,) = served.gateway.pool.instances()
    instance.last_reached -= 75
    await expect(page.locator("#upstream-rows .state:not(.good)")).to_have_text("reached 1 min ago")
