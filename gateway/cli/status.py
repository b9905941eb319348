"""``toolway status``."""

import os
from datetime import timedelta
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from yarl import URL

from gateway.cli import options
from gateway.cli.client import read_status
from gateway.cli.discovery import Running, find_running
from gateway.cli.local import run
from gateway.config import Config, ConfigError, load_config
from gateway.config.snippets import KEY_VARIABLE
from gateway.protocol.codec import Json, encode

_COLOURS = {"ready": "green", "down": "red", "idle": "dim"}
_REMARKS = (("note", "cyan", "notes"), ("warning", "yellow", "warnings"), ("error", "red", "problems"))


def command(
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    key: options.KeyName = None,
    url: options.GatewayUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Show how the running gateway is doing. Exits with 1 if there is none, or if it has a problem."""
    gateway = _at(url) if url else _find(path)
    token = os.environ.get(KEY_VARIABLE) or (None if url else os.environ.get("TOOLWAY_KEY"))
    if key:
        token = options.pick_key(options.load(path, needs=lambda entry: entry == ("auth", "keys", key)), key)
    status = run(read_status(gateway, token))
    report = {
        "ok": not (problems := _problems(status)),
        "url": gateway.url,
        "pid": gateway.pid,
        **{field: status.get(field) for field in ("version", "startedAt", "replica", "endpoints", "totals")},
        "upstreams": status["upstreams"],
        "problems": problems,
        "warnings": [
            f"{each['name']}: {len(each['withheld'])} withheld; `toolway check` lists them"
            for each in status["upstreams"]
            if each["withheld"]
        ]
        + status.get("config", {}).get("unmatched", []),
    }
    if as_json:
        print(encode(report).decode())
    else:
        print(options.printable(_summary(gateway, status)), end="\n\n")
        show_report(report)
    raise typer.Exit(int(not report["ok"]))


def _at(url: str) -> Running:
    """The gateway's own address, from that of its default endpoint or its console."""
    address = URL(options.endpoint_url(url))
    prefix = address.path.partition("/mcp")[0].partition("/console")[0]
    return Running(str(address.with_path(prefix)).rstrip("/"))


def _find(path: Path) -> Running:
    config: Config
    try:
        config, broken = load_config(path, needs=lambda _: False), ""
    except ConfigError as error:  # A gateway goes on serving after a bad edit, which is when people look.
        config, broken = load_config(path, content=b"upstreams:"), str(error)
    if not (running := run(find_running(config))):
        flag = options.config_flag(path)
        options.fail(broken or f"No gateway is running for {path}. Start one with: toolway serve{flag}")
    return running


def config_problems(status: Json) -> list[str]:
    config = status.get("config", {})
    problems = [each["reason"] for each in config.get("disabled", ())]
    if config.get("rejected"):
        problems.append(
            f"The last edit was rejected, and the previous config still serves: {config['rejected']}"
        )
    return problems


def _problems(status: Json) -> list[str]:
    return config_problems(status) + [
        f"{each['name']}: {each['error']}" for each in status["upstreams"] if each["error"]
    ]


def _summary(gateway: Running, status: Json) -> str:
    process = f", process {gateway.pid}" if gateway.pid else ""
    age, totals = timedelta(seconds=int(status["now"] - status["startedAt"])), status["totals"]
    lines = [f"Toolway {status['version']} at {gateway.url}{process}, up for {age}"]
    if replica := status.get("replica"):
        lines.append(f"This is the replica {replica}; the others have figures of their own.")
    lines += [f"Endpoint {name}: {gateway.url}{path}" for name, path in status["endpoints"].items()]
    lines.append(
        f"Calls: {totals['calls']:,}, of which {totals['failed']:,} failed. Searches: {totals['searches']:,}."
    )
    return "\n".join(lines)


def show_report(report: Json) -> None:
    """Print the upstreams as a table, and then the warnings and problems."""
    console = Console(highlight=False, markup=False)
    table = Table("Upstream", "State", "Revision", box=None, pad_edge=False)
    for heading in ("Tools", "Exposed", "Context saved"):
        table.add_column(heading, justify="right")
    for each in report["upstreams"]:
        state = Text(each["state"], _COLOURS.get(each["state"], "yellow"))
        figures = (
            each["revision"] or "",
            str(each["tools"]),
            str(each["exposed"]),
            f"{each['bytesSaved']:,} bytes",
        )
        table.add_row(each["name"], state, *(figures if each["state"] in ("ready", "idle") else ()))
    console.print(table)
    for name, level in report.get("confinement", {}).items():
        console.print(f"{name}: {level}", soft_wrap=True)
    for label, colour, key in _REMARKS:
        for line in report.get(key, ()):
            console.print(Text.assemble((f"{label}: ", colour), options.printable(line)), soft_wrap=True)
