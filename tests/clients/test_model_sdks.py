"""Google's, OpenAI's and Anthropic's SDKs take the meta-tools, and leave `arguments` open to any key.

The SDKs are real. The model behind each is a mock on loopback, which asks for one batch and then stops.
"""

import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web

from tests.bench.packages import Package

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

SDKS = Package(
    "pypi",
    "google-genai",
    "3.12.0",
    ("openai==3.77.0", "openai-agents==0.30.0", "anthropic==2.25.0", "mcp==2.4.1"),
)
BATCH = {"calls": [{"name": "up__echo", "arguments": {"text": "heard by the upstream"}}]}


def google(first):
    part = {"functionCall": {"name": "execute_tools", "args": BATCH}} if first else {"text": "Done."}
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


def openai(first):
    call = {"type": "function_call", "call_id": "1", "name": "execute_tools", "arguments": json.dumps(BATCH)}
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    message = {"type": "message", "id": "2", "role": "assistant", "status": "completed", "content": [text]}
    return {"id": "r", "object": "response", "status": "completed", "output": [call if first else message]}


def anthropic(first):
    call = {"type": "tool_use", "id": "1", "name": "execute_tools", "input": BATCH}
    block, reason = (call, "tool_use") if first else ({"type": "text", "text": "Done."}, "end_turn")
    usage = {"input_tokens": 1, "output_tokens": 1}
    return {"type": "message", "role": "assistant", "content": [block], "stop_reason": reason, "usage": usage}


@pytest.mark.parametrize("model", [google, openai, anthropic])
async def test_the_sdk_declares_the_tools_and_runs_a_batch(model, serve, upstream, aiohttp_server):
    async def api(request):
        requests.append(await request.json())
        return web.json_response(model(first=len(requests) == 1))

    SDKS.install()
    requests, app = [], web.Application()
    app.router.add_post("/{path:.*}", api)
    api_url = str((await aiohttp_server(app)).make_url(""))
    gateway = await serve(upstreams={"up": {"url": (await upstream()).url}})
    program = [SDKS.program("python"), Path(__file__).with_name("model_sdks.py"), model.__name__]
    child = await asyncio.create_subprocess_exec(
        *program, f"{gateway.url}/mcp", api_url, stdout=asyncio.subprocess.PIPE, env={}
    )
    assert (await child.communicate())[0] == b"Done.\n"

    tools = [each for tool in requests[0]["tools"] for each in tool.get("functionDeclarations", [tool])]
    (execute,) = (each for each in tools if each["name"] == "execute_tools")
    schema = execute.get("parameters") or execute["input_schema"]
    arguments = schema["properties"]["calls"]["items"]["properties"]["arguments"]
    # Gemini's API has no such keyword, and its SDK leaves it out.
    assert arguments == (
        {"type": "OBJECT"} if model is google else {"type": "object", "additionalProperties": {}}
    )
    assert not execute.get("strict")
    assert '\\"text\\":\\"heard by the upstream\\"' in json.dumps(requests[1])
