"""Toolway, an async MCP gateway. ``docs/architecture.md`` explains its layers and its vocabulary."""

__version__ = "0.2.0"
