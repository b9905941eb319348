"""FastMCP at its best tuning, as the comparison runs it, in an environment of its own.

python fastmcp_server.py proxy PORT URL_OR_COMMAND...
python fastmcp_server.py search PORT TOOLS.json
python fastmcp_server.py code PORT
python fastmcp_server.py search-proxy PORT COMMANDS.json
"""

import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import uvicorn
import uvloop
from fastmcp import Client, FastMCP
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool


def upstream(target):
    return target[0] if target[0].startswith("http://") else StdioTransport(target[0], target[1:])


async def serve_lean(server, port):
    app = server.http_app(json_response=True)
    await uvicorn.Server(uvicorn.Config(app, port=port, http="httptools", log_level="warning")).serve()


async def proxy(port, target):
    """One upstream connection for all requests, JSON replies and no access log."""
    async with Client(upstream(target)) as client:
        await serve_lean(create_proxy(client), port)


async def search(port, target):
    """Its best case for search: the tools are its own, so it need not list an upstream's for each query."""
    server = FastMCP("search", transforms=[BM25SearchTransform(max_results=10)])
    for tool in json.loads(Path(target[0]).read_text()):
        server.add_tool(
            Tool(name=tool["name"], description=tool["description"], parameters=tool["inputSchema"])
        )
    await serve_lean(server, port)


async def search_proxy(port, target):
    """Its search and call, with default settings, over several servers. Tools get Toolway's names."""
    server = FastMCP("search", transforms=[BM25SearchTransform()])
    async with AsyncExitStack() as stack:
        for name, command in json.loads(Path(target[0]).read_text()).items():
            client = await stack.enter_async_context(Client(upstream(command)))
            server.mount(create_proxy(client), namespace=f"{name}_")
        await serve_lean(server, port)


async def code(port, target):
    """Code mode, which needs pydantic-monty in the environment."""
    from fastmcp.experimental.transforms.code_mode import CodeMode

    await serve_lean(FastMCP("code", transforms=[CodeMode()]), port)


if __name__ == "__main__":
    mode, port, *target = sys.argv[1:]
    uvloop.run(
        {"proxy": proxy, "search": search, "code": code, "search-proxy": search_proxy}[mode](
            int(port), target
        )
    )
