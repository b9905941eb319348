import json
import re

import pytest

from tests.support.client import strong, text_of
from tests.support.mock import TOOLS, tool
from tests.support.running import eventually

ROUTES = ["status", "search", "listed", "connect"]
KEYS = {
    "ops": {"key": "admin-key", "admin": True},
    "user": "users-key",
    "scraper": {"key": "metrics-key", "metrics": True},
}


async def data(served, route, status=200, key=None, **query):
    headers = {"Authorization": f"Bearer {strong(key)}"} if key else {}
    async with served.http.get(
        f"{served.url}/console/api/{route}", params=query, headers=headers
    ) as response:
        assert response.status == status
        return await response.json()


def size(value):
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


@pytest.fixture
def one(serve, upstream):
    """A gateway in front of one upstream, `mock`, which has been listed."""

    async def start(settings=None, tools=None, **config):
        upstreams = {"mock": {"url": (await upstream("modern", tools)).url, **(settings or {})}}
        served = await serve(upstreams=upstreams, **{"tool_search": {"ranking": "keyword"}, **config})
        await next(served.gateway.pool.instances()).settled.wait()
        return served

    return start


async def test_the_page_and_all_that_it_names_come_from_the_gateway_without_a_key(one, http):
    served = await one(auth={"keys": KEYS})
    waiting, kinds = ["console"], {}
    while waiting:
        async with http.get(f"{served.url}/{(path := waiting.pop())}") as response:
            assert response.status == 200, path
            assert "default-src 'none'; script-src 'self'" in response.headers["Content-Security-Policy"]
            kinds[path], text = response.content_type, await response.text()
        named = re.findall(r'(?:href|src)="([^"]+)"', text)
        named += [f"console/{name}" for name in re.findall(r'from "\./(.+)"', text)]
        waiting += set(named) - kinds.keys()
    assert set(kinds.values()) == {"text/html", "text/css", "text/javascript", "image/svg+xml"}
    assert "console/format.js" in kinds


async def test_other_paths_and_methods(one, http):
    served = await one()
    async with http.get(f"{served.url}/console/") as response:
        assert (response.status, response.url.path) == (200, "/console")
    for path in ("/nothing", "/api", "/..%2froutes.py"):
        async with http.get(f"{served.url}/console{path}") as response:
            assert response.status == 404
    async with http.post(f"{served.url}/console/api/status") as response:
        assert (response.status, response.headers["Allow"]) == (405, "GET, HEAD")


async def test_with_auth_the_data_needs_an_admin(one):
    served = await one(auth={"keys": KEYS})
    for route in ROUTES:
        for key, status in [(None, 401), ("wrong", 401), ("users-key", 403), ("metrics-key", 403)]:
            assert "mock" not in json.dumps(await data(served, route, status, key))
        assert await data(served, route, key="admin-key")


async def test_another_site_cannot_read_the_data(one, http):
    served = await one()
    for headers in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
        async with http.get(f"{served.url}/console/api/status", headers=headers) as response:
            assert response.status == 403


async def test_an_upstream_shows_its_state_and_keeps_its_last_error(serve, upstream):
    await (mock := await upstream("modern")).stop()
    served = await serve(
        upstreams={"mock": {"url": mock.url, "expose": ["echo"]}}, tool_search={"ranking": "keyword"}
    )

    async def when(state):
        (status,) = (await data(served, "status"))["upstreams"]
        return status["state"] == state and status

    down = await eventually(lambda: when("down"))
    assert down["error"]
    assert (down["tools"], down["revision"]) == (0, None)
    await mock.start(mock.port)
    ready = await eventually(lambda: when("ready"))
    assert (ready["revision"], ready["tools"], ready["exposed"]) == ("2026-07-28", len(TOOLS), 1)
    assert (ready["error"], ready["lastError"]) == (None, down["error"])


async def test_the_context_figures_are_those_of_real_lists(one):
    hidden, exposed = await one(), await one({"expose": ["*"]})
    endpoint = (await data(hidden, "status"))["endpoint"]
    for served, figure in [(hidden, "listedBytes"), (exposed, "directBytes")]:
        assert endpoint[figure] == size(list((await (await served.client()).tools()).values()))
    assert (endpoint["tools"], endpoint["exposed"]) == (len(TOOLS), 0)


async def test_recent_calls_are_newest_first_bounded_and_without_arguments(one, monkeypatch):
    monkeypatch.setattr("gateway.telemetry.activity.RECENT_CALLS", 3)
    served = await one()
    client = await served.client()
    await client.search("private words")
    await client.execute(*[("mock__echo", {"text": "private words"})] * 4, ("nothing", {}))
    status = await data(served, "status")
    assert [(call["name"], call["outcome"]) for call in status["calls"]] == [
        ("nothing", "refused"),
        *[("mock__echo", "ok")] * 2,
    ]
    assert status["totals"] == {
        "calls": 5,
        "failed": 1,
        "searches": 1,
        "weakSearches": 1,
        "overflows": 0,
        "mirrorBytes": 0,
    }
    assert "private" not in json.dumps(status)


async def test_a_search_gives_what_the_model_gets_and_is_not_counted(one):
    served = await one(tools=[*TOOLS, tool("measure", outputSchema={"type": "object"})])
    queries = [{"query": "stored"}, {"offset": 10}, {"query": "measure", "detail": "all"}, {"server": "none"}]
    pages = [await data(served, "search", **query) for query in queries]
    assert (await data(served, "status"))["totals"]["searches"] == 0
    for query, page in zip(queries, pages, strict=True):
        text = text_of(await (await served.client()).call("search_tools", query))
        assert page == {
            "answer": json.loads(text),
            "bytes": len(text.encode()),
            "exposed": [],
            "originals": {},
        }


async def test_listed_tools_come_in_pages(one):
    served = await one({"expose": ["*"]})
    first, second = [(await data(served, "listed", offset=offset))["answer"] for offset in (0, 10)]
    assert first["tools"] + second["tools"] == list((await (await served.client()).tools()).values())
    assert (first["hasMore"], second["hasMore"]) == (True, False)


async def test_a_bad_query_is_explained(one):
    served = await one()
    for route, query, message in [
        ("listed", {"offset": "-1"}, "`offset` must be a whole number."),
        ("listed", {"offset": "9" * 5000}, "`offset` must be a whole number."),
        ("search", {"endpoint": "other"}, "No endpoint is named [other]"),
        ("connect", {"base": "http://["}, "`base` must be a URL."),
    ]:
        assert message in (await data(served, route, 400, **query))["error"]["message"]


async def test_looking_starts_no_upstream_that_needs_a_route(serve, upstream):
    mock = await upstream()
    served = await serve(
        upstreams={"crm": {"url": mock.url + "/${route.org}"}}, endpoints={"org": {"path": "/mcp/{org}"}}
    )
    status, _, _, connect = [await data(served, route) for route in ROUTES]
    assert (status["endpoint"]["leftOut"], status["upstreams"][0]["state"]) == (["crm"], "unused")
    assert connect["url"] == f"{served.url}/mcp/ORG"
    assert connect["clients"][0]["notes"] == ["Replace ORG in the URL."]
    assert not mock.requests


async def test_an_endpoint_that_is_gone_gives_way_to_the_first(one):
    served = await one(endpoints={"main": {"path": "/mcp"}, "safe": {"path": "/safe", "read_only": True}})
    safe, gone = [(await data(served, "status", endpoint=name))["endpoint"] for name in ("safe", "gone")]
    assert (safe["name"], safe["tools"]) == ("safe", sum("annotations" in each for each in TOOLS))
    assert (gone["name"], gone["tools"]) == ("main", len(TOOLS))


@pytest.mark.parametrize("public_url", [None, "https://mcp.example.com"])
async def test_snippets_name_the_address_that_clients_use_and_hold_no_key(one, public_url):
    served = await one(auth={"keys": KEYS}, server={"public_url": public_url})
    connect = await data(served, "connect", key="admin-key", base="http://box:9/prefix/")
    assert connect["url"] == f"{public_url or 'http://box:9/prefix'}/mcp"
    for client in connect["clients"]:
        assert connect["url"] in client["snippet"]
        assert re.search("TOOLWAY_CLIENT_KEY|YOUR_KEY", client["snippet"])
