"""`search_tools`: its arguments, the shape of its answer, and its byte limit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.metatools.rig import KEYWORD, rigged, seeded
from tests.support.mock import READ_ONLY, tool

OUTPUT = {"type": "object", "properties": {"size": {"type": "integer"}}}
READ_FILE = tool(
    "read_file", "Lire un fichier é", {"path": {"type": "string"}}, outputSchema=OUTPUT, **READ_ONLY
)
TOOLS = [
    tool("in_schema", properties={"stock": {"type": "string"}}),
    tool("in_description", "Count the stock.", annotations={}),
    tool("restock"),
    tool("stock"),
    tool("also_in_description", "Stock up."),
    READ_FILE,
    *(tool(f"big_{n}", properties={"a": {"description": "x" * 5000}}) for n in range(15)),
]
NAMES = [f"up__{each['name']}" for each in TOOLS]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with rigged(tmp_path_factory.mktemp("rig"), TOOLS) as rig:
        yield rig


def test_keyword_ranks_by_exact_name_then_name_description_and_schema(rig):
    expected = ["stock", "restock", "in_description", "also_in_description", "in_schema"]
    assert rig.found("STOCK") == [f"up__{name}" for name in expected]
    assert rig.found("up stock")[0] == "up__stock"
    assert rig.found("xylophone") == []


@pytest.mark.parametrize(
    ("detail", "fields"),
    [
        (None, ["description", "inputSchema", "annotations"]),
        ("full", ["description", "inputSchema", "annotations"]),
        ("brief", ["description", "annotations"]),
        ("all", ["description", "inputSchema", "outputSchema", "annotations"]),
    ],
)
def test_detail_chooses_the_fields(rig, detail, fields):
    shown = {"name": "up__read_file", **{field: READ_FILE[field] for field in fields}}
    if detail is None:
        shown["returns"] = "{size: int}"
    assert rig.search("fichier", detail=detail) == {"ok": True, "tools": [shown], "hasMore": False}
    assert '"description":"Lire un fichier é"' in rig.text


def test_annotations_appear_only_when_there_are_some(rig):
    assert list(rig.search("count")["tools"][0]) == ["name", "description", "inputSchema"]


@pytest.mark.parametrize("query", ["", " *? "])
def test_a_query_without_terms_browses_ten_at_a_time(rig, query):
    pages = [rig.search(query, offset=offset, detail="full") for offset in (0, 10, 20, 30)]
    assert [each["name"] for page in pages for each in page["tools"]] == NAMES
    assert [page["hasMore"] for page in pages] == [True, True, False, False]


def test_offset_and_limit_cut_a_ranked_list(rig):
    assert rig.found("stock", offset=1, limit=2) == rig.found("stock")[1:3]
    assert [rig.search("stock", limit=limit)["hasMore"] for limit in (4, 5)] == [True, False]


def test_big_schemas_are_cut_between_tools_and_brief_shows_them_all(rig):
    answer = rig.search("big", limit=15)
    assert [each["inputSchema"] for each in answer["tools"]] == [TOOLS[-1]["inputSchema"]] * 12
    assert answer["hasMore"]
    assert len(rig.found("big", limit=15, detail="brief")) == 15


@pytest.mark.parametrize("arguments", [{}, {"limit": 3}, {"detail": "all"}])
def test_a_first_tool_that_does_not_fit_is_shortened(rig, arguments):
    answer = rig.search("big", room=256, **arguments)
    assert [(each["name"], "expand" in each["shortened"]) for each in answer["tools"]] == [
        ("up__big_0", True)
    ]
    assert answer["hasMore"]


@seeded(25)
@given(st.integers(256, 900), st.integers(0, 4))
def test_at_any_limit_the_answer_holds_as_many_tools_as_fit(rig, room, offset):
    answer = rig.search(room=room, offset=offset, limit=10)
    shown = len(answer["tools"])
    assert [each["name"] for each in answer["tools"]] == NAMES[offset : offset + shown]
    assert answer["hasMore"]
    rig.search(offset=offset, limit=shown + 1)
    assert len(rig.text.encode()) > room


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"query": "x" * 4097}, "query: String should have at most 4096"),
        ({"limit": 0}, "limit: "),
        ({"limit": 51}, "limit: "),
        ({"offset": -1}, "offset: "),
        ({"detail": "some"}, "detail: "),
        ({"q": "stock"}, "q: unknown key"),
        ({"server": "down"}, "server: there is none named [down]; there are up"),
    ],
)
def test_invalid_input_shows_the_right_shape(rig, arguments, problem):
    message = rig.call("search_tools", arguments, 256)["error"]["message"]
    assert message.startswith(problem)
    assert "Expected {query?, server?" in message


async def test_server_takes_an_upstreams_name_or_its_prefix(serve, upstream):
    url = (await upstream(tools=[tool("stock")])).url
    upstreams = {"shop": {"url": url}, "warehouse": {"url": url, "prefix": "wh"}}
    client = await (await serve(upstreams=upstreams, tool_search=KEYWORD)).client()

    assert await client.found("stock") == ["shop__stock", "wh__stock"]
    assert await client.found("stock", server="warehouse") == ["wh__stock"]
    assert await client.found(server="WH") == ["wh__stock"]


async def test_the_names_of_unavailable_upstreams_stay_within_the_limit(serve, upstream):
    upstreams = {f"{n}{'x' * 40}": {"command": "/nonexistent/server"} for n in range(6)}
    client = await (await serve(upstreams=upstreams, tool_search={"max_output_bytes": 256})).client()
    assert await client.search() == {
        "ok": True,
        "tools": [],
        "hasMore": False,
        "unavailable": list(upstreams)[:2],
    }
