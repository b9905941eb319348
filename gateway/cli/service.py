"""``toolway service``."""

import os
import plistlib
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from gateway.cli import options
from gateway.config import Config
from gateway.config.load import ADMIN_KEY_NAME, ENCRYPTION_KEY_NAME
from gateway.config.sources import ENV_FILE, Sources

_SET_BY_THE_SYSTEM = {"HOME", "USER", "LOGNAME", "SHELL", "PATH", "TMPDIR", "XDG_RUNTIME_DIR"}
# A service gets none of the shell's variables. These hold no secret, and servers need them.
_COPIED = (
    "PATH",
    "LANG",
    "TOOLWAY_STATE_DIR",
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "NO_PROXY",
    "no_proxy",
)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_STOP_MARGIN_SECONDS = 15


class Service(NamedTuple):
    """Where the system's service manager keeps one service, and the commands that control it."""

    file: Path
    start: str
    stop: str
    logs: str


def command(
    action: Annotated[
        Literal["install", "uninstall"], typer.Argument(help="Write the service, or delete it.")
    ],
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    name: Annotated[str, typer.Option(help="The service's name, to run several configs.")] = "toolway",
) -> None:
    """Write a systemd user unit, or a launchd agent on macOS, that keeps the gateway running."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        options.fail("A service's name is letters, digits, _, . or -.")
    service = _launchd_service(name) if sys.platform == "darwin" else _systemd_service(name)
    try:
        print(_install(service, name, path) if action == "install" else _uninstall(service))
    except OSError as error:
        options.fail(f"{service.file}: {error.strerror}")


def _install(service: Service, name: str, path: Path) -> str:
    config = options.load(path)
    _refuse_shell_variables(config)
    marker = f"Written by toolway service install, for config {config.fingerprint}"
    if service.file.exists() and marker.encode() not in service.file.read_bytes():
        options.fail(f"{service.file} is not this config's service. Choose another --name, or delete it.")
    environment = {each: os.environ[each] for each in (*_COPIED, *_PROXIES) if each in os.environ}
    words = [options.PROGRAM, "serve", "-c", str(config.origin.path)]
    stop_seconds = round(config.server.drain_timeout) + _STOP_MARGIN_SECONDS
    if sys.platform == "darwin":
        _log_file(name).parent.mkdir(parents=True, exist_ok=True)
        content = _launchd_agent(name, marker, words, environment, stop_seconds)
    else:
        content = _systemd_unit(marker, words, environment, stop_seconds)
    service.file.parent.mkdir(parents=True, exist_ok=True)
    service.file.touch(0o600)  # A proxy's URL may hold a password.
    service.file.write_bytes(content)
    steps = f"Start it, now and at each login:\n  {service.start}\nIts log:\n  {service.logs}"
    return f"Wrote {service.file}.\n{steps}"


def _uninstall(service: Service) -> str:
    if not service.file.exists():
        options.fail(f"There is no {service.file}.")
    if b"Written by toolway service install" not in service.file.read_bytes():
        options.fail(f"{service.file} was not written by this command, so it was left as it is.")
    service.file.unlink()
    (service.file.parent / "default.target.wants" / service.file.name).unlink(missing_ok=True)
    return f"Deleted {service.file}. If it is running, stop it:\n  {service.stop}"


def _refuse_shell_variables(config: Config) -> None:
    """Without them the service would not start, or would start without its admin key and so without auth."""
    env_file = Sources(config.origin.path.parent, {})
    used = {*config.origin.variables, ADMIN_KEY_NAME, ENCRYPTION_KEY_NAME}
    used -= {*_SET_BY_THE_SYSTEM, *_COPIED, *_PROXIES}
    try:
        missing = sorted(name for name in used if name in os.environ and not env_file.variable(name))
    except ValueError as error:
        options.fail(str(error))
    if missing:
        options.fail(
            f"A service does not see this shell's variables. Put {', '.join(missing)} in "
            f"{config.origin.path.with_name(ENV_FILE)}, and run this again."
        )


def _systemd_service(name: str) -> Service:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Service(
        folder / "systemd" / "user" / f"{name}.service",
        start=f"systemctl --user daemon-reload && systemctl --user enable --now {name}",
        stop=f"systemctl --user stop {name} && systemctl --user daemon-reload",
        logs=f"journalctl --user -u {name} -f",
    )


def _systemd_unit(marker: str, words: list[str], environment: dict[str, str], stop_seconds: int) -> bytes:
    def quoted(text: str) -> str:
        escaped = re.sub(r'["\\\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", text)
        return '"' + escaped.replace("%", "%%") + '"'

    lines = [
        f"# {marker}",
        "[Unit]",
        "Description=Toolway MCP gateway",
        "",
        "[Service]",
        "ExecStart=" + " ".join([quoted(words[0]), *(quoted(word.replace("$", "$$")) for word in words[1:])]),
        "ExecReload=kill -HUP $MAINPID",
        *(f"Environment={quoted(f'{name}={value}')}" for name, value in environment.items()),
        "Restart=on-failure",
        "RestartSec=5",
        "# The gateway lets running calls finish, and then stops its servers itself.",
        "KillMode=mixed",
        f"TimeoutStopSec={stop_seconds}",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return os.fsencode("\n".join(lines) + "\n")


def _log_file(name: str) -> Path:
    return Path.home() / "Library" / "Logs" / f"{name}.log"


def _launchd_service(name: str) -> Service:
    file = Path.home() / "Library" / "LaunchAgents" / f"{name}.plist"
    return Service(
        file,
        start=f"launchctl bootstrap gui/{os.getuid()} {shlex.quote(str(file))}",
        stop=f"launchctl bootout gui/{os.getuid()}/{name}",
        logs=f"tail -f {shlex.quote(str(_log_file(name)))}",
    )


def _launchd_agent(
    name: str, marker: str, words: list[str], environment: dict[str, str], stop_seconds: int
) -> bytes:
    agent = {
        "Label": name,
        "Comment": marker,
        "ProgramArguments": words,
        "EnvironmentVariables": environment,
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ExitTimeOut": stop_seconds,
        "StandardErrorPath": str(_log_file(name)),
    }
    return plistlib.dumps(agent)
