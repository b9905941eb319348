"""The official Python SDK's server on the old HTTP+SSE transport: python sdk_server.py PORT"""

import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("old")


@server.tool()
async def count(to: int, context: Context) -> str:
    for step in range(1, to + 1):
        await context.report_progress(step, to)
    return f"counted to {to}"


server.run("sse", host="127.0.0.1", port=int(sys.argv[1]))
