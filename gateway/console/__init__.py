"""The operator's page. It only looks: it calls no tool, and starts no upstream."""

from gateway.console.routes import serve_console

__all__ = ["serve_console"]
