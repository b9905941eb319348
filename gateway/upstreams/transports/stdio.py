"""A child process that speaks one message a line, in a process group and an environment of its own."""

import asyncio
import os
import re
import shutil
import signal
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, cast

import structlog

from gateway.config.secrets import logins_in
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.codec import Json, one_line
from gateway.protocol.errors import Unavailable
from gateway.protocol.framing import Lines, without_terminal_noise
from gateway.telemetry.redaction import hide, redact
from gateway.upstreams.transports.base import Pending, Receiver, Transport

if TYPE_CHECKING:
    from gateway.sandbox.wrapper import Wrapper

log = structlog.get_logger()

GRACE = 1.0
STDERR_KEPT = 8192
STDERR_SHOWN = 500
MAX_UNREAD_BYTES = 64 * 2**20

# Node's and Python's. They would crowd out the message.
_STACK_FRAME = re.compile(r'^    at .*|^  File ".*(?:\n    .*)*', re.MULTILINE)
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|XDG_(CACHE|CONFIG|DATA|STATE)_HOME"
    r"|(WAYLAND_)?DISPLAY|XAUTHORITY|DBUS_SESSION_BUS_ADDRESS|BROWSER|PLAYWRIGHT_BROWSERS_PATH"
    r"|XDG_(RUNTIME_DIR|SESSION_TYPE|CURRENT_DESKTOP|(CONFIG|DATA)_DIRS)|WSL_(DISTRO_NAME|INTEROP)"
    r"|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
    r"|PIP_(INDEX_URL|EXTRA_INDEX_URL|CERT|TRUSTED_HOST|FIND_LINKS)|NPM_CONFIG_(REGISTRY|CAFILE|CACHE)"
    r"|UV_(INDEX|INDEX_URL|DEFAULT_INDEX|EXTRA_INDEX_URL|FIND_LINKS|NATIVE_TLS|SYSTEM_CERTS|CACHE_DIR)",
    re.IGNORECASE,
)

_WATCHDOG_SCRIPT = """
while read -r line; do groups=$line; done
[ -z "$groups" ] || { kill -s TERM -- $groups; sleep 2; kill -s KILL -- $groups; }
"""


def _environment(settings: UpstreamSettings) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    # An installer that fails quotes the address of its index or proxy.
    if logins := [secret for value in environment.values() for secret in logins_in(value)]:
        hide(logins, lasting=True)
    environment |= settings.env
    # ``uvx`` is installed beside this interpreter.
    environment["PATH"] = environment.get("PATH", os.defpath) + os.pathsep + sysconfig.get_path("scripts")
    return environment


class _Watchdog:
    """Stops the children if the gateway is killed and cannot.

    One shell reads the current process groups from a pipe. The pipe closes when this process ends, in
    whatever way, and the shell then signals the groups that it last read.
    """

    def __init__(self) -> None:
        self._groups: set[int] = set()

    def watch(self, group: int) -> None:
        if not self._groups:
            reading, self._pipe = os.pipe()
            streams = [
                (os.POSIX_SPAWN_DUP2, reading, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ]
            command = ["toolway-watchdog", "-c", _WATCHDOG_SCRIPT]
            self._pid = os.posix_spawn("/bin/sh", command, {}, file_actions=streams, setpgroup=0)
            os.close(reading)
        self._groups.add(group)
        self._tell()

    def forget(self, group: int) -> None:
        self._groups.discard(group)
        self._tell()
        if not self._groups:
            os.close(self._pipe)
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _tell(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._pipe, " ".join(f"-{group}" for group in self._groups).encode() + b"\n")


watchdog = _Watchdog()


class StdioTransport(Transport, asyncio.SubprocessProtocol):
    """Owns one child process from its start to its end, together with every process that the child starts."""

    def __init__(
        self, name: str, settings: UpstreamSettings, wrapper: "Wrapper | None", receiver: Receiver
    ) -> None:
        self._wrapper = wrapper
        self._name, self._settings, self._receiver = name, settings, receiver
        self._lines = Lines(settings.max_message_bytes)
        self._stderr = b""
        self._starting: asyncio.Task[object] | None = None
        self._process: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._called = False
        self._pauses = 0
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes] = []

    async def open(self) -> None:
        settings, environment = self._settings, _environment(self._settings)
        command = os.path.expanduser(settings.command or "")  # noqa: ASYNC240, PTH111
        if not settings.cwd.is_dir():
            raise Unavailable(f"its cwd, {settings.cwd}, is not a folder")
        program = shutil.which(
            settings.cwd / command if os.sep in command else command, path=environment["PATH"]
        )
        if program is None:
            hint = "; put its arguments in `args`" if " " in command else ""
            raise Unavailable(f"the command `{command}` was not found, or cannot be run{hint}")
        arguments, inherited = [str(program), *settings.args], tuple[int, ...]()
        if self._wrapper:
            arguments, environment, inherited = await self._wrapper.wrap(arguments, environment, settings.cwd)
        self._starting = asyncio.create_task(
            self._loop.subprocess_exec(
                lambda: self,
                *arguments,
                pass_fds=inherited,
                cwd=settings.cwd,
                env=environment,
                start_new_session=True,
            )
        )
        try:
            await asyncio.shield(self._starting)  # Cancelled halfway, a start leaves a zombie.
        except OSError as error:
            raise Unavailable(f"the command `{command}` did not start: {error.strerror}") from None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._group = self._process.get_pid()
        watchdog.watch(self._group)
        if self._wrapper:
            self._wrapper.started(self._group)

    async def send(self, message: Json, headers: Mapping[str, str], pending: Pending | None) -> None:
        if self._stdin.is_closing():
            await self._exits()
            raise Unavailable(self._why_it_ended())
        if self._stdin.get_write_buffer_size() > MAX_UNREAD_BYTES:
            raise Unavailable("its process has stopped reading")
        if self._wrapper and self._wrapper.is_outdated():
            await self._wrapper.update()
        if pending and pending.caller:
            self._called = True
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += one_line(message), b"\n"

    def _flush(self) -> None:
        """Waking the child is the costliest part of a call, so one turn's messages share one write."""
        unsent, self._unsent = self._unsent, []
        if not self._stdin.is_closing():
            self._stdin.write(b"".join(unsent))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            if self._wrapper and b'"jsonrpc"' in data:
                self._wrapper.answered()
            noise = 0
            for line in self._lines.feed(data):
                if b"{" in line:
                    self._receiver.receive(without_terminal_noise(line))
                else:  # Counted and no more, so that a flood of plain text holds nobody up.
                    noise += len(line)
            if noise:
                log.debug("upstream.noise", upstream=self._name, bytes=noise)
        else:
            self._stderr = (self._stderr + data)[-STDERR_KEPT:]
            if not self._settings.is_personal:  # The log cannot know a person's secrets, so as to hide them.
                text = data[-STDERR_KEPT:].decode(errors="replace")
                log.debug("upstream.stderr", upstream=self._name, text=text)

    @contextmanager
    def paused(self) -> Iterator[None]:
        assert self._process
        stdout = cast(asyncio.ReadTransport, self._process.get_pipe_transport(1))
        self._pauses += 1
        if self._pauses == 1 and not stdout.is_closing():
            stdout.pause_reading()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and not stdout.is_closing():
                stdout.resume_reading()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd in (0, 1):
            self._report_end(after=0.25)  # Its exit status, which says more, usually follows at once.

    def process_exited(self) -> None:
        self._exited.set()
        self._report_end(after=0.02)  # Its last output may still be in the pipes.

    def _report_end(self, after: float) -> None:
        self._loop.call_later(after, lambda: self._receiver.lost(self._why_it_ended()))

    def _why_it_ended(self) -> str:
        code = self._process.get_returncode() if self._process else None
        if code is None:
            reason = "its process closed its pipes"
        else:
            reason = (
                f"its process exited with code {code}" if code >= 0 else f"its process got signal {-code}"
            )
        # Once it has served a call, its stderr may quote someone's arguments.
        tail = "" if self._called else redact(self._stderr.decode(errors="replace")).strip()
        tail = " ".join(_STACK_FRAME.sub("", tail).split())[-STDERR_SHOWN:]
        refused = "" if self._called else self.explain_failure(0)
        return ": ".join(filter(None, (reason, f"{tail} {refused}".strip())))

    def explain_failure(self, since: float) -> str:
        return self._wrapper.explain_failure(since) if self._wrapper else ""

    async def close(self) -> None:
        try:
            await self._stop_process()
        finally:
            if self._wrapper:
                await self._wrapper.close()

    async def _stop_process(self) -> None:
        if self._starting:
            await asyncio.wait([self._starting])
        if self._process is None:
            return
        try:
            self._flush()
            self._stdin.close()
            await self._exits()
            if self._signal(signal.SIGTERM):
                with suppress(TimeoutError):
                    async with asyncio.timeout(GRACE):
                        while self._signal(0):  # noqa: ASYNC110 (nothing announces a group's end)
                            await asyncio.sleep(0.02)
        finally:
            self._signal(signal.SIGKILL)
            watchdog.forget(self._group)
            try:
                await self._exits()
            finally:
                self._process.close()

    async def _exits(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                await self._exited.wait()

    def _signal(self, number: int) -> bool:
        """Whether anything was left in the group."""
        try:
            os.killpg(self._group, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True
