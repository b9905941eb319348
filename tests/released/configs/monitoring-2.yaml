upstreams:
  time: {command: uvx, args: [mcp-server-time]}
telemetry:
  traces: http://localhost:4318
