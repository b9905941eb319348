"""The manual's pages on configuration and clients say what the code does."""

import json
import re
from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter

from gateway.config.load import model_in
from gateway.config.models import Config
from gateway.config.snippets import CLIENTS, snippet

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "configuration.md").read_text("utf-8")


def models(model=Config):
    """Each model once, though several keys may hold it."""
    inner = filter(None, (model_in(field.annotation) for field in model.model_fields.values()))
    return {model}.union(*map(models, inner))


def documented():
    """Each table's keys and defaults. A comment above a table names its model."""
    tables = {}
    for name, rows in re.findall(r"<!-- (\w+) -->\n((?:\|.*\n)+)", PAGE):
        tables.setdefault(name, {}).update(re.findall(r"(?m)^\| `(\w+)` \|(.*?)\|", rows))
    return tables


def test_every_key_is_documented_and_no_other():
    keys = {model.__name__: set(model.model_fields) for model in models()}
    assert {name: set(rows) for name, rows in documented().items()} == keys


@pytest.mark.parametrize("model", sorted(models(), key=str))
def test_the_defaults_are_the_models(model):
    for key, cell in documented()[model.__name__].items():
        field, cell = model.model_fields[key], cell.strip()
        assert (cell == "required") == field.is_required(), key
        if cell.startswith("`"):
            adapter = TypeAdapter(field.rebuild_annotation())
            assert adapter.validate_python(yaml.safe_load(cell.strip("`"))) == adapter.validate_python(
                field.default
            ), key
        elif not field.is_required():
            assert not field.default or model_in(field.annotation), key


@pytest.mark.parametrize("client", CLIENTS)
def test_each_clients_snippet_is_shown_as_it_is_printed(client):
    page = (DOCS / "clients.md").read_text("utf-8")
    kind, shown = re.search(rf"(?s)### {CLIENTS[client].title}\n.*?```(\w+)\n(.*?)\n```", page).groups()
    read = json.loads if kind == "json" else str
    assert read(shown) == read(snippet(client, "http://127.0.0.1:8000/mcp", needs_key=True))
