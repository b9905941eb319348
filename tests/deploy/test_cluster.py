"""The chart, installed and upgraded by Helm on a real kube-apiserver. It has no node, so no pod starts.

`chart-0.1.0` is the released chart, unchanged.
"""

import base64
import json
import os
import secrets
import ssl
import subprocess
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest
import yaml

from gateway.config import load_config
from tests.support.kubernetes import kubernetes
from tests.support.programs import output_of
from tests.support.running import write_config

pytestmark = pytest.mark.external

CHART = Path(__file__).parents[2] / "deploy/helm/toolway"
RELEASED_CHART = Path(__file__).with_name("chart-0.1.0")
PINS = '{"version": 1, "upstreams": {}}'
# 0.1.0 kept this upstream's sign-in in Redis with no encryption key, which today's gateway needs.
SHARED = """
redis: ${REDIS_URL}
upstreams:
  notes: {url: "https://example.com/mcp", oauth: true, identity: shared}
"""
VARIABLES = {"TOOLWAY_KEY": secrets.token_hex(24), "REDIS_URL": "redis://cache"}
REPLICAS = {"config": SHARED, "secrets": VARIABLES, "replicas": 3}


class Namespace:
    """A namespace that enforces the restricted Pod Security Standard, for one release named `toolway`."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.name = cluster, folder, f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self._send("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})

    def _send(self, method, path, body):
        headers = {"Authorization": f"Bearer {self.cluster.token}", "Content-Type": "application/json"}
        request = Request(self.cluster.url + path, json.dumps(body).encode(), headers, method=method)
        trust = HTTPSHandler(context=ssl.create_default_context(cafile=self.cluster.ca_file))
        with build_opener(ProxyHandler({}), trust).open(request, timeout=60) as response:
            return json.load(response)

    def _path(self, kind):
        return f"{'/apis/apps/v1' if kind == 'deployments' else '/api/v1'}/namespaces/{self.name}/{kind}"

    def get(self, kind, name="toolway"):
        return json.loads(self.cluster.get(f"{self._path(kind)}/{name}"))

    def create(self, kind, name, **fields):
        return self._send("POST", self._path(kind), {"metadata": {"name": name}, **fields})

    def replace(self, kind, resource):
        return self._send("PUT", f"{self._path(kind)}/{resource['metadata']['name']}", resource)

    def helm(self, command, *arguments, values=None):
        options = ["--namespace", self.name, "--kubeconfig", os.devnull]
        options += ["--kube-apiserver", self.cluster.url, "--kube-token", self.cluster.token]
        options += ["--kube-ca-file", self.cluster.ca_file, *(["--values", "-"] if values else [])]
        given = {"input": yaml.safe_dump(values)} if values else {"stdin": subprocess.DEVNULL}
        return output_of("helm", command, "toolway", *arguments, *options, **given)

    def pod(self):
        return self.get("deployments")["spec"]["template"]["spec"]

    def environment(self):
        """What the kubelet would give the container. Of two sources, the later one wins."""
        sources = [self.get("secrets", each["secretRef"]["name"]) for each in self.container()["envFrom"]]
        return {
            key: base64.b64decode(data).decode() for each in sources for key, data in each["data"].items()
        }

    def container(self):
        return self.pod()["containers"][0]

    def config(self):
        """The config as the gateway in the pod would load it."""
        path = write_config(self.folder, self.get("configmaps")["data"]["config.yaml"])
        return load_config(path, host="0.0.0.0", environ=self.environment())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster, tmp_path):
    return Namespace(cluster, tmp_path)


@pytest.mark.parametrize("reuse", [[], ["--reuse-values"]], ids=["given-values", "reused-values"])
def test_an_upgrade_from_the_release_keeps_one_replicas_claim_keys_and_pins(namespace, reuse):
    size = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create("persistentvolumeclaims", "state", spec=size)
    values = {"secrets": VARIABLES, "stateClaim": "state", "pins": PINS}
    namespace.helm("install", RELEASED_CHART, values=values)

    def kept():
        return [
            namespace.get("persistentvolumeclaims", "state"),
            namespace.get("configmaps")["data"],
            namespace.get("services")["spec"],
            namespace.get("deployments")["metadata"]["uid"],
            namespace.get("deployments")["spec"]["strategy"],
            namespace.pod()["volumes"],
            namespace.pod()["securityContext"],
            namespace.container()["volumeMounts"],
            namespace.environment(),
        ]

    before = kept()
    namespace.helm("upgrade", CHART, *reuse, values=None if reuse else values)
    assert kept() == before
    assert namespace.config().server.encryption_key is None  # The key on the claim stays in use.


def test_replicas_of_the_release_get_a_key_that_nothing_changes_afterwards(namespace):
    namespace.helm("install", RELEASED_CHART, values=REPLICAS)
    namespace.helm("upgrade", CHART, "--reuse-values")
    key = namespace.config().server.encryption_key
    assert len(key) == 64
    expected = {**VARIABLES, "TOOLWAY_ENCRYPTION_KEY": key}
    assert namespace.environment() == expected

    pods = namespace.get("deployments")["spec"]["template"]
    namespace.helm("upgrade", CHART, values={**REPLICAS, "autoscaling": {"enabled": True}})
    assert (namespace.environment(), namespace.get("deployments")["spec"]["template"]) == (expected, pods)

    namespace.helm("rollback", "1")
    assert namespace.environment() == VARIABLES
    namespace.helm("upgrade", CHART, values=REPLICAS)
    assert namespace.environment() == expected

    namespace.helm("uninstall")
    namespace.helm("install", CHART, values=REPLICAS)
    assert namespace.environment() == expected


def test_the_cluster_refuses_the_other_key_that_a_blind_rendering_makes(namespace):
    namespace.helm("install", CHART, values=REPLICAS)
    blind = namespace.helm("template", CHART, "--show-only=templates/encryption-key.yaml", values=REPLICAS)
    with pytest.raises(HTTPError, match="422") as refused:
        namespace.replace("secrets", yaml.safe_load(blind))
    with refused.value:
        assert b"field is immutable" in refused.value.read()


def test_a_key_in_the_operators_own_secret_wins(namespace):
    own = {**VARIABLES, "TOOLWAY_ENCRYPTION_KEY": secrets.token_hex(32)}
    namespace.create("secrets", "own", stringData=own)
    namespace.helm("install", CHART, values={"config": SHARED, "existingSecret": "own", "replicas": 2})
    assert namespace.config().server.encryption_key == own["TOOLWAY_ENCRYPTION_KEY"]


def test_its_pod_is_admitted_under_the_restricted_security_standard(namespace):
    namespace.helm("install", CHART, values={"secrets": VARIABLES})
    namespace.create("serviceaccounts", "default")
    assert namespace.create("pods", "admitted", spec=namespace.pod())["status"]["phase"] == "Pending"
    with pytest.raises(HTTPError, match="403") as refused:
        namespace.create("pods", "refused", spec={**namespace.pod(), "securityContext": {}})
    refused.value.close()
