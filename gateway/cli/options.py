"""What several commands share: their options, and how they fail."""

import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn
from urllib.parse import quote

import typer

from gateway.config import Config, ConfigError, load_config
from gateway.config.endpoint import unsafe_because
from gateway.config.load import ADMIN_KEY_NAME
from gateway.telemetry.redaction import hide, redact

DEFAULT_CONFIG = Path("config.yaml")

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


def printable(text: str) -> str:
    """Text from a peer or a file, which must not show a secret or drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in redact(text))


def fail(message: str) -> NoReturn:
    print(printable(message), file=sys.stderr)
    raise typer.Exit(1)


def load(path: Path, **how: Any) -> Config:
    """``load_config``, for a command: a mistake in the file ends it."""
    try:
        config = load_config(path, **how)
    except ConfigError as error:
        fail(str(error))
    hide(config.secrets, lasting=True)
    return config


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


def pick_key(config: Config, name: str | None) -> str | None:
    """The key to act with: the one named, or else the admin key of the environment, or the only one."""
    keys = config.access.keys if config.access else {}
    if name is None:
        if not config.access:
            return None
        usable = [each for each, settings in keys.items() if not settings.metrics]
        name = ADMIN_KEY_NAME if ADMIN_KEY_NAME in keys else usable[0] if len(usable) == 1 else None
    if name not in keys:
        problem = "Choose a key with --key NAME" if name is None else f"No key is named [{name}]"
        fail(f"{problem}; the config has: {', '.join(keys) or 'none'}")
    for kind, disabled, reason in config.origin.disabled:
        if (kind, disabled) == ("key", name):
            fail(reason)
    return keys[name].key
