"""The floor for this stack: a bare aiohttp proxy that parses, renumbers and encodes, and does nothing else.

python floor.py PORT http://127.0.0.1:9100/mcp/0
python floor.py PORT python upstream.py --stdio
"""

import asyncio
import itertools
import sys

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from msgspec.json import encode

HEADERS = ("Content-Type", "Accept", "MCP-Protocol-Version", "Mcp-Method", "Mcp-Name")

# Only the envelope is decoded, as that is the least that a proxy can do.
decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


async def serve(port, send):
    ids = itertools.count(1)

    async def relay(request):
        message = decode(await request.read())
        if "id" not in message:
            return web.Response(status=202)
        reply = await send({**message, "id": next(ids)}, request.headers)
        return web.Response(body=encode({**reply, "id": message["id"]}), content_type="application/json")

    runner = web.ServerRunner(web.Server(relay, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()


async def over_http(port, url):
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as http:

        async def send(message, headers):
            kept = {name: headers[name] for name in HEADERS if name in headers}
            async with http.post(url, data=encode(message), headers=kept) as response:
                return decode(await response.read())

        await serve(port, send)
        await asyncio.Event().wait()


async def over_stdio(port, command):
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=2**26)
    waiting = {}

    async def send(message, _):
        waiting[message["id"]] = future = asyncio.get_running_loop().create_future()
        child.stdin.write(encode(message) + b"\n")
        return await future

    await serve(port, send)
    async for line in child.stdout:
        reply = decode(line)
        waiting.pop(int(bytes(reply["id"]))).set_result(reply)


if __name__ == "__main__":
    port, target = int(sys.argv[1]), sys.argv[2:]
    uvloop.run(over_http(port, target[0]) if target[0].startswith("http://") else over_stdio(port, target))
