"""Search, then run a batch, over every transport and in every pair of eras."""

import pytest

from tests.support import mock
from tests.support.client import text_of


@pytest.fixture(params=["stdio", "http"])
async def settings(request, era, upstream):
    return mock.stdio(era) if request.param == "stdio" else {"url": (await upstream(era)).url}


async def test_search_then_execute(serve, settings, version):
    gateway = await serve(upstreams={"up": {**settings, "expose": ["recall"]}})
    client = await gateway.client(version)

    assert list(await client.tools()) == ["up__recall", "search_tools", "execute_tools"]
    assert (await client.found("return the text unchanged"))[0] == "up__echo"
    answer = await client.execute(("up__remember", {"value": "kept"}), ("up__echo", {"text": "hi"}))
    assert answer == {
        "ok": True,
        "results": [
            {"name": "up__remember", "content": [{"type": "text", "text": "remember ok"}], "isError": False},
            {"name": "up__echo", "content": [{"type": "text", "text": "hi"}], "isError": False},
        ],
    }
    assert text_of(await client.call("up__recall")) == "kept"
