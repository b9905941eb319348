"""Other people's programs: the pinned Node ones, and Valkey and nginx, started on loopback for one test."""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.running import free_port

NODE_PROGRAMS = Path(__file__).parents[1] / "node" / "node_modules" / ".bin"
INSPECTOR_SETTINGS = {"MCP_AUTO_OPEN_ENABLED": "false", "MCP_INSPECTOR_SECRET_STORE": "memory"}
NGINX_CONF = Path(__file__).parents[2] / "deploy/replicas/nginx.conf"


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def started(command, port, log):
    """The process, once it listens."""
    with log.open("ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    deadline = time.monotonic() + 30
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return process
        time.sleep(0.01)
    process.kill()
    process.wait()
    raise AssertionError(log.read_text())


class Valkey:
    """It keeps nothing when it is killed, and comes back on the same port."""

    def __init__(self, folder, *options):
        self.folder, self.options, self.port = folder, options, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder]
        self.process = started([*command, "--save", "", *self.options], self.port, self.folder / "valkey.log")
        return self

    def kill(self, *exception):
        self.process.kill()
        self.process.wait()

    def ask(self, *command):
        return output_of("valkey-cli", "-h", "127.0.0.1", "-p", self.port, "--raw", *command)

    __enter__, __exit__ = start, kill


def nginx_command(folder, port, *changes):
    """The shipped configuration, moved to this folder and port. A change is a pattern and its new text."""
    text = NGINX_CONF.read_text().replace("/tmp/", f"{folder}/")
    for pattern, replacement in [("listen 8080", f"listen 127.0.0.1:{port}"), *changes]:
        text, found = re.subn(pattern, replacement, text)
        assert found == 1, pattern
    # Root's workers would run as nobody, who cannot enter the folder.
    (folder / "nginx.conf").write_text("user root root;\n" * (os.getuid() == 0) + text)
    return ["nginx", "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf", "-g", "daemon off;"]


@contextmanager
def nginx(folder, replica_ports):
    port, servers = free_port(), "".join(rf"server 127.0.0.1:{each}\1;" for each in replica_ports)
    command = nginx_command(folder, port, ("resolver .*", ""), ("server replica:8000 resolve(.*);", servers))
    with started(command, port, folder / "nginx.log") as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
