server:
  host: 0.0.0.0
  public_url: https://mcp.example.com
upstreams:
  github:
    url: https://example.com/mcp
    headers: {Authorization: "Bearer ${GITHUB_TOKEN}"}
    confirm: ["merge_*"]
  memory:
    command: npx
    args: [-y, "@modelcontextprotocol/server-memory"]
    env: {MEMORY_FILE_PATH: "${caller.dir}/memory.jsonl"}
auth:
  limits: {calls_per_minute: 600}
  keys:
    alice: {key: "${ALICE_KEY}", deny: ["github/*delete*"]}
    ci: {key: "${CI_KEY}", allow: ["github/get_*", "github/list_*"]}
    ops: {key: "${OPS_KEY}", admin: true}
