"""The commands' own MCP client. It uses the running gateway, or else starts one for as long as it needs."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from yarl import URL

from gateway.catalog.pins import pin_file
from gateway.cli import options
from gateway.cli.discovery import Running, find_running
from gateway.cli.local import run
from gateway.config import Config
from gateway.config.document import Location
from gateway.config.keys import new_key
from gateway.config.snippets import KEY_VARIABLE
from gateway.network import open_session, trust
from gateway.protocol import headers as mcp
from gateway.protocol import messages
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.codec import Json, MalformedJson, encode, parse
from gateway.protocol.framing import Events
from gateway.protocol.questions import ELICIT
from gateway.protocol.revisions import MODERN
from gateway.telemetry.logs import configure_logs

# A command that started its own gateway has nothing else to wait for, so it waits longer than a client.
START_TIMEOUT = 30.0


@dataclass(frozen=True)
class Target:
    """The endpoint that a command talks to, and the key that it sends."""

    config: Config | None  # None with --url.
    running: Running | None  # None if the command has to start a gateway of its own.
    endpoint: str
    path: str
    key: str | None

    @staticmethod
    def of(
        file: Path, endpoint: str | None, key_name: str | None, values: dict[str, str], url: str | None = None
    ) -> "Target":
        """Read only the secrets that the command will use: one key, and its own gateway's upstreams."""
        if url:
            if endpoint or values:
                options.fail("--url names the endpoint itself, so it takes no --endpoint or --param.")
            key = os.environ.get(KEY_VARIABLE)
            if key_name:
                config = options.load(file, needs=lambda entry: entry == ("auth", "keys", key_name))
                key = options.pick_key(config, key_name)
            return Target(None, Running(options.endpoint_url(url)), "toolway", "", key)
        outline = options.load_outline(file)
        name = options.pick_endpoint(outline, endpoint, values)
        path, key_name = (
            options.endpoint_path(outline, name, values),
            options.pick_key_name(outline, key_name),
        )
        running, upstreams = run(find_running(outline)), outline.endpoints[name].upstreams
        why_own = f"No gateway is running for {file}"
        if running and not options.has_key(outline, key_name):
            running, why_own = None, f"{KEY_VARIABLE} does not hold the key of {key_name}"

        def needs(entry: Location) -> bool:
            if entry[0] == "auth":
                return entry[-1] == key_name
            return not running and (entry[0] != "upstreams" or upstreams is None or entry[-1] in upstreams)

        config = options.load(file, needs=needs, disable_unset=True)
        if key_name and not running and not options.has_key(config, key_name):
            config = config.with_key(key_name, new_key())
        key = options.pick_key(config, key_name)
        if not running:
            options.note(f"{why_own}, so this command starts its own, which ends with it.")
            config = config.only(config.upstreams_of(config.endpoints[name]))
        if left_out := [each.name for each in config.origin.disabled]:
            options.note(
                f"Left out for lack of a variable: {', '.join(left_out)}. `toolway check` says which."
            )
        return Target(config, running, name, path, key)


@asynccontextmanager
async def gateway_of(
    target: Target, *, settle: bool = False, usual_port: bool = False
) -> AsyncIterator[Running]:
    if target.running:
        yield target.running
        return
    from gateway.app import Gateway
    from gateway.server.listener import bind

    config = target.config
    assert config
    configure_logs("error", config.telemetry.log_format)
    try:
        listening = bind("127.0.0.1", config.server.port if usual_port else 0)
    except OSError:
        listening = bind("127.0.0.1", 0)
    with listening:
        async with Gateway(config) as gateway, gateway.serving_http(listening):
            if settle and not any(each.blanks for each in config.upstreams.values()):
                view = gateway.runtime.views.of(RequestContext(ANYONE, target.endpoint, {}))
                await view.settle(patience=START_TIMEOUT)
                # The servers are starting anyway, and this gateway will not live to see them listed later.
                with suppress(TimeoutError):
                    async with asyncio.timeout(START_TIMEOUT):
                        for instance in view.instances.values():
                            if instance.listing_is_old and instance.state == "starting":
                                await instance.relist()
            yield Running(f"http://127.0.0.1:{listening.getsockname()[1]}", os.getpid(), gateway.status_token)


@asynccontextmanager
async def send(
    method: str, url: str, headers: dict[str, str], body: bytes | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """One HTTP request. A failure to connect ends the command with its reason."""
    address = URL(url)
    try:
        async with (
            open_session(address) as http,
            http.request(
                method,
                address,
                data=body,
                headers=headers,
                allow_redirects=not headers,  # Headers may hold a key.
                ssl=trust(None) if address.scheme == "https" else True,
            ) as response,
        ):
            yield response
    except aiohttp.ClientConnectorError as error:
        cause = error.os_error
        reason = os.strerror(cause.errno) if isinstance(cause, ConnectionError) and cause.errno else cause
        options.fail(f"Cannot connect to {address.origin()}: {reason}.")
    except aiohttp.ClientError as error:
        options.fail(f"The connection to {address.origin()} was lost ({type(error).__name__}).")
    except MalformedJson:
        options.fail(f"{address.origin()} did not answer as a gateway does.")


async def read_status(gateway: Running, key: str | None = None) -> Json:
    """What the console shows."""
    token = gateway.status_token or key
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with send("GET", f"{gateway.url}/console/api/status", headers) as response:
        if response.status in (401, 403):
            options.fail(f"The gateway's status needs an admin key: give --key NAME, or set {KEY_VARIABLE}.")
        status = parse(await response.read())
        if not isinstance(status, dict) or "upstreams" not in status:
            options.fail(f"{gateway.url} answered HTTP {response.status}, and not with a gateway's status.")
        return status


async def withheld_by_pins(target: Target, gateway: Running) -> str | None:
    """A model is never told of such a tool, but the person who pinned has to be."""
    if not (target.config and gateway.status_token and pin_file(target.config).exists()):
        return None
    upstreams = (await read_status(gateway))["upstreams"]
    counts = {each["name"]: sum(tool["pinned"] for tool in each["withheld"]) for each in upstreams}
    if listed := ", ".join(f"{count} of {name}" for name, count in counts.items() if count):
        advice = "`toolway check` lists them, and `toolway pin` accepts them."
        return f"Pins withhold new or changed tools: {listed}. {advice}"
    return None


async def request(
    url: str,
    key: str | None,
    method: str,
    params: Json,
    *,
    on_progress: Callable[[Json], None] | None = None,
    ask: Callable[[Json], Json] | None = None,
    headers: dict[str, str] | None = None,
) -> Json:
    """Return the result, after ``ask`` has answered any questions. A failure ends the command."""
    capabilities: Json = {"elicitation": {"form": {}, "url": {}}} if ask else {}
    meta = {messages.VERSION_KEY: MODERN, messages.CAPABILITIES_KEY: capabilities, "progressToken": 1}
    headers = {**(headers or {}), "Content-Type": "application/json", mcp.VERSION: MODERN, mcp.METHOD: method}
    if "name" in params:
        headers[mcp.NAME] = mcp.to_header(params["name"])
    if key:
        headers["Authorization"] = f"Bearer {key}"
    resuming: Json = {}
    while True:
        body = encode(messages.request(1, method, {**params, **resuming, "_meta": meta}))
        async with send("POST", url, headers, body) as response:
            result = await _result(response, on_progress)
        if result.get("resultType") != "input_required" or not ask:
            return result
        questions = messages.object_in(result, "inputRequests")
        answers = {name: ask(each["params"]) for name, each in questions.items() if each["method"] == ELICIT}
        resuming = {"inputResponses": answers}
        if "requestState" in result:
            resuming["requestState"] = result["requestState"]


async def _result(response: aiohttp.ClientResponse, on_progress: Callable[[Json], None] | None) -> Json:
    if response.status == 401:
        options.fail(
            "The running gateway asks for a key that this command does not have. Give TOOLWAY_KEY, and the "
            f"config's other keys, the values that it was started with, or set {KEY_VARIABLE}."
        )
    reply = parse(await response.read()) if response.content_type == "application/json" else {}
    events = Events(2**31)
    async for chunk in response.content.iter_any():
        for event in events.feed(chunk):
            reply = parse(event.data)
            if on_progress and reply.get("method") == messages.PROGRESS:
                on_progress(reply["params"])
    reply = reply if isinstance(reply, dict) else {}
    if "result" not in reply:
        reason = messages.object_in(reply, "error").get("message")
        options.fail(reason or f"The gateway gave no answer (HTTP {response.status}).")
    return messages.object_in(reply, "result")
