"""``toolway serve``."""

import asyncio
import ctypes
import errno
import gc
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any

import structlog
import typer

from gateway.app import Gateway
from gateway.cli import options
from gateway.cli.discovery import announced
from gateway.cli.local import identity_of, run
from gateway.config import Config, ConfigError, load_config
from gateway.config.watch import Watch
from gateway.protocol.caller import RequestContext
from gateway.server.listener import bind
from gateway.tasks import Tasks
from gateway.telemetry.logs import configure_logs

log = structlog.get_logger()

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
IDLE_SECONDS = 3.0
_IDLE_CPU_SHARE = 0.01  # The gateway counts as idle when it uses less than this share of a core.
_BURST_CPU_SECONDS = 0.5  # Less work than this leaves too little garbage to be worth a collection.
# A busy gateway collects only if that is brief, and takes at most this share of its work.
_BRIEF_SECONDS, _COLLECTING_SHARE = 0.05, 0.01


def command(
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    host: Annotated[str | None, typer.Option(envvar="TOOLWAY_HOST", help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.")] = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve one client on stdin and stdout.")] = False,
    endpoint: options.EndpointName = None,
    key: options.KeyName = None,
    params: options.Params = None,
) -> None:
    """Run the gateway. It reloads when the config changes, and lets running calls finish when stopped."""
    if not stdio and (endpoint or key or params):
        options.fail("--endpoint, --key and --param go with --stdio")
    if stdio:
        host, port = "127.0.0.1", 0  # It listens nowhere, so the file's address does not matter.
    watch = Watch(path)
    config = options.load(path, host=host, port=port, before_reading=watch.add)
    load = partial(load_config, path, host=host, port=port, disable_unset=True, before_reading=watch.add)
    configure_logs(config.telemetry.log_level, config.telemetry.log_format)
    if stdio:
        name = options.pick_endpoint(config, endpoint, values := options.route_values(params))
        options.endpoint_path(config, name, values)
        run(_serve(watch, config, load, partial(_on_stdio, name, key, values)))
        return
    with _listen(config) as listening:
        bound = partial(_bound, config, listening.getsockname()[1])
        run(_serve(watch, bound(config), lambda: bound(load()), partial(_on_http, listening)))


def _bound(first: Config, port: int, config: Config) -> Config:
    """With the socket's real port. A new address is refused, so no reload takes auth off a public socket."""
    for key in ("host", "port"):
        if getattr(config.server, key) != getattr(first.server, key):
            raise ConfigError(f"`server.{key}` cannot change while the gateway runs; restart it")
    return config.model_copy(update={"server": config.server.model_copy(update={"port": port})})


def _listen(config: Config) -> socket.socket:
    host, port = config.server.host, config.server.port
    try:
        return bind(host, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            options.fail(
                f"Port {port} is already in use on {host}; stop what uses it, or choose another with --port."
            )
        options.fail(f"Cannot listen on {host}:{port}: {error.strerror}")


async def _serve(
    watch: Watch,
    config: Config,
    load: Callable[[], Config],
    front: Callable[[Gateway, asyncio.Event], Coroutine[Any, Any, None]],
) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    stop = asyncio.Event()

    def on_stop() -> None:
        if stop.is_set() and task:
            task.cancel()  # A second signal waits for no call.
        stop.set()

    loop.add_signal_handler(signal.SIGTERM, on_stop)
    loop.add_signal_handler(signal.SIGINT, on_stop)
    loop.add_signal_handler(signal.SIGHUP, watch.asked.set)
    gc.freeze()  # What was imported lives for ever, so the collector need not walk it again.
    # A collection stops every thread. Young ones are kept to a few milliseconds, and full ones rare.
    gc.set_threshold(4000, 4, 100)
    # While a thread indexes or selects, the event loop waits this long for the interpreter at each event.
    sys.setswitchinterval(0.0005)
    _map_large_blocks()
    background = Tasks()
    try:
        async with Gateway(config) as gateway:
            background.spawn(gateway.follow(watch, load))
            background.spawn(_free_memory())
            try:
                await front(gateway, stop)
            finally:
                await background.cancel()
    except asyncio.CancelledError:
        raise typer.Exit(130) from None


def _map_large_blocks() -> None:
    """Have glibc map each large block by itself, so that it grows without a copy and is returned when freed.

    By default it stops doing so once it has freed one, and the process then holds far more than it uses.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**23)


async def _free_memory() -> None:
    """After a burst, free what ended calls and instances left in cycles, and the pages that glibc keeps.

    It stops every call, so it waits for a quiet moment unless it was too brief to notice last time.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    last_freed, took = time.process_time(), 0.0
    while True:
        before = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        now = time.process_time()
        is_idle = now - before < _IDLE_CPU_SHARE * IDLE_SECONDS
        is_cheap = took < min(_BRIEF_SECONDS, _COLLECTING_SHARE * (now - last_freed))
        if (is_idle or is_cheap) and now - last_freed > _BURST_CPU_SECONDS:
            began = time.thread_time()
            gc.collect()
            took = time.thread_time() - began
            if trim and is_idle:
                trim(0)
            last_freed = time.process_time()


async def _on_http(listening: socket.socket, gateway: Gateway, stop: asyncio.Event) -> None:
    async with gateway.serving_http(listening), AsyncExitStack() as stack:
        stack.enter_context(announced(gateway.config, gateway.status_token))
        base = gateway.config.server.base_url
        for name, endpoint in gateway.config.endpoints.items():
            log.info("listening", endpoint=name, url=base + endpoint.path, port=gateway.config.server.port)
        log.info("console", url=f"{base}/console")
        await stop.wait()
        log.info("stopping")


async def _on_stdio(
    endpoint: str, key: str | None, values: dict[str, str], gateway: Gateway, stop: asyncio.Event
) -> None:
    context = RequestContext(identity_of(gateway, key), endpoint, values)
    if not gateway.gatekeeper.renew(context):
        options.fail(f"The key [{key}] may not use this endpoint with these route values.")
    async with gateway.serving_stdio(context) as front:
        reading = asyncio.create_task(front.read_to_end())
        reading.add_done_callback(lambda _: stop.set())
        await stop.wait()
        reading.cancel()
