# The container's example: one server through uvx and one through npx. The key comes from TOOLWAY_KEY.
upstreams:
  time:
    command: uvx
    args: [mcp-server-time]
    description: The current time, and conversion between time zones
  files:
    command: npx
    args: [-y, "@modelcontextprotocol/server-filesystem", "${caller.dir}"]
    description: Read and write files in a folder of your own

tool_search:
  max_tool_calls: 10
  max_output_bytes: 65536
