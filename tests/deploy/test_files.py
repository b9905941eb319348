"""The Compose file, the configs that it mounts, the workflow, and the manual's page on all this."""

import json
import re
import secrets
import subprocess
from pathlib import Path

import pytest
import yaml

from gateway.config import load_config
from tests.support import mock
from tests.support.programs import Valkey, nginx_command, output_of
from tests.support.running import environment, free_port, write_config

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SECRETS = {name: secrets.token_hex(24) for name in ("TOOLWAY_KEY", "HOST_KEY", "REDIS_PASSWORD")}
EXAMPLES = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text("utf-8"))


def compose(*options, environ=SECRETS):
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml", *options, "config", "--format", "json"]
    return subprocess.run(command, env=environment(environ), capture_output=True, text=True)


def services(*options, **keywords):
    done = compose(*options, **keywords)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.external
def test_compose_runs_one_gateway_by_default_and_needs_only_its_key():
    assert list(services(environ={"TOOLWAY_KEY": "key"})) == ["gateway"]
    assert "set it to the key that clients will send" in compose(environ={}).stderr


@pytest.mark.external
@pytest.mark.parametrize("name", ["gateway", "replica", "host"])
def test_each_compose_gateway_loads_its_mounted_config_with_its_own_variables(name):
    service = services("--profile", "replicas")[name]
    mounted = next(each["source"] for each in service["volumes"] if each["target"] == "/etc/toolway")
    file = Path(service["environment"].get("TOOLWAY_CONFIG", "config.yaml")).name
    config = load_config(Path(mounted, file), host="0.0.0.0", environ=service["environment"])
    assert bool(config.redis) == (name == "replica")
    minutes, seconds = map(int, re.fullmatch(r"(\d+)m(\d+)s", service["stop_grace_period"]).groups())
    assert 60 * minutes + seconds == config.server.drain_timeout + 10
    assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()


@pytest.mark.external
def test_only_the_replicas_get_the_encryption_key_since_the_others_keep_their_own():
    key = secrets.token_hex(32)
    found = services("--profile", "replicas", environ={**SECRETS, "TOOLWAY_ENCRYPTION_KEY": key})
    assert [name for name, service in found.items() if key in json.dumps(service)] == ["replica"]
    config = load_config(DEPLOY / "replicas/config.yaml", environ=found["replica"]["environment"])
    assert config.server.encryption_key == key


def test_the_encryption_keys_variable_is_a_default_and_may_be_empty(tmp_path):
    def key_of(server, variable):
        path = write_config(tmp_path, {"upstreams": {}, "server": server})
        return load_config(path, environ={"TOOLWAY_ENCRYPTION_KEY": variable}).server.encryption_key

    variable, written = secrets.token_hex(32), secrets.token_hex(32)
    assert key_of({}, variable) == variable
    assert key_of({"encryption_key": written}, variable) == written
    assert key_of({}, "") is None


@pytest.mark.external
def test_valkey_takes_the_options_that_compose_gives_it(tmp_path):
    with Valkey(tmp_path, *services("--profile", "replicas")["valkey"]["command"][1:]) as valkey:
        assert "NOAUTH" in valkey.ask("PING")
        limits = valkey.ask("-a", SECRETS["REDIS_PASSWORD"], "CONFIG", "GET", "client-output-buffer-limit")
        assert f"pubsub {256 * 2**20} 0 0" in limits


@pytest.mark.external
def test_nginx_accepts_its_configuration(tmp_path):
    output_of(*nginx_command(tmp_path, free_port()), "-t")


@pytest.mark.external
def test_the_workflow_is_valid_and_runs_the_same_checks():
    workflow = ROOT / ".github/workflows/ci.yml"
    output_of("actionlint", workflow)
    assert yaml.safe_load(workflow.read_text())["jobs"]["checks"]["steps"][-1] == {"run": ".ci/run"}


@pytest.mark.parametrize(
    "path", sorted(DEPLOY.glob("*/*.yaml")), ids=lambda path: str(path.relative_to(DEPLOY))
)
def test_each_shipped_config_loads(path):
    assert load_config(path, host="0.0.0.0", environ=SECRETS).upstreams


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda text: text[:20])
def test_the_manuals_examples_load(example, tmp_path):
    environ = {**SECRETS, "REDIS_URL": "redis://cache"}
    assert load_config(write_config(tmp_path, example), environ=environ).upstreams


async def test_the_manuals_host_gives_each_caller_one_process_through_any_replica(serve):
    hosting, fronting = (
        yaml.safe_load(next(each for each in EXAMPLES if each.startswith(title)))
        for title in ("# The host", "# The replicas")
    )
    hosting["upstreams"]["notes"] |= mock.stdio()
    host = await serve(hosting, SECRETS)
    notes = fronting["upstreams"]["notes"]
    notes["url"] = notes["url"].replace("http://host:8000", host.url)
    keys = {"keys": {"alice": "alice-key", "bob": "bob-key"}}
    replicas = [await serve({"upstreams": {"notes": notes}, "auth": keys}, SECRETS) for _ in range(2)]

    await (await replicas[0].client(key="alice-key")).run("notes__remember", {"value": "hers"})
    clients = [await replicas[1].client(key=key) for key in ("alice-key", "bob-key")]
    assert [await client.run("notes__recall") for client in clients] == ["hers", "nothing"]
