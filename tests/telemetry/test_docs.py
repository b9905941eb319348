"""The manual's page on monitoring says what the code does."""

import json
import re
from pathlib import Path
from typing import get_args

from gateway.config import load_config
from gateway.telemetry.activity import Outcome
from tests.support.running import write_config

PAGE = (Path(__file__).parents[2] / "docs/monitoring.md").read_text("utf-8")


def test_the_examples_load(tmp_path):
    for example in re.findall(r"(?s)```yaml\n(.*?)```", PAGE):
        environ = {name: f"value-of-{name}" for name in re.findall(r"\$\{(\w+)\}", example)}
        assert load_config(write_config(tmp_path, example), environ=environ).upstreams


async def test_the_fields_outcomes_and_metrics_are_the_real_ones(serve, http, events):
    served = await serve(upstreams={})
    await (await served.client()).run("nothing")
    assert list(events("call")[0]) == list(json.loads(re.search(r"```json\n(.*)", PAGE)[1]))
    assert all(f"\n| `{outcome}` |" in PAGE for outcome in get_args(Outcome))
    async with http.get(f"{served.url}/metrics") as response:
        offered = re.findall(r"# TYPE (toolway_\w+) (\w+)", await response.text())
    assert set(offered) == set(re.findall(r"\| `(toolway_\w+)` \| (\w+)", PAGE))
