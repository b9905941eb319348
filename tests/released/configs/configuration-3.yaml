upstreams:
  files:
    command: npx
    args: [-y, "@modelcontextprotocol/server-filesystem", "${caller.dir}"]
    exclude: ["move_*"]
    confirm: ["write_*", "edit_*"]
    tools:
      read_text_file: {name: read}
  tracker:
    url: https://tracker.example.com/mcp
    oauth: true
    description: Tickets and sprints
    expose: [get_me]
    read_only_tools: ["get_*", "list_*"]
    limits: {calls_per_minute: 120}
