"""Programs under measurement: starting and ending them, and reading their CPU time and memory. Linux only."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

MOCK = Path(__file__).with_name("upstream.py")
QUIET = {"DO_NOT_TRACK": "1", "FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def bare_environment(home):
    model = {
        "TOOLWAY_SEARCH_MODEL": os.environ.get("TOOLWAY_SEARCH_MODEL", "none")
    }  # See `use_sentence_model`.
    return {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", **QUIET, **model}


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(prefix="toolway-bench-") as folder:
        yield Path(folder).resolve()


@contextmanager
def running(command, home, **variables):
    """Run a program with a bare environment, `home` as its folder, and its output in the file `home/log`."""
    with (home / "log").open("wb") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=home,
            env=bare_environment(home) | variables,
            stdin=subprocess.PIPE,  # Some peers take the end of their input as the order to stop.
            stdout=log,
            stderr=log,
            process_group=0,
        )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def family(root):
    """The `stat` fields of a process and its descendants, by pid, without the mock upstreams among them."""
    stats, children = {}, {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            stats[int(entry.name)] = fields = (entry / "stat").read_text().rpartition(")")[2].split()
            if bytes(MOCK) not in (entry / "cmdline").read_bytes().split(b"\0")[:2]:
                children.setdefault(int(fields[1]), []).append(int(entry.name))
    members = [root]
    for pid in members:
        members += children.get(pid, [])
    return {pid: stats[pid] for pid in members}


def cpu_seconds(root):
    """Children that have ended count too: a gateway that starts a process for each call pays for it."""
    total = 0.0
    for pid, fields in family(root).items():
        with suppress(OSError):
            # The id that clock_getcpuclockid(3) gives: all threads, in nanoseconds. `stat` counts in 10 ms.
            total += time.clock_gettime(~pid << 3 | 2)
        total += (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    return total


def rss_bytes(root):
    return sum(int(fields[21]) for fields in family(root).values()) * os.sysconf("SC_PAGE_SIZE")


def peak_bytes(pid):
    """The most memory that one process has held since its start or `forget_peak`; 0 once it has ended."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) * 1024 if peak else 0


def forget_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


async def settle(root, below=0.05):
    """Wait until a program uses less than this share of a core, so that no call pays for its start."""
    async with asyncio.timeout(60):
        while True:
            before = cpu_seconds(root)
            await asyncio.sleep(0.2)
            if cpu_seconds(root) - before < 0.2 * below:
                return
