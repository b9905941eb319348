"""What the OpenAPI benchmark runs in processes of their own. FastMCP's parts run in FastMCP's environment.

python openapi_peer.py toolway CONFIG           loads a file, and prints what that cost
python openapi_peer.py fastmcp FILE             the same
python openapi_peer.py serve FILE URL PORT      FastMCP in front of the service at URL
python openapi_peer.py service PORT             a service that answers with the path that it was asked for
"""

import asyncio
import json
import re
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import uvloop


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@asynccontextmanager
async def measured():
    cpu, memory, figures = time.process_time(), megabytes("VmRSS"), {}
    yield figures
    peak = megabytes("VmHWM")
    print(json.dumps({**figures, "cpu": time.process_time() - cpu, "added": peak - memory, "peak": peak}))


async def toolway(config):
    """From the file on disk to the published tools, as a gateway does it."""
    import gateway.upstreams.openapi.backend  # noqa: F401  Imports are left out on both sides.
    from gateway.app import Gateway
    from gateway.config import load_config

    async with Gateway(load_config(Path(config))) as running, measured() as figures:
        (instance,) = running.pool.instances()
        await instance.settled.wait()
        figures["tools"] = len(instance.listing.tools)


def fastmcp_server(file, url):
    """It is at its fastest when it does not check responses against their schemas."""
    import httpx2
    from fastmcp import FastMCP

    document = json.loads(Path(file).read_bytes())
    return FastMCP.from_openapi(document, httpx2.AsyncClient(base_url=url), validate_output=False)


async def fastmcp(file):
    (warm_up := Path("warm-up.json")).write_text(
        json.dumps({"openapi": "3.0.3", "info": {"title": "", "version": ""}, "paths": {}})
    )
    await fastmcp_server(warm_up, "http://127.0.0.1:1").list_tools()
    async with measured() as figures:
        figures["tools"] = len(await fastmcp_server(file, "http://127.0.0.1:1").list_tools())


async def serve(file, url, port):
    from fastmcp_server import serve_lean

    await serve_lean(fastmcp_server(file, url), int(port))


async def service(port):
    from aiohttp import web

    async def answer(request):
        return web.json_response({"path": request.path, "sent": await request.text(), "filler": "x" * 1000})

    await asyncio.get_running_loop().create_server(
        web.Server(answer, access_log=None), "127.0.0.1", int(port)
    )
    await asyncio.Event().wait()


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    uvloop.run({"toolway": toolway, "fastmcp": fastmcp, "serve": serve, "service": service}[mode](*arguments))
