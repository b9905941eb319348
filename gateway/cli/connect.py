"""``toolway connect``."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from gateway.cli import options
from gateway.cli.discovery import find_running
from gateway.cli.local import run
from gateway.config.models import Config, is_loopback
from gateway.config.snippets import CLIENTS, KEY_VARIABLE, Client, snippet, stdio_snippet


def command(
    client: Annotated[str, typer.Argument(help=f"One of: {', '.join(CLIENTS)}.")],
    config: options.ConfigPath = options.DEFAULT_CONFIG,
    endpoint: options.EndpointName = None,
    params: options.Params = None,
    stdio: Annotated[
        bool, typer.Option("--stdio", help="Have the client start a gateway of its own.")
    ] = False,
    url: Annotated[str | None, typer.Option(help="The endpoint of a gateway whose config you lack.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Print the snippet that points a client at the gateway. It never holds a key."""
    if (client := client.lower()) not in CLIENTS:
        options.fail(f"No client is named [{client}]; there are: {', '.join(CLIENTS)}")
    notes = [f"Add this to {CLIENTS[client].file}, in place of the servers that the gateway now fronts."]
    if url and (stdio or endpoint or params):
        options.fail("--url names the endpoint itself, so it takes no --stdio, --endpoint or --param.")
    if stdio:
        settings, name, _ = _endpoint(config, endpoint, params)
        text = stdio_snippet(client, _serve_command(config, endpoint, params or []))
        notes += _stdio_notes(
            CLIENTS[client], settings.tool_search_of(settings.endpoints[name]).max_output_bytes
        )
    else:
        address, needs_key = _remote_address(url) if url else _address(config, endpoint, params)
        text = snippet(client, address, needs_key)
        notes += [CLIENTS[client].key_advice] if needs_key else []
    if as_json:
        print(json.dumps({"client": client, "file": CLIENTS[client].file, "snippet": text, "notes": notes}))
    else:
        print(*notes, "", sep="\n", file=sys.stderr)  # Only the snippet goes to a pipe or a file.
        print(text)


def _endpoint(file: Path, endpoint: str | None, params: list[str] | None) -> tuple[Config, str, str]:
    config = options.load_outline(file)
    name = options.pick_endpoint(config, endpoint)
    return config, name, options.endpoint_path(config, name, options.route_values(params))


def _address(file: Path, endpoint: str | None, params: list[str] | None) -> tuple[str, bool]:
    """The endpoint's URL, with the port that the gateway really has, and whether it takes a key."""
    config, _, path = _endpoint(file, endpoint, params)
    running = None if config.server.public_url else run(find_running(config))
    needs_key = bool(config.access and config.access.clients_need_a_key)
    return (running.url if running else config.server.base_url) + path, needs_key


def _remote_address(url: str) -> tuple[str, bool]:
    address = options.endpoint_url(url)
    return address, KEY_VARIABLE in os.environ or not is_loopback(urlsplit(address).hostname or "")


def _serve_command(config: Path, endpoint: str | None, params: list[str]) -> list[str]:
    """With absolute paths, since a client has a PATH and a working folder of its own."""
    words = [options.PROGRAM, "serve", "--stdio", "-c", str(config.absolute())]
    if endpoint:
        words += ["--endpoint", endpoint]
    return words + [word for param in params for word in ("--param", param)]


def _stdio_notes(client: Client, max_output_bytes: int) -> list[str]:
    notes = ["Give it the variables that the config reads, in a .env beside the config or under `env`."]
    if (limit := client.max_output_bytes) and limit < max_output_bytes:
        notes.append(f"Set `tool_search.max_output_bytes: {limit}`: {client.title} shows no more inline.")
    return notes
