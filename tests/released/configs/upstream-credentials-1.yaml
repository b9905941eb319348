upstreams:
  github:
    url: https://example.com/mcp
    headers:
      Authorization: Bearer ${GITHUB_TOKEN}
  crm:
    url: https://crm.example.com/mcp
    headers:
      X-User: ${caller.name}
      X-Tenant: ${caller.tenant}
auth:
  keys:
    alice: {key: "${ALICE_KEY}", claims: {tenant: acme}}
