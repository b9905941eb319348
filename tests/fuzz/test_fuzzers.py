"""The first cases of each fuzzer. `python -m tests.fuzz` runs them for longer."""

import pytest

from tests.fuzz import FUZZERS, chance_for

CASES = {"framing": 1000, "lists": 60, "env_file": 100, "sign_in": 300, "scripts": 150, "openapi": 150}


@pytest.mark.parametrize("name", FUZZERS)
async def test_the_first_cases_pass(name, tmp_path):
    async with FUZZERS[name](tmp_path) as case:
        for number in range(CASES[name]):
            await case(chance_for(name, number))
