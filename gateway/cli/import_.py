"""``toolway import``."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.init import STARTER
from gateway.cli.options import DEFAULT_CONFIG, AsJson, ConfigPath, fail, printable
from gateway.config import ConfigError
from gateway.config.sources import ENV_FILE
from gateway.importer.importing import EntryReport, Report, import_servers

_APPROVALS = (
    "The client's per-tool approvals and deny rules no longer apply: it now sees only search_tools and\n"
    "execute_tools. Guard a tool with `exclude` or `confirm`, or `expose` it for the client to approve."
)


def command(
    file: Annotated[Path, typer.Argument(help="The client's settings, such as ~/.claude.json.")],
    config: ConfigPath = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Add the MCP servers of a client or a plugin as upstreams."""
    try:
        report = import_servers(file.expanduser(), config, starter=STARTER)
    except ConfigError as error:
        fail(str(error))
    print(json.dumps(asdict(report), indent=2) if as_json else printable(_describe(report, config)))


def _describe(report: Report, config: Path) -> str:
    added = sum(entry.upstream is not None for entry in report.servers)
    lines = [f"Added {added} of {len(report.servers)} servers to {config}."]
    lines += map(_describe_one, report.servers)
    if report.variables:
        lines += [
            "",
            f"Set these variables, or put them in {config.with_name(ENV_FILE)} as NAME=VALUE lines. "
            "Keep the client's file until then:",
        ]
        for needed in report.variables:
            lines += [f"  {needed.name}: {needed.source}", f"    {needed.setting}: {needed.value}"]
    if added:
        lines += ["", _APPROVALS, "", "Next: `toolway check`, then `toolway connect CLIENT`."]
    return "\n".join(lines)


def _describe_one(entry: EntryReport) -> str:
    state = "skipped" if entry.upstream is None else "added" if entry.enabled else "disabled"
    renamed = f" as {entry.upstream}" if entry.upstream not in (None, entry.entry) else ""
    notes = f": {'; '.join(entry.notes)}" if entry.notes else ""
    return f"  {state:9}{entry.entry}{renamed}{notes}"
