"""The Helm chart: linted, rendered, and checked against the Kubernetes schemas."""

import base64
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gateway import __version__
from gateway.config import load_config
from tests.support.programs import output_of
from tests.support.running import write_config

pytestmark = pytest.mark.external

CHART = Path(__file__).parents[2] / "deploy/helm/toolway"
KEY = {"secrets": {"TOOLWAY_KEY": "a key: with 'marks'"}}
SHARED = '# As typed.\nredis: ${REDIS_URL}\nupstreams:\n  é: {url: "http://x/{{ .Values }}\\t"}\n'
EXAMPLES = {
    "one": KEY,
    "claim": {"existingSecret": "mine", "stateClaim": "state", "pins": '{"version": 1, "upstreams": {}}'},
    "several": {**KEY, "config": SHARED, "replicas": 3, "maxUnavailable": "25%"},
    "everything": {
        **KEY,
        "config": SHARED,
        "autoscaling": {"enabled": True},
        "existingSecret": "mine",
        "env": {"LEVEL": "1"},
        "image": {"tag": "1.10", "pullSecrets": [{"name": "registry"}]},
        "service": {"annotations": {"a": "b"}},
        "podAnnotations": {"a": "b"},
        "nodeSelector": {"a": "b"},
        "tolerations": [{"key": "a", "operator": "Exists"}],
        "extraVolumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
    },
}


def helm(*arguments, values):
    command = ["helm", *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)


def documents(values):
    done = helm("template", "tools", values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def rendered(values):
    return {each["kind"]: each for each in documents(values)}


def pod_of(values):
    return rendered(values)["Deployment"]["spec"]["template"]


@pytest.mark.parametrize("example", EXAMPLES)
def test_it_lints_and_what_it_renders_is_valid_kubernetes(example, tmp_path):
    linted = helm("lint", "--strict", values=EXAMPLES[example])
    assert linted.returncode == 0, linted.stdout
    resources = documents(EXAMPLES[example])
    (manifest := tmp_path / "manifest.yaml").write_text(yaml.safe_dump_all(resources))
    report = output_of(Path(sys.executable).with_name("kubernetes-validate"), "--strict", manifest)
    assert report.count("passed for resource") == len(resources), report


def test_the_default_config_loads_and_its_drain_fits_in_the_grace_period(tmp_path):
    resources = rendered(KEY)
    environ = {name: base64.b64decode(data).decode() for name, data in resources["Secret"]["data"].items()}
    assert environ == KEY["secrets"]
    path = write_config(tmp_path, resources["ConfigMap"]["data"]["config.yaml"])
    config = load_config(path, host="0.0.0.0", environ=environ)

    pod = resources["Deployment"]["spec"]["template"]["spec"]
    pause = int(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + config.server.drain_timeout < pod["terminationGracePeriodSeconds"]
    assert pod["containers"][0]["image"] == f"toolway:{__version__}"


@pytest.mark.parametrize(
    ("drain", "grace"),
    [("10s", 75), ("500ms", 75), (300, 315), ("90.5 s", 106), ("15m", 915), ("1.5h", 5415), ("${DRAIN}", 75)],
)
def test_the_grace_period_grows_with_the_drain(drain, grace):
    config = yaml.safe_dump({"server": {"drain_timeout": drain}})
    assert pod_of({**KEY, "config": config})["spec"]["terminationGracePeriodSeconds"] == grace


@pytest.mark.parametrize(
    ("values", "makes_one"),
    [
        (EXAMPLES["several"], True),
        (EXAMPLES["claim"], False),
        ({"config": SHARED, "secrets": {"TOOLWAY_KEY": "a", "TOOLWAY_ENCRYPTION_KEY": "b"}}, False),
        ({**KEY, "config": SHARED + "server: {encryption_key: '${MINE}'}"}, False),
    ],
)
def test_an_encryption_key_is_made_only_for_redis_and_only_if_none_is_given(values, makes_one):
    assert ("tools-toolway-encryption" in str(documents(values))) == makes_one


def test_the_pod_is_the_images_user_and_can_write_only_to_the_images_volumes():
    pod, dockerfile = pod_of(KEY)["spec"], (CHART.parents[1] / "Dockerfile").read_text()
    container = pod["containers"][0]
    writable = [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")]
    assert f"VOLUME {writable}".replace("'", '"') in dockerfile
    assert "USER {runAsUser}:{runAsGroup}".format(**pod["securityContext"]) in dockerfile
    assert container["securityContext"]["readOnlyRootFilesystem"]


def test_several_replicas_get_a_budget_and_the_config_as_it_was_typed():
    assert rendered(KEY).keys() == {"ConfigMap", "Secret", "Service", "Deployment"}
    fixed, scaled = rendered(EXAMPLES["several"]), rendered(EXAMPLES["everything"])
    assert fixed["ConfigMap"]["data"]["config.yaml"] == SHARED
    assert fixed["Deployment"]["spec"]["replicas"] == 3
    assert "replicas" not in scaled["Deployment"]["spec"]
    assert scaled["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == "tools-toolway"
    for resources in (fixed, scaled):
        labels = resources["Deployment"]["spec"]["template"]["metadata"]["labels"]
        assert resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
        assert resources["Service"]["spec"]["selector"] == labels


def test_only_what_cannot_be_reloaded_replaces_the_pods():
    before = pod_of(values := {**KEY, "config": "upstreams: {}\n"})
    assert pod_of({**values, "config": "upstreams: {a: {url: 'http://a'}}"}) == before
    servers = ["server: {state_dir: /tmp}", "server: {encryption_key: '${MINE}'}"]
    for line in ("redis: redis://cache", *servers, "telemetry: {traces: 'http://a'}"):
        assert pod_of({**values, "config": values["config"] + line}) != before
    assert pod_of({**values, "secrets": {"TOOLWAY_KEY": "another"}}) != before


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        ({}, "set secrets.TOOLWAY_KEY"),
        ({**KEY, "replicas": 2}, "put `redis:"),
        ({**KEY, "autoscaling": {"enabled": True}}, "put `redis:"),
        ({**EXAMPLES["several"], "stateClaim": "state"}, "is for one replica"),
        ({"config": "auth: {login: true}"}, "Sign-ins would end with each pod"),
        ({**KEY, "config": "a: ["}, "is not YAML"),
        ({**KEY, "replicaCount": 2}, "replicaCount"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_fix(values, fix):
    done = helm("template", values=values)
    assert done.returncode == 1
    assert fix in done.stderr
