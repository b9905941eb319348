# What each replica serves. A server that keeps state between calls runs once, on the host of host.yaml.
redis: redis://:${REDIS_PASSWORD}@valkey:6379

server:
  drain_timeout: 15m  # A stopping replica finishes its long calls, and clients collect them from the others.

upstreams:
  time:
    command: uvx
    args: [mcp-server-time]
    description: The current time, and conversion between time zones
    stateless: true
  files:
    url: http://host:8000/files
    headers: {Authorization: "Bearer ${HOST_KEY}"}
    description: Read and write files in a folder that all callers share

tool_search:
  max_tool_calls: 10
  max_output_bytes: 65536
