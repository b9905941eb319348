import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.search import has_terms
from tests.search.catalog import Search, takes, tool


def test_points_for_the_whole_name_the_name_the_description_and_the_schema():
    tools = [
        tool("s__nothing"),
        tool("s__one", "", takes(Catalog={})),
        tool("s__two", "Logs."),
        tool("s__three", "A log.", takes(log={})),
        tool("s__dialog"),
        tool("s__blog", "A log.", takes(log={})),
        tool("s__log"),
    ]
    assert Search(tools, "keyword")("LOG!") == [each.name for each in reversed(tools[1:])]


def by_the_rule(query, each):
    def terms(text):
        return re.findall(r"[^\W_]+", text.lower())

    wanted, texts = terms(query), {4: each.name, 2: each.description, 1: each.schema.decode()}
    whole = bool(wanted) and wanted in (terms(each.name), terms(each.short_name))
    return 8 * whole + sum(
        points for term in wanted for points, text in texts.items() if term in text.lower()
    )


TEXT = st.text("abAÉ1_ -", max_size=6)


@settings(derandomize=True, deadline=None, database=None)
@given(TEXT, st.lists(st.tuples(TEXT, TEXT, TEXT), max_size=8))
def test_it_follows_the_documented_rule(query, texts):
    tools = [tool(f"a__{name}", description, schema.encode()) for name, description, schema in texts]
    points = [by_the_rule(query, each) for each in tools]
    expected = sorted((at for at in range(len(tools)) if points[at]), key=lambda at: -points[at])
    assert Search(tools, "keyword").rank(query).positions == expected


@pytest.mark.parametrize(
    ("query", "has"), [("", False), (" _*?", False), ("a", True), ("7", True), ("天", True)]
)
def test_has_terms(query, has):
    assert has_terms(query) is has
