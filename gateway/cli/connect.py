"""``toolway connect``."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli import options
from gateway.config.snippets import CLIENTS, Client, snippet, stdio_snippet


def command(
    client: Annotated[str, typer.Argument(help=f"One of: {', '.join(CLIENTS)}.")],
    config: options.ConfigPath = options.DEFAULT_CONFIG,
    endpoint: options.EndpointName = None,
    params: options.Params = None,
    stdio: Annotated[
        bool, typer.Option("--stdio", help="Have the client start a gateway of its own.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Print the snippet that points a client at the gateway. It never holds a key."""
    if (client := client.lower()) not in CLIENTS:
        options.fail(f"No client is named [{client}]; there are: {', '.join(CLIENTS)}")
    settings = options.load(config)
    name = options.pick_endpoint(settings, endpoint)
    path = options.endpoint_path(settings, name, options.route_values(params))
    notes = [f"Add this to {CLIENTS[client].file}, in place of the servers that the gateway now fronts."]
    if stdio:
        text = stdio_snippet(client, _serve_command(config, endpoint, params or []))
        notes += _stdio_notes(
            CLIENTS[client], settings.tool_search_of(settings.endpoints[name]).max_output_bytes
        )
    else:
        keys = settings.access.keys.values() if settings.access else ()
        needs_key = any(not key.metrics for key in keys)
        text = snippet(client, settings.server.base_url + path, needs_key)
        notes += [CLIENTS[client].key_advice] if needs_key else []
    if as_json:
        print(json.dumps({"client": client, "file": CLIENTS[client].file, "snippet": text, "notes": notes}))
    else:
        print(*notes, "", sep="\n", file=sys.stderr)  # Only the snippet goes to a pipe or a file.
        print(text)


def _serve_command(config: Path, endpoint: str | None, params: list[str]) -> list[str]:
    """With absolute paths, since a client has a PATH and a working folder of its own."""
    words = [str(Path(sys.executable).with_name("toolway")), "serve", "--stdio", "-c", str(config.absolute())]
    if endpoint:
        words += ["--endpoint", endpoint]
    return words + [word for param in params for word in ("--param", param)]


def _stdio_notes(client: Client, max_output_bytes: int) -> list[str]:
    notes = ["Give it the variables that the config reads, under `env`."]
    if (limit := client.max_output_bytes) and limit < max_output_bytes:
        notes.append(f"Set `tool_search.max_output_bytes: {limit}`: {client.title} shows no more inline.")
    return notes
