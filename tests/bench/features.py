"""Time each of Toolway's other features at a usual size and at ten times that, to see how its cost grows.

    python -m tests.bench.features
    python -m tests.bench.features --only select reload

Each size gets a new gateway, and every answer is verified. Times are medians, and include the driver and
the mock upstream. Memory is the gateway's peak, and the part of it that the job added. Linux only.
"""

import asyncio
import itertools
import json
import math
import signal
import statistics
import subprocess
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import uvloop
import yaml
from msgspec.json import decode

from tests.bench import configured
from tests.bench.calls import echo, mock_target
from tests.bench.catalogs import mock_with, prefixes, toolway_with, until_found
from tests.bench.clients import HttpClient, expect, http_session, over_stdio
from tests.bench.commands import Failures, parser_for
from tests.bench.contenders import STDIO_MOCK, TOOLWAY, TOOLWAY_COMMAND, mock_config, serving, write_config
from tests.bench.model import Model, step
from tests.bench.processes import bare_environment, forget_peak, peak_bytes, running, scratch_folder, settle
from tests.bench.tables import print_table
from tests.bench.upstream import report_rows
from tests.support.issuer import running_issuer

PATIENCE = 120


@asynccontextmanager
async def http_front():
    async with mock_target("HTTP") as target, TOOLWAY.start(target) as gateway:
        client = await gateway.connect(lambda client: Model(client).execute(step("hidden__echo")))
        yield client, gateway.process.pid


@asynccontextmanager
async def stdio_front():
    with scratch_folder() as home:
        write_config(mock_config(STDIO_MOCK), home)
        options = {"cwd": home, "env": bare_environment(home), "stderr": subprocess.DEVNULL}
        async with over_stdio([*TOOLWAY_COMMAND, "serve", "--stdio"], "modern", **options) as client:
            await echo("up__")(client)
            yield client, client.pid


# A job takes a client and a size. It prepares what it needs, and gives the function to time.


def rows_of(megabytes):
    return decode(report_rows(megabytes * 1024)[0])


def big_report(megabytes, select=None):
    return step("hidden__report", select, kb=megabytes * 1024)


async def small_calls(client, count):
    async def run():
        for _ in range(count):
            await echo("up__")(client)

    return run


async def progress(client, count):
    async def run():
        client.notifications = 0
        await client.call("up__count", {"rows": [{}] * count}, _meta={"progressToken": 1})
        expect(client.notifications == count, f"{client.notifications} of {count} notifications arrived")

    return run


async def large_result(client, megabytes):
    rows, mirror = report_rows(megabytes * 1024)

    async def run():
        raw = await client.call("up__report", {"kb": megabytes * 1024})
        expect(rows in raw and mirror in raw, "the result was changed")

    return run


async def overflow(client, megabytes):
    return partial(Model(client).overflow, big_report(megabytes))


async def select(client, megabytes):
    last = rows_of(megabytes)[-1]

    async def run():
        selected = await Model(client).data(big_report(megabytes, f"rows[?name == '{last['name']}']"))
        expect(selected == [last], f"selected {selected}")

    return run


async def saved_report(client, megabytes):
    model = Model(client)
    return model, await model.overflow(big_report(megabytes)), rows_of(megabytes)


async def one_page(client, megabytes):
    model, saved, _ = await saved_report(client, megabytes)

    async def run():
        page = await model.read_result(saved, offset=(offset := megabytes * 2**20))
        expect(page["nextOffset"] > offset, "the page is empty")

    return run


async def all_pages(client, megabytes):
    model, saved, rows = await saved_report(client, megabytes)

    async def run():
        expect(decode(await model.read_to_the_end(saved))["rows"] == rows, "the pages differ from the result")

    return run


async def find(client, megabytes):
    model, saved, rows = await saved_report(client, megabytes)

    async def run():
        found = await model.read_result(saved, find=rows[-1]["name"])
        expect([rows[-1]["name"] in match["text"] for match in found["matches"]] == [True], f"found {found}")

    return run


async def argument_checks(client, count):
    model, rows = Model(client), [{"id": n, "name": f"item-{n}"} for n in range(count)]

    async def run():
        await model.execute(step("hidden__count", rows=rows))
        await model.execute(step("hidden__count", rows=[*rows, {"id": -1}]), fails=True)

    return run


# A feature takes a size and a number of rounds. It gives the times, and the memory before and at the peak.


async def timed(run, pid, rounds):
    await settle(pid)
    forget_peak(pid)
    seconds, before = [], peak_bytes(pid)
    for _ in range(rounds):
        began = time.perf_counter()
        await run()
        seconds.append(time.perf_counter() - began)
    return seconds, before, peak_bytes(pid)


def through(front, job):
    async def feature(size, rounds):
        async with front() as (client, pid):
            return await timed(await job(client, size), pid, rounds)

    return feature


def on_both_fronts(name, label, size, job):
    """The rows of a job from `configured`."""

    async def feature(on_stdio, size, rounds):
        async with configured.Front(on_stdio) as front:
            run = await job(front, size)
            return await timed(run, front.pid, rounds)

    return [(name, label, size, partial(feature, False)), (name, "  on stdio", size, partial(feature, True))]


async def remembered(tools, rounds):
    """A second start before lazy servers, until a tool of the last one is found."""
    seconds, last = [], f"{prefixes(tools)[-1]}__report"
    async with mock_with(tools) as (_, config):
        with scratch_folder() as state:
            config["server"] = {"state_dir": str(state)}
            for settings in config["upstreams"].values():
                settings["lazy"] = True
            for _ in range(rounds + 1):
                began = time.perf_counter()
                async with serving(config) as gateway:
                    await gateway.connect(partial(until_found, tools=[last]))
                    seconds.append(time.perf_counter() - began)
                    await settle(gateway.process.pid)
                    peak = peak_bytes(gateway.process.pid)
            expect(len(list(state.glob("cache/*.listing"))) == len(prefixes(tools)), "a listing was not kept")
    return seconds[1:], math.nan, peak


async def reload(tools, rounds):
    async with toolway_with(tools) as (upstream, gateway, client):
        config = yaml.safe_load((gateway.home / "config.yaml").read_text())
        names = (f"added{number}" for number in itertools.count())

        async def run():
            config["upstreams"][name := next(names)] = {"url": f"{upstream.origin}/mcp/0"}
            write_config(config, gateway.home)
            gateway.process.send_signal(signal.SIGHUP)
            await until_found(client, [f"{name}__report"])

        return await timed(run, gateway.process.pid, rounds)


async def tokens(count, rounds):
    async with mock_with(3) as (_, config), running_issuer() as issuer, http_session() as http:
        public = "https://mcp.example.com"
        config |= {"auth": issuer.auth(), "server": {"public_url": public}}
        signed = iter([issuer.token(f"{public}/mcp", sub=f"user{n}") for n in range(count * rounds + 1)])
        async with serving(config, replace(TOOLWAY, key=next(signed))) as gateway:
            await gateway.connect(echo("up__"))

            async def run():
                for token in itertools.islice(signed, count):
                    await echo("up__")(HttpClient("modern", http, gateway.origin + "/mcp", token))

            return await timed(run, gateway.process.pid, rounds)


async def console(tools, rounds):
    async with toolway_with(tools) as (_, gateway, _), http_session() as http:

        async def run():
            for path in ("", "/api/status", "/api/search?query=report", "/api/connect"):
                async with http.get(f"{gateway.origin}/console{path}", raise_for_status=True) as response:
                    expect(len(await response.read()) > 500, f"{path} is nearly empty")

        return await timed(run, gateway.process.pid, rounds)


async def command(arguments, config, expected, rounds, files=None):
    seconds, peak = [], 0
    with scratch_folder() as home:
        for name, content in (files or {}).items():
            (home / name).write_text(content)
        for _ in range(rounds):
            write_config(config, home)
            began = time.perf_counter()
            with running([*TOOLWAY_COMMAND, *arguments], home) as process:
                # Sampled, because the peak that wait4(2) gives starts at that of the parent.
                while process.poll() is None:
                    peak = max(peak, peak_bytes(process.pid))
                    await asyncio.sleep(0.002)
                seconds.append(time.perf_counter() - began)
            output = (home / "log").read_text()
            expect(process.returncode == 0 and expected in output, f"it printed: {output[-1000:]}")
    return seconds, math.nan, peak


async def check(tools, rounds):
    async with mock_with(tools) as (_, config):
        return await command(["check"], config, prefixes(tools)[-1], rounds)


async def secrets_check(count, rounds):
    """Each upstream has one secret in `.env` and one in a file."""
    async with mock_with(3) as (upstream, _):
        headers = [{"X-A": f"${{TOKEN_{n}}}", "X-B": f"${{file:secret{n}}}"} for n in range(count)]
        place = {"url": f"{upstream.origin}/mcp/0"}
        config = {"upstreams": {f"up{n}": {**place, "headers": each} for n, each in enumerate(headers)}}
        files = {f"secret{n}": f"file-{n}-Hq2xVn9RbT4" for n in range(count)}
        files[".env"] = "".join(f"TOKEN_{n}=env-{n}-Hq2xVn9RbT4\n" for n in range(count))
        return await command(["check"], config, f"up{count - 1}", rounds, files)


def importing(file, place, entry):
    """`entry` gives one server as the client writes it. The commands are never run."""

    async def feature(count, rounds):
        servers = {f"s{n}": entry(f"server-{n}", {"API_TOKEN": f"t{n}-Hq2xVn9RbT4"}) for n in range(count)}
        content = (yaml.safe_dump if file.endswith(".yaml") else json.dumps)({place: servers})
        return await command(
            ["import", file], {"upstreams": {}}, f"Added {count} of", rounds, {file: content}
        )

    return feature


IMPORTS = {
    "opencode": importing(
        "opencode.json", "mcp", lambda name, env: {"type": "local", "command": [name], "environment": env}
    ),
    "Zed": importing("settings.json", "context_servers", lambda name, env: {"command": name, "env": env}),
    "Goose": importing(
        "goose.yaml", "extensions", lambda name, env: {"type": "stdio", "cmd": name, "envs": env}
    ),
    "Cline": importing(
        "cline_mcp_settings.json", "mcpServers", lambda name, env: {"command": name, "env": env}
    ),
}


async def usage(_, rounds):
    return await command(["--help"], {}, "serve", rounds)


# Each row's name for --only, its label, its usual size and its feature.
FEATURES = [
    ("progress", "Progress notifications in one call", 2_000, through(http_front, progress)),
    ("result", "A direct result and its mirror, MB each", 2, through(http_front, large_result)),
    ("result", "The same, overflowing a batch and saved", 2, through(http_front, overflow)),
    ("select", "select of one row, from MB", 2, through(http_front, select)),
    ("paging", "One page of a saved result of MB", 2, through(http_front, one_page)),
    ("paging", "All its pages", 2, through(http_front, all_pages)),
    ("paging", "find in it", 2, through(http_front, find)),
    (
        "arguments",
        "Arguments checked, once valid and once not, rows",
        2_000,
        through(http_front, argument_checks),
    ),
    ("reload", "Reload until a new upstream is found, among tools", 1_000, reload),
    ("tokens", "Calls in turn, each with a new user's JWT", 200, tokens),
    ("console", "The console's page and data, tools", 1_000, console),
    ("check", "toolway check, tools", 1_000, check),
    ("help", "toolway --help", None, usage),
    ("stdio", "stdio front: small calls, one after another", 200, through(stdio_front, small_calls)),
    ("stdio", "stdio front: progress notifications", 2_000, through(stdio_front, progress)),
    ("stdio", "stdio front: a result and its mirror, MB each", 2, through(stdio_front, large_result)),
    *on_both_fronts("long", "Long calls at once, detached and collected", 50, configured.long_calls),
    *on_both_fronts("tasks", "Calls at once, polled as tasks", 50, configured.polled_tasks),
    *on_both_fronts("tasks", "Upstream tasks of 100 ms at once", 50, configured.upstream_tasks),
    *on_both_fronts("apps", "tools/list and one page, among Apps", 100, configured.apps),
    *on_both_fronts("skills", "skills/list, skills of five files", 100, configured.skills_list),
    *on_both_fronts("skills", "A search among them", 100, configured.skills_search),
    *on_both_fronts("guards", "100 calls in turn, past guards", 10, configured.many_guards),
    *on_both_fronts("guards", "One call past three guards, rows", 1_000, configured.guarded_rows),
    *on_both_fronts("hook", "Calls in turn, with the hook before and after", 50, configured.hooked_calls),
    *on_both_fronts("hook", "One such call, rows", 1_000, configured.hooked_rows),
    *on_both_fronts("confirm", "Calls in turn, each confirmed", 50, configured.confirmed_calls),
    *on_both_fronts("secrets", "20 errors of 20 KB, among secrets", 10, configured.hidden_secrets),
    ("secrets", "toolway check, upstreams with two secrets each", 20, secrets_check),
    ("remembered", "A second start until a search answers, lazy tools", 1_000, remembered),
    *(("import", f"toolway import from {name}, servers", 50, each) for name, each in IMPORTS.items()),
]
HEADERS = ["Feature", "Size", "ms", "Peak MB", "Added MB", "x10: ms", "Peak MB", "Added MB", "Growth of time"]


async def figures(feature, size, rounds):
    async with asyncio.timeout(PATIENCE):
        seconds, before, peak = await feature(size, rounds)
    return [statistics.median(seconds) * 1e3, peak / 2**20, (peak - before) / 2**20]


async def main():
    names = list(dict.fromkeys(name for name, *_ in FEATURES))
    args = parser_for(__doc__, names, rounds=3).parse_args()
    rows, failures = [], Failures()
    for name, label, size, feature in FEATURES:
        if name in args.only:
            with failures.attempt(label):
                usual = await figures(feature, size, args.rounds)
                large = await figures(feature, size * 10, args.rounds) if size else [math.nan] * 3
                rows.append([label, size or "", *usual, *large, large[0] / usual[0]])
    print_table(HEADERS, rows)
    print(f"Medians of {args.rounds}. A growth of 10 is in proportion to the size.")
    failures.exit_if_any()


if __name__ == "__main__":
    uvloop.run(main())
