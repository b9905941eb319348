import pytest

from gateway.search import nearest_names
from tests.search.catalog import TOOLS

NAMES = [each.name for each in TOOLS]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("files__raed_file", "files__read_file"),
        ("read_file", "files__read_file"),
        ("files.readFile", "files__read_file"),
        ("filesystem__read_file", "files__read_file"),
        ("mcp__toolway__files__read_file", "files__read_file"),
        ("logs", "kubernetes__logs"),
        ("trackr__search", "tracker__search"),
        ("code__list_commits", "code__listCommits"),
    ],
)
def test_the_name_that_was_meant_comes_first(name, nearest):
    assert nearest_names(name, NAMES)[0] == nearest


@pytest.mark.parametrize("name", ["", "__", "nope", pytest.param("x" * 100_000, id="long")])
def test_nothing_is_suggested_when_nothing_is_near(name):
    assert nearest_names(name, NAMES) == []


def test_equally_near_names_keep_their_order():
    assert nearest_names("run", [f"s{n}__run" for n in range(100, 0, -1)], 2) == ["s100__run", "s99__run"]
