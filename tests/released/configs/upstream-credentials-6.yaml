upstreams:
  internal:
    url: https://tools.corp.example/mcp
    ca_file: certs/corp-ca.pem
    proxy: http://toolway:${PROXY_PASSWORD}@proxy.corp.example:3128
