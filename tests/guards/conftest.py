from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.support.mock import TOOLS, text, tool
from tests.support.teams import KEYWORD

PROPERTIES = {
    "to": {"type": "string"},
    "amount": {"type": "integer"},
    "account": {"type": "string"},
    "urgent": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"type": "integer"}},
}


async def bank_at(upstream):
    """An upstream whose `pay` returns its arguments, and notes them in `paid`."""
    pay = tool("pay", "Pay someone.", PROPERTIES)
    pay["inputSchema"] |= {"required": ["account"], "additionalProperties": False}
    mock = await upstream("modern", [*TOOLS, pay])
    mock.paid = []

    async def handle(params, emit):
        mock.paid.append(params["arguments"])
        return {**text("paid"), "structuredContent": params["arguments"]}

    mock.handlers["pay"] = handle
    return mock


@pytest.fixture
async def bank(upstream):
    mock = await bank_at(upstream)
    mock.config = lambda settings=None, **more: {
        "upstreams": {"bank": {"url": mock.url, **(settings or {})}},
        "tool_search": KEYWORD,
        **more,
    }
    return mock


@pytest.fixture
async def service(aiohttp_server):
    """An HTTP service that notes what it is posted, and gives `await service.answer(body)`."""

    async def allow(body):
        return {"action": "allow"}

    async def receive(request):
        seen.bodies.append(body := await request.json())
        seen.headers = request.headers
        answer = await seen.answer(body)
        return answer if isinstance(answer, web.Response) else web.json_response(answer)

    seen, app = SimpleNamespace(bodies=[], answer=allow), web.Application()
    app.router.add_post("/", receive)
    seen.url = f"http://127.0.0.1:{(await aiohttp_server(app)).port}/"
    return seen
