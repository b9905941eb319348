"""The command line. Each command is the function ``command`` of its own module."""

import gc
import io
import sys
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gateway import __version__

GROUPS = {
    "Set up": {
        "init": "Write a starter config.",
        "add": "Try a server, and add it as an upstream.",
        "import": "Add a client's MCP servers as upstreams.",
        "remove": "Take an upstream out of the config.",
        "check": "Validate the config and try each upstream.",
    },
    "Run": {
        "serve": "Run the gateway.",
        "service": "Have the gateway start when you log in.",
        "status": "Show how the running gateway is doing.",
        "connect": "Print the snippet that points a client at the gateway.",
    },
    "See what a model sees": {
        "search": "Search the catalog as a model would.",
        "call": "Call a tool as a model would.",
        "inspect": "Open the MCP Inspector on an endpoint.",
    },
    "Control access": {
        "login": "Sign in to an upstream.",
        "key": "Add or remove a caller's key.",
        "pin": "Accept the current tool definitions.",
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}


class _GroupedHelp(TyperGroup):
    """Lists the commands by what a person is doing."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, commands in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])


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
        cls=_GroupedHelp,
        context_settings={"help_option_names": ["-h", "--help"]},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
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
