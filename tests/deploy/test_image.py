"""Both targets of the Dockerfile, built and run with buildah, which needs no engine and no image registry.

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
import yaml

from tests.support import mock
from tests.support.client import Client, RpcFailure, envelope, text_of
from tests.support.programs import output_of
from tests.support.running import eventually, free_port

pytestmark = [pytest.mark.external, pytest.mark.image, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
USER = 10001
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
KEY = secrets.token_hex(16)
LOAD_EVERYTHING = """
import ctypes, importlib, pathlib, pkgutil, gateway
for module in pkgutil.walk_packages(gateway.__path__, "gateway."):
    if module.name != "gateway.__main__":
        importlib.import_module(module.name)
for library in pathlib.Path(gateway.__path__[0]).parent.rglob("*.so"):
    if "numpy.libs" not in library.parts:
        ctypes.CDLL(library)
"""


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


class Builder:
    """Owns a private buildah store, with the stand-ins for the base images."""

    def __init__(self, folder, base):
        self.folder, self.base = folder, base
        # Without overlay, which cannot be stacked on itself, every layer is a whole copy.
        on_overlay = output_of("stat", "--file-system", "--format=%T", folder) == "overlayfs"
        driver = "vfs" if on_overlay or "overlay" not in Path("/proc/filesystems").read_text() else "overlay"
        self.buildah = ["buildah", "--root", folder / "root", "--runroot", folder / "run"]
        self.buildah += ["--storage-driver", driver]
        self.ca, self.indexes = ssl.get_default_verify_paths().cafile or CA_BUNDLE, package_indexes()

    def __call__(self, *arguments):
        return output_of(*self.buildah, *arguments)

    def stand_in(self, name, source, destination):
        container = self("from", "scratch")
        self("add", container, source, destination)
        self("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self("commit", "--rm", container, name)

    def stand_in_for_python(self):
        """It is kept for the next run. Its apt sources are kept beside it, and lent to the build."""
        if not (self.base / "base.tar").exists():
            options = ["--variant=apt", "--include=python3,python3-venv,ca-certificates"]
            options += [f"--customize-hook=download /etc/apt/sources.list {self.base}/sources.list"]
            options += ['--customize-hook=: > "$1/etc/apt/sources.list"']
            output_of("mmdebstrap", *options, "bookworm", self.base / "partial.tar", *debian_mirror())
            (self.base / "partial.tar").rename(self.base / "base.tar")
        self.stand_in("localhost/python", self.base / "base.tar", "/")

    def stand_in_for_node(self):
        """Laid out as in the public image, with the libraries that this build of Node brings along."""
        node, local = Path(output_of("node", "-p", "process.execPath")), self.folder / "node"
        shutil.copytree(Path(shutil.which("npm")).resolve().parents[1], local / "lib/node_modules/npm")
        (local / "bin").mkdir()
        shutil.copy(node, local / "bin")
        for library in re.findall(rf"=> ({re.escape(str(node.parent))}/\S+)", output_of("ldd", node)):
            shutil.copy(library, local / "lib")
        self.stand_in("localhost/node", local, "/usr/local")

    def build(self, name, *options):
        index = self.indexes.get("UV_DEFAULT_INDEX")
        (self.folder / "pip.conf").write_text(f"[global]\nindex-url = {index}\n" if index else "")
        self(
            *("build", "--layers", "--isolation=chroot", "--pull-never", "--format=docker", "-t", name),
            *("--build-arg=BASE_IMAGE=localhost/python", "--build-arg=NODE_IMAGE=localhost/node"),
            *(f"--secret=id=ca,src={self.ca}", f"--secret=id=pip,src={self.folder}/pip.conf"),
            f"--volume={self.base}/sources.list:/etc/apt/sources.list:ro",
            f"--volume={self.ca}:{CA_BUNDLE}:ro",
            *(*options, "-f", ROOT / "deploy/Dockerfile", ROOT),
        )
        return Image(self, name)


class Image:
    """A built image, and one container of it."""

    def __init__(self, builder, name):
        self.builder = builder
        self.container = builder("from", "--pull-never", name)
        self.files = Path(builder("mount", self.container))
        self.described = builder("inspect", "--type=image", name)
        self.config = json.loads(self.described)["Docker"]["config"]
        # Otherwise buildah sometimes mounts a volume of its own over the one that a test gives.
        builder("config", *(f"--volume={path}-" for path in self.config["Volumes"]), self.container)

    def running(self, volumes, *command, config=ROOT / "deploy/single", **environ):
        """The command line that runs `command` in the container, with its volumes in that folder."""
        mounts = [f"{config}:/etc/toolway:ro", f"{self.builder.ca}:{CA_BUNDLE}:ro"]
        for path in self.config["Volumes"]:
            (volume := volumes / path[1:]).mkdir(parents=True, exist_ok=True)
            os.chown(volume, USER, USER)
            mounts.append(f"{volume}:{path}")
        environ |= {"SSL_CERT_FILE": CA_BUNDLE, "NODE_EXTRA_CA_CERTS": CA_BUNDLE, **self.builder.indexes}
        options = [f"--volume={each}" for each in mounts] + [f"--env={k}={v}" for k, v in environ.items()]
        return [*self.builder.buildah, "run", "--isolation=chroot", *options, self.container, "--", *command]

    def on_port(self, command, port):
        """Without an engine, the container shares this machine's ports."""
        return [word.replace("8000", str(port)) for word in command]


@pytest.fixture(scope="module")
def images(tmp_path_factory, pytestconfig):
    builder = Builder(tmp_path_factory.mktemp("image"), pytestconfig.cache.mkdir("image-base"))
    try:
        builder.stand_in_for_python()
        builder.stand_in_for_node()
        yield {
            "full": builder.build("localhost/toolway"),
            "remote": builder.build("localhost/toolway:remote", "--target=remote"),
        }
    finally:
        builder("rm", "--all")
        shutil.rmtree(builder.folder)


@pytest.fixture(params=["full", "remote"])
def image(images, request):
    return images[request.param]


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
def serving(image, volumes, port, **options):
    command = image.on_port(image.config["Entrypoint"] + image.config["Cmd"], port)
    command = image.running(volumes, *command, TOOLWAY_KEY=KEY, TOOLWAY_HOST="127.0.0.1", **options)
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            if init := init_under(process.pid):
                os.kill(init, signal.SIGTERM)
            try:
                process.wait(30)
            finally:
                process.kill()
    assert process.returncode == 0
    assert not output_of("find", image.files, "-mindepth", 2, "-uid", USER), "it wrote outside its volumes"


async def client_of(http, port, *servers):
    """A client, once these upstreams are up."""
    client = Client(http, f"http://127.0.0.1:{port}/mcp", key=KEY)

    async def all_are_up():
        with suppress(aiohttp.ClientConnectionError):
            return all([await client.found(server=server) for server in servers])

    await eventually(all_are_up, timeout=300)
    return client


def config_folder(tmp_path, settings):
    (folder := tmp_path / "config").mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder


async def test_it_serves_a_batch_over_npx_and_uvx_and_stops_cleanly(images, http, tmp_path):
    image, port = images["full"], free_port()
    health_check = image.running(tmp_path, *image.on_port(image.config["Healthcheck"]["Test"][1:], port))

    with serving(image, tmp_path, port):
        client = await client_of(http, port, "time", "files")
        answer = await client.execute(
            ("time__get_current_time", {"timezone": "Asia/Tokyo"}),
            ("files__write_file", {"path": "note.txt", "content": "written in the container"}),
            ("files__read_text_file", {"path": "note.txt"}),
        )
        assert answer["ok"], answer
        assert "+09:00" in text_of(answer["results"][0]) + str(answer["results"][0].get("structuredContent"))
        assert "written in the container" in json.dumps(answer["results"][2])
        assert (await client.found("what hour is it in Tokyo"))[0].startswith("time__")
        with pytest.raises(RpcFailure, match="HTTP 401"):
            await Client(http, client.url).tools()
        output_of(*health_check)

    assert subprocess.run(health_check, capture_output=True).returncode == 1
    assert [note.stat().st_uid for note in (tmp_path / "state").rglob("note.txt")] == [USER]


async def test_the_full_image_runs_npx_and_uvx_servers_in_a_sandbox(images, http, tmp_path):
    image, port = images["full"], free_port()
    settings = yaml.safe_load((ROOT / "deploy/single/config.yaml").read_text())
    settings["upstreams"]["time"]["sandbox"] = True
    # The server itself would open any path, so only the sandbox keeps it from the one that is not listed.
    settings["upstreams"]["files"]["args"][-1] = "/"
    settings["upstreams"]["files"]["sandbox"] = {"read": ["/cache/listed.txt"]}
    (tmp_path / "cache").mkdir()
    for name in "listed", "unlisted":
        (tmp_path / f"cache/{name}.txt").write_text(f"the {name} text")

    with serving(image, tmp_path, port, config=config_folder(tmp_path, settings)):
        client = await client_of(http, port, "time", "files")
        answer = await client.execute(
            ("time__get_current_time", {"timezone": "UTC"}),
            ("files__read_text_file", {"path": "/cache/listed.txt"}),
            ("files__read_text_file", {"path": "/cache/unlisted.txt"}),
        )
    assert [result["isError"] for result in answer["results"]] == [False, False, True], answer
    assert "the listed text" in json.dumps(answer)
    assert re.search("EACCES|ENOENT", text_of(answer["results"][2]))
    assert "bubblewrap" in output_of(*image.running(tmp_path, "bwrap", "--version"))


async def test_the_remote_image_searches_by_meaning_and_runs_scripts(images, serve, http, tmp_path):
    image, port = images["remote"], free_port()
    upstream = await serve({"upstreams": {"mock": {**mock.stdio(), "prefix": "", "expose": ["*"]}}})
    config = config_folder(tmp_path, {"upstreams": {"notes": {"url": f"{upstream.url}/mcp"}}})

    with serving(image, tmp_path, port, config=config):
        client = await client_of(http, port, "notes")
        assert "notes__remember" in await client.found("remember a value")
        await eventually((tmp_path / "state/vectors.sqlite").exists)  # The model is at work.
        assert not (tmp_path / "state/models").exists()
        script = 'await notes__remember(value="kept")\nreturn (await notes__recall()).upper()'
        assert envelope(await client.call("execute_tools", {"script": script}))["value"] == "KEPT"
        async with http.get(f"http://127.0.0.1:{port}/console") as console:
            assert (console.status, console.content_type) == (200, "text/html")

    launchers = "for each in node npx git uv uvx; do command -v $each; done; true"
    assert output_of(*image.running(tmp_path, "sh", "-c", launchers)) == ""


def test_what_was_trimmed_leaves_every_module_and_native_library_loadable(images, tmp_path):
    output_of(*images["remote"].running(tmp_path, "/opt/toolway/bin/python", "-c", LOAD_EVERYTHING))


def test_git_works_without_perl_and_apt_can_still_extend_the_image(images, tmp_path):
    script = """
        git init -q first
        git -C first -c user.name=a -c user.email=a@example.com commit -qm one --allow-empty
        git clone -q file:///cache/first second && git -C second submodule update --init
        ! ldd /usr/lib/git-core/git-remote-https | grep 'not found' || exit 1
        apt-get check -qq -o Debug::NoLocking=1
        git -C second log --format=%s
    """
    assert output_of(*images["full"].running(tmp_path, "sh", "-ec", script)) == "one"


def test_it_refuses_to_serve_without_a_key(image, tmp_path):
    command = image.on_port(image.config["Entrypoint"] + image.config["Cmd"], free_port())
    done = subprocess.run(image.running(tmp_path, *command), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "set TOOLWAY_KEY" in done.stderr


def test_it_keeps_nothing_of_the_machine_that_built_it(image):
    assert not any(value in image.described for value in [*image.builder.indexes.values(), *debian_mirror()])
    assert not (image.files / "etc/apt/sources.list").read_text()
    assert not list((image.files / "var/lib/apt/lists").iterdir())
    assert not (image.files / "etc/pip.conf").exists()
    assert not (image.files / "src").exists()
    assert image.config["User"] == f"{USER}:{USER}"


@pytest.mark.parametrize(("target", "megabytes"), [("full", 740), ("remote", 570)])
def test_it_stays_small(images, target, megabytes):
    """`pytest -m image -n 0 -s` shows where the megabytes are."""
    files = images[target].files
    parts = [*files.glob("opt/*"), files]
    print(sizes := output_of("du", "--summarize", "--total", "--apparent-size", "--block-size=MB", *parts))
    assert int(re.search(r"(\d+)MB\ttotal", sizes)[1]) < megabytes
