"""Running a gateway inside a command's own process."""

import resource
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop
from rich.console import Console

from gateway.cli.options import check_enabled, fail, pick_key_name
from gateway.config import ConfigError
from gateway.config.endpoint import unsafe_because
from gateway.protocol.caller import ANYONE, Identity, RequestContext
from gateway.protocol.errors import Refused

if TYPE_CHECKING:
    from gateway.app import Gateway

T = TypeVar("T")

WANTED_FILES = 65536


def run(work: Coroutine[Any, Any, T]) -> T:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < WANTED_FILES:  # The usual 1,024 are a few hundred calls.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, WANTED_FILES) if hard >= 0 else 10240, hard))
    try:
        return uvloop.run(work)
    except ConfigError as error:
        fail(str(error))


def identity_of(gateway: "Gateway", key_name: str | None) -> Identity:
    """Who a command acts as. Whoever can read the config needs no key, unless they name one."""
    if key_name is None:
        return ANYONE
    pick_key_name(gateway.config, key_name)
    check_enabled(gateway.config, key_name)
    return gateway.gatekeeper.identity_named(key_name)


async def try_upstreams(
    gateway: "Gateway", key: str | None, values: dict[str, str]
) -> tuple[RequestContext, dict[str, str]]:
    """Connect to each upstream once. Return the context used, and why some could not be tried."""
    config, untried = gateway.config, {}
    known = {param for endpoint in config.endpoints.values() for param in endpoint.params}
    for name, value in values.items():
        if name not in known:
            fail(f"The [{name}] route value belongs to no endpoint.")
        if reason := unsafe_because(value):
            fail(f"The [{name}] route value {reason}.")
    context = RequestContext(identity_of(gateway, key), "", values)
    for name, settings in config.upstreams.items():
        if missing := sorted(settings.route_params - values.keys()):
            untried[name] = "it needs " + " ".join(f"--param {param}=VALUE" for param in missing)
            continue
        try:
            gateway.pool.instance(name, context)
        except Refused as refusal:
            has_keys = bool(config.access and config.access.keys)
            untried[name] = refusal.message + (" Try --key NAME." if has_keys and not key else "")
    with Console(stderr=True).status("Connecting") as status:
        for instance in gateway.pool.instances():
            status.update(f"Waiting for {instance.name}, up to {instance.settings.connect_timeout:g} s")
            await instance.relist()
    return context, untried
