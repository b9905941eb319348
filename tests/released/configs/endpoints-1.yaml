upstreams:
  github: {url: "https://example.com/mcp"}
  time: {command: uvx, args: [mcp-server-time]}
endpoints:
  main: {path: /mcp}
  review:
    path: /review
    upstreams: [github]
    exclude: ["github/*secret*"]
    read_only: true
    tool_search: {max_output_bytes: 8000}
