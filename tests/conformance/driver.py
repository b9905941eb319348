"""The client that the conformance suite runs: a gateway in front of the scenario's server, and its user.

    python -m tests.conformance.driver URL

The user calls all that the gateway offers, and runs each `toolway login` that an error asks for.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import aiohttp
import uvloop

from tests.support.client import text_of
from tests.support.login import command_in, run_login
from tests.support.running import eventually, free_port, in_process

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
VERSION = os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
MAX_LOGINS = 3


async def oauth_settings(url, http):
    """What an operator would have been told about this server."""
    client = {key: CONTEXT[key] for key in ("client_id", "client_secret") if key in CONTEXT}
    if SCENARIO == "auth/client-credentials-basic":
        async with http.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")) as response:
            (issuer,) = (await response.json())["authorization_servers"]
        return {"grant": "client_credentials", "issuer": issuer, **client}
    if SCENARIO == "auth/basic-cimd":
        return {"client_metadata_url": "https://conformance-test.local/client-metadata.json"}
    if client:
        return {**client, "redirect_uri": f"http://127.0.0.1:{free_port()}/callback"}
    return SCENARIO.startswith("auth/")


async def accept_the_form(method, params):
    """A user who changes nothing that the form suggests, and ticks the other boxes."""
    fields = params["requestedSchema"]["properties"]
    return {"action": "accept", "content": {name: each.get("default", True) for name, each in fields.items()}}


def calls_of(tools):
    if SCENARIO == "json-schema-2020-12-preservation":
        return [("json_schema_echo", {"schema": tools["json_schema_2020_12_tool"]["inputSchema"]})]
    if SCENARIO == "json-schema-ref-no-deref":  # Its server only lists.
        return []
    if "toolCalls" in CONTEXT:
        return [(call["name"], call["arguments"]) for call in CONTEXT["toolCalls"]]
    return [(name, {"a": 2, "b": 3} if name == "add_numbers" else {}) for name in tools]


async def use_everything(client):
    """The first failure's text, or None. In a batch, the gateway sets headers and relays answers."""
    tools = {tool["name"]: tool for tool in (await client.search(limit=50))["tools"]}
    for call in calls_of(tools):
        if not (answer := await client.execute(call))["ok"]:
            return text_of(answer["results"][0])
    if SCENARIO == "http-standard-headers":
        for resource in (await client.request("resources/list"))["resources"]:
            await client.request("resources/read", {"uri": resource["uri"]})
        for prompt in (await client.request("prompts/list"))["prompts"]:
            await client.request("prompts/get", {"name": prompt["name"]})
    return None


async def main(url, folder):
    async with aiohttp.ClientSession() as http:
        upstream = {"url": url, "prefix": "", "roots": [folder], "oauth": await oauth_settings(url, http)}
        # Some scenarios send a null where their own schema forbids it.
        upstream["check_arguments"] = False
        config = {"upstreams": {"suite": upstream}, "tool_search": {"ranking": "keyword"}}
        async with in_process(Path(folder), config, http) as served:
            (source,) = served.gateway.pool.instances()
            await source.settled.wait()
            client = await served.client(VERSION, answer=accept_the_form)
            for _ in range(MAX_LOGINS):
                failure = source.failure or await use_everything(client)
                if not (command := command_in(failure)):
                    return failure
                if await run_login(command, served.config):
                    return "The sign-in failed."
                await eventually(lambda: source.failure != failure)  # noqa: B023
            return source.failure or await use_everything(client)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(uvloop.run(main(sys.argv[-1], temporary)))
