server:
  host: 0.0.0.0
  public_url: https://mcp.example.com
upstreams:
  github: {url: "https://example.com/mcp"}
auth:
  limits: {calls_per_minute: 600}
  keys:
    alice: {key: "${ALICE_KEY}", allow: ["github/*"], deny: ["*/*delete*"]}
    bob: ${BOB_KEY}
    ops: {key: "${OPS_KEY}", admin: true}
    prometheus: {key: "${METRICS_KEY}", metrics: true}
  jwt:
    issuer: https://id.example.com
    rules:
      - {claims: {groups: engineering}, allow: ["github/*"]}
