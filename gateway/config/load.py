"""From a file to a checked ``Config``, or to errors that give the file, the line and the fix."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.config import rules
from gateway.config.document import ConfigError, Document, Location, is_false, map_strings, read_config
from gateway.config.keys import new_key
from gateway.config.models import Config, Disabled, Origin
from gateway.config.sources import Sources
from gateway.config.variables import NoValue, expand

ADMIN_KEY_NAME = "TOOLWAY_KEY"
ENCRYPTION_KEY_NAME = "TOOLWAY_ENCRYPTION_KEY"

_SERVER_SECTIONS = ("redis", "telemetry")  # Only a process that serves needs these.
_EXPECTED = {
    "tuple_type": "expected a list, such as [a, b]",
    "list_type": "expected a list, such as [a, b]",
    "dict_type": "expected `key: value` pairs",
    "model_type": "expected `key: value` pairs",
    "string_type": "expected text; put quotes around it",
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "path_type": "expected a path",
    "too_short": "cannot be empty",
    "string_too_short": "cannot be empty",
    "greater_than_equal": "expected at least {ge}",
    "less_than_equal": "expected at most {le}",
    "missing": "is required",
}
# Keys that come along when an entry is pasted from a client's list.
_CLIENT_KEYS = {"type": "the transport is detected, so remove it", "disabled": "write `enabled: false`"}
# The steps that pydantic adds to a location, for a mapping's key and for the branches of a union.
_OWN_STEP = re.compile(r"\[(key|on|off)\]|(literal|function-\w+|tuple)\[.*\]")


def load_config(
    path: Path,
    *,
    host: str | None = None,
    port: int | None = None,
    environ: Mapping[str, str] = os.environ,
    content: bytes | None = None,
    disable_unset: bool = False,
    needs: Callable[[Location], bool] = lambda _: True,
    before_reading: Callable[[Path], None] = lambda _: None,
) -> Config:
    """Read and check the file, or a draft of its ``content``.

    With ``disable_unset``, a variable without a value disables the key or upstream that uses it, and the
    rest of the file still applies. A reload needs that, since the same edit may revoke another key.

    A command that uses only some keys, upstreams or ``_SERVER_SECTIONS`` says which with ``needs``. Any
    other that holds a variable is left out, so its secrets are never asked for.
    """
    document = read_config(path, content)
    sources = Sources(path.absolute().parent, environ, document.data.get("secret_commands"), before_reading)
    data, disabled = _expanded(document, sources, disable_unset, needs)
    for problem in rules.misplaced_blanks(data):
        document.report(*problem)
    document.raise_problems()

    _add_outside_settings(data, {"host": host, "port": port}, sources)
    origin = Origin(path.absolute(), sources.used, disabled, tuple(sources.files))
    try:
        config = Config.model_validate(data, context={"folder": origin.path.parent, "origin": origin})
    except ValidationError as invalid:
        for error in invalid.errors():
            # Of `prefix` and `roots`, which also take one fixed word, the other branch says more.
            if not str(error["loc"][-1]).startswith("literal["):
                document.report(*explain(error))
        raise document.error() from None
    for problem in rules.conflicts(config, data["upstreams"]):
        document.report(*problem)
    document.raise_problems()
    return config


def _expanded(
    document: Document, sources: Sources, disable_unset: bool, needs: Callable[[Location], bool]
) -> tuple[dict[str, Any], tuple[Disabled, ...]]:
    """The document's data with its variables filled in, and the entries that lack one."""
    reasons: dict[Location, str] = {}
    unneeded: set[Location] = set()

    def filled(location: Location, text: str) -> str:
        entry = _entry_at(location)
        if location[0] == "secret_commands":
            return text  # A command's variables are filled in only if it is run.
        if entry and "${" in text and not needs(entry):
            unneeded.add(entry)
            return ""
        try:
            return expand(text, sources.value)
        except ValueError as error:
            for message in error.args:
                if location[:2] == (
                    "auth",
                    "keys",
                ):  # A default would be a key, whatever the variable's name.
                    message = message.partition(", or give a default")[0]
                if disable_unset and entry and len(entry) > 1 and isinstance(error, NoValue):
                    reasons.setdefault(entry, document.describe(location, message))
                else:
                    document.report(location, message)
            return ""

    data = dict(document.data)
    if isinstance(data.get("upstreams"), dict):
        data["upstreams"] = upstreams = dict(data["upstreams"])
        for name, settings in upstreams.items():
            switch = settings.get("enabled") if isinstance(settings, dict) else None
            if is_false(map_strings(switch, filled, ("upstreams", name, "enabled"))):
                upstreams[name] = {"enabled": False}  # Its variables need not be set.
    data = map_strings(data, filled)
    for entry in unneeded | reasons.keys():
        _leave_out(data, entry)
    return data, tuple(
        Disabled("upstream" if section == "upstreams" else "key", str(name), reason)
        for (section, *_, name), reason in reasons.items()
    )


def _entry_at(location: Location) -> Location | None:
    """The upstream, key or section that a value belongs to, if that can be left out by itself."""
    for section in (("upstreams",), ("auth", "keys")):
        name = location[len(section) : len(section) + 1]
        if location[: len(section)] == section and name and isinstance(name[0], str):
            return section + name
    return location[:1] if location[0] in _SERVER_SECTIONS else None


def _leave_out(data: dict[str, Any], entry: Location) -> None:
    match entry:
        case ("upstreams", name):
            data["upstreams"][name] = {"enabled": False}
        case ("auth", "keys", name):
            # Removing the last key would leave no `auth`, so the name keeps a key that nobody knows.
            keys = data["auth"]["keys"]
            metrics = isinstance(keys[name], dict) and keys[name].get("metrics")
            keys[name] = {"key": new_key(), "allow": [], "metrics": metrics or False}
        case (str(section),):
            del data[section]


def _add_outside_settings(data: dict[str, Any], flags: dict[str, Any], sources: Sources) -> None:
    try:
        state_dir, key = sources.variable("TOOLWAY_STATE_DIR"), sources.variable(ADMIN_KEY_NAME)
        model = sources.variable("TOOLWAY_SEARCH_MODEL")
        encryption_key = sources.variable(ENCRYPTION_KEY_NAME)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if model and isinstance(tool_search := data.setdefault("tool_search", {}), dict):
        tool_search.setdefault("model", model)
    if isinstance(server := data.setdefault("server", {}), dict):
        server |= {name: value for name, value in flags.items() if value is not None}
        if state_dir:
            server.setdefault("state_dir", state_dir)
        if encryption_key:
            server.setdefault("encryption_key", encryption_key)
    if key is None:
        return
    if not key.strip():
        raise ConfigError(f"{ADMIN_KEY_NAME} is empty; give it a value, or unset it")
    if data.get("auth", "none") == "none":
        data["auth"] = {}
    if isinstance(data["auth"], dict) and isinstance(keys := data["auth"].setdefault("keys", {}), dict):
        keys[ADMIN_KEY_NAME] = {"key": key, "admin": True}


def explain(error: ErrorDetails) -> tuple[Location, str]:
    location = tuple(step for step in error["loc"] if not _OWN_STEP.fullmatch(str(step)))
    if error["type"] in _EXPECTED:
        return location, _EXPECTED[error["type"]].format_map(error.get("ctx", {}))
    if error["type"] != "extra_forbidden":
        return location, error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if location[0] == "upstreams" and len(location) == 3 and location[2] in _CLIENT_KEYS:
        return location, f"unknown key; {_CLIENT_KEYS[str(location[2])]}"
    valid = _keys_at(location[:-1])
    if nearest := difflib.get_close_matches(str(location[-1]).lower(), valid, 1, 0.5):
        return location, f"unknown key; did you mean `{nearest[0]}`?"
    return location, f"unknown key; the valid ones are: {', '.join(valid)}"


def _keys_at(location: Location) -> list[str]:
    model: type[BaseModel] = Config
    steps = iter(location)
    for step in steps:
        annotation = model.model_fields[str(step)].annotation
        model = model_in(annotation) or model
        if getattr(annotation, "__origin__", None) in (dict, tuple):
            next(steps, None)
    return list(model.model_fields)


def model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(model_in, get_args(annotation))), None)
