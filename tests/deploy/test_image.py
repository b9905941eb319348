"""The Dockerfile, built and run with buildah, which needs neither an engine nor an image registry.

The two public base images are stood in for: Python's by a Debian made with mmdebstrap, and Node's by this
machine's Node. It runs as root, and takes some minutes.
"""

import ast
import json
import os
import re
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import pytest

from tests.support.client import Client, RpcFailure, text_of
from tests.support.programs import output_of
from tests.support.running import eventually, free_port

pytestmark = [pytest.mark.external, pytest.mark.image, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
USER = 10001
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def debian_mirror():
    """Empty on another distribution, where mmdebstrap's own default serves."""
    query = ["--format", "$(SITE)", "Origin: Debian", "Label: Debian"]
    return output_of("apt-get", "indextargets", *query).split()[:1]


def package_indexes():
    """This machine's own choice of indexes, as the variables that uvx and npx read."""
    listed = re.findall(
        r"(?m)^\S+\.index-url=(.*)$", output_of(sys.executable, "-m", "pip", "config", "list")
    )
    chosen = {"NPM_CONFIG_REGISTRY": output_of("npm", "config", "get", "registry")}
    return chosen | ({"UV_DEFAULT_INDEX": ast.literal_eval(listed[-1])} if listed else {})


class Image:
    def __init__(self, folder):
        self.folder = folder
        self.buildah = ["buildah", "--root", folder / "root", "--runroot", folder / "run"]
        self.buildah += ["--storage-driver", "vfs"]
        self.ca, self.indexes = ssl.get_default_verify_paths().cafile or CA_BUNDLE, package_indexes()

    def __call__(self, *arguments):
        return output_of(*self.buildah, *arguments)

    def stand_in(self, name, source, destination):
        container = self("from", "scratch")
        self("add", container, source, destination)
        self("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self("commit", "--rm", container, name)

    def stand_in_for_python(self):
        """Its apt sources are kept beside it, and lent to the build."""
        options = ["--variant=apt", "--include=python3,python3-venv,ca-certificates"]
        options += [f"--customize-hook=download /etc/apt/sources.list {self.folder}/sources.list"]
        options += ['--customize-hook=: > "$1/etc/apt/sources.list"']
        output_of("mmdebstrap", *options, "bookworm", self.folder / "base.tar", *debian_mirror())
        self.stand_in("localhost/python", self.folder / "base.tar", "/")

    def stand_in_for_node(self):
        """Laid out as in the public image, with the libraries that this build of Node brings along."""
        node, local = Path(output_of("node", "-p", "process.execPath")), self.folder / "node"
        shutil.copytree(Path(shutil.which("npm")).resolve().parents[1], local / "lib/node_modules/npm")
        (local / "bin").mkdir()
        shutil.copy(node, local / "bin")
        for library in re.findall(rf"=> ({re.escape(str(node.parent))}/\S+)", output_of("ldd", node)):
            shutil.copy(library, local / "lib")
        self.stand_in("localhost/node", local, "/usr/local")

    def build(self):
        index = self.indexes.get("UV_DEFAULT_INDEX")
        (self.folder / "pip.conf").write_text(f"[global]\nindex-url = {index}\n" if index else "")
        self(
            *("build", "--isolation=chroot", "--pull-never", "--format=docker", "-t", "localhost/toolway"),
            *("--build-arg=BASE_IMAGE=localhost/python", "--build-arg=NODE_IMAGE=localhost/node"),
            *(f"--secret=id=ca,src={self.ca}", f"--secret=id=pip,src={self.folder}/pip.conf"),
            f"--volume={self.folder}/sources.list:/etc/apt/sources.list:ro",
            f"--volume={self.ca}:{CA_BUNDLE}:ro",
            *("-f", ROOT / "deploy/Dockerfile", ROOT),
        )
        self.container = self("from", "--pull-never", "localhost/toolway")
        self.files = Path(self("mount", self.container))
        self.described = self("inspect", "--type=image", "localhost/toolway")
        self.config = json.loads(self.described)["Docker"]["config"]

    def running(self, *command, **environ):
        """The command line that runs `command` in the container, with the example config mounted."""
        mounts = [f"{ROOT}/deploy/single:/etc/toolway:ro", f"{self.ca}:{CA_BUNDLE}:ro"]
        for path in self.config["Volumes"]:
            (volume := self.folder / "volumes" / path[1:]).mkdir(parents=True, exist_ok=True)
            os.chown(volume, USER, USER)
            mounts.append(f"{volume}:{path}")
        environ |= {"SSL_CERT_FILE": CA_BUNDLE, "NODE_EXTRA_CA_CERTS": CA_BUNDLE, **self.indexes}
        options = [f"--volume={each}" for each in mounts] + [f"--env={k}={v}" for k, v in environ.items()]
        return [*self.buildah, "run", "--isolation=chroot", *options, self.container, "--", *command]

    def on_port(self, command, port):
        """Without an engine, the container shares this machine's ports."""
        return [word.replace("8000", str(port)) for word in command]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    try:
        image.stand_in_for_python()
        image.stand_in_for_node()
        image.build()
        yield image
    finally:
        shutil.rmtree(image.folder)


def init_under(pid):
    """Signals go to the container's init, as an engine sends them, and not to buildah."""
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            if Path(f"/proc/{child}/comm").read_text() == "tini\n":
                return child
            if found := init_under(child):
                return found
    return None


@contextmanager
def serving(image, port, key):
    command = image.on_port(image.config["Entrypoint"] + image.config["Cmd"], port)
    with subprocess.Popen(image.running(*command, TOOLWAY_KEY=key, TOOLWAY_HOST="127.0.0.1")) as process:
        try:
            yield process
        finally:
            if init := init_under(process.pid):
                os.kill(init, signal.SIGTERM)
            try:
                process.wait(30)
            finally:
                process.kill()


async def test_it_serves_a_batch_over_npx_and_uvx_and_stops_cleanly(image, http):
    port, key = free_port(), secrets.token_hex(16)
    health_check = image.running(*image.on_port(image.config["Healthcheck"]["Test"][1:], port))
    client = Client(http, f"http://127.0.0.1:{port}/mcp", key=key)

    async def both_are_up():
        with suppress(aiohttp.ClientConnectionError):
            return await client.found(server="time") and await client.found(server="files")

    with serving(image, port, key) as process:
        await eventually(both_are_up, timeout=300)
        answer = await client.execute(
            ("time__get_current_time", {"timezone": "Asia/Tokyo"}),
            ("files__write_file", {"path": "note.txt", "content": "written in the container"}),
            ("files__read_text_file", {"path": "note.txt"}),
        )
        assert answer["ok"], answer
        assert "+09:00" in text_of(answer["results"][0]) + str(answer["results"][0].get("structuredContent"))
        assert "written in the container" in json.dumps(answer["results"][2])
        assert (await client.found("what hour is it in Tokyo"))[0].startswith("time__")
        await eventually((image.folder / "volumes/state/vectors.sqlite").exists)  # The model is at work.
        assert not (image.folder / "volumes/state/models").exists()
        async with http.get(f"http://127.0.0.1:{port}/console") as console:
            assert (console.status, console.content_type) == (200, "text/html")
        with pytest.raises(RpcFailure, match="HTTP 401"):
            await Client(http, client.url).tools()
        output_of(*health_check)

    assert process.returncode == 0
    assert subprocess.run(health_check, capture_output=True).returncode == 1
    assert [note.stat().st_uid for note in (image.folder / "volumes/state").rglob("note.txt")] == [USER]
    assert not output_of("find", image.files, "-mindepth", 2, "-uid", USER), "it wrote outside its volumes"


def test_it_refuses_to_serve_without_a_key(image):
    command = image.on_port(image.config["Entrypoint"] + image.config["Cmd"], free_port())
    done = subprocess.run(image.running(*command), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "set TOOLWAY_KEY" in done.stderr


def test_it_keeps_nothing_of_the_machine_that_built_it(image):
    assert not any(value in image.described for value in [*image.indexes.values(), *debian_mirror()])
    assert not (image.files / "etc/apt/sources.list").read_text()
    assert not list((image.files / "var/lib/apt/lists").iterdir())
    assert not (image.files / "etc/pip.conf").exists()
    assert not (image.files / "src").exists()


def test_it_stays_below_a_gigabyte(image):
    """`pytest -m image -s` shows where the megabytes are."""
    parts = [image.files / part for part in ("opt/toolway", "opt/node", "")]
    print(sizes := output_of("du", "--summarize", "--total", "--apparent-size", "--block-size=MB", *parts))
    assert int(re.search(r"(\d+)MB\ttotal", sizes)[1]) < 1000
