"""``toolway call``."""

import sys
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from gateway.catalog.names import EXECUTE_TOOLS, RESERVED
from gateway.cli import options
from gateway.cli.client import Target, gateway_url, request
from gateway.cli.local import run
from gateway.protocol.codec import Json, MalformedJson, encode, parse
from gateway.protocol.headers import marks_of, param_headers
from gateway.protocol.messages import is_error, list_in


def command(
    tool: Annotated[str, typer.Argument(help="The tool's name, as search gives it.")],
    arguments: Annotated[
        str, typer.Argument(metavar="json", help="Its arguments; - reads them from stdin.")
    ] = "{}",
    select: Annotated[str | None, typer.Option(help="A JMESPath expression on the result.")] = None,
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    endpoint: options.EndpointName = None,
    key: options.KeyName = None,
    params: options.Params = None,
    as_json: options.AsJson = False,
) -> None:
    """Call a tool and print what the model would see. Exits with 1 if the tool fails."""
    try:
        values = parse(sys.stdin.buffer.read() if arguments == "-" else arguments)
    except MalformedJson as error:
        options.fail(
            f"""The arguments are not valid JSON ({error}). Write them like '{{"name": "value"}}'."""
        )
    target = Target.of(options.load(path), endpoint, key, options.route_values(params))
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(options.printable(tool), total=None)

        def on_progress(update: Json) -> None:
            numbers = {field: value for field, value in update.items() if type(value) in (int, float)}
            label = options.printable(str(update.get("message", tool)))
            bar.update(task, completed=numbers.get("progress"), total=numbers.get("total"), description=label)

        name, result = run(_call(target, {"name": tool, "arguments": values}, select, on_progress))
    _show(result, enveloped=name in RESERVED, as_json=as_json)
    raise typer.Exit(int(is_error(result)))


async def _call(
    target: Target, call: Json, select: str | None, on_progress: Callable[[Json], None]
) -> tuple[str, Json]:
    """A listed tool is called directly, and any other in a batch of one."""
    async with gateway_url(target) as url:
        listed = {tool["name"]: tool for tool in (await request(url, target.key, "tools/list", {}))["tools"]}
        headers = {}
        if call["name"] in listed:
            if select:
                options.fail(
                    f"--select applies to the catalog's tools, and {call['name']} is listed directly."
                )
            headers = param_headers(marks_of(listed[call["name"]]["inputSchema"]), call["arguments"])
        elif EXECUTE_TOOLS in listed:
            call = {"name": EXECUTE_TOOLS, "arguments": {"calls": [{**call, "select": select}]}}
        return call["name"], await request(url, target.key, "tools/call", call, on_progress, headers)


def _show(result: Json, enveloped: bool, as_json: bool) -> None:
    blocks = list_in(result, "content")
    if as_json:
        print(blocks[0]["text"] if enveloped else encode(result).decode())
        return
    if not blocks:
        print(msgspec.json.format(encode(result.get("structuredContent"))).decode())
    for block in blocks:
        if block.get("type") == "text":
            text = msgspec.json.format(block["text"]) if enveloped else str(block.get("text"))
        elif "data" in block:
            text = f"[{block.get('type')}: {block.get('mimeType')}, {len(block['data']) * 3 // 4} bytes]"
        else:
            text = encode(block).decode()
        print(options.printable(text) if sys.stdout.isatty() else text)
