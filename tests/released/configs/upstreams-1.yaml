upstreams:
  time: {command: uvx, args: [mcp-server-time]}
  tracker: {url: "https://tracker.example.com/mcp", timeout: 90s}
  archive: {url: "https://archive.example.com/sse", transport: sse}
