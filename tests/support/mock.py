"""A well-behaved upstream whose tools do whatever a test needs, in either era, on stdio or HTTP.

    python mock.py ERA [ARGUMENT...]    # on stdio; ERA is legacy, modern or both

It imports nothing heavy, so that it starts in a few hundredths of a second.
"""

import asyncio
import itertools
import json
import os
import secrets
import sys

MODERN = "2026-07-28"
META = "io.modelcontextprotocol/"
READ_ONLY = {"annotations": {"readOnlyHint": True}}


def stdio(era="legacy", *arguments, **settings):
    """The settings of an upstream that runs this file."""
    return {"command": sys.executable, "args": ["-S", __file__, era, *arguments], **settings}


def tool(name, description="", properties=None, **fields):
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties or {}},
        **fields,
    }


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def wire(message):
    """Bytes are sent as they are."""
    return message if isinstance(message, bytes) else json.dumps(message).encode()


HANG_UP = object()  # Emitted, it drops the connection or ends the process.

TOOLS = [
    tool("echo", "Return the given text unchanged.", {"text": {"type": "string"}}, **READ_ONLY),
    tool("reply", "Send the messages in `notify`, then answer with `result`, or fail with `error`."),
    tool("progress", "Report `steps` steps, `pause` seconds apart."),
    tool("hold", "Report one step, then wait until `release` is called with the same `gate`."),
    tool("release", "Let the calls that wait at `gate` finish."),
    tool("ask", "Put the question `method` with `params` to the client, and return the answer."),
    tool("remember", "Store `value` in this process or session."),
    tool("recall", "Return what was stored.", **READ_ONLY),
    tool("whoami", "Return the pid, arguments, environment, headers and request.", **READ_ONLY),
    tool("history", "Return the calls that ran, and those that were cancelled.", **READ_ONLY),
    tool("add_tool", "Add the tool `name`, and announce it."),
    tool("touch", "Announce that the resource `uri` changed."),
    tool("crash", "End the process at once."),
]
FORM = {
    "message": "Your name?",
    "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
}


class Failure(Exception):
    """A JSON-RPC error, as a dict."""


class Mock:
    """Tests may change `tools`, `prompts`, `resources`, `templates` and `handlers`, and read `received`."""

    def __init__(self, era="legacy", tools=None):
        self.era, self.tools = era, list(TOOLS if tools is None else tools)
        self.prompts = [{"name": "greet", "arguments": [{"name": "who"}]}]
        self.resources = [{"uri": "mock://note", "name": "note"}]
        self.templates = [{"uriTemplate": "mock://item/{id}", "name": "item"}]
        changing = {"listChanged": True}
        resources = {**changing, "subscribe": True}
        self.capabilities = {
            "tools": changing,
            "prompts": changing,
            "resources": resources,
            "logging": {},
            "completions": {},
        }
        self.handlers = {}  # By method or by tool name: an async function of the params and `emit`.
        self.received, self.ran, self.cancelled = [], [], []
        self.memory, self.gates, self.listeners = {}, {}, []
        self.running, self.waiting, self.ids = {}, {}, itertools.count(1)

    def announce(self, method, **params):
        for emit, meta in self.listeners:
            emit({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": {**params, **meta}})

    async def receive(self, message, emit, session=None, headers=None):
        """The response, if there is one. `emit` sends a message before it."""
        self.received.append(message)
        if "method" not in message:
            if waiting := self.waiting.pop(message["id"], None):
                waiting.set_result(message.get("result") or {"error": message.get("error")})
        elif message["method"] == "notifications/cancelled":
            if task := self.running.get((session, message["params"]["requestId"])):
                task.cancel()
        elif "id" in message:
            self.running[session, message["id"]] = asyncio.current_task()
            try:
                result = await self.answer(message, emit, session, headers)
                return {"jsonrpc": "2.0", "id": message["id"], "result": result}
            except Failure as failure:
                return {"jsonrpc": "2.0", "id": message["id"], "error": failure.args[0]}
            except asyncio.CancelledError:
                self.cancelled += filter(None, [message.get("params", {}).get("name")])
            finally:
                self.running.pop((session, message["id"]), None)
        return None

    async def answer(self, message, emit, session, headers):
        method, params = message["method"], message.get("params", {})
        modern = META + "protocolVersion" in params.get("_meta", {})
        if self.era == ("legacy" if modern else "modern"):
            raise Failure({"code": -32601, "message": "Method not found"})
        if handler := self.handlers.get(params["name"] if method == "tools/call" else method):
            result = await handler(params, emit)
        elif method == "tools/call":
            result = await self.call(params, emit, session, headers, modern)
        elif method == "subscriptions/listen":
            meta = {"_meta": {META + "subscriptionId": message["id"]}}
            emit(
                {
                    "jsonrpc": "2.0",
                    "method": "notifications/subscriptions/acknowledged",
                    "params": {**params, **meta},
                }
            )
            await self.listen(emit, meta)
        else:
            result = self.look_up(method, params)
        return {"resultType": "complete", **result} if modern else result

    async def listen(self, emit, meta):
        self.listeners.append((emit, meta))
        try:
            await asyncio.Event().wait()
        finally:
            self.listeners.remove((emit, meta))

    def look_up(self, method, params):
        match method:
            case "initialize":
                return {
                    "protocolVersion": params["protocolVersion"],
                    "capabilities": self.capabilities,
                    "serverInfo": {"name": "mock", "version": "1"},
                }
            case "server/discover":
                return {"supportedVersions": [MODERN], "capabilities": self.capabilities}
            case "tools/list" | "prompts/list" | "resources/list":
                return {(kind := method.split("/")[0]): getattr(self, kind)}
            case "resources/templates/list":
                return {"resourceTemplates": self.templates}
            case "prompts/get":
                return {
                    "messages": [{"role": "user", "content": text(params.get("arguments", {}))["content"][0]}]
                }
            case "resources/read":
                return {"contents": [{"uri": params["uri"], "text": f"{params['uri']} of {id(self)}"}]}
            case "completion/complete":
                return {"completion": {"values": [json.dumps(params["ref"])]}}
            case "ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe":
                return {}
        raise Failure({"code": -32601, "message": "Method not found"})

    async def call(self, params, emit, session, headers, modern):
        name, arguments = params["name"], params.get("arguments") or {}
        if "inputResponses" not in params:
            self.ran.append(name)

        def report(step, total):
            update = {
                "progressToken": params["_meta"]["progressToken"],
                "progress": step,
                "total": total,
                "message": f"step {step}",
            }
            emit({"jsonrpc": "2.0", "method": "notifications/progress", "params": update})

        match name:
            case "echo":
                return text(arguments.get("text", ""))
            case "reply":
                for notification in arguments.get("notify", []):
                    emit({"jsonrpc": "2.0", **notification})
                if "error" in arguments:
                    raise Failure(arguments["error"])
                return arguments["result"]
            case "progress":
                for step in range(1, arguments.get("steps", 2) + 1):
                    report(step, arguments.get("steps", 2))
                    await asyncio.sleep(arguments.get("pause", 0))
            case "hold":
                report(1, 2)
                await self.gates.setdefault(arguments.get("gate"), asyncio.Event()).wait()
            case "release":
                self.gates.setdefault(arguments.get("gate"), asyncio.Event()).set()
            case "ask":
                return await self.ask(params, arguments, emit, modern)
            case "remember":
                self.memory[session] = arguments["value"]
            case "recall":
                return text(self.memory.get(session, "nothing"))
            case "whoami":
                seen = {"params": params, "headers": headers, "session": session, "modern": modern}
                return text(
                    {
                        "pid": os.getpid(),
                        "argv": sys.argv[2:],
                        "env": {} if headers else dict(os.environ),
                        **seen,
                    }
                )
            case "history":
                return text({"ran": self.ran[:-1], "cancelled": self.cancelled})
            case "add_tool":
                self.tools.append(tool(arguments["name"]))
                self.announce("tools/list_changed")
            case "touch":
                self.announce("resources/updated", uri=arguments["uri"])
            case "crash":
                os._exit(3)
            case _ if not any(name == each["name"] for each in self.tools):
                raise Failure({"code": -32602, "message": f"Unknown tool: {name}"})
        return text(f"{name} ok")

    async def ask(self, params, arguments, emit, modern):
        question = {
            "method": arguments.get("method", "elicitation/create"),
            "params": arguments.get("params", FORM),
        }
        if not modern:
            self.waiting[question_id := f"q{next(self.ids)}"] = answer = (
                asyncio.get_running_loop().create_future()
            )
            emit({"jsonrpc": "2.0", "id": question_id, **question})
            return text(await answer)
        if params.get("requestState") == "asked":
            return text(params["inputResponses"]["only"])
        return {"resultType": "input_required", "inputRequests": {"only": question}, "requestState": "asked"}


class HttpMock(Mock):
    """Streamable HTTP at any path. `intercept(request, message)` may return a response of its own."""

    def __init__(self, era="legacy", tools=None):
        super().__init__(era, tools)
        self.sessions, self.requests, self.intercept = set(), [], None
        self.stale_status = 404

    async def start(self, port=0, ssl=None):
        from aiohttp import web

        self.runner = web.ServerRunner(
            web.Server(self.handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", port, ssl_context=ssl, backlog=4096).start()
        self.port = self.runner.addresses[0][1]
        self.url = f"http{'s' * bool(ssl)}://127.0.0.1:{self.port}/mcp"
        return self

    async def stop(self):
        """It forgets its sessions, and can be started again on the same port."""
        self.sessions.clear()
        if self.runner.server:
            await self.runner.cleanup()

    async def handle(self, request):
        from aiohttp import web

        body = await request.content.read()
        message, session = json.loads(body) if body else {}, request.headers.get("Mcp-Session-Id")
        self.requests.append(request)
        if self.intercept and (response := await self.intercept(request, message)) is not None:
            return response
        if session and session not in self.sessions:
            return web.Response(status=self.stale_status)
        if request.method == "DELETE":
            self.sessions.discard(session)
            return web.Response()
        headers, queue = {}, asyncio.Queue()
        if message.get("method") == "initialize":
            self.sessions.add(headers.setdefault("Mcp-Session-Id", secrets.token_hex(8)))
        if request.method == "GET":
            queue.put_nowait("")
            work = asyncio.create_task(self.listen(queue.put_nowait, {}))
        else:
            seen = {**request.headers, "path": request.raw_path}
            work = asyncio.create_task(self.receive(message, queue.put_nowait, session, seen))
        work.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            if (event := await queue.get()) is None:
                return (
                    web.json_response(work.result(), headers=headers)
                    if work.result()
                    else web.Response(status=202)
                )
            response = web.StreamResponse(headers={**headers, "Content-Type": "text/event-stream"})
            await response.prepare(request)
            while event is not None:
                if event is HANG_UP:
                    request.transport.close()
                    return response
                await response.write(b"data: %b\n\n" % wire(event or b""))
                event = await queue.get()
            await response.write_eof(
                f"data: {json.dumps(work.result())}\n\n".encode() if work.result() else b""
            )
            return response
        finally:
            if not session or request.method == "GET":  # A legacy call goes on when its connection drops.
                work.cancel()


class SseMock(HttpMock):
    """The old HTTP+SSE transport. A GET opens a session, whose messages are POSTed to `endpoint`."""

    endpoint = "/messages"

    def __init__(self, era="legacy", tools=None):
        super().__init__(era, tools)
        self.sessions, self.tasks = {}, set()

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        await super().stop()

    async def handle(self, request):
        from aiohttp import web

        body = await request.content.read()
        message, session = json.loads(body) if body else {}, request.query.get("session")
        self.requests.append(request)
        if self.intercept and (response := await self.intercept(request, message)) is not None:
            return response
        if request.method == "GET":
            return await self.stream(
                request, web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            )
        if session not in self.sessions:
            return web.Response(status=self.stale_status if session else 405, text="No such session")
        emit = self.sessions[session].put_nowait

        async def serve():
            if response := await self.receive(message, emit, session, dict(request.headers)):
                emit(response)

        self.tasks.add(task := asyncio.create_task(serve()))
        task.add_done_callback(self.tasks.discard)
        return web.Response(status=202, text="Accepted")

    async def stream(self, request, response):
        self.sessions[session := secrets.token_hex(8)] = queue = asyncio.Queue()
        self.listeners.append(listener := (queue.put_nowait, {}))
        try:
            await response.prepare(request)
            await response.write(f"event: endpoint\ndata: {self.endpoint}?session={session}\n\n".encode())
            while (event := await queue.get()) is not HANG_UP:
                await response.write(b"event: message\ndata: %b\n\n" % wire(event))
            return response
        finally:
            self.listeners.remove(listener)
            self.sessions.pop(session, None)


async def serve_stdio(mock):
    reader, tasks = asyncio.StreamReader(limit=2**27), set()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )

    def emit(message):
        if message is HANG_UP:
            os._exit(3)
        sys.stdout.buffer.write(wire(message) + b"\n")
        sys.stdout.flush()

    async def serve(message):
        if response := await mock.receive(message, emit):
            emit(response)

    if mock.era == "legacy":
        mock.listeners.append((emit, {}))
    async for line in reader:
        tasks.add(task := asyncio.create_task(serve(json.loads(line))))
        task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    asyncio.run(serve_stdio(Mock(sys.argv[1])))
