"""Search, then run one batch, with the installed Python SDK. Prints what it saw.

python python_sdk.py URL MODE QUERY CALLS    # MODE is `1.x`, or a `mode` of the 2.x client
"""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager

import mcp
from mcp.client.streamable_http import streamable_http_client


@asynccontextmanager
async def connect(url, mode):
    if mode != "1.x":
        async with mcp.Client(url, mode=mode) as client:
            yield client
        return
    async with streamable_http_client(url) as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
        yield session


async def main(url, mode, query, calls):
    progress = []

    async def on_progress(done, total, message):
        progress.append(time.monotonic())

    async with connect(url, mode) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        found = await client.call_tool("search_tools", {"query": query})
        ran = await client.call_tool(
            "execute_tools", {"calls": json.loads(calls)}, progress_callback=on_progress
        )
        early = [time.monotonic() - at for at in progress]
    found, ran = (json.loads(each.content[0].text) for each in (found, ran))
    print(json.dumps({"tools": tools, "found": found, "ran": ran, "secondsEarly": early}))


asyncio.run(main(*sys.argv[1:]))
