"""A plain MCP client for either era, which hides nothing of the wire."""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

MODERN, LEGACY = "2026-07-28", "2025-11-25"
META = "io.modelcontextprotocol/"
ASKABLE = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}


def strong(key):
    """Tests write `alice-key`, which the gateway would refuse as guessable. The helpers lengthen it."""
    return f"{key}-7Hq2xVn9RbT4" if key.endswith("-key") else key


class RpcFailure(Exception):
    def __init__(self, error, status):
        super().__init__(f"HTTP {status}: {error}")
        self.code, self.message, self.data, self.status = (
            error["code"],
            error["message"],
            error.get("data"),
            status,
        )


async def messages_in(response):
    """Each message of a JSON body or of an SSE stream, as it arrives."""
    if response.content_type == "application/json":
        yield await response.json()
        return
    unread = bytearray()
    async for chunk in response.content.iter_any():
        unread += chunk
        if b"\n" in chunk:
            *lines, unread = unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])


@dataclass
class Client:
    """`answer(method, params)` is an async function that answers questions, in either era."""

    http: object
    url: str
    version: str = MODERN
    key: str | None = None
    answer: object = None
    capabilities: dict | None = None
    headers: dict = field(default_factory=dict)
    session: str | None = None
    notifications: list = field(default_factory=list)
    on_notification: object = None
    ids: object = field(default_factory=lambda: itertools.count(1))

    def __post_init__(self):
        if self.capabilities is None:
            self.capabilities = ASKABLE if self.answer else {}

    async def connect(self):
        if self.version != MODERN:
            terms = {"protocolVersion": self.version, "capabilities": self.capabilities}
            self.hello = await self.request(
                "initialize", {**terms, "clientInfo": {"name": "test", "version": "1"}}
            )
            await self.notify("notifications/initialized")
        return self

    def message(self, method, params=None, request_id=None):
        params = dict(params or {})
        if self.version == MODERN:
            terms = {META + "protocolVersion": MODERN, META + "clientCapabilities": self.capabilities}
            params["_meta"] = {**terms, **params.get("_meta", {})}
        request_id = next(self.ids) if request_id is None else request_id
        return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}

    def headers_for(self, message=None):
        headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": self.version}
        if self.key:
            headers["Authorization"] = f"Bearer {strong(self.key)}"
        if self.session:
            headers["Mcp-Session-Id"] = self.session
        if self.version == MODERN and message:
            headers["Mcp-Method"] = message["method"]
            params = message.get("params", {})
            if name := params.get("name") or params.get("uri") or params.get("taskId"):
                headers["Mcp-Name"] = name
        return headers | self.headers

    def post(self, message):
        """The HTTP response, as an async context manager."""
        return self.http.post(self.url, json=message, headers=self.headers_for(message))

    async def notify(self, method, params=None):
        async with self.post({"jsonrpc": "2.0", "method": method, "params": params or {}}) as response:
            assert response.status == 202

    async def request_once(self, method, params=None, request_id=None):
        """The result, even if it is `input_required`; None if the stream ended with no response."""
        async with self.post(self.message(method, params, request_id)) as response:
            self.session = response.headers.get("Mcp-Session-Id", self.session)
            result = None
            async for message in messages_in(response):
                if "error" in message:
                    raise RpcFailure(message["error"], response.status)
                if "result" in message:
                    result = message["result"]
                elif "id" in message:
                    answer = await self.answer(message["method"], message.get("params", {}))
                    async with self.post(
                        {"jsonrpc": "2.0", "id": message["id"], "result": answer}
                    ) as accepted:
                        assert accepted.status == 202
                else:
                    self.notifications.append(message)
                    if self.on_notification:
                        self.on_notification(message)
            return result

    async def request(self, method, params=None, request_id=None):
        result = await self.request_once(method, params, request_id)
        while result and result.get("resultType") == "input_required":
            asked = result.get("inputRequests", {})
            answers = {
                key: await self.answer(each["method"], each.get("params", {})) for key, each in asked.items()
            }
            state = {"requestState": result["requestState"]} if "requestState" in result else {}
            result = await self.request_once(method, {**params, **state, "inputResponses": answers})
        return result

    async def tools(self):
        return {tool["name"]: tool for tool in (await self.request("tools/list"))["tools"]}

    async def call(self, name, arguments=None, **meta):
        return await self.request("tools/call", {"name": name, "arguments": arguments or {}, "_meta": meta})

    async def search(self, query="", **arguments):
        return envelope(await self.call("search_tools", {"query": query, **arguments}))

    async def found(self, query="", **arguments):
        return [tool["name"] for tool in (await self.search(query, **arguments))["tools"]]

    async def execute(self, *calls, **meta):
        """The envelope. A call is a dict, or a tuple of its name, its arguments and its select."""
        calls = [
            each if isinstance(each, dict) else dict(zip(("name", "arguments", "select"), each, strict=False))
            for each in calls
        ]
        return envelope(await self.call("execute_tools", {"calls": calls}, **meta))

    async def run(self, name, arguments=None):
        """The text of one catalog tool's entry, whether it failed or not."""
        return text_of((await self.execute((name, arguments or {})))["results"][0])


@asynccontextmanager
async def listening(client, *uris):
    """Yields an async function that gives the next notification's method and params."""
    if client.version == MODERN:
        wanted = {"toolsListChanged": True, "promptsListChanged": True, "resourceSubscriptions": list(uris)}
        opening = client.post(client.message("subscriptions/listen", {"notifications": wanted}, "L"))
    else:
        opening = client.http.get(client.url, headers=client.headers_for())
    async with opening as response:
        messages = messages_in(response)

        async def heard():
            message = await asyncio.wait_for(anext(messages), 15)
            params = message.get("params", {})
            if client.version == MODERN:
                assert params.pop("_meta") == {META + "subscriptionId": "L"}
            return message["method"].removeprefix("notifications/"), params

        if client.version == MODERN:
            method, params = await heard()
            assert (method, params["notifications"].get("resourceSubscriptions", [])) == (
                "subscriptions/acknowledged",
                list(uris),
            )
        for uri in uris if client.version == LEGACY else ():
            await client.request("resources/subscribe", {"uri": uri})
        yield heard
        await messages.aclose()


def envelope(result):
    answer = json.loads(result["content"][0]["text"])
    assert result["isError"] is not answer["ok"]
    assert "structuredContent" not in result
    return answer


def text_of(result):
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")
