server:
  host: 0.0.0.0
  public_url: https://mcp.example.com
upstreams:
  github: {url: "https://example.com/mcp"}
auth:
  jwt:
    issuer: https://id.example.com
    rules:
      - {scope: "tools:read", allow: ["github/get_*", "github/list_*"]}
      - {scope: "tools:write", claims: {groups: [engineering, ops]}, allow: ["github/*"]}
      - {claims: {groups: contractors}, deny: ["*/*delete*"]}
