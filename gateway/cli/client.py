"""The commands' own MCP client. It uses the running gateway, or else starts one for as long as it needs."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from gateway.cli import options
from gateway.config import Config
from gateway.protocol import headers as mcp
from gateway.protocol import messages
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.codec import Json, MalformedJson, encode, parse
from gateway.protocol.framing import Events
from gateway.protocol.revisions import MODERN
from gateway.telemetry.logs import configure_logs

# A command that started its own gateway has nothing else to wait for, so it waits longer than a client.
START_TIMEOUT = 30.0


@dataclass(frozen=True)
class Target:
    """The endpoint that a command talks to, and the key that it sends."""

    config: Config
    endpoint: str
    path: str
    key: str | None

    @staticmethod
    def of(config: Config, endpoint: str | None, key_name: str | None, values: dict[str, str]) -> "Target":
        name = options.pick_endpoint(config, endpoint, values)
        return Target(
            config, name, options.endpoint_path(config, name, values), options.pick_key(config, key_name)
        )


async def _is_running(config: Config) -> bool:
    with suppress(aiohttp.ClientError, TimeoutError, MalformedJson, AttributeError):
        timeout = aiohttp.ClientTimeout(total=2)
        async with aiohttp.request("GET", f"{config.server.local_url}/healthz", timeout=timeout) as response:
            return bool(parse(await response.read()).get("config") == config.fingerprint)
    return False


@asynccontextmanager
async def gateway_url(
    target: Target, *, settle: bool = False, usual_port: bool = False
) -> AsyncIterator[str]:
    config = target.config
    if await _is_running(config):
        yield config.server.local_url + target.path
        return
    from gateway.app import Gateway
    from gateway.server.listener import bind

    configure_logs("error", config.telemetry.log_format)
    try:
        listening = bind("127.0.0.1", config.server.port if usual_port else 0)
    except OSError:
        listening = bind("127.0.0.1", 0)
    with listening:
        async with Gateway(config) as gateway, gateway.serving_http(listening):
            if settle and not any(each.blanks for each in config.upstreams.values()):
                await gateway.runtime.views.of(RequestContext(ANYONE, target.endpoint, {})).settle(
                    patience=START_TIMEOUT
                )
            yield f"http://127.0.0.1:{listening.getsockname()[1]}{target.path}"


async def request(
    url: str,
    key: str | None,
    method: str,
    params: Json,
    on_progress: Callable[[Json], None] | None = None,
    headers: dict[str, str] | None = None,
) -> Json:
    """The result. Any failure ends the command with its reason."""
    meta = {messages.VERSION_KEY: MODERN, messages.CAPABILITIES_KEY: {}, "progressToken": 1}
    headers = {**(headers or {}), "Content-Type": "application/json", mcp.VERSION: MODERN, mcp.METHOD: method}
    if "name" in params:
        headers[mcp.NAME] = mcp.to_header(params["name"])
    if key:
        headers["Authorization"] = f"Bearer {key}"
    body, reply = encode(messages.request(1, method, {**params, "_meta": meta})), {}
    try:
        async with aiohttp.request(
            "POST", url, data=body, headers=headers, timeout=aiohttp.ClientTimeout()
        ) as response:
            if response.status == 401:
                options.fail(
                    "The running gateway asks for a key that this command does not have. "
                    "Give TOOLWAY_KEY, and the config's other keys, the values that it was started with."
                )
            if response.content_type == "application/json":
                reply = parse(await response.read())
            events = Events(2**31)
            async for chunk in response.content.iter_any():
                for event in events.feed(chunk):
                    reply = parse(event.data)
                    if on_progress and reply.get("method") == messages.PROGRESS:
                        on_progress(reply["params"])
    except aiohttp.ClientError as error:
        options.fail(f"The connection to the gateway was lost ({type(error).__name__}).")
    if "result" not in reply:
        options.fail(reply["error"]["message"] if "error" in reply else "The gateway gave no answer.")
    return dict(reply["result"])
