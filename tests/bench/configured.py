"""The jobs of `tests.bench.features` that need a config, or an upstream's listing, of their own.

A job takes a front and a size. It prepares what it needs, and gives the function to time.
"""

import asyncio
import hashlib
import json
import random
import subprocess
from collections import deque
from contextlib import AsyncExitStack, suppress

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.bench.clients import expect, over_stdio
from tests.bench.contenders import TOOLWAY_COMMAND, serving, write_config
from tests.bench.processes import bare_environment, scratch_folder
from tests.support.client import ASKABLE, META, Client, text_of
from tests.support.mock import HttpMock, text, tool
from tests.support.running import eventually
from tests.support.tasks import TASKS, add_task_tools

WORDS = (
    *("account", "archive", "badge", "balance", "branch", "budget", "carrier", "channel", "comment"),
    *("contract", "coupon", "customer", "deploy", "draft", "export", "folder", "forecast", "invoice"),
    *("label", "ledger", "meeting", "member", "order", "payment", "policy", "quote", "refund", "release"),
    *("report", "review", "schedule", "shipment", "supplier", "survey", "ticket", "vendor", "warehouse"),
)


def sentence(seed, words=14):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


class StdioClient(Client):
    """A modern client whose `http` is the stream to a `serve --stdio`."""

    async def request_once(self, method, params=None, request_id=None):
        reply = json.loads(await self.http.exchange(self.message(method, params, request_id)))
        expect("result" in reply, f"unexpected reply to {method}: {reply}")
        return reply["result"]


class Front(AsyncExitStack):
    """Starts a gateway before one mock upstream, over HTTP or on stdio, and ends all that a job started."""

    def __init__(self, on_stdio):
        super().__init__()
        self.on_stdio, self.up = on_stdio, HttpMock("modern")
        self.up.requests = self.up.received = deque(maxlen=0)

    async def start(self, settings=None, capabilities=None, answer=None, **config):
        """A client, once the upstream has answered a call."""
        self.push_async_callback((await self.up.start()).stop)
        config["upstreams"] = {"up": {"url": self.up.url, **(settings or {})}}
        if self.on_stdio:
            write_config(config, home := self.enter_context(scratch_folder()))
            options = {"cwd": home, "env": bare_environment(home), "stderr": subprocess.DEVNULL}
            command = [*TOOLWAY_COMMAND, "serve", "--stdio"]
            stream = await self.enter_async_context(over_stdio(command, "modern", **options))
            client, self.pid = StdioClient(stream, "", answer=answer, capabilities=capabilities), stream.pid
        else:
            gateway = await self.enter_async_context(serving(config))
            http = await self.enter_async_context(
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
            )
            client = Client(http, f"{gateway.origin}/mcp", answer=answer, capabilities=capabilities)
            self.pid = gateway.process.pid

        async def answers():
            with suppress(aiohttp.ClientConnectorError, LookupError):  # The first calls may be detached.
                return await client.run("up__echo", {"text": "up"}) == "up"

        await eventually(answers, timeout=60)
        return client


def outlasting(count):
    return {"tool_search": {"wait": 0.01}, "questions": {"max_parked": count}}


async def long_calls(front, count):
    client = await front.start(**outlasting(count))

    async def collect(answer):
        while not answer["ok"]:
            expect(answer["error"]["kind"] == "StillRunning", answer)
            await asyncio.sleep(0.05)  # With so short a `wait`, asking again at once would be a flood.
            answer = await client.execute(("gateway__read_result", {"id": answer["resultId"]}))
        expect(text_of(answer["results"][0]) == "hold ok", answer)

    async def run():
        front.up.gates["g"] = gate = asyncio.Event()
        first = await asyncio.gather(*(client.execute(("up__hold", {"gate": "g"})) for _ in range(count)))
        gate.set()
        await asyncio.gather(*map(collect, first))

    return run


async def polled_tasks(front, count):
    client = await front.start({"expose": "hold"}, {"extensions": {TASKS: {}}}, **outlasting(count))

    async def poll(task):
        while (task := await client.request("tasks/get", {"taskId": task["taskId"]}))["status"] == "working":
            await asyncio.sleep(0.05)
        expect(text_of(task["result"]) == "hold ok", task)

    async def run():
        front.up.gates["g"] = gate = asyncio.Event()
        tasks = await asyncio.gather(*(client.call("up__hold", {"gate": "g"}) for _ in range(count)))
        gate.set()
        await asyncio.gather(*map(poll, tasks))

    return run


async def upstream_tasks(front, count):
    add_task_tools(front.up)
    client = await front.start()

    async def run():
        calls = (client.run("up__failing_job") for _ in range(count))
        expect(set(await asyncio.gather(*calls)) == {"The job failed."}, "a task's result was lost")

    return run


async def apps(front, count):
    for number in range(count):
        page = f"ui://pages/{number}"
        front.up.tools.append(tool(f"show_{number}", sentence(number), _meta={"ui": {"resourceUri": page}}))
        front.up.resources.append({"uri": page, "name": f"page {number}"})
    shows_apps = {"extensions": {META + "ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
    client = await front.start(capabilities=shows_apps)

    async def run():
        expect(f"up__show_{count - 1}" in await client.tools(), "a tool with a page is not listed")
        expect((await client.request("resources/read", {"uri": page}))["contents"], "the page is empty")

    return run


async def with_skills(front, count):
    """Each skill has five files, which are listed as resources too."""
    skills, digest = [], "sha256:" + hashlib.sha256().hexdigest()
    for number in range(count):
        names = ["SKILL.md", *(f"references/{word}.md" for word in WORDS[:4])]
        files = [{"uri": f"skill://job-{number}/{name}", "digest": digest, "size": 0} for name in names]
        frontmatter = {"name": f"job-{number}", "description": sentence(number)}
        skills.append({"uri": files[0]["uri"], "frontmatter": frontmatter, "resources": files})
        front.up.resources += [{"uri": file["uri"], "name": file["uri"][8:]} for file in files]

    async def listed(params, emit):
        return {"skills": skills}

    front.up.handlers["skills/list"] = listed
    front.up.capabilities["extensions"] = {META + "skills": {}}
    return await front.start()


async def skills_list(front, count):
    client = await with_skills(front, count)

    async def run():
        expect(len((await client.request("skills/list"))["skills"]) == count, "a skill is missing")

    return run


async def skills_search(front, count):
    client = await with_skills(front, count)

    async def run():
        expect((await client.search(sentence(count - 1))).get("skills"), "no skill was found")

    return run


def invoice(lines):
    return {"lines": [{"sku": f"s{n}", "amount": n % 90, "note": sentence(n, 5)} for n in range(lines)]}


def paying(front, client, lines, calls):
    async def pay(params, emit):
        return text(f"paid {len(params['arguments']['lines'])}")

    async def run():
        for _ in range(calls):
            expect((said := await client.run("up__reply", arguments)) == f"paid {lines}", said)

    front.up.handlers["reply"], arguments = pay, invoice(lines)
    return run


def guards_of(count):
    conditions = (f"length(arguments.lines[?amount > `{100 + n}`]) > `0`" for n in range(count))
    return {"guards": [{"tools": "reply", "when": when, "then": "deny"} for when in conditions]}


async def many_guards(front, count):
    return paying(front, await front.start(guards_of(count)), lines=5, calls=100)


async def guarded_rows(front, lines):
    return paying(front, await front.start(guards_of(3)), lines, calls=1)


async def with_hook(front):
    async def allow(request):
        await request.content.read()
        return web.json_response({"action": "allow"})

    service = await front.enter_async_context(RawTestServer(allow))
    return await front.start(hook={"url": f"http://127.0.0.1:{service.port}/"})


async def hooked_calls(front, count):
    return paying(front, await with_hook(front), lines=5, calls=count)


async def hooked_rows(front, lines):
    return paying(front, await with_hook(front), lines, calls=1)


async def confirmed_calls(front, count):
    async def accept(method, params):
        return {"action": "accept", "content": {}}

    return paying(front, await front.start({"confirm": "reply"}, ASKABLE, accept), lines=5, calls=count)


async def hidden_secrets(front, count):
    """The secrets come from files, and the upstream quotes one in each 20 KB error."""
    folder = front.enter_context(scratch_folder())
    for number in range(count):
        (folder / str(number)).write_text(secret := hashlib.sha256(b"%d" % number).hexdigest()[:40])
    headers = {f"X-Key-{n}": f"${{file:{folder}/{n}}}" for n in range(count)}
    client = await front.start({"headers": headers})
    error = {"code": -32000, "message": f"{sentence(0, 2500)} {secret}"}

    async def run():
        for _ in range(20):
            said = await client.run("up__reply", {"error": error})
            expect(secret not in said and sentence(0, 10) in said, said[-200:])

    return run
