"""A server on the official SDK, which allows a session only one stream of its own. It takes a port."""

import sys
from collections import Counter

from mcp.server.mcpserver import Context, MCPServer

server, counts = MCPServer("counter", log_level="WARNING"), Counter()


@server.tool()
async def count(context: Context) -> str:
    """Count this session's calls."""
    counts[session := context.request_context.request.headers["mcp-session-id"]] += 1
    return str(counts[session])


@server.tool()
async def grow(name: str, context: Context) -> str:
    """Add a tool, and announce it."""
    server.add_tool(lambda: name, name=name)
    await context.session.send_tool_list_changed()
    return name


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
