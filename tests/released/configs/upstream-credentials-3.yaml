upstreams:
  tracker:
    url: https://tracker.example.com/mcp
    oauth: true
