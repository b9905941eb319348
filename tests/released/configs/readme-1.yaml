upstreams:
  time: {command: uvx, args: [mcp-server-time]}
  github:
    url: https://api.githubcopilot.com/mcp/
    headers: {Authorization: "Bearer ${GITHUB_TOKEN}"}
