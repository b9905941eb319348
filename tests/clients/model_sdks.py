"""Let one model vendor's SDK use a gateway's tools, against a mock of that vendor's API.

python model_sdks.py VENDOR GATEWAY_URL API_URL
"""

import asyncio
import sys

import mcp
from mcp.client.streamable_http import streamable_http_client


async def google(session, url, api):
    from google import genai

    client = genai.Client(api_key="mock", http_options={"base_url": api})
    reply = await client.aio.models.generate_content(
        model="mock", contents="Go.", config={"tools": [session]}
    )
    await client.aio.aclose()
    return reply.text


async def openai(session, url, api):
    import agents
    from agents.mcp import MCPServerStreamableHttp
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("mock", AsyncOpenAI(api_key="mock", base_url=api))
    async with MCPServerStreamableHttp({"url": url}) as server:
        strict = {"convert_schemas_to_strict": True}
        agent = agents.Agent(name="test", model=model, mcp_servers=[server], mcp_config=strict)
        return (await agents.Runner.run(agent, "Go.")).final_output


async def anthropic(session, url, api):
    from anthropic import AsyncAnthropic
    from anthropic.lib.tools.mcp import async_mcp_tool

    tools = [async_mcp_tool(tool, session) for tool in (await session.list_tools()).tools]
    runner = AsyncAnthropic(api_key="mock", base_url=api).beta.messages.tool_runner(
        model="mock", max_tokens=100, messages=[{"role": "user", "content": "Go."}], tools=tools
    )
    return (await runner.until_done()).content[0].text


async def main(vendor, url, api):
    async with streamable_http_client(url) as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
        print(await {"google": google, "openai": openai, "anthropic": anthropic}[vendor](session, url, api))


asyncio.run(main(*sys.argv[1:]))
