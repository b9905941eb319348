"""What confinement adds to a stdio server's start and to a call: `python -m tests.bench.sandbox`.

Each kind starts the same mock server in turn, through the gateway's own transport. The figures are medians.
"""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import uvloop

from gateway.config.sandbox import GatewayPrivacy
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.messages import request
from gateway.sandbox import mechanisms, wrapper_for
from gateway.upstreams.transports.stdio import StdioTransport
from tests.support import mock

ROUNDS, CALLS = 21, 500
SANDBOX = {"read": [mock.__file__], "network": ["127.0.0.1:9"]}
KINDS = {  # Its `sandbox`, whether auth is on, and the mechanism.
    "unconfined": (None, False, None),
    "sandbox, bubblewrap": (SANDBOX, False, "bubblewrap"),
    "sandbox, Landlock": (SANDBOX, False, "Landlock"),
    "auth on, namespaces": (None, True, "namespaces"),
    "auth on, Landlock": (None, True, "Landlock"),
}


class Replies(asyncio.Queue):
    def receive(self, data, during=None):
        self.put_nowait(data)

    def lost(self, reason):
        self.put_nowait(reason.encode())


async def measure(folder, sandbox, auth):
    """The milliseconds to the first answer, and the microseconds of a call: elapsed, and of our CPU."""
    settings = UpstreamSettings.model_validate({**mock.stdio(), "sandbox": sandbox, "cwd": folder})
    privacy = GatewayPrivacy((folder / "config.yaml", folder / ".env"), folder / "state", 0, auth)
    replies, began = Replies(), time.perf_counter()
    transport = StdioTransport(
        "up", settings, wrapper_for("up", settings.sandbox, privacy, "a", None), replies
    )

    async def call():
        await transport.send(
            request(1, "tools/call", {"name": "echo", "arguments": {"text": "hi"}}), {}, None
        )
        assert b'"result"' in (reply := await replies.get()), reply

    try:
        await transport.open()
        await call()
        started, cpu = time.perf_counter(), time.process_time()
        for _ in range(CALLS):
            await call()
        elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
        return (started - began) * 1e3, elapsed / CALLS * 1e6, cpu / CALLS * 1e6
    finally:
        await transport.close()


async def main(folder):
    (folder / "config.yaml").touch()
    began = time.perf_counter()
    assert mechanisms.sandbox_mechanism() == "bubblewrap", "This needs bubblewrap and user namespaces."
    print(f"Finding the mechanism, once for each gateway: {(time.perf_counter() - began) * 1e3:.0f} ms")
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        for kind, (sandbox, auth, mechanism) in KINDS.items():
            with patch.object(
                mechanisms, "shield_mechanism" if auth else "sandbox_mechanism", return_value=mechanism
            ):
                samples[kind].append(await measure(folder, sandbox, auth))
    print("| Server | Start, ms | Round trip, µs | Gateway's CPU in it, µs |\n|---|--:|--:|--:|")
    for kind, rows in samples.items():
        print(f"| {kind} |", *(f"{statistics.median(column):.1f} |" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(main(Path(name)))
