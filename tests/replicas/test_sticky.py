"""Replicas in front of an upstream whose balancer pins each session to a server with a cookie."""

import itertools

from aiohttp import web

from tests.support.client import LEGACY


async def test_replicas_that_share_a_session_share_its_cookie(pair, upstream):
    routes, pinned = itertools.count(), {}

    async def balance(request, message):
        if "route" not in request.cookies:
            cookie = f"route={next(routes)}; Path=/"
            return web.Response(status=307, headers={"Location": request.path, "Set-Cookie": cookie})
        route, session = request.cookies["route"], request.headers.get("Mcp-Session-Id")
        return web.Response(status=404) if session and pinned.setdefault(session, route) != route else None

    mock = await upstream()
    mock.intercept = balance
    await pair.start(upstreams={"up": {"url": mock.url}})
    first, second = [await each.client(LEGACY) for each in pair.replicas]
    await first.run("up__remember", {"value": "kept"})
    assert await second.run("up__recall") == "kept"
    assert len(mock.sessions) == 1
