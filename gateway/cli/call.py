"""``toolway call``."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Annotated, TextIO

import msgspec
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from gateway.catalog.names import EXECUTE_TOOLS, READ_RESULT, RESERVED
from gateway.cli import options
from gateway.cli.client import Target, gateway_of, request, withheld_by_pins
from gateway.cli.local import run
from gateway.protocol.codec import Json, MalformedJson, encode, parse
from gateway.protocol.headers import marks_of, param_headers
from gateway.protocol.messages import is_error, list_in, object_in


def command(
    tool: Annotated[str | None, typer.Argument(help="The tool's name, as search gives it.")] = None,
    arguments: Annotated[
        str, typer.Argument(metavar="json", help="Its arguments; - reads them from stdin.")
    ] = "{}",
    select: Annotated[str | None, typer.Option(help="A JMESPath expression on the result.")] = None,
    script: Annotated[
        typer.FileText | None,
        typer.Option(
            metavar="FILE", encoding="utf-8-sig", help="Run this Python script instead; - reads stdin."
        ),
    ] = None,
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    endpoint: options.EndpointName = None,
    key: options.KeyName = None,
    params: options.Params = None,
    url: options.GatewayUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Call a tool or run a script, and print what the model would see. Exits with 1 if it fails."""
    if script and not (tool or select):
        tool, arguments = EXECUTE_TOOLS, encode({"script": _text_of(script)}).decode()
    elif script or not tool:
        options.fail("Give either a tool's name or --script FILE. --select applies only to a tool.")
    try:
        values = parse(sys.stdin.buffer.read() if arguments == "-" else arguments)
    except MalformedJson as error:
        options.fail(
            f"""The arguments are not valid JSON ({error}). Write them like '{{"name": "value"}}'."""
        )
    target = Target.of(path, endpoint, key, options.route_values(params), url)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(options.printable(tool), total=None)

        def on_progress(update: Json) -> None:
            numbers = {field: value for field, value in update.items() if type(value) in (int, float)}
            label = options.printable(str(update.get("message", tool)))
            bar.update(task, completed=numbers.get("progress"), total=numbers.get("total"), description=label)

        def ask(question: Json) -> Json:
            bar.stop()
            answer = _ask_on_terminal(question)
            bar.start()
            return answer

        call = {"name": tool, "arguments": values}
        name, result = run(_call(target, call, select, on_progress, ask if sys.stdin.isatty() else None))
    _show(result, enveloped=name in RESERVED, as_json=as_json)
    raise typer.Exit(int(is_error(result)))


def _text_of(script: TextIO) -> str:
    try:
        return script.read()
    except UnicodeDecodeError:
        options.fail("The script is not UTF-8 text. Save it as UTF-8.")


async def _call(
    target: Target,
    call: Json,
    select: str | None,
    on_progress: Callable[[Json], None],
    ask: Callable[[Json], Json] | None,
) -> tuple[str, Json]:
    """A listed tool is called directly, and any other in a batch of one."""
    async with gateway_of(target) as gateway:
        url = gateway.url + target.path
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
        elif withheld := await withheld_by_pins(target, gateway):
            options.note(withheld)
        send = partial(request, url, target.key, "tools/call", on_progress=on_progress, ask=ask)
        result = await send(call, headers=headers)
        while call["name"] in RESERVED and (job_id := _still_running(result)):
            try:
                result = await send(_collection(id=job_id))
            except asyncio.CancelledError:  # Ctrl-C stops the work, as it does before the work is detached.
                await send(_collection(id=job_id, cancel=True))
                raise
        if is_error(result) and (withheld := await withheld_by_pins(target, gateway)):
            options.note(withheld)
        return call["name"], result


def _still_running(result: Json) -> str | None:
    """Return the id to collect, if a batch has outlasted `tool_search.wait`."""
    answer = parse(list_in(result, "content")[0]["text"])
    return answer["resultId"] if object_in(answer, "error").get("kind") == "StillRunning" else None


def _collection(**arguments: object) -> Json:
    return {"name": EXECUTE_TOOLS, "arguments": {"calls": [{"name": READ_RESULT, "arguments": arguments}]}}


def _ask_on_terminal(question: Json) -> Json:
    """Put a confirmation, or an upstream's form or link, to the person."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # The loop's own would wait for the answer.
    options.note(f"{question.get('message', '')} {question.get('url', '')}".strip())
    if not typer.confirm("Go on?", err=True):
        return {"action": "decline"}
    schema, content = object_in(question, "requestedSchema"), {}
    for name in (fields := object_in(schema, "properties")):
        if (
            value := _ask_for_field(name, object_in(fields, name), name in list_in(schema, "required"))
        ) != "":
            content[name] = value
    return {"action": "accept"} if "url" in question else {"action": "accept", "content": content}


def _ask_for_field(name: str, field: Json, required: bool) -> object:
    label = options.printable(str(field.get("title") or name))
    if field.get("type") == "boolean":
        return typer.confirm(label, bool(field.get("default")), err=True)
    choices = list_in(field, "enum") or [
        each.get("const") for each in list_in(field, "oneOf") if type(each) is dict
    ]
    label += options.printable(f" ({', '.join(map(str, choices))})") if choices else ""
    default = options.printable(str(field["default"])) if "default" in field else None if required else ""
    while True:
        typed = typer.prompt(label, default, err=True, show_default=bool(default))
        try:
            value = typed if typed == "" or field.get("type", "string") == "string" else parse(typed)
        except MalformedJson:
            options.note(f"Expected JSON of the type {field.get('type')}.")
            continue
        if value == "" or not choices or value in choices:
            return value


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
