"""Installed outside the checkout, the starter config runs the main job."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bench.packages import UV
from tests.support.programs import output_of, started
from tests.support.running import environment, free_port

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_then_serve(tmp_path, source):
    package = f"git+file://{ROOT}"
    if source == "wheel":
        output_of(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    output_of(*UV, "venv", "--python", sys.executable, venv := tmp_path / "venv")
    output_of(*UV, "pip", "install", "--python", venv, package)
    config, port = tmp_path / "config.yaml", free_port()

    def toolway(*arguments):
        return output_of(venv / "bin/toolway", *arguments, cwd=tmp_path, env=environment())

    toolway("init")
    config.write_text(f"{config.read_text()}\nserver: {{port: {port}}}\n")
    subprocess.run(["git", "init", "--quiet", "--initial-branch", "trunk", tmp_path], check=True)
    assert json.loads(toolway("check", "--json"))["warnings"] == []
    with started([venv / "bin/toolway", "serve", "-c", config], port, log := tmp_path / "log") as gateway:
        try:
            assert "trunk" in toolway("call", "git__git_status", json.dumps({"repo_path": str(tmp_path)}))
            assert "+09:00" in toolway("call", "time__get_current_time", '{"timezone": "Asia/Tokyo"}')
            assert toolway("search", "convert between time zones").startswith("time__convert_time(")
        finally:
            gateway.terminate()
    assert gateway.returncode == 0
    assert log.read_text().count('"event":"call"') == 2
