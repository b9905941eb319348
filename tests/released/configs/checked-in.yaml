# Toolway's settings. Run `toolway check` to try them, and `toolway serve` to serve them at
# http://127.0.0.1:8000/mcp. A running gateway picks up changes to this file.

upstreams:
  time:
    command: uvx
    args: [mcp-server-time]
    description: The current time, and conversion between time zones
  git:
    command: uvx
    args: [mcp-server-git]
    description: Status, history and diffs of local Git repositories
    include: [git_status, git_log, git_show, git_branch, "git_diff*"]  # None of its tools that write.

  # A server that keeps files. Each caller gets a process and a folder of their own.
  # files:
  #   command: npx
  #   args: [-y, "@modelcontextprotocol/server-filesystem", "${caller.dir}"]
  #   confirm: ["write_*", "move_*"]  # Ask the user before these run.

  # A remote server. ${NAME} reads the environment.
  # github:
  #   url: https://api.githubcopilot.com/mcp/
  #   headers: {Authorization: "Bearer ${GITHUB_TOKEN}"}
  #   expose: [get_me]  # Listed directly; all other tools are behind search_tools.

tool_search:
  max_tool_calls: 10
  max_output_bytes: 65536

# Any address but loopback needs a key: set TOOLWAY_KEY, or name your callers.
# server:
#   host: 0.0.0.0
#   port: 8000
# auth:
#   keys:
#     alice: {key: "${ALICE_KEY}", allow: ["time/*", "git/*"], deny: ["*/*delete*"]}
#     ops: {key: "${OPS_KEY}", admin: true}

# More URLs, each with its own upstreams and limits.
# endpoints:
#   main: {path: /mcp}
#   safe: {path: /safe, read_only: true, tool_search: {max_output_bytes: 8000}}
