upstreams:
  time: {command: uvx, args: [mcp-server-time]}
auth:
  keys:
    laptop: ${LAPTOP_KEY}
    prometheus: {key: "${METRICS_KEY}", metrics: true}
