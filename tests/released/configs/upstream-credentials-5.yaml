upstreams:
  billing:
    url: https://billing.example.com/mcp
    oauth:
      grant: client_credentials
      issuer: https://id.example.com
      client_id: toolway
      client_secret: ${BILLING_CLIENT_SECRET}
      scopes: [invoices.read]
