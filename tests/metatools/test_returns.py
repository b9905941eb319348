"""Search outlines the data that a script would get from a tool."""

import pytest

from tests.metatools.rig import rigged
from tests.support.mock import tool

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def holding(**properties):
    return {"type": "object", "properties": properties}


def list_of(items):
    return {"type": "array", "items": items}


NODE = {"$ref": "#/$defs/node"}
CASES = {
    "rows": (
        holding(rows=list_of(holding(id=NUMBER, tags=list_of(TEXT))), total=NUMBER),
        "{rows: [{id, tags: [str]}], total: int}",
    ),
    "wrapped": (holding(result=list_of(NUMBER)), "[int]"),
    "file": (holding(content=TEXT), "text, parsed if it is JSON"),
    "status": (holding(status={"anyOf": [TEXT, {"type": "null"}]}), "{status: str}"),
    "tree": ({**holding(root=NODE), "$defs": {"node": holding(up=NODE)}}, "{root: {up: {up: {up: dict}}}}"),
    "wide": (
        holding(**{f"k{n}": {} for n in range(500)}),
        "{k0, k1, k2, k3, k4, k5, k6, k7, k8, k9, k10, k11, ...}",
    ),
    "open": ({"type": "object"}, None),
    "long": (holding(**{"k" * 300: TEXT}), None),
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    tools = [tool(name, outputSchema=schema) for name, (schema, _) in CASES.items()]
    with rigged(tmp_path_factory.mktemp("rig"), tools) as rig:
        yield rig


@pytest.mark.parametrize("name", CASES)
def test_the_default_answer_outlines_the_output_schema(rig, name):
    assert rig.search(f"up__{name}")["tools"][0].get("returns") == CASES[name][1]
    assert "returns" not in rig.search(f"up__{name}", detail="full")["tools"][0]
