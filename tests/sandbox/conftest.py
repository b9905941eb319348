"""Gateways that run as root and as a plain user, on systems with and without user namespaces."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from aiohttp import web

from tests.sandbox.become import PLAIN_USER
from tests.support.client import text_of
from tests.support.running import as_process, environment, free_port, write_config
from tests.support.teams import KEYWORD

SYSTEMS = ["root-open", "root-closed", "plain-open", "plain-closed"]  # The user, and user namespaces.
PROBE = Path(__file__).with_name("probe.py")


def probe(sandbox=None, **settings):
    entry = {"command": sys.executable, "args": ["-IS", str(PROBE)], "protocol": "legacy", **settings}
    if isinstance(sandbox, dict):
        sandbox = {**sandbox, "read": [str(PROBE), *sandbox.get("read", [])]}
    return entry if sandbox is None else {**entry, "sandbox": sandbox}


async def attempt(client, tool, **arguments):
    """Whether a tool succeeded, and what it said."""
    (entry,) = (await client.execute((tool if "__" in tool else f"up__{tool}", arguments)))["results"]
    return not entry.get("isError"), text_of(entry) or str(entry.get("structuredContent"))


async def works(client, tool, **arguments):
    succeeded, text = await attempt(client, tool, **arguments)
    assert succeeded, text
    return text


async def fails(client, tool, **arguments):
    succeeded, text = await attempt(client, tool, **arguments)
    assert not succeeded, text
    assert "is unavailable" not in text, text
    return text


def processes_with(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (process / "cmdline").read_bytes():
                found.append(process.name)
    return found


@dataclass
class System:
    """A folder of the test's own, and the user and kind of system under which a gateway runs there."""

    user: str
    namespaces: str
    folder: Path
    stack: ExitStack
    http: object

    def file(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        self.give_to_user()
        return str(self.folder / name)

    def give_to_user(self):
        if self.user == "plain" and os.geteuid() == 0:
            subprocess.run(["chown", "-R", f"{PLAIN_USER}:{PLAIN_USER}", self.folder], check=True)

    @property
    def prefix(self):
        return [sys.executable, PROBE.with_name("become.py"), self.user, self.namespaces]

    def prepare(self, config, environ):
        (self.folder / "home").mkdir(exist_ok=True)
        write_config(self.folder / "gateway", config)
        self.give_to_user()
        return {"HOME": str(self.folder / "home"), **(environ or {})}

    def serve(self, environ=None, **config):
        config = {"tool_search": KEYWORD, **config}
        environ = self.prepare(config, environ)
        running = as_process(self.folder / "gateway", config, self.http, environ, free_port(), self.prefix)
        return self.stack.enter_context(running)

    def check(self, **config):
        environ = environment(self.prepare(config, None))
        command = [*self.prefix, sys.executable, "-m", "gateway", "check", "-c", "gateway/config.yaml"]
        return subprocess.run(command, cwd=self.folder, env=environ, capture_output=True, text=True)


@pytest.fixture(params=SYSTEMS)
def system(request, http):
    user, namespaces = request.param.split("-")
    if user == "root" and os.geteuid() != 0:
        pytest.skip("the tests are not run by root")
    # A plain user cannot enter root's `tmp_path`.
    with tempfile.TemporaryDirectory(prefix="toolway-") as folder, ExitStack() as stack:
        yield System(user, namespaces, Path(folder), stack, http)


@pytest.fixture
async def site():
    """`await site(address)` serves a page on loopback, and returns its port and the requests that it got."""
    runners = []

    async def start(address="127.0.0.1", port=0, **options):
        requests = []

        async def page(request):
            requests.append(request)
            return web.Response(text=f"the page at {address}{await request.text()}")

        runners.append(runner := web.ServerRunner(web.Server(page, access_log=None)))
        await runner.setup()
        await web.TCPSite(runner, address, port, **options).start()
        return runner.addresses[0][1], requests

    yield start
    for runner in runners:
        await runner.cleanup()
