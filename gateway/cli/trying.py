"""Connecting to each upstream once, for the commands that report on them."""

from rich.console import Console

from gateway.app import Gateway
from gateway.cli import options
from gateway.cli.running import identity_of
from gateway.config.endpoint import unsafe_because
from gateway.protocol.caller import RequestContext
from gateway.protocol.errors import Refused


async def try_upstreams(
    gateway: Gateway, key: str | None, values: dict[str, str]
) -> tuple[RequestContext, dict[str, str]]:
    """Wait for each one's first attempt. Returns the scope used, and why some could not be tried."""
    config, untried = gateway.config, {}
    known = {param for endpoint in config.endpoints.values() for param in endpoint.params}
    for name, value in values.items():
        if reason := unsafe_because(value) if name in known else "belongs to no endpoint":
            options.fail(f"The [{name}] route value {reason}.")
    context = RequestContext(await identity_of(gateway, key), "", values)
    for name, settings in config.upstreams.items():
        if missing := sorted(settings.route_params - values.keys()):
            untried[name] = "it needs " + " ".join(f"--param {param}=VALUE" for param in missing)
            continue
        try:
            gateway.pool.instance(name, context)
        except Refused as refusal:
            untried[name] = f"{refusal.message} Try --key NAME."
    with Console(stderr=True).status("Connecting") as status:
        for instance in gateway.pool.instances():
            status.update(f"Waiting for {instance.name}, up to {instance.settings.connect_timeout:g} s")
            await instance.settled.wait()
    return context, untried
