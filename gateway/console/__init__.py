"""The operator's page. It only looks: it calls no tool, and starts no upstream."""

from gateway.console.data import Observed
from gateway.console.routes import serve_console

__all__ = ["Observed", "serve_console"]
