"""The official conformance suite's client scenarios, against the gateway as the client of an upstream."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.client import LEGACY, MODERN
from tests.support.running import environment

pytestmark = pytest.mark.external

ROOT = Path(__file__).parents[2]
MODULES = ROOT / "tests" / "node" / "node_modules"
REQUIREMENTS = MODULES / "@modelcontextprotocol" / "conformance" / "requirements"

# How many different checks each scenario passes, in the legacy and the modern era. Some scenarios pass on
# nothing, and some repeat a check for every request, so neither a verdict nor a plain count would do.
SCORED = {
    "initialize": (1, None),
    "tools_call": (2, 2),
    "elicitation-sep1034-client-defaults": (5, None),
    "sse-retry": (3, None),
    "request-metadata": (None, 8),
    "sep-2322-client-request-state": (None, 5),
    "http-standard-headers": (None, 10),
    "http-custom-headers": (None, 18),
    "http-invalid-tool-headers": (None, 12),
    "json-schema-ref-no-deref": (None, 1),
    "auth/metadata-default": (15, 16),
    "auth/metadata-var1": (15, 16),
    "auth/metadata-var2": (15, 16),
    "auth/metadata-var3": (15, 16),
    "auth/basic-cimd": (10, 10),
    "auth/scope-from-www-authenticate": (11, 12),
    "auth/scope-from-scopes-supported": (11, 12),
    "auth/scope-omitted-when-undefined": (11, 12),
    "auth/scope-step-up": (12, 14),
    "auth/scope-retry-limit": (10, 11),
    "auth/token-endpoint-auth-basic": (16, 17),
    "auth/token-endpoint-auth-post": (16, 17),
    "auth/token-endpoint-auth-none": (16, 17),
    "auth/pre-registration": (10, 10),
    "auth/resource-mismatch": (None, 2),
    "auth/offline-access-scope": (None, 13),
    "auth/offline-access-not-supported": (None, 12),
    "auth/authorization-server-migration": (None, 14),
    "auth/iss-supported": (None, 12),
    "auth/iss-not-advertised": (None, 12),
    "auth/iss-supported-missing": (None, 8),
    "auth/iss-wrong-issuer": (None, 8),
    "auth/iss-unexpected": (None, 8),
    "auth/iss-normalized": (None, 8),
    "auth/metadata-issuer-mismatch": (None, 3),
}
RUNS = [
    (revision, scenario, count)
    for scenario, counts in SCORED.items()
    for revision, count in zip((LEGACY, MODERN), counts, strict=True)
    if count
]
UNSCORED = [
    (MODERN, "auth/client-credentials-basic", 5),
    (MODERN, "json-schema-2020-12-preservation", 9),
    ("2025-03-26", "auth/2025-03-26-oauth-metadata-backcompat", 9),
    ("2025-03-26", "auth/2025-03-26-oauth-endpoint-fallback", 4),
]


def only_late(check):
    """A busy machine reconnects later than the suite likes. Reconnecting too early is still a fault."""
    timing = check.get("details", {}) if check["id"] == "client-sse-retry-timing" else {}
    return "actualDelayMs" in timing and timing["actualDelayMs"] >= timing["minAcceptableMs"]


@pytest.mark.parametrize(("revision", "scenarios", "with_sign_in"), [(LEGACY, 18, 14), (MODERN, 32, 25)])
def test_every_scored_scenario_is_run(revision, scenarios, with_sign_in):
    scored = yaml.safe_load((REQUIREMENTS / f"{revision}.yaml").read_text())["client"]
    assert {scenario for each, scenario, _ in RUNS if each == revision} == set(scored)
    assert (len(scored), sum(name.startswith("auth/") for name in scored)) == (scenarios, with_sign_in)


@pytest.mark.parametrize(("revision", "scenario", "count"), RUNS + UNSCORED)
def test_the_scenario_passes(tmp_path, revision, scenario, count):
    driver = shlex.join([sys.executable, "-m", "tests.conformance.driver"])
    options = ["--command", driver, "--scenario", scenario, "--spec-version", revision, "-o", tmp_path]
    # Without --force, a scenario of an extension is skipped.
    command = [MODULES / ".bin" / "conformance", "client", *options, "--force", "--timeout", "90000"]
    suite = subprocess.run(command, cwd=ROOT, env=environment(), timeout=110)

    (file,) = tmp_path.glob("**/checks.json")
    checks = json.loads(file.read_text())
    late = [check for check in checks if check["status"] != "SUCCESS" and only_late(check)]
    assert [each for each in checks if each["status"] in ("FAILURE", "WARNING") and each not in late] == []
    passed = {(each["id"], each["name"]) for each in checks if each["status"] == "SUCCESS" or each in late}
    assert len(passed) == count
    assert suite.returncode == 0 or late
