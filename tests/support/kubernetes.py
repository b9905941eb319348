"""A real kube-apiserver with its etcd, on loopback. No node or controller runs, so nothing is scheduled."""

import secrets
import ssl
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.programs import started
from tests.support.running import free_port


@dataclass
class Cluster:
    url: str
    token: str  # An administrator's.
    ca_file: Path

    def get(self, path):
        trust = HTTPSHandler(context=ssl.create_default_context(cafile=self.ca_file))
        request = Request(self.url + path, headers={"Authorization": f"Bearer {self.token}"})
        with build_opener(ProxyHandler({}), trust).open(request, timeout=60) as response:
            return response.read()


@contextmanager
def kubernetes(folder):
    port, etcd_port, peer_port = free_port(), free_port(), free_port()
    cluster = Cluster(f"https://127.0.0.1:{port}", secrets.token_hex(16), folder / "ca.pem")
    _write_credentials(folder, cluster)
    etcd_url, peer_url = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    etcd = [
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    server = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # It would refuse to publish a loopback address.
        f"--secure-port={port}",
        f"--tls-cert-file={folder / 'server.pem'}",
        f"--tls-private-key-file={folder / 'server.pem'}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=AlwaysAllow",
        f"--service-account-issuer={cluster.url}",
        f"--service-account-key-file={folder / 'accounts.pem'}",
        f"--service-account-signing-key-file={folder / 'accounts.pem'}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    with ExitStack() as stack:
        for command, its_port in (etcd, etcd_port), (server, port):
            process = stack.enter_context(started(command, its_port, folder / f"{command[0]}.log"))
            stack.callback(process.kill)
        _wait_until_ready(cluster, folder / "kube-apiserver.log")
        yield cluster


def _write_credentials(folder, cluster):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(cluster.ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{cluster.token},admin,1,system:masters\n")
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "accounts.pem").write_bytes(key)


def _wait_until_ready(cluster, log):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(OSError):
            cluster.get("/readyz")
            cluster.get("/api/v1/namespaces/default")
            return
        time.sleep(0.2)
    raise AssertionError(log.read_text()[-3000:])
