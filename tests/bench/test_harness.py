"""The benchmarks' own checks: a wrong answer is never counted, and a verdict follows from the figures."""

import math

import pytest

from tests.bench import tasks
from tests.bench.clients import BenchError, over_stdio
from tests.bench.contenders import STDIO_MOCK
from tests.bench.load import WORK, Work, drive
from tests.bench.targets import Targets, verdict


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_the_driver_counts_only_right_answers(era):
    async with over_stdio(STDIO_MOCK, era) as client:
        assert len(await drive(lambda: WORK["report"](client, ""), 3, 0)) == 3
        with pytest.raises(BenchError, match="Unknown tool"):
            await drive(lambda: Work("missing")(client, ""), 3, 0)


def test_a_target_is_held_against_the_fastest_peer_in_either_era():
    medians = {
        "HTTP, echo, modern client: CPU µs": {"Toolway": 300, "bare proxy": 200, "FastMCP": 2000},
        "HTTP, echo, legacy client: CPU µs": {"mcp-hub": 750},
    }
    values = {target.label: target.value("Toolway") for target in Targets(medians)}
    assert {label: value for label, value in values.items() if not math.isnan(value)} == {
        "Small call, HTTP upstream, modern client: CPU / fastest peer": 0.4,
        "Small call, HTTP upstream, modern client: CPU / bare proxy": 1.5,
    }


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.4, 0.5], "0.5: met"), ([0.4, 0.6], "0.5: MISSED"), ([0.4, math.nan], "0.5: not measured")],
)
def test_a_verdict_needs_both_figures(values, expected):
    assert verdict(values, 0.5) == expected


@pytest.mark.external
async def test_the_tasks_end_right_with_real_servers(capsys):
    await tasks.compare({way: tasks.WAYS[way] for way in ("Toolway", "Direct")})
    printed = capsys.readouterr().out
    assert [printed.count(label) for label in tasks.TASKS] == [1] * 10
