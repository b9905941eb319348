upstreams:
  crm:
    url: https://crm.example.com/${route.organisation}/mcp
  memory:
    command: npx
    args: [-y, "@modelcontextprotocol/server-memory"]
    env: {MEMORY_FILE_PATH: "${caller.dir}/${route.organisation}-${route.project}.jsonl"}
endpoints:
  org:
    path: /mcp/{organisation:[a-z0-9]+}
  project:
    path: /mcp/{organisation:[a-z0-9]+}/{project}
    open_params: [project]
auth:
  keys:
    alice: {key: "${ALICE_KEY}", claims: {organisation: [acme, globex]}}
