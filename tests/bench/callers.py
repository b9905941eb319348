"""Compare the CPU time of a call with one signed-in caller and with a thousand.

    python -m tests.bench.callers

Two gateways run side by side. Every caller signs in through a mock provider, and connects their own OAuth
account to one upstream. The callers then take turns, 32 calls at a time, in rounds that alternate between
the gateways. Figures are medians of the rounds. Linux only.
"""

import asyncio
import itertools
import resource
import statistics
from contextlib import AsyncExitStack
from types import SimpleNamespace

import uvloop

from tests.bench.calls import echo, mock_target
from tests.bench.clients import HttpClient, expect, http_session
from tests.bench.commands import above_zero, parser_for
from tests.bench.contenders import serving
from tests.bench.processes import cpu_seconds, rss_bytes
from tests.bench.tables import print_table
from tests.oauth.authority import CLIENT, Authority
from tests.signin.rig import App, Browser, MockProvider

# Rounds are short, so that neither gateway is idle for long enough to start giving memory back.
CALLS_A_ROUND, AT_ONCE = 1000, 32
# Each row has an endpoint and an upstream. At /mcp, every caller has a catalog of their own.
ROWS = {
    "plain": ("A shared upstream", "/plain", "shared"),
    "beside": ("The same, beside a personal upstream", "/mcp", "shared"),
    "own": ("An upstream with each caller's own account", "/mcp", "own"),
}


class Company(MockProvider):
    """Each visit is another member of the staff."""

    async def handle(self, request):
        if request.path == "/authorization":
            self.next_user = f"user{len(self.users)}"
            self.users[self.next_user] = {"groups": ["staff"]}
        return await super().handle(request)


async def signed_in(gateway, http):
    app, browser = await App(SimpleNamespace(url=gateway.origin, http=http)).register(), Browser()
    async with browser.http:
        tokens = await app.sign_in(browser)
        await browser.open(f"{gateway.origin}/account")
        expect("Connected." in (await browser.press("Connect own")).text, browser.page.text)
    return tokens["access_token"]


async def cpu_per_call(gateway, clients, upstream):
    turns = itertools.islice(itertools.cycle(clients), CALLS_A_ROUND)

    async def call_in_turn():
        for client in turns:
            await echo(f"{upstream}__")(client)

    before = cpu_seconds(gateway.process.pid)
    await asyncio.gather(*(call_in_turn() for _ in range(AT_ONCE)))
    return (cpu_seconds(gateway.process.pid) - before) / CALLS_A_ROUND * 1e6


async def signed_in_gateway(stack, config, http, count):
    gateway, tokens = await stack.enter_async_context(serving(config)), []
    while "upstream.ready" not in (gateway.home / "log").read_text():
        expect(gateway.process.poll() is None, (gateway.home / "log").read_text())
        await asyncio.sleep(0.1)
    while missing := min(count - len(tokens), AT_ONCE):
        tokens += await asyncio.gather(*(signed_in(gateway, http) for _ in range(missing)))
    return gateway, tokens


async def main(options):
    async with AsyncExitStack() as stack:
        (url,) = await stack.enter_async_context(mock_target("HTTP"))
        http = await stack.enter_async_context(http_session())
        provider = await stack.enter_async_context(Company())
        stack.push_async_callback((authority := await Authority().start()).runner.cleanup)
        shared = {"url": url, "expose": "*"}
        own = {**shared, "identity": "caller", "oauth": {"issuer": authority.url, **CLIENT}}
        config = {
            "upstreams": {"shared": shared, "own": own},
            "endpoints": {"main": {"path": "/mcp"}, "plain": {"path": "/plain", "upstreams": "shared"}},
            "auth": provider.login(),
        }
        sides = [await signed_in_gateway(stack, config, http, count) for count in (1, options.callers)]
        rows = []
        for label, path, upstream in map(ROWS.get, options.only):
            cases = [
                (
                    gateway,
                    [HttpClient("modern", http, gateway.origin + path, each) for each in tokens],
                    upstream,
                )
                for gateway, tokens in sides
            ]
            for case in cases:  # The first calls start the callers' instances.
                await cpu_per_call(*case)
                await cpu_per_call(*case)
            pairs = [[await cpu_per_call(*case) for case in cases] for _ in range(options.rounds)]
            ratio = statistics.median(many / one for one, many in pairs)
            rows.append([label, *map(statistics.median, zip(*pairs, strict=True)), ratio])
        rows.append(["Memory, MB", *(rss_bytes(gateway.process.pid) / 1e6 for gateway, _ in sides), ""])
        print_table(["CPU per call, µs", "1 caller", f"{options.callers:,} callers", "Ratio"], rows)


if __name__ == "__main__":
    parser = parser_for(__doc__, list(ROWS), rounds=21)
    parser.add_argument("--callers", type=above_zero(int, 2000), default=1000, help="default: %(default)s")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(main(parser.parse_args()))
