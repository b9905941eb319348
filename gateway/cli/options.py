"""What several commands share: their options, and how they fail."""

import difflib
import os
import shlex
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, NoReturn
from urllib.parse import quote, urlsplit

import typer

from gateway.config import Config, ConfigError, load_config
from gateway.config.endpoint import unsafe_because
from gateway.config.fields import web_url
from gateway.config.keys import digest_of
from gateway.config.load import ADMIN_KEY_NAME
from gateway.config.snippets import KEY_VARIABLE
from gateway.telemetry.redaction import hide, redact

DEFAULT_CONFIG = Path("config.yaml")
PROGRAM = str(Path(sys.executable).with_name("toolway"))
SLOW_SECONDS = 2.0

ConfigPath = Annotated[Path, typer.Option("--config", "-c", envvar="TOOLWAY_CONFIG", help="The config file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
KeyName = Annotated[
    str | None, typer.Option("--key", metavar="NAME", help="Act as the caller with this key in the config.")
]
Params = Annotated[
    list[str] | None, typer.Option("--param", metavar="NAME=VALUE", help="A route parameter's value.")
]
EndpointName = Annotated[
    str | None, typer.Option("--endpoint", "-e", metavar="NAME", help="The endpoint, if there are several.")
]
GatewayUrl = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help=f"Use the gateway there, with the key in {KEY_VARIABLE}."),
]


def printable(text: str) -> str:
    """Text from a peer or a file, which must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def fail(message: str) -> NoReturn:
    note(redact(message))
    raise typer.Exit(1)


def note(message: str) -> None:
    """Tell the person something that is not the command's output."""
    print(printable(message), file=sys.stderr)


def load(path: Path, **how: Any) -> Config:
    """``load_config``, for a command: a mistake in the file ends it."""
    slow = threading.Timer(SLOW_SECONDS, note, [f"Waiting for the secrets of {path}..."])
    if sys.stderr.isatty():
        slow.start()
    try:
        config = load_config(path, **how)
    except ConfigError as error:
        fail(str(error))
    finally:
        slow.cancel()
    hide(config.secrets, lasting=True)
    return config


def load_outline(path: Path) -> Config:
    """The config's addresses, endpoints and key names, for which no secret is read."""
    return load(path, needs=lambda _: False)


def config_flag(path: Path) -> str:
    """What a suggested command needs in order to use the same config."""
    return "" if path == DEFAULT_CONFIG else f" -c {shlex.quote(str(path))}"


def endpoint_url(url: str) -> str:
    """The value of --url. An address without a path means the default endpoint."""
    try:
        parts = urlsplit(web_url(url))
    except ValueError as error:
        fail(f"--url: {error}")
    return url if parts.path.strip("/") else parts._replace(path="/mcp").geturl()


def no_such(kind: str, name: str, names: Collection[str]) -> NoReturn:
    nearest = difflib.get_close_matches(name, names, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"there are: {', '.join(names) or 'none'}"
    fail(f"No {kind} is named [{name}]; {hint}")


def route_values(params: list[str] | None) -> dict[str, str]:
    pairs = [param.partition("=") for param in params or ()]
    if any(not name or not equals for name, equals, _ in pairs):
        fail("--param takes NAME=VALUE")
    return {name: value for name, _, value in pairs}


def pick_endpoint(config: Config, name: str | None, values: dict[str, str] | None = None) -> str:
    """Unless it is named: the only one, or the only one that takes exactly these route values."""
    fitting = [
        each
        for each, endpoint in config.endpoints.items()
        if values is not None and set(endpoint.params) == values.keys()
    ]
    if name is None and (len(config.endpoints) == 1 or len(fitting) == 1):
        return next(iter(fitting or config.endpoints))
    if name is None or name not in config.endpoints:
        problem = "Name an endpoint" if name is None else f"No endpoint is named [{name}]"
        fail(f"{problem}; there are: {', '.join(config.endpoints)}")
    return name


def endpoint_path(config: Config, name: str, values: dict[str, str]) -> str:
    endpoint = config.endpoints[name]
    for param in values.keys() - set(endpoint.params):
        fail(f"The path {endpoint.path} has no [{param}] route parameter")
    for param in endpoint.params:
        if param not in values:
            fail(f"The path {endpoint.path} needs --param {param}=VALUE")
        if reason := unsafe_because(values[param]):
            fail(f"The [{param}] route value {reason}.")
    return endpoint.path_with({param: quote(value, safe="") for param, value in values.items()})


def pick_key_name(config: Config, name: str | None) -> str | None:
    """The key to act with: the one named, or else the admin key of the environment, or the only one."""
    keys = config.access.keys if config.access else {}
    if name is None:
        if ADMIN_KEY_NAME in keys:
            return ADMIN_KEY_NAME
        if not config.access or os.environ.get(KEY_VARIABLE):
            return None
        usable = [each for each, settings in keys.items() if not settings.metrics]
        name = usable[0] if len(usable) == 1 else None
    if name is None and not keys:
        fail(
            f"The config has no key to act with. Make one with `toolway key add NAME`, "
            f"and set {KEY_VARIABLE} to it or to a token."
        )
    if name not in keys:
        problem = "Choose a key with --key NAME" if name is None else f"No key is named [{name}]"
        fail(f"{problem}; the config has: {', '.join(keys) or 'none'}. Or set {KEY_VARIABLE}.")
    return name


def pick_key(config: Config, name: str | None) -> str | None:
    """The bearer token of ``pick_key_name``, or else the one that the person's own clients use."""
    if (name := pick_key_name(config, name)) is None or not config.access:
        return os.environ.get(KEY_VARIABLE) if config.access else None
    check_enabled(config, name)
    if not has_key(config, name):
        fail(f"The config holds only the hash of {name}'s key; set {KEY_VARIABLE} to that key.")
    settings = config.access.keys[name]
    return os.environ[KEY_VARIABLE] if settings.is_hash else settings.key


def check_enabled(config: Config, key_name: str) -> None:
    for kind, disabled, reason in config.origin.disabled:
        if (kind, disabled) == ("key", key_name):
            fail(reason)


def has_key(config: Config, name: str | None) -> bool:
    """False if the config holds only this key's hash, and the environment does not hold the key."""
    if not (config.access and name and (settings := config.access.keys[name]).is_hash):
        return True
    return settings.digest == digest_of(os.environ.get(KEY_VARIABLE, ""))
