from contextlib import AsyncExitStack

import pytest

from tests.oauth.conftest import authorities, skip_ahead  # noqa: F401
from tests.signin.rig import Browser, MockProvider


@pytest.fixture
async def provider():
    async with MockProvider() as running:
        yield running


@pytest.fixture
async def browsers():
    """`browsers()` gives a browser with no cookies."""
    async with AsyncExitStack() as stack:

        def new():
            stack.push_async_callback((browser := Browser()).http.close)
            return browser

        yield new


@pytest.fixture
async def browser(browsers):
    return browsers()
