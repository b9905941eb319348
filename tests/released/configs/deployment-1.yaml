redis: ${REDIS_URL}   # redis://:PASSWORD@cache:6379, or rediss:// for TLS
upstreams:
  github: {url: "https://example.com/mcp"}
  time: {command: uvx, args: [mcp-server-time], stateless: true}
