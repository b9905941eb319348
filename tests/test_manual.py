"""The README and the manual's pages: their links, their YAML, and the README's commands and calls."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from gateway.config import load_config
from tests.bench.packages import TIME_SERVER
from tests.support.client import envelope
from tests.support.running import write_config

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(kind, text):
    return re.findall(rf"(?s)```{kind}\n(.*?)```", text)


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", text))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[ROOT / "README.md"]
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(PAGES[target]), anchor


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=page.name)
        for page, text in PAGES.items()
        for example in blocks("yaml", text)
        if "upstreams:" in example
    ],
)
def test_a_config_example_loads(tmp_path, example):
    environ = {name: f"the-value-of-{name}" for name in re.findall(r"\$\{(\w+)\}", example)}
    environ["REDIS_URL"] = "redis://cache:6379"
    # The secrets' programs and files are the reader's own, so stand-ins take their places.
    for program in re.findall(r"(?m)^  \w+: \[(\w+),", example) if "secret_commands:" in example else ():
        (tmp_path / program).write_text("#!/bin/sh\necho a-secret-from-a-program\n")
        (tmp_path / program).chmod(0o700)
        environ["PATH"] = str(tmp_path)
    (tmp_path / "secret").write_text("a-secret-from-a-file")
    example = re.sub(r"\$\{file:[^}]+\}", "${file:secret}", example)
    assert load_config(write_config(tmp_path, example), environ=environ).upstreams


def test_ci_runs_the_readmes_test_command():
    assert blocks("sh", PAGES[ROOT / "README.md"])[1] in (ROOT / ".ci/run").read_text()


def test_the_architecture_names_the_floors_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    floors = enumerate(reversed(contracts[0]["layers"]), 1)
    shown = re.findall(r"(?m)^\| (\d) \| `(\w+)", PAGES[ROOT / "docs/architecture.md"])
    assert set(shown) == {(str(floor), name) for floor, names in floors for name in names.split(" | ")}


@pytest.mark.external
async def test_the_readmes_calls_give_the_answers_shown(serve):
    TIME_SERVER.install()
    client = await (
        await serve(upstreams={"time": {"command": str(TIME_SERVER.program("mcp-server-time"))}})
    ).client()
    search, found, batch, ran = map(json.loads, blocks("json", PAGES[ROOT / "README.md"]))
    assert [envelope(await client.call(**call)) for call in (search, batch)] == [found, ran]
