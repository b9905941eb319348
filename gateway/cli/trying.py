"""Connecting to each upstream once, for the commands that report on them."""

import asyncio
from contextlib import suppress

from gateway.app import Gateway
from gateway.cli import options
from gateway.cli.running import identity_of
from gateway.config.endpoint import unsafe_because
from gateway.protocol.caller import Scope
from gateway.protocol.errors import Refused

PATIENCE = 60.0


async def try_upstreams(
    gateway: Gateway, key: str | None, values: dict[str, str]
) -> tuple[Scope, dict[str, str]]:
    """Wait for each one's first attempt. Returns the scope used, and why some could not be tried."""
    config, untried = gateway.config, {}
    known = {param for endpoint in config.endpoints.values() for param in endpoint.params}
    for name, value in values.items():
        if reason := unsafe_because(value) if name in known else "belongs to no endpoint":
            options.fail(f"The [{name}] route value {reason}.")
    scope = Scope(await identity_of(gateway, key), "", values)
    for name, settings in config.upstreams.items():
        if missing := sorted(settings.route_params - values.keys()):
            untried[name] = "it needs " + " ".join(f"--param {param}=VALUE" for param in missing)
            continue
        try:
            gateway.pool.source(name, scope)
        except Refused as refusal:
            untried[name] = f"{refusal.message} Try --key NAME."
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            for source in gateway.pool.sources():
                await source.settled.wait()
    return scope, untried
