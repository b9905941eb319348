"""The official clients search, then run one batch across the reference servers."""

import json
import os
import sys
from pathlib import Path

import mcp
import pytest
from mcp import types

from tests.bench.packages import OLD_SDK, TIME_SERVER
from tests.support.client import LEGACY, MODERN, text_of
from tests.support.programs import INSPECTOR_SETTINGS, NODE_PROGRAMS, output_of
from tests.support.running import TOOLWAY, as_process

pytestmark = pytest.mark.external

QUERY = "the current time in Tokyo"
CALLS = [
    {"name": "files__read_text_file", "arguments": {"path": "note.txt"}},
    {"name": "everything__trigger-long-running-operation", "arguments": {"duration": 1.5, "steps": 3}},
    {"name": "time__get_current_time", "arguments": {"timezone": "Asia/Tokyo"}},
]
PYTHON_CLIENT = Path(__file__).with_name("python_sdk.py")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    TIME_SERVER.install()
    folder = tmp_path_factory.mktemp("real")
    (folder / "note.txt").write_text("héllo")
    upstreams = {
        "files": {"command": str(NODE_PROGRAMS / "mcp-server-filesystem"), "args": [str(folder)]},
        "everything": {"command": str(NODE_PROGRAMS / "mcp-server-everything")},
        "time": {"command": str(TIME_SERVER.program("mcp-server-time"))},
    }
    with as_process(folder, {"upstreams": upstreams}) as served:
        served.url += "/mcp"
        yield served


def check(found, ran):
    assert found["tools"][0]["name"] == "time__get_current_time"
    read, waited, now = ran["results"]
    assert (read["content"], read["structuredContent"]) == ([], {"content": "héllo"})
    assert "completed" in text_of(waited)
    assert "+09:00" in json.dumps(now)


@pytest.mark.parametrize("client", ["1.x", "legacy", "auto", "typescript"])
def test_an_sdk_searches_and_runs_a_batch_with_live_progress(gateway, client):
    if client == "typescript":
        command = ["node", NODE_PROGRAMS.parents[1] / "sdk-client.mjs", gateway.url]
    elif client == "1.x":
        OLD_SDK.install()
        command = [OLD_SDK.program("python"), PYTHON_CLIENT, gateway.url, client]
    else:
        command = [sys.executable, PYTHON_CLIENT, gateway.url, client]
    seen = json.loads(output_of(*command, QUERY, json.dumps(CALLS)))
    assert seen["tools"] == ["search_tools", "execute_tools"]
    check(seen["found"], seen["ran"])
    assert seen["secondsEarly"][0] > 0.3  # The server works for another second after its first step.


@pytest.mark.parametrize("protocol", ["legacy", "modern"])
def test_the_inspector_searches_and_runs_a_batch(gateway, protocol):
    def call(name, arguments):
        printed = output_of(
            *(NODE_PROGRAMS / "mcp-inspector", "--cli", gateway.url, "--transport", "http"),
            *("--protocol-era", protocol, "--format", "json", "--method", "tools/call"),
            *("--tool-name", name, "--tool-args-json", json.dumps(arguments)),
            env=os.environ | INSPECTOR_SETTINGS,
        )
        return json.loads(text_of(json.loads(printed)["result"]))

    check(call("search_tools", {"query": QUERY}), call("execute_tools", {"calls": CALLS}))


def sdk_client(server, version):
    async def elicit(context, params):
        fields = params.requested_schema["required"]
        return types.ElicitResult(action="accept", content=dict.fromkeys(fields, "Ada"))

    async def sample(context, params):
        reply = types.TextContent(text="Paris")
        return types.CreateMessageResult(role="assistant", content=reply, model="test")

    mode = "legacy" if version == LEGACY else "auto"
    return mcp.Client(server, mode=mode, elicitation_callback=elicit, sampling_callback=sample)


async def texts_of_batch(client, *calls):
    calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
    answer = json.loads((await client.call_tool("execute_tools", {"calls": calls})).content[0].text)
    assert answer["ok"], answer
    return [json.dumps(entry) for entry in answer["results"]]


@pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
@pytest.mark.parametrize("front", ["http", "stdio"])
async def test_server_everything_elicits_and_samples_in_a_batch(gateway, version, front):
    command, *args = [*TOOLWAY, "serve", "--stdio", "-c", str(gateway.config)]
    server = gateway.url if front == "http" else mcp.StdioServerParameters(command=command, args=args)
    async with sdk_client(server, version) as client:
        assert client.protocol_version == version
        elicited, sampled = await texts_of_batch(
            client,
            ("everything__trigger-elicitation-request", {}),
            ("everything__trigger-sampling-request", {"prompt": "The capital of France?"}),
        )
    assert "Ada" in elicited
    assert "Paris" in sampled


ASKING_TOOLS = {
    "legacy": [("test_elicitation", {"message": "Who?"}), ("test_sampling", {"prompt": "Where?"})],
    "modern": [("test_input_required_result_elicitation", {}), ("test_input_required_result_sampling", {})],
}


@pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
@pytest.mark.parametrize("version", [LEGACY, MODERN])
async def test_an_sdk_server_asks_an_sdk_client_in_every_pair_of_eras(serve, version, era):
    fixture = Path(__file__).parents[1] / "conformance" / "fixture.py"
    settings = {"command": sys.executable, "args": [str(fixture), "--stdio"], "protocol": era}
    gateway = await serve(upstreams={"direct": {**settings, "expose": "*"}, "batched": settings})
    calls = ASKING_TOOLS[era]
    async with sdk_client(gateway.url + "/mcp", version) as client:
        assert client.protocol_version == version
        direct = [(await client.call_tool(f"direct__{name}", each)).content[0].text for name, each in calls]
        batched = await texts_of_batch(client, *((f"batched__{name}", each) for name, each in calls))
    for elicited, sampled in (direct, batched):
        assert "Ada" in elicited
        assert "Paris" in sampled
