import json
import re
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from gateway.importer.importing import import_servers
from tests.config.schema import PATH, config_schema

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def errors():
    validator = jsonschema_rs.validator_for(json.loads(PATH.read_text()))
    return lambda text: [error.message for error in validator.iter_errors(yaml.safe_load(text))]


def test_the_published_schema_matches_the_models():
    assert json.loads(PATH.read_text()) == config_schema(), "run `python -m tests.config.schema`"


def test_it_accepts_the_projects_configs(errors, tmp_path):
    for source in (ROOT / "tests/cli/lists").iterdir():
        import_servers(source, tmp_path / "config.yaml", environ={})
    configs = [path.read_text("utf-8") for path in [tmp_path / "config.yaml", *ROOT.glob("config.yaml")]]
    configs += re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/configuration.md").read_text("utf-8"))
    assert [errors(text) for text in configs] == [[]] * len(configs)


@pytest.mark.parametrize(
    "text",
    [
        "server: {port: '${PORT}'}\nupstreams:",
        "tool_search: {ranking: '${R:-keyword}', read_tools: '${ON:-true}'}\nupstreams:",
        "auth: ${AUTH:-none}\nredis: ${REDIS:-redis://h}\nupstreams: {}",
        "upstreams: {a: {url: 'http://h', oauth: '${ON:-true}', timeout: '${PORT}', enabled: '${ON:-true}'}}",
        "upstreams: {a: {url: 'http://h', oauth: true, limits: {concurrent_calls: '${PORT}'}, prefix: ''}}",
        "upstreams: {a: {command: x, args: [1, 3.10, no, null], env: {A: 1}, exclude: rm, roots: client}}",
        "x-base: &base {command: x, timeout: 5m}\nserver:\nupstreams:\n  a:\n    <<: *base\n    args:\n",
        "upstreams:\nauth: {keys: {a: 7Hq2xVn9RbT4mZw5, "
        "b: {key: 7203958164027351, claims: {org: 7, team: [8]}}}}",
    ],
)
def test_it_accepts_what_the_loader_accepts(errors, load, text):
    load(text, PORT="81")
    assert errors(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "server: {}",
        "upstreams:\nsever: {}",
        "upstreams:\nserver: {port: eighty}",
        "upstreams:\nauth: open",
        "upstreams:\ntool_search: {max_output_bytes: 255}",
        "upstreams: {a: {comand: x}}",
        "upstreams: {a: {command: x, args: y}}",
        "upstreams: {a: {command: x, protocol: new}}",
        "upstreams:\nendpoints: {a: {read_only: true}}",
    ],
)
def test_it_refuses_what_the_loader_refuses(errors, problems, text):
    assert problems(text)
    assert errors(text)
