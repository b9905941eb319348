"""MCP as plain data: the codec, messages, framing, headers and what differs by revision. No I/O."""
