upstreams:
  tracker:
    url: https://tracker.example.com/mcp
    tools:
      jql: {name: find_tickets, description: Search tickets with a JQL query.}
