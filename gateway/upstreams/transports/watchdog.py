"""Stops the children if the gateway is killed and cannot.

One shell reads the current process groups from a pipe. The pipe closes when this process ends, in
whatever way, and the shell then signals the groups that it last read.
"""

import os
from contextlib import suppress

_SCRIPT = """
while read -r line; do groups=$line; done
[ -z "$groups" ] || { kill -s TERM -- $groups; sleep 2; kill -s KILL -- $groups; }
"""


class _Watchdog:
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
            command = ["toolway-watchdog", "-c", _SCRIPT]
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
