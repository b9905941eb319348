"""A stdio server whose tools do ordinary things to a path, port or process, and fail as the system says."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path


def read(path):
    return Path(os.path.expandvars(path)).read_text()


def write(path, text="written"):
    Path(os.path.expandvars(path)).write_text(text)
    return read(path)


def run(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def get(url):
    with urllib.request.urlopen(url, timeout=20) as response:
        return response.read().decode()


def connect(host, port):
    """It ignores the proxy variables, as a database driver does."""
    with socket.create_connection((host, port), timeout=20) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.makefile().read()


def send(family, kind, address, flags=0):
    with socket.socket(family, kind) as sender:
        address = address if isinstance(address, str) else tuple(address)
        if kind == socket.SOCK_STREAM and not flags:
            sender.connect(address)
            return sender.send(b"hello")
        return sender.sendto(b"hello", flags, address)


def signal_to(pid):
    os.kill(pid, 0)


def leave_daemon(mark):
    """Start a process that leaves the group if it can, and ignores SIGTERM."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 100; :", mark], start_new_session=True, **quiet)


def note_sigterm(path):
    """Outlive the end of the input, and write a file on SIGTERM."""

    def finish(*_):
        subprocess.run(["sleep", "0.1"])
        write(path)
        os._exit(0)

    signal.signal(signal.SIGTERM, finish)


TOOLS = {each.__name__: each for each in (read, write, run, get, connect, send, signal_to)}
TOOLS |= {each.__name__: each for each in (leave_daemon, note_sigterm)} | {"pid": os.getpid}


def answer(method, params):
    if method == "initialize":
        return {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "probe"},
        }
    if method == "tools/list":
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    if method != "tools/call":
        return {}
    try:
        text, failed = str(TOOLS[params["name"]](**params.get("arguments", {}))), False
    except (OSError, subprocess.CalledProcessError) as error:
        text, failed = f"{type(error).__name__}: {error}", True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            result = answer(message["method"], message.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.pause()
