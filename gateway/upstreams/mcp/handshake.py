"""Opening a link: finding out which era the upstream speaks, and agreeing on it."""

import asyncio
from contextlib import suppress

from gateway.protocol import errors, messages
from gateway.protocol.codec import Json, MalformedJson, value_of
from gateway.protocol.errors import OutcomeUnknown, Rejected, RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import IDENTIFICATION, list_in, object_in
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.questions import declared_capabilities
from gateway.upstreams.mcp.requests import modern_meta
from gateway.upstreams.transports.base import NO_HEADERS

# Some legacy servers never answer a method that they do not know.
PROBE_PATIENCE = 3.0


class ProbeFailed(Unavailable):
    """The probe itself may be what broke the link, so a new one should begin with ``initialize``."""


def agree(link: Link, version: str, result: Json) -> None:
    link.version = link.transport.version = version
    link.capabilities = object_in(result, "capabilities")
    instructions = value_of(result.get("instructions"))
    link.instructions = instructions if isinstance(instructions, str) else ""


async def _probe(link: Link, *, retried: bool = False) -> Json | RpcError:
    try:
        result = await link.request("server/discover", {"_meta": modern_meta(link.settings, None)})
        if MODERN in list_in(result, "supportedVersions"):
            return result
    except RpcError as error:
        # Mid-upgrade, a server may refuse a version and still list it. That is no reason to fall back.
        listed = type(error.data) is dict and MODERN in list_in(error.data, "supported")
        return await _probe(link, retried=True) if listed and not retried else error
    except MalformedJson:
        pass
    return Rejected(f"it does not speak {MODERN}")


async def discover(link: Link) -> None:
    outcome = await _probe(link)
    if isinstance(outcome, UpstreamError):
        raise outcome
    if isinstance(outcome, RpcError):
        raise Rejected(f"it does not speak {MODERN}: {outcome.message}")
    agree(link, MODERN, outcome)


async def initialize(link: Link) -> None:
    capabilities = declared_capabilities(link.settings)
    params = {"protocolVersion": LEGACY[0], "capabilities": capabilities, "clientInfo": IDENTIFICATION}
    try:
        result = await link.request("initialize", params)
    except UpstreamError:
        raise
    except RpcError as error:
        raise Rejected(f"it refused `initialize`: {error.message}") from None
    version = value_of(result.get("protocolVersion"))
    if version not in LEGACY:
        raise Unavailable(f"it speaks an unknown protocol version, {str(version)[:40]}")
    agree(link, version, result)
    await link.transport.send(messages.notification("notifications/initialized", {}), NO_HEADERS, None)


async def speaks_modern(link: Link) -> bool:
    """Probe the upstream. If it turns out not to be modern, the link may already be initialized."""
    probe = link.tasks.spawn(_probe(link))
    try:
        if not (await asyncio.wait([probe], timeout=PROBE_PATIENCE))[0]:
            # It is silent, or slow to start. If slow, it will answer the probe and refuse this.
            try:
                with suppress(Rejected):
                    await initialize(link)
                    return False
            except OutcomeUnknown as error:
                raise ProbeFailed(error.message) from None
            if not probe.done():
                await discover(link)
                return True
        outcome = probe.result()
    finally:
        probe.cancel()
    if isinstance(outcome, OutcomeUnknown):
        raise ProbeFailed(outcome.message)
    if isinstance(outcome, Unavailable) and not isinstance(outcome, Rejected):
        raise outcome
    if isinstance(outcome, RpcError):
        if outcome.code == errors.MISSING_CAPABILITY:
            raise Unavailable(f"it refused `server/discover`: {outcome.message}")
        return False
    agree(link, MODERN, outcome)
    return True
