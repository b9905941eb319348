GOOSE_PROVIDER: example
extensions:
  developer:
    bundled: true
    display_name: Developer
    enabled: true
    name: developer
    timeout: 300
    type: builtin
  forge:
    args:
    - -y
    - forge-server
    available_tools: []
    bundled: null
    cmd: npx
    description: Issues and reviews
    enabled: true
    env_keys:
    - FORGE_TOKEN
    envs:
      PYTHON: 3.10
    name: Forge
    timeout: 1800
    type: stdio
  wiki:
    available_tools: [read_page]
    enabled: true
    env_keys: [WIKI_TEAM]
    envs:
      WIKI_KEY: hush
    headers:
      Authorization: Bearer $WIKI_KEY
      X-Team: ${WIKI_TEAM}
    name: Wiki
    type: streamable_http
    uri: https://wiki.example.com/mcp
  paused:
    cmd: paused-server
    enabled: false
    type: stdio
