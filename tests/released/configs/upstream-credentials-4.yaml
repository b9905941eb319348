upstreams:
  chat:
    url: https://chat.example.com/mcp
    oauth:
      client_id: toolway
      client_secret: ${CHAT_CLIENT_SECRET}
      issuer: https://id.example.com
