"""The official conformance suite's task and skill scenarios, through the gateway."""

import asyncio
import json
import subprocess

import pytest

from tests.routing.test_skills import shop
from tests.support.programs import NODE_PROGRAMS
from tests.support.running import eventually
from tests.support.tasks import add_task_tools

pytestmark = pytest.mark.external

# The suite itself skips its tenth, on status notifications.
TASKS = [
    *("lifecycle", "capability-negotiation", "wire-fields", "request-state-removal", "mrtr-input"),
    *("request-headers", "dispatch-and-envelope", "mrtr-composition"),
]


async def checks_of(gateway, scenario, folder):
    options = [
        "--url",
        f"{gateway.url}/mcp",
        "--scenario",
        scenario,
        "--spec-version",
        "2026-07-28",
        "-o",
        folder,
    ]
    command = [NODE_PROGRAMS / "conformance", "server", *options, "--force"]
    await asyncio.to_thread(subprocess.run, command, check=False, timeout=100)
    (file,) = folder.glob("*/checks.json")
    return json.loads(file.read_text())


def not_passed(checks):
    assert checks
    return {
        each["id"]: (each["status"], each.get("errorMessage"))
        for each in checks
        if each["status"] != "SUCCESS"
    }


@pytest.fixture
async def with_tasks(serve, upstream):
    tasks = add_task_tools(up := await upstream("modern"))
    gateway = await serve(
        upstreams={"up": {"url": up.url, "prefix": "", "expose": "*"}}, server={"drain_timeout": 0.1}
    )
    yield gateway
    for task in tasks.values():
        task.running.cancel()


@pytest.mark.parametrize("scenario", TASKS)
async def test_a_task_scenario_passes(with_tasks, scenario, tmp_path):
    assert not_passed(await checks_of(with_tasks, f"tasks-{scenario}", tmp_path / "results")) == {}


async def test_a_task_only_tool_is_run_where_the_suite_expects_a_refusal(with_tasks, tmp_path):
    """A server must refuse a client without tasks only if it cannot serve it, and the gateway can."""
    checks = not_passed(await checks_of(with_tasks, "tasks-required-task-error", tmp_path / "results"))
    assert [message for _, message in checks.values() if "returned a successful" not in message] == []
    assert list(checks) == ["sep-2663-server-returns-missing-capability-when-required"]


@pytest.mark.parametrize(("shops", "warnings"), [("a", []), ("ab", ["sep-2640-names-should-be-unique"])])
async def test_the_skill_scenarios_pass_also_when_two_servers_have_one_skill(
    serve, tmp_path, shops, warnings
):
    gateway = await serve(upstreams={name: shop(name) for name in shops})
    await eventually(lambda: all(each.listing for each in gateway.gateway.pool.instances()), 60)
    checks = []
    for scenario in ("directory", "enumeration", "manifest"):
        checks += await checks_of(gateway, f"sep-2640-skills-{scenario}", tmp_path / scenario)
    assert {name: status for name, (status, _) in not_passed(checks).items()} == dict.fromkeys(
        warnings, "WARNING"
    )
