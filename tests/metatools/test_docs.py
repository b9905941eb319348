"""The examples of the manual's page, run in order against the shop that it describes."""

import json
import re
from pathlib import Path

import pytest

from gateway.metatools.scripts.source import MODULES
from tests.metatools.rig import reply, rigged
from tests.support.mock import READ_ONLY, text, tool

PAGE = (Path(__file__).parents[2] / "docs/meta-tools.md").read_text("utf-8")
EXAMPLES = re.findall(r"(?s)```json (\w+)\n(.*?)```\n```json\n(.*?)```", PAGE)
MIRRORS = re.findall(r"(?m)^\| `(.+)` \| `(.+)` \| (goes|stays) \|$", PAGE)
SELECTS = re.findall(r"(?m)^\| `(\{.+)` \| `(.+)` \| `(.+)` \|$", PAGE)

ORDERS = [{"id": n, "status": "late" if n == 7 else "sent"} for n in range(100)]
LOG = "".join(f"{n:04} {'ERROR the disk is full' if n == 700 else 'ok'}\n" for n in range(1000))
TOOLS = [
    tool("get_order", "Get one order.", {"id": {"type": "integer"}}, **READ_ONLY),
    tool("list_orders", "List the orders."),
    tool("read_log"),
    tool("draw_chart"),
]


async def shop(params, emit):
    match params["name"]:
        case "read_log":
            return text(LOG)
        case "draw_chart":
            return {"content": [{"type": "image", "mimeType": "image/png", "data": "AAAA" * 1000}]}
    value = ORDERS[params["arguments"]["id"]] if params["name"] == "get_order" else {"orders": ORDERS}
    return {**text(value), "structuredContent": value}


def test_each_example_gets_the_answer_that_is_shown(tmp_path):
    assert 2 * len(EXAMPLES) == PAGE.count("```json")
    with rigged(tmp_path, TOOLS, prefix="shop") as rig:
        rig.mock.handlers = {each["name"]: shop for each in TOOLS}
        saved = "RESULT_ID"
        for name, arguments, shown in EXAMPLES:
            answer = rig.call(name, json.loads(arguments.replace("RESULT_ID", saved)), limit=600)
            if found := re.search(r'"resultId":"(.+?)"', rig.text):
                saved = found[1]
            assert answer == json.loads(shown.replace("RESULT_ID", saved))


@pytest.mark.parametrize(("texts", "structured", "fate"), MIRRORS)
def test_the_table_of_mirrors(rig, texts, structured, fate):
    (entry,) = rig.execute(reply(*json.loads(texts), structuredContent=json.loads(structured)))["results"]
    assert [each["text"] for each in entry["content"]] == (json.loads(texts) if fate == "stays" else [])


@pytest.mark.parametrize(("result", "select", "selection"), SELECTS)
def test_the_table_of_selects(rig, result, select, selection):
    assert rig.value(("up__reply", {"result": json.loads(result)}, select)) == json.loads(selection)


def test_each_script_gets_the_answer_that_is_shown(tmp_path):
    page = (Path(__file__).parents[2] / "docs/scripts.md").read_text("utf-8")
    examples = re.findall(r"(?s)```python\n(.*?)```\n```json\n(.*?)```", page)
    assert len(examples) == page.count("```python") > 0
    listed = page.partition("need no import:")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", listed)) == set(MODULES)
    with rigged(tmp_path, TOOLS, prefix="shop") as rig:
        rig.mock.handlers = {each["name"]: shop for each in TOOLS}
        saved = "RESULT_ID"
        for script, shown in examples:
            answer = rig.call("execute_tools", {"script": script.replace("RESULT_ID", saved)})
            saved = answer.get("resultId", saved)
            assert answer == json.loads(shown.replace("RESULT_ID", saved))
