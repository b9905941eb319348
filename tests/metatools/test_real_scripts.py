"""The four tasks of the scripts benchmark, on real servers."""

import pytest

from tests.bench.scripts import costs, shop

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


async def test_a_script_reaches_the_outcome_of_direct_calls_in_one_round_trip():
    async with shop() as (folder, direct, client):
        rows = await costs(folder, direct, client)
    assert [script_trips for *_, script_trips, _ in rows] == [1] * 4
    assert all(script_bytes < direct_bytes / 4 for _, _, direct_bytes, _, script_bytes in rows)
