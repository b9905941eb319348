"""The filter of a sandbox's system calls, and the gateway's answers to the connections that it intercepts.

Landlock can limit a connection's port but not its host, so on its own it would leave the proxy's port open
on every machine. Under Landlock, the kernel therefore never runs a server's ``connect``. It reports the call
to the gateway, which either refuses it or replaces the server's socket with one that leads to the proxy.
Since the real call never runs, a server gains nothing by changing the address after it has been read.
"""

import errno
import fcntl
import ipaddress
import os
import platform
import re
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MACHINES = ("x86_64", "aarch64")
_NUMBERS = {
    "architecture": (0xC000003E, 0xC00000B7),
    "seccomp": (317, 277),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "connect": (42, 203),
    "listen": (50, 201),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "io_uring_setup": (425, 425),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_ALLOW, _INTERCEPT, _ERROR = 0x7FFF0000, 0x7FC00000, 0x50000
_DENY, _ABSENT = _ERROR | errno.EACCES, _ERROR | errno.ENOSYS
_X32_CALLS, _MSG_FASTOPEN, _NEW_LISTENER, _AF_NETLINK = 0x40000000, 0x20000000, 8, 16
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103

# Classic BPF: an operation, how many instructions to skip if it is true and if it is false, and a value.
Program = list[tuple[int, int, int, int]]


def is_supported() -> bool:
    return platform.machine() in _MACHINES


def number_of(name: str) -> int:
    return _NUMBERS[name][_MACHINES.index(platform.machine())]


def _answer(action: int) -> Program:
    return [(_RETURN, 0, 0, action)]


def _if(test: int, value: int, then: Program) -> Program:
    """``then`` must end in an answer, so that what follows still sees the value that was loaded."""
    return [(test, 0, len(then), value), *then]


def _argument(index: int) -> Program:
    return [(_LOAD, 0, 0, 16 + 8 * index)]


def _one_of(values: tuple[int, ...], then: Program) -> Program:
    return [instruction for value in values for instruction in _if(_IF_EQUAL, value, then)]


def _only(values: tuple[int, ...], then: Program) -> Program:
    return _one_of(values, then) + _answer(_DENY)


def _without_flag(index: int, flag: int) -> Program:
    return _argument(index) + _if(_IF_ANY_BIT, flag, _answer(_DENY)) + _answer(_ALLOW)


def _program(rules: dict[str, Program]) -> bytes:
    # io_uring makes system calls that no filter sees, and no namespace separates the kernel's key rings.
    rules = dict.fromkeys(("io_uring_setup", "add_key", "request_key", "keyctl"), _answer(_ABSENT)) | rules
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, number_of("architecture")), *_answer(_ABSENT)]
    program += [(_LOAD, 0, 0, 0), *_if(_IF_AT_LEAST, _X32_CALLS, _answer(_ABSENT))]
    for name, rule in rules.items():
        program += _if(_IF_EQUAL, number_of(name), rule)
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program + _answer(_ALLOW))


def filter_for_namespaces() -> bytes:
    """Admits only the kinds of socket that a network namespace contains."""
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, _AF_NETLINK)
    return _program({"socket": _argument(0) + _only(families, _answer(_ALLOW))})


def filter_for_landlock() -> bytes:
    """Leaves one way to any peer, an intercepted TCP ``connect``, and no way out of the process group."""
    allow, kind = _answer(_ALLOW), [*_argument(1), (_AND, 0, 0, 0xF)]
    tcp = kind + _only((socket.SOCK_STREAM,), _argument(2) + _only((0, socket.IPPROTO_TCP), allow))
    list_interfaces = _if(_IF_EQUAL, _AF_NETLINK, _argument(2) + _only((0,), allow))
    return _program(
        {
            "socket": _argument(0) + list_interfaces + _only((socket.AF_INET, socket.AF_INET6), tcp),
            # One end of a datagram pair could send to any socket that has a path.
            "socketpair": kind + _only((socket.SOCK_STREAM, socket.SOCK_SEQPACKET), allow),
            "connect": _answer(_INTERCEPT),
            "listen": _answer(_DENY),
            # TCP Fast Open connects without `connect`.
            "sendto": _without_flag(3, _MSG_FASTOPEN),
            "sendmsg": _without_flag(2, _MSG_FASTOPEN),
            "sendmmsg": _without_flag(3, _MSG_FASTOPEN),
            "seccomp": _without_flag(1, _NEW_LISTENER),
            # These report success and do nothing, so that stopping the group stops every descendant.
            "setsid": _answer(_ERROR),
            "setpgid": _answer(_ERROR),
            **{name: _answer(_DENY) for name in _NUMBERS if name.startswith(("shm", "msg"))},
        }
    )


def answer_connect(
    listener: int, admits: Callable[[str, int], bool], serve: Callable[[socket.socket, str, int], None]
) -> bool:
    """Answer one intercepted ``connect``. Returns false once no process is left that could make one.

    If ``admits`` accepts the address and port, ``serve`` is given the other end of the server's socket.
    """
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    events = sum(event for _, event in waiting.poll(0))
    if not events & select.POLLIN:  # Receiving would block.
        return not events & select.POLLHUP
    notice = bytearray(80)
    try:
        fcntl.ioctl(listener, _RECEIVE, notice)
    except FileNotFoundError:  # A signal has interrupted the call.
        return True
    call, pid, descriptor, pointer = struct.unpack_from("=QI20xi4xQ", notice)
    failure = errno.EACCES
    with suppress(OSError, ValueError, OverflowError):
        address, port = _read_address(pid, pointer)
        if admits(address, port):
            serve(_replace_socket(listener, call, pid, descriptor), address, port)
            failure = 0
    with suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", call, 0, -failure, 0))
    return True


def _read_address(pid: int, pointer: int) -> tuple[str, int]:
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        raw = os.pread(memory.fileno(), 24, pointer)
    family = int.from_bytes(raw[:2], "little")
    packed = raw[4:8] if family == socket.AF_INET else raw[8:24] if family == socket.AF_INET6 else b""
    return str(ipaddress.ip_address(packed)), int.from_bytes(raw[2:4], "big")


def _replace_socket(listener: int, call: int, pid: int, descriptor: int) -> socket.socket:
    """Put one end of a new connection in the place of the server's socket, and return the other end.

    It is a TCP connection and not a socket pair, because clients go on to set TCP options on it.
    """
    flags = int(re.findall(r"flags:\s*(\d+)", Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text())[0], 8)
    with socket.create_server(("127.0.0.1", 0)) as meeting, socket.socket() as theirs:
        theirs.connect(meeting.getsockname())
        ours, peer = meeting.accept()
        try:
            if peer != theirs.getsockname():
                raise ConnectionRefusedError("another process connected first")
            theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            theirs.setblocking(not flags & os.O_NONBLOCK)
            replace = struct.pack("QIIII", call, 1, theirs.fileno(), descriptor, flags & os.O_CLOEXEC)
            fcntl.ioctl(listener, _ADD_DESCRIPTOR, replace)
        except OSError:
            ours.close()
            raise
    return ours
