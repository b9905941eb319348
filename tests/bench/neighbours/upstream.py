"""The benchmark's mock upstream, which sends and takes very large messages without delaying small ones.

    python -m tests.bench.neighbours.upstream PORT

`large` answers with `kb` KiB of rows, in one of the forms of `result_in`. `swallow` ignores its arguments.
At `/sse` the answers are events, as the official SDKs send them.
"""

import asyncio
import re
import secrets
import sys
from functools import cache

import uvloop
from aiohttp import web
from msgspec.json import decode, encode

from tests.bench.upstream import WORKING_TOOLS, Upstream, report_rows, tool

TOOLS = [
    *WORKING_TOOLS,
    tool("large", "Return many rows.", kb="integer", form="string"),
    tool("swallow", "Take many numbers.", numbers={"type": "array", "items": {"type": "number"}}),
]
SLICE = 2**18
ONE_SLICE_A_TURN = asyncio.Lock()


@cache
def result_in(form, kb):
    """The pieces of a result, without its closing brace."""
    rows, escaped = report_rows(kb)
    text, structured = b'{"content":[{"type":"text","text":"', b'"}],"structuredContent":{"rows":'
    return {
        "mirror": [text, b'{\\"rows\\":', escaped, b"}", structured, rows, b"}"],
        "nan": [text, b"Done", structured, rows, b',"mean":NaN}'],
        "remark": [text, b"Found them.", structured, rows, b"}"],
        "text": [text, escaped, b'"}]'],
    }[form]


async def respond(request, request_id, result):
    pieces = [b'{"jsonrpc":"2.0","id":%b,"result":' % request_id, *result, b',"resultType":"complete"}}']
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    if request.path == "/sse":
        response.content_type, pieces = "text/event-stream", [b"data: ", *pieces, b"\n\n"]
    else:
        response.content_length = sum(map(len, pieces))
    await response.prepare(request)
    for piece in map(memoryview, pieces):
        for start in range(0, len(piece), SLICE):
            await response.write(piece[start : start + SLICE])
            async with ONE_SLICE_A_TURN:
                await asyncio.sleep(0)
    return response


async def serve(port):
    upstream = Upstream(TOOLS)

    async def handle(request):
        if request.method != "POST":
            return web.Response(status=405)
        head, tail, size = b"", b"", 0
        async for chunk in request.content.iter_any():
            head, tail, size = head + chunk[: SLICE - len(head)], (tail + chunk)[-200:], size + len(chunk)
        if size > SLICE:
            request_id = re.search(rb'"id":\s*(\d+)', head[:200] + tail)[1]
            return await respond(request, request_id, [b'{"content":[{"type":"text","text":"%d"}]' % size])
        message = decode(head)
        if "id" not in message or "method" not in message:
            return web.Response(status=202)
        params = message.get("params") or {}
        if params.get("name") == "large":
            return await respond(request, encode(message["id"]), result_in(**params["arguments"]))
        if message["method"] == "subscriptions/listen":
            return web.Response(status=404)
        session = {"Mcp-Session-Id": secrets.token_hex(8)} if message["method"] == "initialize" else {}
        answer = encode(await upstream.answer(message, None))
        return web.Response(body=answer, content_type="application/json", headers=session)

    runner = web.ServerRunner(web.Server(handle, access_log=None, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
