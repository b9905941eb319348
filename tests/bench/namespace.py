"""A network namespace with nothing but loopback, so that no measured program reaches out or is reached."""

import os
import subprocess
import sys
from pathlib import Path

OUTSIDE = "BENCH_OUTER_NETWORK"


def current():
    return str(Path("/proc/self/ns/net").readlink())


def entered():
    return os.environ.get(OUTSIDE, current()) != current()


def enter():
    """Run this same command again in a new namespace. It returns only there."""
    if entered():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    flags = ["--net"] if os.geteuid() == 0 else ["--net", "--map-root-user"]
    command = ["unshare", *flags, sys.executable, *sys.orig_argv[1:]]
    os.execvpe("unshare", command, {**os.environ, OUTSIDE: current()})
