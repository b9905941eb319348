"""The chaos run's REST service. Its operations take the same arguments as the mock upstreams' tools.

python -m tests.bench.chaos_rest PORT
"""

import asyncio
import sys
from pathlib import Path

from aiohttp import web

COMMIT = {
    "ledger": "string",
    "entry": "string",
    "pause": "number",
    "steps": "integer",
    "padding": "integer",
    "hang_up": "boolean",
}


def operation(name, types):
    parameters = [{"name": key, "in": "query", "schema": {"type": kind}} for key, kind in types.items()]
    return {"operationId": name, "parameters": parameters, "responses": {"200": {"description": "Done."}}}


# HTTP libraries like to repeat a PUT that was lost, so one of the side effects is a PUT.
DOCUMENT = {
    "openapi": "3.0.3",
    "info": {"title": "Ledger", "version": "1"},
    "paths": {
        "/commit": {"post": operation("commit", COMMIT), "put": operation("commit_directly", COMMIT)},
        "/echo": {"get": operation("echo", {"text": "string"})},
    },
}


async def handle(request):
    query = request.query
    if request.path == "/openapi.json":
        return web.json_response(DOCUMENT)
    if request.path.endswith("/echo"):
        return web.Response(text=query["text"])
    with Path(query["ledger"]).open("a") as ledger:
        ledger.write(query["entry"] + "\n")
    if query.get("hang_up") == "true":
        request.transport.close()
    await asyncio.sleep(float(query.get("pause", 0)))
    return web.Response(text=query["entry"] + " " * int(query.get("padding", 0)))


async def main(port):
    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(port), backlog=4096).start()
    await asyncio.to_thread(sys.stdin.read)  # It ends with whoever started it.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
