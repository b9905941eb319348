"""``toolway inspect``."""

import asyncio
import shlex
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli import options
from gateway.cli.client import Target, gateway_of
from gateway.cli.local import run
from gateway.protocol.codec import Json, encode
from gateway.store.files import write_private

INSPECTOR = "@modelcontextprotocol/inspector@2.19.0"


def command(
    endpoint: Annotated[str | None, typer.Argument(help="The endpoint's name, if there are several.")] = None,
    cli: Annotated[
        str | None,
        typer.Option(metavar="ARGS", help="Run the Inspector's CLI, as in --cli '--method tools/list'."),
    ] = None,
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    key: options.KeyName = None,
    params: options.Params = None,
    url: options.GatewayUrl = None,
) -> None:
    """Open the official MCP Inspector on an endpoint, starting the gateway if it is not running."""
    values = options.route_values(params)
    if not url:
        outline = options.load_outline(path)
        endpoint = options.pick_endpoint(outline, endpoint)
        values |= {param: _route_value(param, values) for param in outline.endpoints[endpoint].params}
    target = Target.of(path, endpoint, key, values, url)
    try:
        mode, extra = ("--web", []) if cli is None else ("--cli", shlex.split(cli))
    except ValueError as error:
        options.fail(f"The value of --cli cannot be read: {error}.")
    raise typer.Exit(run(_inspect(target, [*_inspector(), mode], extra)))


def _route_value(param: str, given: dict[str, str]) -> str:
    if param not in given:
        print(f"What is the value for the [{param}] route parameter? ", end="", file=sys.stderr, flush=True)
    if not (value := (given[param] if param in given else sys.stdin.readline()).strip()):
        options.fail("Every route parameter needs a value to inspect this server")
    return value


def _inspector() -> list[str]:
    if installed := shutil.which("mcp-inspector"):
        return [installed]
    if not (npx := shutil.which("npx")):
        options.fail("The MCP Inspector needs Node.js, and `npx` was not found. Install Node.js 22 or newer.")
    return [npx, "--yes", INSPECTOR]


async def _inspect(target: Target, program: list[str], extra: list[str]) -> int:
    async with gateway_of(target, usual_port=True) as gateway:
        url = gateway.url + target.path
        server: Json = {"type": "http", "url": url, "protocolEra": "auto"}
        if target.key:
            server["headers"] = {"Authorization": f"Bearer {target.key}"}
        print(f"Inspecting {url}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="toolway-") as folder:
            # In a file, since any user can read a command line.
            write_private(
                file := Path(folder, "inspector.json"), encode({"mcpServers": {target.endpoint: server}})
            )
            chosen = ["--server", target.endpoint] if "--cli" in program else []
            inspector = await asyncio.create_subprocess_exec(
                *program, "--config", file, *chosen, *extra, stdin=None, stdout=None, stderr=None
            )

            def stop() -> None:
                with suppress(ProcessLookupError):
                    inspector.terminate()

            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, stop)
            return max(await inspector.wait(), 0)
