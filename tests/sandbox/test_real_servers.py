"""The reference filesystem and fetch servers, each installed for the first time inside its sandbox."""

import re

import pytest

from tests.sandbox.conftest import fails, works
from tests.support.running import eventually

pytestmark = pytest.mark.external

FILESYSTEM = "@modelcontextprotocol/server-filesystem@2026.8.31"
FETCH = "mcp-server-fetch==2026.10.24"


async def test_the_filesystem_and_fetch_servers_do_their_job_and_reach_nothing_else(system, site):
    (port, _), (other_port, to_other_port) = await site(), await site()
    secret, page = system.file("home/.secret", "secret"), system.file("work/page", "page")
    # Each server is told that it may go anywhere, so only the sandbox stands in its way.
    roots = [str(system.folder / "work"), str(system.folder)]
    files = {"command": "npx", "args": ["-y", FILESYSTEM, *roots], "sandbox": {"write": "../work"}}
    fetch = {
        "command": "uvx",
        "args": [FETCH, "--allow-private-ips"],
        "sandbox": {"network": f"127.0.0.1:{port}"},
    }
    gateway = system.serve(upstreams={"files": files, "fetch": fetch})
    client = await gateway.client()

    async def both_are_up():
        assert not gateway.events("upstream.down"), gateway.log.read_text()
        return len(gateway.events("upstream.ready")) == 2

    await eventually(both_are_up, timeout=110)
    assert "page" in await works(client, "files__read_text_file", path=page)
    await works(client, "files__write_file", path=f"{page}.new", content="new")
    assert (system.folder / "work/page.new").read_text() == "new"
    for path in (secret, str(gateway.config)):
        assert re.search(
            "ENOENT|EACCES|does not exist", await fails(client, "files__read_text_file", path=path)
        )

    assert "the page at" in await works(client, "fetch__fetch", url=f"http://127.0.0.1:{port}/")
    refusal = await fails(client, "fetch__fetch", url=f"http://127.0.0.1:{other_port}/")
    assert f"refused a connection to 127.0.0.1:{other_port}" in refusal
    assert to_other_port == []
    assert [each.name for each in (system.folder / "home").glob("*/_npx")] == []
