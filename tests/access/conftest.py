import pytest

from tests.support.issuer import running_issuer


@pytest.fixture
async def issuer():
    async with running_issuer() as issuer:
        yield issuer
