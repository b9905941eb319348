"""A program that confines its own process and then becomes the server.

It is run as ``python -I -S launcher.py FD``. The descriptor holds a marshalled list of steps, each the name
of a function below and its arguments. The gateway decides everything (see ``mechanisms.py``), and this file
only makes the system calls. If one fails, the server is never started.

Its start-up time is added to every confined server's, so it imports nothing of the gateway, and only the
cheapest modules of the standard library.
"""

# Importing pathlib would double the start-up time.
# ruff: noqa: PTH103, PTH109, PTH113, PTH123

import _socket
import ctypes
import marshal
import os
import stat
import struct
import sys

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446

_MS_RDONLY, _MS_NODEV, _MS_REMOUNT, _MS_BIND, _MS_REC = 1, 4, 32, 0x1000, 0x4000
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION = 0x20080522
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1
_SIGPIPE, _SIGXFSZ, _RLIMIT_CORE = 13, 25, 4
_LANDLOCK_FILE_RIGHTS = 0b1100_0000_0000_0111  # The others apply only to folders.

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise ``OSError`` if it fails."""
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, function)(*widened)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def enter_namespaces(kinds: int) -> None:
    """Enter a new user namespace and new namespaces of these kinds, as the same user."""
    user, group = os.geteuid(), os.getegid()
    if user != 0:
        call("unshare", CLONE_NEWUSER | kinds)
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{user} {user} 1")
        _write("/proc/self/gid_map", f"{group} {group} 1")
        return
    # Root keeps its access to other users' files only if every id is mapped, and only a process that has
    # stayed outside the namespace may write such a map.
    waiting, entered = os.pipe()
    if (helper := os.fork()) == 0:
        os.close(entered)
        if os.read(waiting, 1):
            for name in ("uid_map", "gid_map"):
                with open(f"/proc/self/{name}") as ours:
                    ranges = [f"{first} {first} {count}\n" for first, _, count in map(str.split, ours)]
                _write(f"/proc/{os.getppid()}/{name}", "".join(ranges))
        os._exit(0)
    try:
        call("unshare", CLONE_NEWUSER | kinds)
        os.write(entered, b"!")
    finally:
        os.close(entered)
        status = os.waitpid(helper, 0)[1]
    if status:
        raise OSError("the ids of a user namespace cannot be mapped")


def join_namespaces(pid: int) -> None:
    """Enter the user and mount namespaces of a running server."""
    for namespace in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]:
        call("setns", namespace, 0)


def cover_files(paths: list[str]) -> None:
    """Mount a device that cannot be opened over each file, so that reading it is an error."""
    for path in paths:
        if os.path.isfile(path):
            call("mount", b"/dev/null", os.fsencode(path), None, _MS_BIND, None)
            # A user namespace may add to a mount's flags, but must repeat those that it has.
            kept = os.statvfs(path).f_flag & (os.ST_RDONLY | os.ST_NOSUID | os.ST_NOEXEC)
            call("mount", None, os.fsencode(path), None, _MS_REMOUNT | _MS_BIND | _MS_NODEV | kept, None)


def cover_folder(folder: str, kept: list[str]) -> None:
    """Mount an empty, read-only folder over this one, in which only the ``kept`` folders remain."""
    cwd, originals = os.getcwd(), {path: os.open(path, os.O_PATH) for path in kept}
    call("mount", b"tmpfs", os.fsencode(folder), b"tmpfs", 0, b"mode=700")
    for path, original in originals.items():
        os.makedirs(path)
        call("mount", b"/proc/self/fd/%d" % original, os.fsencode(path), None, _MS_BIND | _MS_REC, None)
    call("mount", None, os.fsencode(folder), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY, None)
    os.chdir(cwd)  # The old working folder may lie under the cover.


def _hand_over(channel: int, descriptor: int) -> None:
    sender = _socket.socket(fileno=channel)
    sender.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))])
    sender.detach()
    os.close(descriptor)


def listen(channel: int, addresses: list[tuple[str, int]]) -> None:
    """Listen on the loopback of a new network namespace, and hand each listener to the gateway."""
    any_socket = _socket.socket()
    call("ioctl", any_socket.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    for number, host in enumerate({host for host, _ in addresses if not host.startswith(("127.", ":"))}):
        alias = struct.pack("16sH2x4s16x", b"lo:%d" % number, _socket.AF_INET, _socket.inet_aton(host))
        call("ioctl", any_socket.fileno(), _SIOCSIFADDR, alias)
    any_socket.close()
    for address in addresses:
        listener = _socket.socket(_socket.AF_INET6 if ":" in address[0] else _socket.AF_INET)
        listener.bind(address)
        listener.listen(128)
        _hand_over(channel, listener.detach())
    os.close(channel)


def drop_capabilities(dropped: int) -> None:
    """Give up the capabilities in this mask, so that not even root regains them by running a program."""
    for number in range(64):
        if dropped >> number & 1:
            # This fails only for a process that lacks CAP_SETPCAP, which `no_new_privileges` then binds.
            _libc.prctl(_PR_CAPBSET_DROP, ctypes.c_long(number))
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    call("capget", header, sets)
    for index in range(6):  # Three sets for the low 32 capabilities, then three for the high.
        sets[index] &= ~(dropped >> (index // 3 * 32))
    call("capset", header, sets)


def no_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def no_core_dumps() -> None:
    call("setrlimit", _RLIMIT_CORE, bytes(16))


def landlock(handled: tuple[int, int, int], rules: list[tuple[str, int]]) -> None:
    """Deny the ``handled`` file rights, network rights and scopes, except for each rule's path and rights."""
    ruleset = call("syscall", LANDLOCK_CREATE_RULESET, struct.pack("QQQ", *handled), 24, 0)
    for path, rights in rules:
        try:
            target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except (FileNotFoundError, PermissionError):
            continue  # What cannot be opened stays denied.
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            rights &= _LANDLOCK_FILE_RIGHTS
        if rights := rights & handled[0]:
            call("syscall", LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, target), 0)
        os.close(target)
    call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)


def seccomp(number: int, program: bytes, channel: int | None) -> None:
    """Install a filter. With a ``channel``, the gateway is handed the calls that the filter intercepts."""
    code = ctypes.create_string_buffer(program)
    new_listener = 0 if channel is None else 8
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    listener = call("syscall", number, 1, new_listener, header)
    if channel is not None:
        _hand_over(channel, listener)
        os.close(channel)


def execute(command: list[str], environment: dict[str, str]) -> None:
    for ignored_by_python in (_SIGPIPE, _SIGXFSZ):
        _libc.signal(ignored_by_python, None)
    os.execve(command[0], command, environment)


def execute_bubblewrap(program: str, options: list[str], command: list[str]) -> None:
    """The options hold the server's environment, so they go in a file and not in arguments."""
    with open(os.memfd_create("options", 0), "w+b", closefd=False) as file:
        file.write(b"".join(os.fsencode(option) + b"\0" for option in options))
        file.seek(0)
        execute([program, "--args", str(file.fileno()), "--", *command], {})


def main() -> None:
    with open(int(sys.argv[1]), "rb") as plan:
        steps = marshal.loads(plan.read())
    for name, *arguments in steps:
        try:
            globals()[name](*arguments)
        except OSError as error:
            sys.exit(f"The sandbox's launcher could not {name.replace('_', ' ')}: {error}")


if __name__ == "__main__":
    main()
