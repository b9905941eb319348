"""toolway serve --stdio."""

import asyncio
import io
import json
import subprocess
from contextlib import asynccontextmanager

from tests.support import mock
from tests.support.client import ASKABLE, LEGACY, MODERN, Client, envelope, text_of
from tests.support.running import TOOLWAY, environment, eventually, toolway, write_config


@asynccontextmanager
async def on_stdio(config, *arguments):
    """Yields the functions that send and receive a message."""
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    command = [*TOOLWAY, "serve", "--stdio", "-c", config, *arguments]
    process = await asyncio.create_subprocess_exec(*command, env=environment(), **pipes)

    async def receive():
        return json.loads(await asyncio.wait_for(process.stdout.readline(), 30))

    try:
        yield lambda message: process.stdin.write(mock.wire(message) + b"\n"), receive
    finally:
        process.stdin.close()
        assert await process.wait() == 0


async def test_a_legacy_client_is_asked_hears_changes_and_cancels(tmp_path):
    config = {"upstreams": {"up": mock.stdio(expose="*")}, "server": {"max_request_bytes": 2000}}
    request = Client(None, "", LEGACY).message
    async with on_stdio(write_config(tmp_path, config)) as (send, receive):
        send(request("initialize", {"protocolVersion": LEGACY, "capabilities": ASKABLE}))
        assert (await receive())["result"]["protocolVersion"] == LEGACY

        send(request("tools/call", {"name": "up__ask"}))
        send({"jsonrpc": "2.0", "id": (await receive())["id"], "result": {"action": "decline"}})
        assert text_of((await receive())["result"]) == '{"action": "decline"}'

        send(request("tools/call", {"name": "up__hold", "_meta": {"progressToken": "t"}}, "held"))
        assert (await receive())["params"]["progressToken"] == "t"
        send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "held"}})

        for bad, words in [(b"{", "JSON"), (b'"%b"' % (b"x" * 2000), "max_request_bytes"), (b"[{}]", "")]:
            send(bad)
            assert words in (await receive())["error"]["message"]

        send(request("tools/call", {"name": "up__add_tool", "arguments": {"name": "new"}}))
        assert [(await receive()).get("method") for _ in range(2)] == [
            None,
            "notifications/tools/list_changed",
        ]
        send(request("tools/call", {"name": "up__history"}))
        assert json.loads(text_of((await receive())["result"]))["cancelled"] == ["hold"]


async def test_piped_requests_are_answered_before_the_end_under_the_named_keys_policy(tmp_path):
    config = {
        "upstreams": {"up": mock.stdio("modern", "${route.team}")},
        "endpoints": {"main": {"path": "/{team}/mcp"}},
        "auth": {"keys": {"alice": {"key": "alice-key", "deny": "up/echo", "claims": {"team": "red"}}}},
    }
    batch = {"name": "execute_tools", "arguments": {"calls": [{"name": "up__whoami"}, {"name": "up__echo"}]}}
    arguments = ["serve", "--stdio", "-c", write_config(tmp_path, config), "--key", "alice", "--param"]
    line = json.dumps(Client(None, "", MODERN).message("tools/call", batch))
    served, refused = await asyncio.gather(
        toolway(*arguments, "team=red", stdin=line), toolway(*arguments, "team=blue", stdin=line)
    )
    seen, denied = envelope(json.loads(served.stdout)["result"])["results"]
    assert json.loads(text_of(seen))["argv"] == ["red"]
    assert "was not found" in text_of(denied)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "may not use this endpoint" in refused.stderr


async def test_a_client_that_reads_neither_pipe_holds_nothing_up(tmp_path, upstream):
    up = await upstream("modern")
    config = {"upstreams": {"up": {"url": up.url, "expose": "*"}}, "auth": {"keys": {"a" * 60: "a-key"}}}
    command = [*TOOLWAY, "serve", "--stdio", "-c", write_config(tmp_path, config), "--key", "a" * 60]
    request, calls = Client(None, "", MODERN).message, 400
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment(), bufsize=0, **pipes) as process:

        def send(*messages):
            return asyncio.to_thread(
                process.stdin.write, b"".join(mock.wire(each) + b"\n" for each in messages)
            )

        async def receive():
            return json.loads(await asyncio.wait_for(asyncio.to_thread(output.readline), 30))

        try:
            output = io.BufferedReader(process.stdout)
            await send(request("subscriptions/listen", {"notifications": {}}, "listening"))
            await receive()
            # Each refusal is an answer and an audit event, and together they fill both pipes.
            await send(*(request("tools/call", {"name": "x" * 200}) for _ in range(calls)))
            for count in (1, 2):
                await asyncio.sleep(0.05)  # The log is written a moment later.
                await send(request("tools/call", {"name": "up__echo"}))
                await eventually(lambda count=count: len(up.ran) == count)
            assert len({(await receive())["id"] for _ in range(calls + 2)}) == calls + 2

            write_config(tmp_path, {**config, "auth": {"keys": {"other": "other-key"}}})
            assert (await receive())["id"] == "listening"
            assert (await receive())["params"] == {"requestId": "listening"}
            await send(request("tools/list", request_id="revoked"))
            refusal = await receive()
            assert (refusal["id"], refusal["error"]["code"]) == ("revoked", -31000)
            process.stdin.close()
            assert await asyncio.to_thread(process.wait, 30) == 0
        finally:
            process.kill()
