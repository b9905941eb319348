"""Finds what this system can enforce, and writes the launcher's steps for each mechanism."""

import marshal
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal

from gateway.config import Config
from gateway.sandbox import launcher, seccomp
from gateway.sandbox.files import Grants, is_within, real, system_paths

# The name of a function in `launcher.py`, followed by its arguments.
Step = tuple[Any, ...]

# Landlock's rights on files, and how many of them each version of its interface knows.
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES, _TRUNCATE, _IOCTL = 1 << 6 | 1 << 11, 1 << 14, 1 << 15
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_RIGHTS_KNOWN = {2: 14, 3: 15, 4: 15}
_TCP, _SIGNALS_AND_ABSTRACT_SOCKETS = 0b11, 0b11

_DAC_OVERRIDE, _EVERY_CAPABILITY = 1 << 1, 2**64 - 1
# CAP_DAC_READ_SEARCH, CAP_SYS_PTRACE, CAP_SYS_ADMIN and CAP_PERFMON let root look past a shield.
_PAST_A_SHIELD = 1 << 2 | 1 << 19 | 1 << 21 | 1 << 38
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_MFD_CLOEXEC = 1


@contextmanager
def launch_command(steps: list[Step]) -> Iterator[tuple[list[str], IO[bytes]]]:
    """The command that takes these steps, and the file that it must inherit.

    The steps include the server's environment, so they are not put in arguments, which anyone can read.
    """
    # The portable Pythons of conda and uv lack `os.memfd_create`.
    with os.fdopen(launcher.call("memfd_create", b"toolway-sandbox", _MFD_CLOEXEC), "w+b") as plan:
        plan.write(marshal.dumps(steps))
        plan.seek(0)
        yield [sys.executable, "-I", "-S", launcher.__file__, str(plan.fileno())], plan


def launcher_environment() -> dict[str, str]:
    """The launcher runs unconfined, so it gets none of the server's variables, such as ``LD_PRELOAD``."""
    return {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}


def try_steps(steps: list[Step]) -> str | None:
    """Run the launcher to its end, and return why it failed, if it did."""
    with launch_command(steps) as (command, plan):
        done = subprocess.run(
            command,
            pass_fds=[plan.fileno()],
            env=launcher_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    if done.returncode == 0:
        return None
    return done.stderr.decode(errors="replace").strip() or f"exit code {done.returncode}"


@cache
def landlock_version() -> int:
    try:
        return launcher.call("syscall", launcher.LANDLOCK_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


@cache
def sandbox_mechanism() -> Literal["bubblewrap", "Landlock"] | None:
    """The stronger mechanism that works here. Only trying it tells, because many things can forbid it."""
    if sys.platform != "linux" or not seccomp.is_supported():
        return None
    if shutil.which("bwrap"):
        grants = Grants()
        for path in system_paths({}):
            grants.add(path, [], writable=False)
        if not try_steps(bubblewrap_steps(["/bin/sh", "-c", ":"], {}, Path("/"), grants, Path(os.devnull))):
            return "bubblewrap"
    # Before version 3, Landlock lets a process empty any file of its user.
    return "Landlock" if landlock_version() >= 3 else None


@cache
def shield_mechanism() -> Literal["namespaces", "Landlock"] | None:
    if sys.platform != "linux":
        return None
    if not try_steps(namespace_shield_steps([Path(launcher.__file__)], None, [])):
        return "namespaces"
    # Before version 2, Landlock forbids every move of a file to another folder.
    return "Landlock" if landlock_version() >= 2 else None


def confinement_of(config: Config) -> dict[str, str]:
    """For each stdio server that is to be confined, the level in force on this system."""
    levels = {}
    for name, upstream in config.upstreams.items():
        if upstream.sandbox:
            levels[name] = f"sandbox: {sandbox_mechanism() or 'cannot be enforced'}"
            if sandbox_mechanism() == "Landlock":
                levels[name] += " (bubblewrap, which is stricter, is missing or may not make namespaces)"
        elif upstream.command and config.access:
            hidden_by = upstream.sandbox is None and shield_mechanism()
            state = f"are hidden by {hidden_by}" if hidden_by else "are NOT hidden from it"
            levels[name] = f"no sandbox; the gateway's files {state}"
    return levels


def bubblewrap_steps(
    command: list[str],
    environment: Mapping[str, str],
    cwd: Path,
    grants: Grants,
    hosts_file: Path,
    listen: Step | None = None,
) -> list[Step]:
    """The launcher makes the network namespace itself, because it can then listen on ports 80 and 443.

    bubblewrap's ``--new-session`` and ``--die-with-parent`` are left out on purpose. The server has no
    terminal, and it must stay in the process group that the gateway signals, in order to stop gracefully.
    """
    options = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--cap-drop", "ALL"]
    if os.geteuid() == 0:
        options += ["--cap-add", "CAP_DAC_OVERRIDE"]  # Root may be given a folder of another user.
    options += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    if os.geteuid() == 0:
        options += ["--ro-bind", "/proc/sys", "/proc/sys"]  # Root can write there with no capability.
    mounts = dict.fromkeys(grants.divided, "--tmpfs") | dict.fromkeys(grants.read, "--ro-bind")
    mounts |= dict.fromkeys(grants.write, "--bind")
    mounted: list[Path] = []
    divided: list[Path] = []
    for path, kind in sorted(mounts.items()):
        if path in (Path("/"), Path("/dev")) or is_within(path, [Path("/proc")]):
            continue  # The sandbox has its own.
        if is_within(path, mounted) and (kind != "--bind" or is_within(path.parent, grants.write)):
            continue
        if kind == "--bind" and path.is_char_device():
            kind = "--dev-bind"
        options += [kind, str(path)] if kind == "--tmpfs" else [kind, str(path), str(path)]
        (divided if kind == "--tmpfs" else mounted).append(path)
    for link, target in grants.links.items():
        if not is_within(link, mounted):
            options += ["--symlink", str(target), str(link)]
    options += ["--ro-bind", str(hosts_file), "/etc/hosts", "--dir", str(cwd), "--chdir", str(cwd)]
    # A write to a folder that exists only in the sandbox must fail, or the data would be lost in silence.
    for path in (*divided, Path("/")):
        options += ["--remount-ro", str(path)]
    for name, value in environment.items():
        options += ["--setenv", name, value]
    return [
        ("enter_namespaces", launcher.CLONE_NEWNET),
        *([listen] if listen else []),
        ("no_core_dumps",),
        ("no_new_privileges",),
        ("seccomp", seccomp.number_of("seccomp"), seccomp.filter_for_namespaces(), None),
        ("execute_bubblewrap", shutil.which("bwrap"), options, command),
    ]


def _file_rights() -> int:
    return (1 << _RIGHTS_KNOWN.get(landlock_version(), 16)) - 1


def landlock_steps(
    command: list[str], environment: Mapping[str, str], grants: Grants, channel: int
) -> list[Step]:
    version = landlock_version()
    handled = (
        _file_rights(),
        _TCP if version >= 4 else 0,
        _SIGNALS_AND_ABSTRACT_SOCKETS if version >= 6 else 0,
    )
    rules = [
        *((str(path), _READ) for path in (*grants.read, "/proc", real(Path("/etc/hosts")))),
        *((str(path), _file_rights() & ~_MAKE_DEVICES) for path in grants.write),
        *((str(path), _READ_DIR) for path in grants.divided),
        *((device, _READ_FILE | _WRITE_FILE | _TRUNCATE | _IOCTL) for device in _DEVICES),
    ]
    return [
        ("no_core_dumps",),
        ("no_new_privileges",),
        ("landlock", handled, rules),
        ("drop_capabilities", _EVERY_CAPABILITY & ~_DAC_OVERRIDE),
        ("seccomp", seccomp.number_of("seccomp"), seccomp.filter_for_landlock(), channel),
        ("execute", command, dict(environment)),
    ]


def namespace_shield_steps(files: list[Path], state_dir: Path | None, own: list[Path]) -> list[Step]:
    """A process in a user namespace of its own also cannot read the environment of any outside it."""
    return [
        ("enter_namespaces", launcher.CLONE_NEWNS),
        ("cover_files", list(map(str, files))),
        *([("cover_folder", str(state_dir), list(map(str, own)))] if state_dir else []),
        ("drop_capabilities", _PAST_A_SHIELD),
    ]


def landlock_shield_steps(grants: Grants) -> list[Step]:
    """Landlock cannot deny one path, so everything beside the hidden paths is granted instead."""
    rights = _file_rights() & ~(_READ_DIR | _IOCTL)
    return [
        ("no_new_privileges",),
        ("landlock", (rights, 0, 0), [(str(path), rights) for path in grants.write]),
        ("drop_capabilities", _PAST_A_SHIELD),
    ]
