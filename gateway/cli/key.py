"""``toolway key``."""

import re
from enum import StrEnum
from typing import Annotated, Any

import typer

from gateway.cli import options
from gateway.config import ConfigError
from gateway.config.keys import hash_of, new_key
from gateway.config.load import ADMIN_KEY_NAME
from gateway.importer.editing import ConfigFile


class Action(StrEnum):
    ADD = "add"
    REMOVE = "remove"


def command(
    action: Annotated[Action, typer.Argument(metavar="add|remove")],
    name: Annotated[str, typer.Argument(help="The caller's name.")],
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    allow: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Allow only these.")] = None,
    deny: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Refuse these.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Offer read-only tools alone.")] = False,
    admin: Annotated[bool, typer.Option("--admin", help="May open the console.")] = False,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Replace the caller's key, and keep their settings and state.")
    ] = False,
) -> None:
    """Add a caller and print their new key, or remove one. The config gets only the key's hash."""
    given = {"allow": allow, "deny": deny, "read_only": read_only, "admin": admin}
    grant = {setting: value for setting, value in given.items() if value}
    if action is Action.REMOVE and (grant or rotate):
        options.fail("`key remove` takes only a name.")
    if name == ADMIN_KEY_NAME:
        options.fail(f"{ADMIN_KEY_NAME} comes from the environment; change it there.")
    try:
        file = ConfigFile(path, must_exist=True)
        if action is Action.ADD:
            _add(file, name, grant, rotate)
        else:
            _remove(file, name)
    except ConfigError as error:
        options.fail(str(error))


def _add(file: ConfigFile, name: str, grant: dict[str, Any], rotate: bool) -> None:
    if rotate and name not in file.keys:
        options.no_such("key", name, file.keys)
    if rotate and grant:
        options.fail("--rotate keeps the caller's settings; edit those in the config.")
    if name in file.keys and not rotate:
        options.fail(f"{name} already has a key. Replace it with --rotate, or choose another name.")
    if not (rotate or re.fullmatch(r"\w[\w.@+-]{0,63}", name)):
        options.fail(
            "A key's name is 1 to 64 letters, digits and _ . @ + -, and starts with a letter or digit."
        )
    key, was_open = new_key(), not isinstance(file.data.get("auth"), dict)
    if rotate:
        file.replace_key(name, hash_of(key))
    else:
        file.add_key(name, {"key": hash_of(key), **grant} if grant else hash_of(key))
    options.note(f"This is the key of {name}. It is shown only now: {file.path} holds its hash.")
    if was_open:
        options.note("Auth is now on, so every client needs a key. `toolway connect` shows where it goes.")
    print(key)


def _remove(file: ConfigFile, name: str) -> None:
    if name not in file.keys:
        options.no_such("key", name, file.keys)
    file.remove_key(name)
    print(options.printable(f"Removed the key of {name} from {file.path}."))
