"""add and remove."""

import json
import os

import pytest
import yaml
from aiohttp import web

from gateway.config import load_config
from gateway.importer.registry import RegistryEntry
from gateway.importer.versions import pinned
from tests.support import mock
from tests.support.commands import command, run
from tests.support.running import free_port, write_config

pytestmark = pytest.mark.usefixtures("home")

SERVER = [mock.stdio()["command"], *mock.stdio()["args"]]
MINE = "# Mine\nupstreams:\n  old:  # Kept\n    url: ${NOT_SET_ANYWHERE}\n\n# Limits\ntool_search: {}\n"
TOKEN = "it's\\9f8Qe2Lx7Zp4Tn6Vb1Hs"


def written(home):
    return yaml.safe_load((home / "config.yaml").read_text())["upstreams"]


@pytest.fixture
def registry(home, monkeypatch):
    """An npm that knows one package, and an npx that runs the mock server for that version alone."""
    scripts = {
        "npm": 'case "$*" in *" notes@latest "*) echo \'"1.2.3"\';; *) echo 404 Not Found>&2; exit 1;; esac',
        "npx": f'[ "$2" = notes@1.2.3 ] && exec {" ".join(SERVER)}',
    }
    (home / "bin").mkdir()
    for name, script in scripts.items():
        (home / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (home / "bin" / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{home / 'bin'}:{os.environ['PATH']}")


def test_a_command_is_pinned_tried_and_removed_without_a_trace(home, registry):
    write_config(home, MINE)
    (home / ".env").write_text("MINE=1")
    ran = run("add", "notes", "-e", f"API_KEY={TOKEN}", "-e", "MODE=fast", "--", "npx", "-y", "notes")
    assert (ran.code, f"has {len(mock.TOOLS)} tools" in ran.out) == (0, True), ran
    env = {"API_KEY": "${NOTES_API_KEY}", "MODE": "fast"}
    assert written(home)["notes"] == {"command": "npx", "args": ["-y", "notes@1.2.3"], "env": env}
    assert load_config(home / "config.yaml", disable_unset=True).upstreams["notes"].env["API_KEY"] == TOKEN
    assert "9f8Q" not in ran.out + ran.err
    assert (home / ".env").read_text().startswith("MINE=1\n")
    assert (home / ".gitignore").read_text() == "/.env\n"
    assert run("remove", "notes").code == 0
    assert (home / "config.yaml").read_text() == MINE


async def test_a_url_keeps_the_references_that_were_typed(home, upstream):
    up = await upstream("modern")
    (home / "token").write_text("from-a-file")
    ran = await command("add", "up", up.url, "-H", "Authorization: Bearer ${file:token}", "--lazy")
    assert ran.code == 0, ran
    headers = {"Authorization": "Bearer ${file:token}"}
    assert written(home) == {"up": {"url": up.url, "headers": headers, "lazy": True}}
    assert not (home / ".env").exists()


async def test_documents_from_a_file_and_from_a_url(home, aiohttp_server, upstream):
    api = {"openapi": "3.1.0", "paths": {"/pets": {"get": {"operationId": "listPets", "responses": {}}}}}
    (home / "api.json").write_text(json.dumps(api))
    assert "--url" in (await command("add", "pets", "api.json")).err
    ran = await command("add", "pets", "api.json", "--url", "http://127.0.0.1:1/v1")
    assert ("has 1 tool" in ran.out, written(home)["pets"]["openapi"]) == (True, "api.json"), ran

    remote = {"type": "streamable-http", "url": (await upstream("modern")).url}

    async def latest(request):
        return web.json_response({"server": {"remotes": [remote]}})

    app = web.Application()
    app.router.add_get("/v0.1/servers/maps/versions/latest", latest)
    server = await aiohttp_server(app)
    ran = await command("add", "maps", server.make_url("/v0.1/servers/maps/versions/latest"))
    assert (ran.code, written(home)["maps"]) == (0, {"url": remote["url"]})
    assert "HTTP 404" in (await command("add", "x", server.make_url("/server.json"))).err


def test_a_server_json_asks_for_what_it_needs(home, registry):
    key = {"name": "API_KEY", "description": "Your key", "isRequired": True, "isSecret": True}
    package = {"registryType": "npm", "identifier": "notes", "version": "1.2.3"}
    package["environmentVariables"] = [key, {"name": "MODE", "default": "${file:x}"}, {"name": "OPTIONAL"}]
    (home / "server.json").write_text(json.dumps({"description": "Notes", "packages": [package]}))
    ran = run("add", "notes", "server.json")
    assert (ran.code, "NOTES_API_KEY: Your key" in ran.err) == (1, True)
    assert "no input named KEY" in run("add", "notes", "server.json", "-e", "KEY=1").err
    assert run("add", "notes", "server.json", "-e", "API_KEY=hush-hush").code == 0
    notes = load_config(home / "config.yaml").upstreams["notes"]
    assert (notes.args, notes.env) == (("-y", "notes@1.2.3"), {"API_KEY": "hush-hush", "MODE": "${file:x}"})
    assert (home / ".env").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("package", "words"),
    [
        (
            {"registry_type": "pypi", "identifier": "maps", "version": "0.5", "runtime_hint": "sh"},
            "uvx maps==0.5",
        ),
        (
            {
                "registryType": "oci",
                "identifier": "example/maps",
                "version": "3",
                "runtimeArguments": [
                    {"type": "named", "name": "-v", "value": "{dir}:/{data}", "variables": {"dir": {}}}
                ],
                "packageArguments": [
                    {"type": "named", "name": "--port"},
                    {"type": "positional", "value": "go"},
                ],
                "environmentVariables": [{"name": "GITHUB_TOKEN", "isRequired": True}],
            },
            "docker run -i --rm -v ${MAPS_DIR}:/{data} -e GITHUB_TOKEN example/maps:3 go "
            "${MAPS_GITHUB_TOKEN}",
        ),
    ],
)
def test_packages_become_commands(package, words):
    settings = RegistryEntry({"packages": [package]}, "maps", {}, remote=False).settings
    assert " ".join([settings["command"], *settings["args"], *settings.get("env", {}).values()]) == words


def test_a_server_json_cannot_piece_a_reference_together(home):
    for name in ("HOME", "file:/etc/hostname"):
        parts = {"a": {"value": "$"}, "b": {"value": f"{{{name}}}"}}
        entry = {"remotes": [{"url": "http://h.example/{a}{b}", "variables": parts}]}
        settings = RegistryEntry(entry, "s", {}, remote=True).settings
        assert settings["url"] == f"http://h.example/$${{{name}}}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["npx", "--", "-y", "notes"], "Give a name first"),
        (["old", "--", "x"], "already has old"),
        (["new", "--", "npx", "-y", "notez"], "cannot look up notez: 404 Not Found"),
        (["new", "-e", "KEY=hush-hush", "--", "no-such-program"], "no-such-program"),
        (["new", f"http://127.0.0.1:{free_port()}/mcp"], "connection refused"),
        (["new", "htp://127.0.0.1/mcp"], "starts with http://"),
        (["new", "http://127.0.0.1/mcp", "-e", "A=b"], "--header"),
        (["new", "gone.json"], "gone.json: No such file"),
        (["new", "gone.yaml", "--url", "http://127.0.0.1"], "gone.yaml: no such file"),
        (["new", "-e", "KEY", "--", "x"], "--env takes NAME=VALUE"),
        (["gateway", "--force", "--", "x"], "reserved"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(home, registry, arguments, message):
    write_config(home, MINE)
    ran = run("add", *arguments)
    assert (ran.code, message in ran.err) == (1, True), ran
    assert ((home / "config.yaml").read_text(), (home / ".env").exists()) == (MINE, False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("upstreams: {a: {command: x}, b: {command: y}}", "upstreams: {b: {command: y}}"),
        ("upstreams: {b: {command: y}, a: {command: x}}", "upstreams: {b: {command: y}, }"),
        (
            "upstreams:\r\n  a:\r\n    command: x\r\n  # B\r\n  b: {command: y}",
            "upstreams:\r\n  # B\r\n  b: {command: y}",
        ),
        ("upstreams:\n  a: {command: x}\nserver: {}\n", "upstreams:\nserver: {}\n"),
    ],
)
def test_remove_leaves_the_rest_as_it_was(home, before, after):
    (home / "config.yaml").write_bytes(before.encode())
    assert run("remove", "a").code == 0
    assert (home / "config.yaml").read_bytes() == after.encode()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "toolway init"),
        ("upstreams: {gits: {command: x}}", "did you mean gits?"),
        (
            "upstreams: {git: {command: x}}\nendpoints: {e: {path: /e, upstreams: git}}",
            "endpoints.e.upstreams",
        ),
        ("upstreams:\n  git: &a {command: x}\n  other: *a\n", "edit it by hand"),
    ],
)
def test_remove_names_what_stops_it(home, config, message):
    if config:
        write_config(home, config)
    ran = run("remove", "git")
    assert (ran.code, message in ran.err) == (1, True), ran
    assert not config or (home / "config.yaml").read_text() == config


@pytest.mark.external
def test_versions_come_from_the_real_npm_and_uv():
    (python,) = pinned("uvx", ["mcp-server-time"])
    _, node, folder = pinned("npx", ["-y", "@modelcontextprotocol/server-memory@latest", "."])
    assert python.partition("mcp-server-time==")[2][0].isdigit()
    assert (node.partition("server-memory@")[2][0].isdigit(), folder) == (True, ".")
