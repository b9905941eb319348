"""A person who runs `toolway login`, with a browser that accepts whatever it is asked."""

import asyncio
import re
import shlex
import urllib.request
from contextlib import suppress
from unittest.mock import patch

import typer

from gateway.cli import login


def command_in(message):
    """The command that an error tells its reader to run, if there is one."""
    found = re.search(r"run `(toolway login .*?)`", message or "")
    return found and found[1]


def browse(url, trust=None):
    """Follow redirects to the end."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
    with suppress(ConnectionError):  # The command may stop listening as soon as it has what it needs.
        urllib.request.build_opener(*handlers).open(url, timeout=30).close()


async def run_login(command, config, browser=browse):
    """Its exit status. It runs in a thread, as a process would spend seconds on importing the SDK."""
    app = typer.Typer()
    app.command()(login.command)
    with patch("webbrowser.open", browser):
        arguments = [*shlex.split(command)[2:], "--config", str(config)]
        return await asyncio.to_thread(app, arguments, standalone_mode=False) or 0
