"""`become.py USER NAMESPACES COMMAND...` runs a command as root or not, with namespaces open or closed."""

import errno
import os
import platform
import shutil
import struct
import sys
from pathlib import Path

from gateway.sandbox import launcher, seccomp

PLAIN_USER = 65534


def open_the_way_to(paths):
    """A plain user cannot enter root's home, where Python may be. In a mount namespace that only this
    process has, such a folder is replaced by one that holds just these paths."""
    launcher.call("unshare", launcher.CLONE_NEWNS)
    launcher.call("mount", None, b"/", None, 0x4000 | 0x40000, None)  # MS_REC | MS_PRIVATE
    closed = {}
    for path in paths:
        if shut := [each for each in path.parents if not each.stat().st_mode & 1]:
            closed.setdefault(shut[-1], []).append(str(path))
    for folder, kept in closed.items():
        originals = {path: os.open(path, os.O_PATH) for path in kept}
        launcher.call("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755")
        for path, original in originals.items():
            Path(path).mkdir(parents=True, exist_ok=True)
            launcher.call("mount", b"/proc/self/fd/%d" % original, path.encode(), None, 0x5000, None)


def close_namespaces():
    """Refuse `unshare`, as a container's default seccomp profile does."""
    unshare = {"x86_64": 272, "aarch64": 97}[platform.machine()]
    program = [
        (0x20, 0, 0, 0),
        (0x15, 0, 1, unshare),
        (6, 0, 0, 0x50000 | errno.EPERM),
        (6, 0, 0, 0x7FFF0000),
    ]
    launcher.no_new_privileges()
    launcher.seccomp(seccomp.number_of("seccomp"), b"".join(struct.pack("HBBI", *i) for i in program), None)


if __name__ == "__main__":
    user, namespaces, *command = sys.argv[1:]
    if user == "plain" and os.geteuid() == 0:
        node = Path(shutil.which("node") or "/usr/bin/node").parents[1]
        needed = (sys.base_prefix, sys.prefix, Path(__file__).parents[2], node)
        open_the_way_to(sorted({Path(path).resolve() for path in needed}))
        os.setgroups([])
        os.setgid(PLAIN_USER)
        os.setuid(PLAIN_USER)
    if namespaces == "closed":
        close_namespaces()
    os.execv(command[0], command)
