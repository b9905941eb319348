# The host
upstreams:
  notes:
    command: npx
    args: [-y, "@modelcontextprotocol/server-memory"]
    env: {MEMORY_FILE_PATH: "/state/${route.user}.jsonl"}
    prefix: ""
    expose: ["*"]
endpoints:
  notes: {path: "/notes/{user}", upstreams: [notes], open_params: [user]}
auth:
  keys:
    replicas: ${HOST_KEY}
