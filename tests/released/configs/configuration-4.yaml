upstreams:
  time: {command: uvx, args: [mcp-server-time]}
  crm:
    url: https://crm.example.com/${route.organisation}/mcp
    headers: {X-User: "${caller.name}"}
endpoints:
  main: {path: /mcp}
  org:
    path: /mcp/{organisation}
    upstreams: [crm]
    read_only: true
    tool_search: {max_output_bytes: 8000}
