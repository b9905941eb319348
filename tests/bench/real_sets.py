"""List the tools of public MCP servers, as the sets `office` and `ops` of `tests.bench.quality`.

    python -m tests.bench.real_sets FOLDER

The definitions belong to their authors, so only the queries are in this repository, in `queries/`. Each
server is installed at a pinned version, started without a network, and only asked for its list. It needs
Node 22 or later, and Linux with `unshare` and `ip`.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
from pathlib import Path

from tests.bench import namespace
from tests.bench.clients import INFO, LEGACY
from tests.bench.packages import Package
from tests.bench.processes import bare_environment, scratch_folder

QUERIES = Path(__file__).with_name("queries")
OLD_SDK = ("mcp==1.30.0",)
NOWHERE = "127.0.0.1:9"
# The servers refuse to start without these. None is a real credential.
PLACEHOLDERS = """
    PRIVATE_APP_ACCESS_TOKEN AIRTABLE_API_KEY XERO_CLIENT_ID XERO_CLIENT_SECRET GOOGLE_MAPS_API_KEY
    ASANA_ACCESS_TOKEN SUPABASE_ACCESS_TOKEN CIRCLECI_TOKEN FIRECRAWL_API_KEY
    AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
"""
SETTINGS = dict.fromkeys(PLACEHOLDERS.split(), "placeholder") | {
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://{NOWHERE}",
    "FIRECRAWL_API_URL": f"http://{NOWHERE}",
    "CIRCLECI_BASE_URL": f"http://{NOWHERE}",
    "DISABLE_TELEMETRY": "true",
    "MDB_MCP_TELEMETRY": "disabled",
}

# For each upstream: its package, and the program with its arguments.
SETS = {
    "office": {
        "hubspot": (Package("npm", "@hubspot/mcp-server", "0.4.0"), "mcp-hubspot"),
        "airtable": (Package("npm", "airtable-mcp-server", "1.14.0"), "airtable-mcp-server"),
        "xero": (Package("npm", "@xeroapi/xero-mcp-server", "0.0.17"), "xero-mcp-server"),
        "maps": (
            Package("npm", "@modelcontextprotocol/server-google-maps", "0.6.2"),
            "mcp-server-google-maps",
        ),
        "asana": (Package("npm", "@roychri/mcp-server-asana", "1.8.0"), "mcp-server-asana"),
        "word": (Package("pypi", "office-word-mcp-server", "1.1.11"), "word_mcp_server"),
        "wikipedia": (Package("pypi", "wikipedia-mcp", "2.0.1"), "wikipedia-mcp"),
    },
    "ops": {
        "mongodb": (Package("npm", "mongodb-mcp-server", "3.0.4"), "mongodb-mcp-server"),
        "supabase": (
            Package("npm", "@supabase/mcp-server-supabase", "0.13.0"),
            f"mcp-server-supabase --api-url http://{NOWHERE} "
            "--features account,database,debugging,development,functions,branching,storage",
        ),
        "circleci": (Package("npm", "@circleci/mcp-server-circleci", "0.20.0"), "mcp-server-circleci"),
        "redis": (Package("pypi", "redis-mcp-server", "0.5.1", OLD_SDK), "redis-mcp-server --port 9"),
        "firecrawl": (Package("npm", "firecrawl-mcp", "3.26.0"), "firecrawl-mcp"),
        "iam": (Package("pypi", "awslabs.iam-mcp-server", "1.1.2"), "awslabs.iam-mcp-server"),
    },
}


async def listing(package, command):
    """What the server says of itself in the handshake, and its tools."""
    program, *arguments = command.split()
    with scratch_folder() as home:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "limit": 2**26}
        child = await asyncio.create_subprocess_exec(
            package.program(program), *arguments, cwd=home, env=bare_environment(home) | SETTINGS, **pipes
        )

        def send(**message):
            child.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

        async def ask(method, **params):
            send(id=method, method=method, params=params)
            async for line in child.stdout:  # Some servers print a banner here.
                if line.startswith(b"{") and (reply := json.loads(line)).get("id") == method:
                    return reply["result"]
            raise SystemExit(f"{package} ended before it answered {method}")

        try:
            async with asyncio.timeout(120):
                hello = await ask("initialize", protocolVersion=LEGACY, capabilities={}, clientInfo=INFO)
                send(method="notifications/initialized")
                return hello, (await ask("tools/list"))["tools"]
        finally:
            if child.returncode is None:
                child.kill()
            await child.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for servers in SETS.values():
        for package, _ in servers.values():
            package.install()
    namespace.enter()
    for name, servers in SETS.items():
        listed = {server: asyncio.run(listing(*how)) for server, how in servers.items()}
        tools = [{"server": server, **tool} for server, (_, own) in listed.items() for tool in own]
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "tools.json").write_text(json.dumps(tools))
        (folder / name / "servers.json").write_text(
            json.dumps({key: hello for key, (hello, _) in listed.items()})
        )
        shutil.copy(QUERIES / f"{name}.jsonl", folder / name / "queries.jsonl")
        print(f"{name}: {len(tools)} tools")


if __name__ == "__main__":
    main()
