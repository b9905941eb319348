"""What both rankers promise."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.search.catalog import TOOLS, Search, tool

# More tools than the hybrid ranker reads closely.
MANY = TOOLS + [tool(f"copy-{each.name}", each.description) for each in TOOLS]
WORDS = " ".join(f"{each.name} {each.description}" for each in TOOLS).split()
GUESSES = ["screnshot", "replic", "dialgo", "raed_file", "check out", "ticket", "singer", "PR", "天気"]
QUERIES = st.lists(st.sampled_from(WORDS) | st.sampled_from(GUESSES) | st.text(max_size=5), max_size=6).map(
    " ".join
)
quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@pytest.fixture(scope="module", params=["hybrid", "keyword"])
def ranking(request):
    return request.param


@pytest.fixture(scope="module")
def search(ranking):
    return Search(MANY, ranking)


@quick
@given(queries=st.lists(QUERIES, min_size=5, max_size=5), hidden=st.sets(st.sampled_from(MANY)))
def test_hidden_tools_change_nothing(ranking, search, queries, hidden):
    alone = Search([each for each in MANY if each not in hidden], ranking)
    for query in queries:
        assert search(query, 100, {each.name for each in hidden}) == alone(query, 100)


@pytest.fixture(scope="module")
def divided(ranking):
    return Search(MANY, ranking, indexes=3)


@quick
@given(query=QUERIES, hidden=st.sets(st.sampled_from([each.name for each in MANY])))
def test_several_indexes_answer_as_one(search, divided, query, hidden):
    assert divided.rank(query, 100, hidden) == search.rank(query, 100, hidden)


def test_a_hidden_tool_does_not_stop_a_typo_from_being_corrected():
    search = Search([*TOOLS, tool("secret__screnshot")])
    assert search("screnshot", hidden={"secret__screnshot"})[0] == "browser__take_screenshot"


def test_a_hidden_tool_lends_no_correction():
    search = Search([*TOOLS, tool("secret__singer")])
    assert "music__play_song" in search("sniger")
    assert search("sniger", hidden={"secret__singer"}) == []


@quick
@given(query=QUERIES, count=st.integers(0, len(MANY)))
def test_a_larger_count_only_extends_the_answer(search, query, count):
    assert search(query, count) == search(query, 100)[:count]


def test_only_the_hybrid_ranker_at_work_imports_numpy():
    script = """
import sys
from gateway.search import nearest_names
from gateway.search.cache import IndexCache, ranker
IndexCache("hybrid")
ranker("keyword").rank("a", [], 1)
nearest_names("a", ["b"])
assert "numpy" not in sys.modules
ranker("hybrid").rank("a", [], 1)
assert "numpy" in sys.modules and not {"wordllama", "onnxruntime", "huggingface_hub"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
