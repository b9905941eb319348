"""Running a gateway from a command."""

import resource
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop

from gateway.cli.options import fail, pick_key
from gateway.config import ConfigError
from gateway.protocol.caller import ANYONE, Identity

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


async def identity_of(gateway: "Gateway", key_name: str | None) -> Identity:
    """Who a command acts as. Whoever can read the config needs no key, unless they name one."""
    if key_name is None:
        return ANYONE
    return await gateway.gatekeeper.identify(f"Bearer {pick_key(gateway.config, key_name)}", "")
