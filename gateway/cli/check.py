"""``toolway check``."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gateway.access.issuer import IssuerError
from gateway.access.policy import Policy
from gateway.app import Gateway
from gateway.catalog.listing import Listing
from gateway.catalog.names import MAX_LISTED_LENGTH
from gateway.cli import options
from gateway.cli.client import read_status
from gateway.cli.discovery import find_running
from gateway.cli.local import run, try_upstreams
from gateway.cli.status import config_problems, show_report
from gateway.config import Config
from gateway.config.document import read_config
from gateway.protocol.codec import Json, encode
from gateway.routing.restrictions import unmatched
from gateway.routing.status import upstream_status
from gateway.sandbox.mechanisms import confinement_of
from gateway.store import StoreError
from gateway.telemetry.logs import configure_logs


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these upstreams.")
    ] = None,
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    key: options.KeyName = None,
    params: options.Params = None,
    as_json: options.AsJson = False,
) -> None:
    """Validate the config, connect to Redis and each upstream, and report. Exits with 1 on any problem."""
    config = _with_only(path, names, key) if names else options.load(path, disable_unset=True)
    configure_logs("error", config.telemetry.log_format)
    report = run(check(config, key, options.route_values(params), whole=not names))
    if as_json:
        print(encode(report).decode())
    else:
        show_report(report)
    raise typer.Exit(int(not report["ok"]))


def _with_only(path: Path, names: list[str], key: str | None) -> Config:
    wanted = {*(("upstreams", name) for name in names), ("auth", "keys", key), ("redis",)}
    config = options.load(path, needs=wanted.__contains__, disable_unset=True)
    written = read_config(path).data["upstreams"]
    for name in names:
        if name not in written:
            options.no_such("upstream", name, written)
        if name not in config.upstreams and name not in (each.name for each in config.origin.disabled):
            options.fail(f"{name} has `enabled: false`, so it was not tried.")
    return config.only(names)


async def check(config: Config, key: str | None, values: dict[str, str], *, whole: bool) -> Json:
    """Try the config's upstreams. Rules that span upstreams can be judged only if it is ``whole``."""
    async with Gateway(config) as gateway:
        problems = [each.reason for each in config.origin.disabled]
        try:
            await gateway.store.check()
        except StoreError as error:
            problems.append(f"redis: {error}")
        context, untried = await try_upstreams(gateway, key, values)
        upstreams = upstream_status(gateway.runtime)
        listings = [instance.listing for instance in gateway.pool.instances() if instance.listing]
        endpoints = [name for name, each in config.endpoints.items() if set(each.params) <= values.keys()]
        catalogs = [gateway.runtime.views.of(replace(context, endpoint=name)).catalog for name in endpoints]
    problems += await _sign_in_problems(gateway)
    warnings = []
    for name, why in untried.items():
        has_its_route = config.upstreams[name].route_params <= values.keys()
        if key and has_its_route and Policy(context.identity).reaches(name):
            problems.append(f"{name} cannot be used with the key {key}: {why}")
        else:
            warnings.append(f"{name} was not tried: {why}")
    for status in upstreams:
        if status["state"] == "idle" and config.upstreams[status["name"]].needs_setup:
            warnings.append(f"{status['name']} was not tried: {key} has not connected it at /account")
        if status["state"] in ("unused", "idle"):
            status["state"] = "untried"
        elif status["state"] != "ready":
            problems.append(f"{status['name']}: {status['error'] or 'it did not answer'}")
    for catalog in catalogs:
        for name, tools in catalog.duplicates.items():
            owners = " and ".join(f"{tool.upstream}/{tool.original}" for tool in tools)
            owners += " and a meta-tool" if len(tools) == 1 else ""
            problems.append(
                f"Duplicate tool name [{name}]: {owners}; set a `prefix`, or rename or exclude one"
            )
        warnings += (
            f"No app's page can call {name}, since that name means more than one tool"
            for name in catalog.apps.clashes
        )
    for listing in listings:
        for tool in listing.withheld:
            (problems if tool.pinned else warnings).append(
                f"{listing.upstream}/{tool.name} is withheld: {tool.reason}"
            )
        warnings += _long_names(listing)
    for each in unmatched(config, listings, with_rules=whole and not config.origin.disabled):
        (problems if each.restricts else warnings).append(each.message)
    if whole:
        problems += await _of_running_gateway(config)
    return {
        "ok": not problems,
        "upstreams": upstreams,
        "confinement": confinement_of(config),
        "problems": list(dict.fromkeys(problems)),
        "warnings": warnings,
        "notes": list(
            dict.fromkeys(f"{each.upstream}: {each.raw.note}" for each in listings if each.raw.note)
        ),
    }


async def _sign_in_problems(gateway: Gateway) -> list[str]:
    problems = []
    for key, issuer in gateway.gatekeeper.issuers.items():
        try:
            await issuer.fetch_keys()
        except IssuerError as error:
            problems.append(f"auth.{key}.issuer: {issuer.url} cannot be used: {error}")
    if (auth := gateway.config.access) and auth.provider and not auth.provider.rules:
        problems.append(
            'auth.login has no `rules`, so it admits nobody; `rules: [{allow: "*"}]` admits everyone'
        )
    return problems


async def _of_running_gateway(config: Config) -> list[str]:
    """The file may be right here and still not be in force, since that process has its own variables."""
    if (running := await find_running(config)) is None or not running.status_token:
        return []
    return [f"The running gateway: {each}" for each in config_problems(await read_status(running))]


def _long_names(listing: Listing) -> Iterator[str]:
    for tool in listing.tools:
        if tool.exposed and len(tool.name) > MAX_LISTED_LENGTH:
            yield f"{tool.name} is over {MAX_LISTED_LENGTH} characters; rename it, or clients may cut it"
