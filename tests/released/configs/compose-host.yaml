# One Toolway that runs the stdio servers, and offers each unchanged at a URL of its own to the replicas.
upstreams:
  files:
    command: npx
    args: [-y, "@modelcontextprotocol/server-filesystem", "${caller.dir}"]
    prefix: ""
    expose: ["*"]

endpoints:
  files: {path: /files, upstreams: [files]}

auth:
  keys:
    replicas: ${HOST_KEY}
