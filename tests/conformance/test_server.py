"""The official conformance suite's server scenarios, through the gateway and, as a control, without it."""

import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.external

MODULES = Path(__file__).parents[1] / "node" / "node_modules"
REQUIREMENTS = MODULES / "@modelcontextprotocol" / "conformance" / "requirements"
# This check is INFO, not SUCCESS, for a server that answers in plain JSON, as any server may.
SSE_ONLY = "server-sse-streams-functional"
# The suite runs these without scoring them. They hold the rules on Mcp-* headers.
HEADER_SCENARIOS = ["http-header-validation", "http-custom-header-server-validation"]


def status_of(port, path):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        with suppress(OSError):
            connection.request("GET", path)
            return connection.getresponse().status
    finally:
        connection.close()


@contextmanager
def serving(arguments, log, path, status):
    """Run Python with these arguments on a free port, and yield its URL once `path` has `status`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *arguments, "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TOOLWAY_")}
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 30
        while status_of(port, path) != status:
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}/mcp"
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["direct", "gateway"])
def url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with serving([Path(__file__).with_name("fixture.py")], folder / "fixture.log", "/", 404) as upstream:
        if request.param == "direct":
            yield upstream
            return
        config = folder / "config.yaml"
        settings = {"url": upstream, "prefix": "", "expose": ["*"], "roots": "client"}
        config.write_text(yaml.safe_dump({"upstreams": {"fixture": settings}}))
        with serving(
            ["-m", "gateway", "serve", "-c", config], folder / "gateway.log", "/readyz", 200
        ) as front:
            yield front


@pytest.fixture(scope="module")
def results(url, tmp_path_factory):
    """Each revision's folder of results."""
    folders = {revision: tmp_path_factory.mktemp("results") for revision in ("2025-11-25", "2026-07-28")}
    for revision, folder in folders.items():
        options = ["--url", url, "--requirements", revision, "-o", folder]
        # Its exit status says less than the checks do, and pytest keeps its output.
        subprocess.run([MODULES / ".bin" / "conformance", "server", *options], check=False, timeout=100)
    return folders


def assert_all_pass(folder, scenarios, count):
    statuses, faults = Counter(), []
    for scenario in scenarios:
        (file,) = folder.glob(f"server-{scenario}-[0-9][0-9][0-9][0-9]-*/checks.json")
        checks = json.loads(file.read_text())
        assert checks, f"{scenario} checked nothing"
        for check in checks:
            if check["id"] == SSE_ONLY and check["status"] in ("SUCCESS", "INFO"):
                continue
            statuses[check["status"]] += 1
            if check["status"] != "SUCCESS":
                faults.append(f"{scenario}, {check['id']}: {check['status']} {check.get('errorMessage', '')}")
    assert not faults, "\n".join(faults)
    assert statuses == {"SUCCESS": count}


@pytest.mark.parametrize(
    ("revision", "scenarios", "checks"), [("2025-11-25", 30, 69), ("2026-07-28", 37, 120)]
)
def test_every_scored_scenario_passes(results, revision, scenarios, checks):
    scored = yaml.safe_load((REQUIREMENTS / f"{revision}.yaml").read_text())["server"]
    assert len(scored) == scenarios
    assert_all_pass(results[revision], scored, checks)


def test_the_header_scenarios_pass(results):
    assert_all_pass(results["2026-07-28"], HEADER_SCENARIOS, 24)
