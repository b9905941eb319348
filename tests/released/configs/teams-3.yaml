upstreams:
  files:
    command: npx
    args: [-y, "@modelcontextprotocol/server-filesystem", "${caller.dir}"]
  crm:
    url: https://crm.example.com/${caller.region}/mcp
    headers: {X-User: "${caller.name}"}
    forward_headers: [X-Request-Id]
auth:
  keys:
    alice: {key: "${ALICE_KEY}", claims: {region: eu}}
