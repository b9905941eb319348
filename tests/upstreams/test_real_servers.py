"""The old HTTP+SSE transport against the official Python SDK's server."""

import asyncio
import sys
from pathlib import Path

import pytest

from tests.bench.processes import running
from tests.support.client import text_of
from tests.support.running import eventually, free_port

pytestmark = pytest.mark.external


async def test_the_sdks_old_transport_is_detected_used_and_found_again_after_a_restart(front, tmp_path):
    command = [sys.executable, Path(__file__).with_name("sdk_server.py"), port := free_port()]
    up = await front(url=f"http://127.0.0.1:{port}/sse")

    async def counts():
        return await up.text("count", to=1) == "counted to 1"

    for _ in range(2):
        with running(command, tmp_path) as server:
            await eventually(counts, timeout=60)
            up.client.notifications.clear()
            assert text_of(await up.client.call("count", {"to": 3}, progressToken="t")) == "counted to 3"
            assert [each["params"]["progress"] for each in up.client.notifications] == [1, 2, 3]
            answers = await asyncio.gather(*(up.text("count", to=number) for number in range(20)))
            assert answers == [f"counted to {number}" for number in range(20)]
            server.kill()
        await up.failure()
