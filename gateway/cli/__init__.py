"""The command line. Each command is the function ``command`` of its own module."""

import gc
import io
import sys
from importlib import import_module
from keyword import iskeyword
from typing import Annotated

import typer

from gateway import __version__

COMMANDS = {
    "init": "Write a starter config.",
    "serve": "Run the gateway.",
    "check": "Validate the config and try each upstream.",
    "search": "Search the catalog as a model would.",
    "call": "Call a tool as a model would.",
    "inspect": "Open the MCP Inspector on an endpoint.",
    "import": "Add a client's MCP servers as upstreams.",
    "connect": "Print the snippet that points a client at the gateway.",
    "login": "Sign in to an upstream.",
    "pin": "Accept the current tool definitions.",
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"toolway {__version__}")
        raise typer.Exit


def _toolway(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """An MCP gateway: many servers behind one URL and two tools."""


def main() -> None:
    gc.set_threshold(20_000)  # The default of 700 collects a hundred times while modules load.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Pretty tracebacks would show local variables, and with them secrets.
    # Rich help would show each switch as if it took a value.
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_toolway)
    for name, summary in COMMANDS.items():
        if name in sys.argv[1:3]:  # Importing only the command that runs keeps the others quick.
            try:
                module = import_module(f"{__name__}.{name}_" if iskeyword(name) else f"{__name__}.{name}")
            except KeyboardInterrupt:
                sys.exit(130)
            app.command(name)(module.command)
        else:
            app.command(name, help=summary)(lambda: None)
    app(prog_name="toolway")
