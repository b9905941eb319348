"""OpenAPI upstreams beside FastMCP's: what loading a file costs, how long it stalls a caller, and a call.

    python -m tests.bench.openapi

It needs Linux with `unshare` and `ip`, and npm, etcd and kube-apiserver for the files. The files are only
converted: every request goes to a service on loopback, in a namespace with no other network.
"""

import asyncio
import json
import secrets
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvloop

from tests.bench import namespace
from tests.bench.clients import expect
from tests.bench.commands import parser_for
from tests.bench.contenders import FASTMCP_PROXY, TOOLWAY, Contender, serving, write_config
from tests.bench.packages import FASTMCP, use_sentence_model
from tests.bench.processes import bare_environment, scratch_folder, settle
from tests.bench.rounds import Case, Run
from tests.bench.tables import print_table
from tests.openapi.rig import GITHUB, GITHUB_OPENAPI
from tests.support.kubernetes import kubernetes

PEER = Path(__file__).with_name("openapi_peer.py")
CALLS = {"GET": ("issues/get", {"issue_number": 1}), "POST": ("issues/create", {"title": "A title"})}
SERVICE = Contender("service", lambda target, port, home: [sys.executable, PEER, "service", port])


def real_files(folder):
    """FastMCP takes no Swagger 2.0, which rules out Gitea's file and Kubernetes' whole one."""
    files = {"GitHub": GITHUB}
    with kubernetes(folder) as cluster:
        for name, path in ("core", "api/v1"), ("apps", "apis/apps/v1"):
            files[f"Kubernetes {name}"] = file = folder / f"{name}.json"
            file.write_bytes(cluster.get(f"/openapi/v3/{path}"))
    return files


def print_loading(files, folder, rounds):
    rows = []
    for name, file in files.items():
        write_config({"upstreams": {"api": {"openapi": str(file), "url": "http://127.0.0.1:1"}}}, folder)
        commands = {
            "Toolway": [sys.executable, PEER, "toolway", "config.yaml"],
            "FastMCP": [FASTMCP.program("python"), PEER, "fastmcp", file],
        }
        runs = {who: [] for who in commands}
        for _ in range(rounds):
            for who, command in commands.items():
                output = subprocess.check_output(command, cwd=folder, env=bare_environment(folder))
                runs[who].append(json.loads(output.splitlines()[-1]))
        for who, figures in runs.items():
            medians = [statistics.median(run[key] for run in figures) for key in figures[0]]
            rows.append([f"{name}: {who}", *medians])
    print_table(["Loading", "Tools", "CPU s", "Added MB", "Peak MB"], rows)


async def call(client, prefix, method, flat):
    """FastMCP has the body's fields `flat` beside the parameters, and drops a slash from a name."""
    tool, rest = CALLS[method]
    nonce = secrets.token_hex(8)
    rest = rest if flat or method == "GET" else {"body": rest}
    raw = await client.call(
        prefix + tool.replace("/", "" if flat else "_"), {"owner": "o", "repo": nonce, **rest}
    )
    expect(f"/repos/o/{nonce}/issues".encode() in raw, f"wrong content: {raw[:300]!r}")


def two_operations(folder):
    """GitHub's file cut down to the calls that are measured, so that neither side pays for a long list."""
    document = json.loads(GITHUB.read_bytes())
    wanted = {name for name, _ in CALLS.values()}
    document["paths"] = {
        path: kept
        for path, item in document["paths"].items()
        if (kept := {method: each for method, each in item.items() if each["operationId"] in wanted})
    }
    document.pop("x-webhooks", None)
    (file := folder / "two.json").write_text(json.dumps(document))
    return file


async def print_calls_and_stalls(files, folder, run):
    file = two_operations(folder)
    async with AsyncExitStack() as stack:
        url = (await stack.enter_async_context(SERVICE.start(None))).origin
        upstreams = {"up": {"openapi": str(file), "url": url, "expose": "*"}}
        gateway = await stack.enter_async_context(serving({"upstreams": upstreams}))
        ours = partial(call, prefix=TOOLWAY.prefix, flat=False)
        client = await gateway.connect(partial(ours, method="GET"))
        if "calls" in run.rows:
            command = [FASTMCP.program("python"), PEER, "serve", file, url]
            contender = replace(FASTMCP_PROXY, command=lambda target, port, home: [*command, port])
            peer = await stack.enter_async_context(contender.start(None))
            theirs = partial(call, prefix="", flat=True)
            sides = (gateway, client, ours), (peer, await peer.connect(partial(theirs, method="GET")), theirs)
            await run.interleave(
                [
                    Case(
                        method,
                        side.contender.name,
                        partial(work, its_client, method=method),
                        side.process.pid,
                    )
                    for method in CALLS
                    for side, its_client, work in sides
                ]
            )
            rows = [[label, row["Toolway"], row["FastMCP"]] for label, row in run.medians().items()]
            print_table(["A call", "Toolway", "FastMCP"], rows)
        if "stalls" in run.rows:
            rows = []
            for number, (name, added) in enumerate(files.items()):
                await settle(gateway.process.pid)
                upstreams[f"added{number}"] = {"openapi": str(added), "url": url}
                write_config({"upstreams": upstreams}, gateway.home)
                times = await call_until_ready(partial(ours, client, method="GET"), gateway, f"added{number}")
                rows.append([name, len(times), statistics.median(times), max(times)])
            print_table(["Calls while a reload adds", "Calls", "p50 ms", "Slowest ms"], rows)


async def call_until_ready(one_call, gateway, upstream):
    """Each call's time, until 4 s after the upstream is ready, so that indexing it is covered too."""
    times, end, ready = [], time.monotonic() + 30, False
    while time.monotonic() < end:
        began = time.perf_counter()
        await one_call()
        times.append(1e3 * (time.perf_counter() - began))
        await asyncio.sleep(0.002)
        if not ready and (ready := _is_ready(gateway, upstream)):
            end = time.monotonic() + 4
    expect(ready, f"{upstream} did not start")
    return times


def _is_ready(gateway, upstream):
    lines = (gateway.home / "log").read_text().splitlines()
    return any("upstream.ready" in line and upstream in line for line in lines)


def main():
    arguments = parser_for(__doc__, ["loading", "calls", "stalls"], rounds=5).parse_args()
    FASTMCP.install()
    GITHUB_OPENAPI.install()
    use_sentence_model()
    namespace.enter()
    run = Run(set(arguments.only), [TOOLWAY, FASTMCP_PROXY], arguments.rounds, seconds=0.4)
    with scratch_folder() as folder:
        files = real_files(folder)
        if "loading" in run.rows:
            print_loading(files, folder, run.long_rounds)
        uvloop.run(print_calls_and_stalls(files, folder, run))
    run.failures.exit_if_any()


if __name__ == "__main__":
    main()
