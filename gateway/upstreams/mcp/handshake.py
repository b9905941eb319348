"""Finds out which transport and which era an upstream speaks, and agrees on them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from gateway.config.upstream import UpstreamSettings
from gateway.protocol import errors, messages
from gateway.protocol.codec import Json, MalformedJson, value_of
from gateway.protocol.errors import OutcomeUnknown, Rejected, RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import IDENTIFICATION, list_in
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.upstreams.mcp.link import Link
from gateway.upstreams.mcp.questions import declared_capabilities
from gateway.upstreams.mcp.requests import modern_meta
from gateway.upstreams.transports.base import NO_HEADERS

# Some legacy servers never answer a method that they do not know.
PROBE_TIMEOUT = 3.0


class Attempt(NamedTuple):
    """One way to open a link, and the names of the attempts that follow if it fails."""

    probe: bool = False  # Send ``server/discover``, which only a modern server answers.
    initialize: bool = True  # Send ``initialize``, unless the probe has found a modern server.
    old_transport: bool = False  # Use HTTP+SSE, and not stdio or Streamable HTTP.
    if_rejected: str | None = None
    if_probe_failed: str | None = None


# Each attempt has a process or session of its own. Any failure that a row does not name is final.
ATTEMPTS = {
    # Nothing is known about the server. Some legacy servers crash on a method that they do not know.
    "unknown": Attempt(probe=True, if_rejected="sse", if_probe_failed="legacy"),
    # It was legacy last time, which saves the probe. If it refuses now, it may have been upgraded.
    "was legacy": Attempt(if_rejected="unknown"),
    # The config says `protocol: legacy`, or the probe failed.
    "legacy": Attempt(if_rejected="sse"),
    # The config says `protocol: modern`.
    "modern": Attempt(probe=True, initialize=False),
    # The config says `transport: sse`, or it names no transport and an HTTP server refused the POST.
    "sse": Attempt(old_transport=True),
    # A modern HTTP server is asked for a session on behalf of a legacy client.
    "legacy too": Attempt(),
}


def first_attempt(settings: UpstreamSettings, was_legacy: bool) -> str:
    if settings.transport == "sse":
        return "sse"
    if settings.protocol != "auto":
        return settings.protocol
    return "was legacy" if was_legacy else "unknown"


class ProbeFailed(Unavailable):
    """The probe itself may be what broke the link, so a new one should begin with ``initialize``."""


async def _probe(link: Link, *, retried: bool = False) -> Json | RpcError:
    try:
        result = await link.request("server/discover", {"_meta": modern_meta(link.host.settings, None)})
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
    link.agree(MODERN, outcome)


async def initialize(link: Link) -> None:
    capabilities = declared_capabilities(link.host.settings)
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
    link.agree(version, result)
    await link.transport.send(messages.notification("notifications/initialized", {}), NO_HEADERS, None)


async def greet(link: Link, attempt: Attempt, begin_legacy: Callable[[Link], Awaitable[None]]) -> None:
    """Make one attempt's handshake. However the probe is refused, ``initialize`` is tried next."""
    if not attempt.initialize:
        return await discover(link)
    refusal = await _try_modern(link, begin_legacy) if attempt.probe else None
    try:
        return None if link.version else await begin_legacy(link)
    except Unavailable as error:  # The first failure names the cause; a second may only follow from it.
        raise refusal or error from None


async def _try_modern(link: Link, begin_legacy: Callable[[Link], Awaitable[None]]) -> Unavailable | None:
    """Agree on the modern era if the server speaks it. Return a refusal that says nothing of the era."""
    probing = link.tasks.spawn(_probe(link))
    try:
        if not (await asyncio.wait([probing], timeout=PROBE_TIMEOUT))[0]:
            # It is silent, or slow to start. If slow, it will answer the probe and refuse this.
            try:
                with suppress(Rejected):
                    await begin_legacy(link)
                    return None
            except OutcomeUnknown as error:
                raise ProbeFailed(error.message) from None
            if not probing.done():
                await discover(link)
                return None
        outcome = probing.result()
    finally:
        probing.cancel()
    if isinstance(outcome, OutcomeUnknown):
        raise ProbeFailed(outcome.message)
    if isinstance(outcome, Unavailable) and not isinstance(outcome, Rejected):
        return outcome
    if isinstance(outcome, RpcError):
        if outcome.code == errors.MISSING_CAPABILITY:
            return Unavailable(f"it refused `server/discover`: {outcome.message}")
        return None
    link.agree(MODERN, outcome)
    return None
