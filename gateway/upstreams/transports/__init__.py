"""The ways in which messages reach an MCP server: a child process, Streamable HTTP, and HTTP with SSE."""
