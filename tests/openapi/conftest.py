import json

import pytest

from tests.openapi.rig import Recorder


@pytest.fixture
async def service():
    async with Recorder() as recorder:
        yield recorder


@pytest.fixture
def entry(tmp_path, service):
    """`entry(file, **settings)` saves an OpenAPI file, and gives an upstream of it and `service`."""

    def make(file, **settings):
        (tmp_path / "openapi.json").write_text(json.dumps(file))
        return {"openapi": str(tmp_path / "openapi.json"), "url": service.url, **settings}

    return make


@pytest.fixture
def connect(serve, entry):
    """`await connect(file, **settings)` gives a client of a gateway with that one upstream, `api`."""

    async def start(file, **settings):
        return await (await serve(upstreams={"api": entry(file, **settings)})).client()

    return start
