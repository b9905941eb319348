x-python: &python
  command: uvx
  timeout: 90s
upstreams:
  time: {<<: *python, args: [mcp-server-time]}
  git: {<<: *python, args: [mcp-server-git], include: [git_status, git_log]}
