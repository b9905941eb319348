"""Wraps one child's command in a sandbox or a shield, and keeps what that needs while the child runs."""

import asyncio
import os
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import structlog

from gateway.config.sandbox import GatewayPrivacy, SandboxSettings
from gateway.protocol.errors import Unavailable
from gateway.sandbox import launcher, mechanisms, seccomp
from gateway.sandbox.files import Grants, check_listed, is_within, real, runtime_paths, system_paths
from gateway.sandbox.hosts import AllowList, stand_ins
from gateway.sandbox.installers import Installer
from gateway.sandbox.mechanisms import Step
from gateway.sandbox.proxy import PROXY_ADDRESS, Proxy
from gateway.tasks import Tasks

log = structlog.get_logger()

NO_MECHANISM = (
    "this system cannot enforce its `sandbox`, which needs Linux on x86-64 or ARM64, with either bubblewrap "
    "and user namespaces or Landlock (Linux 6.2)"
)
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_DESKTOP_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "DBUS_SESSION_BUS_ADDRESS")
# These name folders of the gateway's user, which a sandbox replaces with the private home.
_USER_FOLDERS = (
    "XDG_RUNTIME_DIR",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "NPM_CONFIG_CACHE",
    "UV_CACHE_DIR",
)


@dataclass(frozen=True)
class Command:
    """A server's command, as it would be started with no wrapper."""

    arguments: list[str]
    environment: Mapping[str, str]
    cwd: Path


# The arguments and the environment of a process, and the descriptors that it must inherit.
Launch = tuple[list[str], dict[str, str], tuple[int, ...]]


class Wrapper:
    """What the stdio transport knows of a child's confinement. One object serves one process."""

    def __init__(self) -> None:
        self._until_started, self._until_closed = ExitStack(), ExitStack()

    async def wrap(self, arguments: list[str], environment: dict[str, str], cwd: Path) -> Launch:
        """The command to start instead. Raises ``Unavailable`` if the confinement cannot be enforced."""
        command = Command(arguments, environment, cwd)
        # A start that is cancelled still waits for the thread, so that `close` finds all that it made.
        preparing = asyncio.ensure_future(asyncio.to_thread(self._steps_for, command))
        try:
            await asyncio.wait([preparing])
        finally:
            await asyncio.gather(preparing, return_exceptions=True)
        try:
            if not (steps := preparing.result()):
                return arguments, environment, ()
            arguments, plan = self._until_started.enter_context(mechanisms.launch_command(steps))
        except OSError as error:
            raise Unavailable(f"its sandbox cannot be prepared: {error}") from None
        return arguments, mechanisms.launcher_environment(), (plan.fileno(), *self._descriptors())

    def _steps_for(self, command: Command) -> list[Step]:
        raise NotImplementedError

    def _descriptors(self) -> tuple[int, ...]:
        return ()

    def started(self, pid: int) -> None:
        self._until_started.close()

    def answered(self) -> None:
        """The server has written its first message, so it is installed."""

    def is_outdated(self) -> bool:
        """Whether ``update`` must be awaited before the server is sent a request."""
        return False

    async def update(self) -> None: ...

    def explain_failure(self, since: float) -> str:
        """A sentence on what was refused since this reading of ``time.monotonic``, or nothing."""
        return ""

    async def close(self) -> None:
        self._until_started.close()
        await asyncio.to_thread(self._until_closed.close)

    def _temporary_folder(self, parent: Path) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="tmp-", dir=parent, ignore_cleanup_errors=True)
        return Path(self._until_closed.enter_context(folder))


class Sandbox(Wrapper):
    """Gives a server the runtime, a private home, and the listed folders and hosts, and nothing else.

    The launcher hands the gateway one kind of descriptor over a socket pair. Under bubblewrap these are
    listeners inside the sandbox's network namespace, and under Landlock the source of intercepted
    ``connect`` calls. Either way each connection ends at this sandbox's ``Proxy``, and no relay process runs.
    """

    def __init__(
        self,
        upstream: str,
        settings: SandboxSettings,
        privacy: GatewayPrivacy,
        folder: Path,
        caller_dir: Path | None,
    ) -> None:
        """``folder`` belongs to this upstream and caller, and keeps the private home between starts."""
        super().__init__()
        self._upstream, self._settings, self._privacy = upstream, settings, privacy
        self._folder, self._caller_dir = folder, caller_dir
        self._stand_ins = {PROXY_ADDRESS: PROXY_ADDRESS[0], **stand_ins(settings.host_rules)}
        self._loop, self._tasks = asyncio.get_running_loop(), Tasks()
        self._ours, self._theirs = socket.socketpair()
        self._until_closed.enter_context(self._ours)
        self._until_started.enter_context(self._theirs)
        self._watched: list[int] = []
        self._installer: Installer | None = None
        self._proxy: Proxy | None = None

    def _descriptors(self) -> tuple[int, ...]:
        return (self._theirs.fileno(),)

    def _steps_for(self, command: Command) -> list[Step]:
        if (mechanism := mechanisms.sandbox_mechanism()) is None:
            raise Unavailable(NO_MECHANISM)
        self._privacy.state_dir.mkdir(0o700, parents=True, exist_ok=True)
        home = self._folder / "home"
        home.mkdir(0o700, parents=True, exist_ok=True)
        scratch = self._temporary_folder(self._folder)
        program = Path(command.arguments[0])
        installer = Installer.behind(program, command.environment)
        # The installer is also run outside the sandbox, so it must not be one that the server can change.
        if installer and not is_within(real(installer.program), map(real, self._settings.write)):
            self._installer = installer
        programs = [program, *(installer.programs() if installer else [])]
        grants = self._grants(programs, command.environment, [home, scratch])
        environment = _inside(command.environment, grants, home, scratch)
        environment = (installer.copy_settings(scratch) if installer else {}) | environment
        channel = self._theirs.fileno()
        if mechanism == "Landlock":
            return mechanisms.landlock_steps(command.arguments, environment, grants, channel)
        names = {address: host for (address, _), host in self._stand_ins.items() if host != address}
        names |= {"127.0.0.1": "localhost"}
        (scratch / "hosts").write_text("".join(f"{address} {host}\n" for address, host in names.items()))
        listen = ("listen", channel, list(self._stand_ins))
        return mechanisms.bubblewrap_steps(
            command.arguments, environment, real(command.cwd), grants, scratch / "hosts", listen
        )

    def _grants(self, programs: list[Path], environment: Mapping[str, str], private: list[Path]) -> Grants:
        own = [*private, *filter(None, [self._caller_dir])]
        hidden = [real(path) for path in (*self._privacy.files, self._privacy.state_dir)]
        check_listed(self._settings.read, self._settings.write, list(map(real, own)), hidden)
        runtime = [path for program in programs for path in runtime_paths(program, environment["PATH"])]
        grants = Grants()
        for path in dict.fromkeys([*system_paths(environment), *runtime, *self._settings.read]):
            grants.add(path, hidden, writable=False)
        for path in self._settings.write:
            grants.add(path, hidden, writable=True)
        for path in own:
            grants.add(path, [], writable=True)
        return grants

    async def wrap(self, arguments: list[str], environment: dict[str, str], cwd: Path) -> Launch:
        wrapped = await super().wrap(arguments, environment, cwd)
        installer = self._installer
        # It is asked while the server starts, so that the answer is ready when the first request comes.
        asking = self._tasks.spawn(installer.registries()) if installer else None
        self._proxy = Proxy(
            self._upstream,
            AllowList(self._settings.host_rules, self._privacy.port),
            _proxies_in(environment),
            asking,
        )
        self._watch(self._ours.fileno(), self._receive_descriptor, self._proxy)
        return wrapped

    def _watch(self, descriptor: int, *callback: Any) -> None:
        self._watched.append(descriptor)
        self._loop.add_reader(descriptor, *callback)

    def _receive_descriptor(self, proxy: Proxy) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._ours, 1, 1, socket.MSG_CMSG_CLOEXEC)
        if not data:
            self._loop.remove_reader(self._ours.fileno())
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                listener = self._until_closed.enter_context(socket.socket(fileno=descriptor))
                listener.setblocking(False)
                self._watch(descriptor, self._accept, listener, proxy)
            else:
                self._until_closed.callback(os.close, descriptor)
                self._watch(descriptor, self._answer_connect, descriptor, proxy)

    def _accept(self, listener: socket.socket, proxy: Proxy) -> None:
        address, port = listener.getsockname()[:2]
        try:
            proxy.serve(listener.accept()[0], self._stand_ins[address, port], port)
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:  # Without a pause, a lack of descriptors would keep the loop spinning.
            log.warning("sandbox.accept_failed", upstream=self._upstream, error=str(error))
            self._loop.remove_reader(listener.fileno())
            self._tasks.spawn(self._accept_later(listener, proxy))

    async def _accept_later(self, listener: socket.socket, proxy: Proxy) -> None:
        await asyncio.sleep(1)
        self._loop.add_reader(listener.fileno(), self._accept, listener, proxy)

    def _answer_connect(self, descriptor: int, proxy: Proxy) -> None:
        if not seccomp.answer_connect(descriptor, proxy.admits_direct, proxy.serve):
            self._loop.remove_reader(descriptor)

    def answered(self) -> None:
        if self._proxy:
            self._proxy.end_installation()

    def explain_failure(self, since: float) -> str:
        if not (refused := self._proxy and self._proxy.refused_since(since)):
            return ""
        hosts = ", ".join(refused)
        return f"The sandbox refused a connection to {hosts}, which `sandbox.network` does not list."

    async def close(self) -> None:
        for descriptor in self._watched:
            self._loop.remove_reader(descriptor)
        try:
            if self._proxy:
                await self._proxy.close()
            await self._tasks.cancel()
        finally:
            await super().close()


def _proxies_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name.lower().removesuffix("_proxy"): value
        for name, value in sorted(environment.items())  # Lower case comes last, and wins.
        if name.upper() in _PROXY_VARIABLES
    }


def _inside(outside: Mapping[str, str], grants: Grants, home: Path, scratch: Path) -> dict[str, str]:
    """The environment that a server gets in its sandbox."""
    environment = {
        name: value
        for name, value in outside.items()
        if name.upper() not in (*_PROXY_VARIABLES, *_DESKTOP_VARIABLES)
        and (name.upper() not in _USER_FOLDERS or is_within(real(Path(value)), grants.write))
    }
    for name, folder in (("HOME", home), ("TMPDIR", scratch)):
        if not is_within(real(Path(outside.get(name, "/"))), grants.write) or outside[name] == os.getenv(
            name
        ):
            environment[name] = str(folder)
    folders = outside["PATH"].split(os.pathsep)
    environment["PATH"] = os.pathsep.join(folder for folder in folders if grants.covers(Path(folder)))
    proxy = "http://{}:{}".format(*PROXY_ADDRESS)
    environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), proxy)
    return environment | {"NODE_USE_ENV_PROXY": "1"}


class Shield(Wrapper):
    """Leaves a server all that it had, except the gateway's files and other processes' environments.

    With namespaces, a mount covers each hidden file. Linux drops that mount when the file is replaced,
    which is how editors save. So the files are looked at before each request, and covered again if need be.
    """

    def __init__(self, privacy: GatewayPrivacy, caller_dir: Path | None) -> None:
        super().__init__()
        self._privacy, self._caller_dir = privacy, caller_dir
        self._covered: list[str] = []
        self._versions: list[tuple[int, int] | None] = []
        self._updating = asyncio.Lock()
        self._pid, self._unchanged_until = 0, 0.0

    def _steps_for(self, command: Command) -> list[Step]:
        if (mechanism := mechanisms.shield_mechanism()) is None:
            warn_of_no_shield()
            hide_own_environment()
            return []
        with suppress(OSError):  # It must exist before it can be covered. A read-only folder never will.
            self._privacy.state_dir.mkdir(0o700, parents=True, exist_ok=True)
        files, state_dir = list(map(real, self._privacy.files)), real(self._privacy.state_dir)
        own = [real(self._caller_dir)] if self._caller_dir else []
        if is_within(real(command.cwd), [state_dir]) and not is_within(real(command.cwd), own):
            raise Unavailable(
                f"its cwd lies in `state_dir`, {state_dir}, which servers cannot read when auth is on; "
                "give `state_dir` a folder of its own, or say `sandbox: false`"
            )
        environment = dict(command.environment)
        if mechanism == "namespaces":
            self._covered = list(map(str, self._privacy.files))
            self._versions = self._current_versions()
            steps = mechanisms.namespace_shield_steps(files, state_dir if state_dir.is_dir() else None, own)
        else:
            steps = mechanisms.landlock_shield_steps(self._all_but([*files, state_dir], own, environment))
        return [*steps, ("execute", command.arguments, environment)]

    def _all_but(self, hidden: list[Path], own: list[Path], environment: dict[str, str]) -> Grants:
        """Landlock allows no new entry in a folder above a hidden path, so the usual ones are made first."""
        home, temporary = Path(environment.get("HOME", "/")), Path(environment.get("TMPDIR", "/tmp"))
        if home != Path("/") and any(is_within(path, [real(home)]) for path in hidden):
            for name in (".cache", ".config", ".local", ".npm"):
                with suppress(OSError):
                    (home / name).mkdir(exist_ok=True)
        if any(is_within(path, [real(temporary)]) for path in hidden):
            environment["TMPDIR"] = str(self._temporary_folder(temporary))
        grants = Grants(write=list(own))
        grants.add(Path("/"), hidden, writable=True)
        return grants

    def started(self, pid: int) -> None:
        super().started(pid)
        self._pid = pid

    def _current_versions(self) -> list[tuple[int, int] | None]:
        return [_version_of(path) for path in self._covered]

    def is_outdated(self) -> bool:
        if not self._covered or (now := time.monotonic()) < self._unchanged_until:
            return False
        if self._current_versions() != self._versions:
            return True
        # A request takes about this long to reach the server anyway, so a burst of them shares one look.
        self._unchanged_until = now + 0.001
        return False

    async def update(self) -> None:
        async with self._updating:
            if (versions := self._current_versions()) == self._versions:
                return
            steps = [("join_namespaces", self._pid), ("cover_files", self._covered)]
            if failure := await asyncio.to_thread(mechanisms.try_steps, steps):
                raise Unavailable(f"the changed config cannot be hidden from it: {failure}")
            self._versions = versions


def _version_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs on every call)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


@cache
def warn_of_no_shield() -> None:
    log.warning("sandbox.no_shield", reason="this system has neither user namespaces nor Landlock")


def hide_own_environment() -> None:
    """Close this process's ``/proc`` entries to an unconfined child, unless that child is root."""
    if sys.platform == "linux":
        launcher.call("prctl", 4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
