"""``toolway search``."""

import textwrap
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from gateway.catalog.names import SEARCH_TOOLS
from gateway.cli import options
from gateway.cli.client import Target, gateway_of, request, withheld_by_pins
from gateway.cli.local import run
from gateway.protocol.codec import Json, parse
from gateway.protocol.messages import list_in, object_in


def command(
    query: Annotated[
        list[str] | None, typer.Argument(help="What the tool should do; nothing, to browse.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="The most tools to show.")] = None,
    offset: Annotated[int, typer.Option(help="How many to skip.")] = 0,
    server: Annotated[str, typer.Option(help="Only this upstream's tools.")] = "",
    detail: Annotated[str | None, typer.Option(help="brief, full or all.")] = None,
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    endpoint: options.EndpointName = None,
    key: options.KeyName = None,
    params: options.Params = None,
    url: options.GatewayUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Search the catalog. With --json, print exactly what the model would see."""
    target = Target.of(path, endpoint, key, options.route_values(params), url)
    words = " ".join(query or ())
    arguments = {"query": words, "limit": limit, "offset": offset, "server": server, "detail": detail}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    with Console(stderr=True).status("Searching" if target.running else "Starting the upstreams"):
        result, withheld = run(_search(target, arguments))
    text = result["content"][0]["text"]
    if as_json:
        print(text)
    elif result["isError"]:
        options.fail(parse(text)["error"]["message"])
    else:
        _show(parse(text), offset)
    if withheld:
        options.note(withheld)
    raise typer.Exit(int(result["isError"]))


async def _search(target: Target, arguments: Json) -> tuple[Json, str | None]:
    async with gateway_of(target, settle=True) as gateway:
        call = {"name": SEARCH_TOOLS, "arguments": arguments}
        result = await request(gateway.url + target.path, target.key, "tools/call", call)
        return result, await withheld_by_pins(target, gateway)


def _show(answer: Json, offset: int) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    for tool in answer["tools"]:
        schema = object_in(tool, "inputSchema")
        required = list_in(schema, "required")
        names = [name if name in required else f"{name}?" for name in object_in(schema, "properties")]
        signature = options.printable(f"({', '.join(names)})") if schema else ""
        console.print(Text.assemble((tool["name"], "bold cyan"), signature))
        console.print(f"  {options.printable(textwrap.shorten(tool['description'], 200))}")
    for line in answer.get("more", ()):
        console.print(options.printable(line), style="dim")
    if not answer["tools"]:
        console.print("No tool matches.")
    elif "weak" in answer:
        console.print(
            "No tool matches well. Name an operation, or browse with --server NAME.", style="yellow"
        )
    for field in ("servers", "instructions") if answer["tools"] else ():
        for name, text in answer.get(field, {}).items():
            console.print(options.printable(f"{name}: {text}"), style="dim")
    if answer["hasMore"]:
        console.print(f"There are more: --offset {offset + len(answer['tools'])}", style="dim")
    for name, link in answer.get("connect", {}).items():
        console.print(
            options.printable(f"{name} needs your own account: {link}"), style="yellow", soft_wrap=True
        )
    if "unavailable" in answer:
        console.print(
            f"Unavailable: {', '.join(answer['unavailable'])}. `toolway check` says why.", style="yellow"
        )
