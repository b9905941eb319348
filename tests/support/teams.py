"""What the tests of callers and endpoints share."""

import asyncio
import json
import os
from importlib import import_module

import pytest
import typer
from typer.testing import CliRunner
from yarl import URL

from tests.support.client import MODERN, Client, RpcFailure, text_of

KEYWORD = {"ranking": "keyword"}
RESET = "was restarted since your last call, so its state was reset."


def keys(*plain, **granted):
    """An `auth` section in which NAME has the key `NAME-key`."""
    granted = {name: {} for name in plain} | granted
    return {"keys": {name: {"key": f"{name}-key", **grant} for name, grant in granted.items()}}


async def callers(gateway, *names, version=MODERN, **options):
    return [await gateway.client(version, key=f"{name}-key", **options) for name in names]


async def knock(gateway, path="/mcp", key=None, **headers):
    """The status, the challenge and the error's message that `tools/list` gets at this exact path."""
    client = Client(gateway.http, URL(gateway.url + path, encoded=True), key=key, headers=headers)
    async with client.post(client.message("tools/list")) as response:
        message = (await response.json()).get("error", {}).get("message")
        return response.status, response.headers.get("WWW-Authenticate"), message


async def refusal(client, method, params):
    with pytest.raises(RpcFailure) as raised:
        await client.request(method, params)
    return raised.value


async def whoami(client, upstream="up"):
    (entry,) = (await client.execute((f"{upstream}__whoami",)))["results"]
    assert not entry["isError"], text_of(entry)
    return json.loads(entry["content"][0]["text"])


async def command(name, *arguments):
    """A command in this process, which saves starting Python, while the mocks go on serving."""
    app = typer.Typer()
    app.command()(import_module(f"gateway.cli.{name}").command)
    return await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)), catch_exceptions=False)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
