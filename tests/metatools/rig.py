"""One gateway for many tests, driven without `await`, so that property tests can use it too."""

import asyncio
import json
from contextlib import AsyncExitStack, contextmanager

import aiohttp
import uvloop
from aiohttp import web
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.support.client import envelope
from tests.support.mock import TOOLS, HttpMock, tool
from tests.support.running import in_process

READ = "gateway__read_result"
LIMIT = 65536
KEYWORD = {"ranking": "keyword"}  # It loads no model.
VERBATIM = tool("verbatim", "Answer with the JSON text in `result`, byte for byte.")

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def block(text):
    return {"type": "text", "text": text}


def reply(*blocks, select=None, **fields):
    """A call that the upstream answers with these blocks and fields."""
    content = [block(each) if isinstance(each, str) else each for each in blocks]
    call = {"name": "up__reply", "arguments": {"result": {"content": content, **fields}}}
    return call | ({"select": select} if select else {})


def data(value, select=None):
    return reply(structuredContent=value, select=select)


def verbatim(result, select=None):
    return {"name": "up__verbatim", "arguments": {"result": result}, "select": select}


def read(result_id, select=None, **arguments):
    return {"name": READ, "arguments": {"id": result_id, **arguments}, "select": select}


def said(answer):
    """The text of a batch's last entry."""
    return "\n".join(each["text"] for each in answer["results"][-1]["content"])


class Rig:
    """Every answer that passes through is checked: one text block of valid JSON, within the limit."""

    def __init__(self, runner, served, mock):
        self.run, self.served, self.mock = runner.run, served, mock

    def client(self, limit=LIMIT):
        return self.run(self.served.client(path=f"/mcp?max_output_bytes={limit}"))

    def call(self, name, arguments, limit=LIMIT):
        """The whole result. Its text is kept as `text`, and its other blocks as `attachments`."""
        result = self.run(self.client(limit).request("tools/call", {"name": name, "arguments": arguments}))
        first, *self.attachments = result["content"]
        self.text = first["text"]
        assert len(self.text.encode()) <= limit
        assert all(each["type"] in ("image", "audio") for each in self.attachments)
        return envelope(result)

    def search(self, query="", room=LIMIT, **arguments):
        return self.call("search_tools", {"query": query, **arguments}, room)

    def found(self, query="", **arguments):
        return [each["name"] for each in self.search(query, **arguments)["tools"]]

    def execute(self, *calls, limit=LIMIT):
        calls = [
            each if isinstance(each, dict) else dict(zip(("name", "arguments", "select"), each, strict=False))
            for each in calls
        ]
        return self.call("execute_tools", {"calls": calls}, limit)

    def value(self, *calls, limit=LIMIT):
        """The `structuredContent` of the last entry of a batch that succeeds."""
        answer = self.execute(*calls, limit=limit)
        assert answer["ok"], answer
        return answer["results"][-1]["structuredContent"]

    def pages(self, result_id, limit=LIMIT, **arguments):
        pages, offset = [], 0
        while offset is not None:
            pages.append(page := self.value(read(result_id, offset=offset, **arguments), limit=limit))
            assert page["nextOffset"] is None or page["nextOffset"] > offset
            offset = page["nextOffset"]
        return pages

    def saved_text(self, result_id, limit=LIMIT, **arguments):
        return "".join(page["text"] for page in self.pages(result_id, limit, **arguments))

    @property
    def calls(self):
        """The params of each call that reached the upstream."""
        return [each["params"] for each in self.mock.received if each.get("method") == "tools/call"]


async def answer_verbatim(request, message):
    if message.get("params", {}).get("name") != "verbatim":
        return None
    result = message["params"]["arguments"]["result"]
    body = f'{{"jsonrpc":"2.0","id":{json.dumps(message["id"])},"result":{result}}}'
    return web.Response(text=body, content_type="application/json")


@contextmanager
def rigged(folder, tools=(*TOOLS, VERBATIM), others=None, **upstream):
    """A gateway whose upstream `up` has these tools and settings, beside any `others`."""

    async def start(stack):
        mock = await HttpMock("modern", tools).start()
        mock.intercept = answer_verbatim
        stack.push_async_callback(mock.stop)
        config = {
            "upstreams": {"up": {"url": mock.url, **upstream}, **(others or {})},
            "tool_search": KEYWORD,
        }
        http = aiohttp.ClientSession()
        served = await stack.enter_async_context(in_process(folder, config, http))
        stack.push_async_callback(http.close)
        return served, mock

    async def keep(started, done):
        """The gateway's task group has to be entered and left by one task."""
        async with AsyncExitStack() as stack:
            started.set_result(await start(stack))
            await done.wait()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        loop = runner.get_loop()
        started, done = loop.create_future(), asyncio.Event()
        keeper = loop.create_task(keep(started, done))
        runner.run(asyncio.wait([started, keeper], return_when=asyncio.FIRST_COMPLETED))
        try:
            yield Rig(runner, *started.result())
        finally:
            done.set()
            loop.run_until_complete(keeper)
