"""``toolway add``."""

import json
import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from rich.console import Console

from gateway.cli import options
from gateway.cli.check import check
from gateway.cli.client import send
from gateway.cli.local import run
from gateway.config import Config, ConfigError
from gateway.config.load import ADMIN_KEY_NAME, explain
from gateway.config.snippets import KEY_VARIABLE
from gateway.config.sources import ENV_FILE, Sources, read_env_file
from gateway.importer.editing import ConfigFile, replace_file
from gateway.importer.entries import Conversion
from gateway.importer.formats import Format
from gateway.importer.importing import refuse_files_and_secrets
from gateway.importer.lists import Entry, parse_file
from gateway.importer.registry import RegistryEntry
from gateway.importer.values import NewVariables
from gateway.importer.versions import pinned
from gateway.network import read_body
from gateway.protocol.codec import parse
from gateway.store.files import keep_out_of_git
from gateway.telemetry.logs import configure_logs

MAX_DOCUMENT_BYTES = 64 * 2**20

_DOCUMENT = re.compile(r"\.(json|ya?ml)$|/servers/.+/versions/[^/]+$", re.I)


@dataclass
class Draft:
    """An upstream that has yet to be tried, and the values that its new variables stand for."""

    settings: dict[str, Any]
    values: dict[str, str] = field(default_factory=dict)


def command(
    name: Annotated[str, typer.Argument(help="A short name, which goes before its tools' names.")],
    source: Annotated[
        list[str], typer.Argument(help="A command after --, a URL, an OpenAPI file, or a server.json.")
    ],
    env: Annotated[
        list[str] | None,
        typer.Option("--env", "-e", metavar="NAME=VALUE", help="A variable, or an input of a server.json."),
    ] = None,
    headers: Annotated[
        list[str] | None,
        typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="A header for each request."),
    ] = None,
    url: Annotated[str | None, typer.Option(help="The API's address, for an OpenAPI file.")] = None,
    oauth: Annotated[bool, typer.Option("--oauth", help="It needs a sign-in with `toolway login`.")] = False,
    remote: Annotated[
        bool, typer.Option("--remote", help="Use a server.json's URL, not its package.")
    ] = False,
    lazy: Annotated[bool, typer.Option("--lazy", help="Run it only while it is in use.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Write it without trying it.")] = False,
    path: options.ConfigPath = options.DEFAULT_CONFIG,
) -> None:
    """Try a server, pin its version, and add it. A secret goes to .env, not into the config.

    \b
    Examples:
      toolway add time -- uvx mcp-server-time
      toolway add docs https://example.com/mcp -H 'Authorization: Bearer ${TOKEN}'
      toolway add pets openapi.yaml --url https://pets.example.com/v1
      toolway add maps server.json
    """
    try:
        file = ConfigFile(path)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", name) or name in ("npx", "uvx"):
            options.fail(
                "Give a name first (letters, digits, _, -), as in: toolway add time -- uvx mcp-server-time"
            )
        if name in file.upstreams:
            options.fail(f"{path} already has {name}. Choose another name, or first: toolway remove {name}")
        given, sent = (
            _pairs(env, "=", "--env takes NAME=VALUE"),
            _pairs(headers, ":", "--header takes 'NAME: VALUE'"),
        )
        draft = _draft(file, name, source, given, sent, url, remote=remote)
        draft.settings |= {key: True for key, chosen in (("oauth", oauth), ("lazy", lazy)) if chosen}
        notes = _pin_version(draft.settings, force=force)
        config = _load(file, name, draft, tried=not force)
        notes += ["It was not tried."] if force else _try(config, name)
        if draft.values:
            _append_to_env_file(path.with_name(ENV_FILE), draft.values)
            notes.append(f"Saved {', '.join(draft.values)} in {ENV_FILE}, which .gitignore lists.")
        file.change_upstreams({name: draft.settings})
    except ConfigError as error:
        options.fail(f"{error}\nNothing was written.")
    if name in config.upstreams and not any(
        name in config.upstreams_of(each) for each in config.endpoints.values()
    ):
        notes.append("To serve it, add it to an endpoint's `upstreams`.")
    print(options.printable("\n".join([f"Added {name} to {path}: {_shown(draft.settings)}", *notes])))


def _pairs(typed: list[str] | None, separator: str, usage: str) -> dict[str, str]:
    parts = [each.partition(separator) for each in typed or ()]
    if any(not name.strip() or not found for name, found, _ in parts):
        options.fail(usage)
    return {name.strip(): value.strip() for name, _, value in parts}


def _draft(
    file: ConfigFile,
    name: str,
    source: list[str],
    env: dict[str, str],
    headers: dict[str, str],
    api_url: str | None,
    *,
    remote: bool,
) -> Draft:
    first, *rest = source
    is_url = "://" in first
    if rest or not (is_url or api_url or _DOCUMENT.search(first)):
        if headers or api_url:
            options.fail("--header and --url do not go with a command; put its own options after --.")
        words = source if rest or os.path.lexists(first) else first.split() or source
        # A relative path means this folder now, and the config's folder later.
        is_local = any(not Path(word).is_absolute() and os.path.lexists(word) for word in words)
        cwd = str(Path.cwd()) if is_local else None
        return _typed(file, name, {"command": words[0], "args": words[1:], "env": env, "cwd": cwd})
    if api_url:
        draft = _typed(file, name, {"url": api_url, "headers": headers, "env": env})
        return Draft(
            {"openapi": first if is_url else _from_config(file, first), **draft.settings}, draft.values
        )
    if not _DOCUMENT.search(first.partition("?")[0]):
        return _typed(file, name, {"url": first, "headers": headers, "env": env})
    document = _read_document(first)
    if document.keys() & {"openapi", "swagger"}:
        options.fail(
            f"{first} describes an API. Give its address with --url, since your credentials are sent there."
        )
    if not document.keys() & {"packages", "remotes", "server"}:
        options.fail(
            f"{first} is neither an OpenAPI file nor a server.json. For a client's list: toolway import FILE"
        )
    return _from_registry(file, name, document, env | headers, remote=remote)


def _from_config(file: ConfigFile, typed: str) -> str:
    if not (path := Path(typed).absolute()).is_file():
        raise ConfigError(f"{typed}: no such file")
    folder = file.path.absolute().parent
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _read_document(place: str) -> dict[str, Any]:
    async def download() -> bytes:
        async with send("GET", options.endpoint_url(place), {}) as response:
            body = await read_body(response.content, MAX_DOCUMENT_BYTES)
        if body is None or response.status != 200:
            raise ConfigError(f"{place}: {'it is too large' if body is None else f'HTTP {response.status}'}")
        return body

    if re.search(r"\.ya?ml(\?|$)", place, re.I) and ("://" in place or Path(place).is_file()):
        return {"openapi": True}  # A server.json is never YAML.
    try:
        with Console(stderr=True).status("Reading"):
            document = parse(run(download())) if "://" in place else parse_file(Path(place))
    except ValueError:
        raise ConfigError(f"{place}: it is not JSON") from None
    return document if isinstance(document, dict) else {}


def _taken_variables(file: ConfigFile) -> set[str]:
    env_file = file.path.with_name(ENV_FILE)
    saved = read_env_file(env_file) if env_file.is_file() else {}
    return {ADMIN_KEY_NAME, KEY_VARIABLE, *file.variables, *saved, *os.environ}


def _typed(file: ConfigFile, name: str, fields: dict[str, Any]) -> Draft:
    """What was typed is converted as a client's entry would be, which takes the secrets out of it."""
    variables = NewVariables(_taken_variables(file))
    entry = Entry(name, fields, Format((), syntax="toolway"))
    try:
        conversion = Conversion(entry, name, variables, file.path.absolute().parent)
    except ValueError:
        options.fail("The command or the URL is empty.")
    if conversion.dropped:
        options.fail("--env does not go with a URL; a server there takes its key with --header.")
    return Draft(conversion.settings, variables.values)


def _from_registry(
    file: ConfigFile, name: str, document: Any, given: dict[str, str], *, remote: bool
) -> Draft:
    try:
        refuse_files_and_secrets(RegistryEntry(document, name, {}, remote=remote).settings)
        entry = RegistryEntry(document, name, given, remote=remote)
    except ValidationError as invalid:
        location, message = explain(invalid.errors()[0])
        raise ConfigError(f"server.json: {'.'.join(map(str, location))}: {message}") from None
    except ValueError as error:
        raise ConfigError(f"server.json: {error}") from None
    if entry.unused:
        raise ConfigError(f"server.json has no input named {', '.join(entry.unused)}")
    if taken := entry.values.keys() & _taken_variables(file):
        raise ConfigError(
            f"The variable {min(taken)} is in use; leave its --env out, or choose another name."
        )
    options.note(f"{name} is: {_shown(entry.settings)}")
    sources, values = Sources(file.path.absolute().parent, os.environ), dict(entry.values)
    missing = {variable: each for variable, each in entry.wanted.items() if not sources.variable(variable)}
    if not sys.stdin.isatty() and missing:
        lines = [f"  {variable}: {each.description}" for variable, each in missing.items()]
        raise ConfigError("\n".join([f"Set these variables, or put them in {ENV_FILE}:", *lines]))
    if sys.stdin.isatty():
        if reused := entry.wanted.keys() - missing.keys():
            options.note(f"It will be given your {', '.join(sorted(reused))}.")
        typer.confirm("Go on?", default=True, abort=True, err=True)
    for variable, each in missing.items():
        values[variable] = typer.prompt(options.printable(each.description), hide_input=each.secret, err=True)
    return Draft(entry.settings, values)


def _pin_version(settings: dict[str, Any], *, force: bool) -> list[str]:
    if "command" not in settings:
        return []
    try:
        with Console(stderr=True).status("Looking up its version"):
            args = pinned(settings["command"], settings.get("args", []))
    except ValueError as error:
        if not force:
            raise ConfigError(f"{error}. With --force, it is added as it is.") from None
        args = None
    if args:
        settings["args"] = args
    if not args and Path(settings["command"]).name in ("npx", "bunx", "uvx", "docker", "podman"):
        return ["Its version is as you gave it. Name an exact one, or it may change at any start."]
    return []


def _load(file: ConfigFile, name: str, draft: Draft, *, tried: bool) -> Config:
    """The config as it will be, with only the new upstream."""
    needed = {("upstreams", name), ("redis",)} if tried else set()
    content = file.with_upstreams({name: draft.settings})
    environ = {**os.environ, **draft.values}
    return options.load(file.path, content=content, needs=needed.__contains__, environ=environ).only([name])


def _try(config: Config, name: str) -> list[str]:
    configure_logs("error", config.telemetry.log_format)
    report = run(check(config, None, {}, whole=False))
    (status,) = report["upstreams"]
    error = status["error"] or ""
    if config.upstreams[name].oauth and "toolway login" in error:
        return [f"Now sign in: toolway login {name}"]
    if status["state"] == "untried":
        return [report["warnings"][0]]
    if status["state"] != "ready":
        advice = "If it needs a sign-in, add --oauth. " if "401" in error else ""
        raise ConfigError(
            f"{name} did not work: {error.rstrip('.')}. {advice}With --force, it is added anyway."
        )
    if held := sum(tool["pinned"] for tool in status["withheld"]):
        return [f"Pins withhold its {held} tools until you run: toolway pin"]
    return [f"It works, and has {status['tools']} {'tool' if status['tools'] == 1 else 'tools'}."]


def _append_to_env_file(path: Path, values: dict[str, str]) -> None:
    quoted = {name: value.replace("\\", "\\\\").replace("'", "\\'") for name, value in values.items()}
    lines = "".join(f"{name}='{value}'\n" for name, value in quoted.items())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        keep_out_of_git(path)
        path.touch(0o600)
        saved = path.read_bytes()
        text = saved.decode(encoding := json.detect_encoding(saved), "surrogateescape")
        separator = "" if not text or text.endswith("\n") else "\n"
        replace_file(path, (text + separator + lines).encode(encoding, "surrogateescape"), lambda _: None)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _shown(settings: dict[str, Any]) -> str:
    return settings.get("url") or shlex.join([settings["command"], *settings.get("args", ())])
