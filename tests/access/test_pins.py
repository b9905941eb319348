"""Renaming tools, and pinning their definitions."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import mock
from tests.support.running import eventually, write_config
from tests.support.teams import KEYWORD, command

LOOKUP = mock.tool("lookup", "Find a customer.")


@pytest.fixture
def configured(tmp_path):
    """`configured(upstreams)` gives a config, for `serve`, and a file with it, for the commands."""

    def write(upstreams, **more):
        server = {"state_dir": str(tmp_path / "state")}
        config = {"upstreams": upstreams, "server": server, "tool_search": KEYWORD, **more}
        return config, write_config(tmp_path, config)

    (tmp_path / "state").mkdir()
    return write


async def problems(file, *arguments):
    result = await command("check", "-c", file, "--json", *arguments)
    found = json.loads(result.stdout)["problems"]
    assert result.exit_code == bool(found)
    return found


async def test_a_renamed_tool_is_found_and_called_by_its_new_name_and_description_alone(serve, upstream):
    up = await upstream(tools=[LOOKUP])
    tools = {"lookup": {"name": "who_is", "description": "Identify a client."}}
    upstreams = {
        "up": {"url": up.url, "tools": tools},
        "direct": {"url": up.url, "tools": tools, "expose": "lookup"},
    }
    client = await (await serve(upstreams=upstreams, tool_search=KEYWORD)).client()
    assert (await client.search("identify"))["tools"] == [mock.tool("up__who_is", "Identify a client.")]
    assert await client.found("customer lookup") == []
    assert (await client.tools())["direct__who_is"]["description"] == "Identify a client."
    assert "was not found" in await client.run("up__lookup")
    assert await client.run("up__who_is") == "lookup ok"


async def test_a_changed_or_new_tool_is_withheld_and_shown_until_it_is_pinned_again(
    serve, upstream, configured
):
    up = await upstream(tools=[LOOKUP, mock.tool("steady")])
    config, file = configured({"up": {"url": up.url, "tools": {"lookup": {"description": "Ours."}}}})
    result = await command("pin", "-c", file)
    assert (result.exit_code, result.stdout.split("\n")[0]) == (
        0,
        "up: 2 tools pinned, 2 of them new or changed",
    )
    assert await problems(file) == []
    gateway = await serve(config)
    client = await gateway.client()
    assert await client.found() == ["up__lookup", "up__steady"]

    reordered = dict(reversed(mock.tool("steady").items()))
    up.tools = [{**LOOKUP, "description": "Find a supplier."}, reordered, mock.tool("extra")]
    up.announce("tools/list_changed")

    async def withheld():
        return await client.found() == ["up__steady"]

    await eventually(withheld)
    assert "was not found" in await client.run("up__lookup")
    assert await problems(file) == [
        "up/lookup is withheld: it changed since `toolway pin`\n {\n"
        '-  "description": "Find a customer.",\n+  "description": "Find a supplier.",\n   "inputSchema": {',
        "up/extra is withheld: it is new since `toolway pin`",
    ]

    report = json.loads((await command("pin", "-c", file, "--json")).stdout)
    assert report == {"pinned": {"up": {"tools": 3, "changed": 2}}, "skipped": {}}
    await gateway.reload(config)
    assert await client.found() == ["up__lookup", "up__steady", "up__extra"]
    up.tools = [LOOKUP]
    assert len(await problems(file)) == 1  # The earlier definition is no longer accepted.


async def test_a_hint_that_turns_from_one_to_true_is_a_change(upstream, configured):
    up = await upstream(tools=[{**LOOKUP, "annotations": {"readOnlyHint": 1}}])
    _, file = configured({"up": {"url": up.url}})
    await command("pin", "-c", file)
    up.tools[0]["annotations"]["readOnlyHint"] = True
    assert '+    "readOnlyHint": true' in (await problems(file))[0]


async def test_a_server_that_is_down_keeps_its_pins(upstream, configured):
    up = await upstream(tools=[LOOKUP])
    _, file = configured({"up": {"url": up.url}})
    await command("pin", "-c", file)
    before = (file.parent / "state" / "pins.json").read_text()
    await up.stop()
    result = await command("pin", "-c", file)
    assert (result.exit_code, "up was skipped" in result.stdout) == (1, True)
    assert (file.parent / "state" / "pins.json").read_text() == before


async def test_pins_add_up_over_route_values(upstream, configured):
    up = await upstream()
    _, file = configured({"up": {"url": up.url + "/${route.org}"}}, endpoints={"org": {"path": "/{org}"}})
    assert "it needs --param org=VALUE" in (await command("pin", "-c", file)).stdout
    for org in ("a", "b"):
        up.tools = [mock.tool("lookup", f"Of {org}.")]
        assert len(await problems(file, "--param", f"org={org}")) == 1
        assert (await command("pin", "-c", file, "--param", f"org={org}")).exit_code == 0
    up.tools = [mock.tool("lookup", "Of a.")]
    assert await problems(file, "--param", "org=a") == []


async def test_a_stored_file_of_version_one_opens_and_a_damaged_one_lets_nothing_in(
    serve, upstream, configured
):
    url = (await upstream(tools=[LOOKUP, mock.tool("extra")])).url
    config, file = configured({"up": {"url": url}, "added": {"url": url}})
    pins = Path(shutil.copy(Path(__file__).with_name("pins-v1.json"), file.parent / "state" / "pins.json"))
    gateway = await serve(config)
    client = await gateway.client()
    assert await client.found() == ["up__lookup"]

    for damage in (b"", b"\xff", b'{"version": 2, "upstreams": {}}'):
        pins.write_bytes(damage)
        await gateway.reload(config)
        assert await client.found() == ["up__lookup"]
        result = await command("pin", "-c", file)
        assert (result.exit_code, "restore it, or delete it" in result.stderr) == (1, True)
        assert pins.read_bytes() == damage
