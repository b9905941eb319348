upstreams:
  time:
    command: uvx
    args: [mcp-server-time]
  github:
    url: https://example.com/mcp
    headers:
      Authorization: Bearer ${GITHUB_TOKEN}
