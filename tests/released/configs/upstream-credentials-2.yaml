upstreams:
  docs:
    url: https://docs.example.com/mcp
    forward_headers: [Accept-Language, X-Request-Id]
