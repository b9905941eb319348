"""The mock upstream with tools that misbehave on request, on every transport.

python -m tests.support.unruly KIND [PORT]    # KIND is one of `KINDS`; those on HTTP take a port
"""

import asyncio
import os
import sys
from collections import deque
from pathlib import Path

from tests.support.mock import HANG_UP, HttpMock, Mock, SseMock, serve_stdio, text, tool

KINDS = ("stdio-legacy", "stdio-modern", "http-legacy", "http-modern", "sse-legacy")
ROOT = Path(__file__).parents[2]


def stdio(kind, **settings):
    return {"command": sys.executable, "args": ["-S", "-m", __name__, kind], "cwd": str(ROOT), **settings}


async def say(params, emit):
    """Send each of `lines` as raw Latin-1, then answer; or, with `wait`, never.

    `$ID` stands for the request's id. A line may be a list of pieces, and a piece a [text, count] pair.
    """
    request_id = str(params["_meta"]["progressToken"])  # The gateway uses one number for both.
    for line in params["arguments"]["lines"]:
        pieces = [line] if isinstance(line, str) else line
        whole = "".join(piece if isinstance(piece, str) else piece[0] * piece[1] for piece in pieces)
        emit(whole.replace("$ID", request_id).encode("latin-1"))
    if params["arguments"].get("wait"):
        await asyncio.Event().wait()
    return text("said")


async def commit(params, emit):
    """Add `entry` to the file `ledger`, report `steps` steps, and return it or `hang_up`."""
    arguments = params["arguments"]
    with Path(arguments["ledger"]).open("a") as ledger:
        ledger.write(arguments["entry"] + "\n")
    for step in range(arguments.get("steps", 0)):
        update = {
            "progressToken": params["_meta"]["progressToken"],
            "progress": step,
            "message": arguments["entry"],
        }
        emit({"jsonrpc": "2.0", "method": "notifications/progress", "params": update})
    if arguments.get("hang_up"):
        emit(HANG_UP)
        await asyncio.Event().wait()
    if pause := arguments.get("pause"):
        await asyncio.sleep(pause)
    return text(arguments["entry"] + " " * arguments.get("padding", 0))


async def shout(params, emit):
    """Write `text` to the descriptor `fd`, `count` times over, then answer."""
    arguments = params["arguments"]
    with os.fdopen(arguments["fd"], "wb", closefd=False) as stream:
        stream.write(arguments["text"].encode() * arguments["count"])
    return text("shouted")


def make(kind):
    transport, era = kind.split("-")
    mock = {"stdio": Mock, "http": HttpMock, "sse": SseMock}[transport](era)
    # An exposed tool is not in the catalog, so a test that calls both ways needs two names.
    mock.handlers = {"say": say, "shout": shout, "commit": commit, "commit_directly": commit}
    mock.tools += map(tool, mock.handlers)
    return mock


async def main(kind, port=None):
    mock = make(kind)
    if port is None:
        return await serve_stdio(mock)
    # What tests read afterwards would only grow here.
    mock.requests = mock.received = deque(maxlen=0)
    await mock.start(int(port))
    return await asyncio.to_thread(sys.stdin.read)  # It ends with whoever started it.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
