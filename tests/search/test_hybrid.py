"""Search must not miss an obvious tool, nor offer tools for nonsense."""

import pytest

from tests.search.catalog import TOOLS, Search, takes, tool


@pytest.fixture(scope="module")
def search():
    return Search(TOOLS)


def test_every_exact_name_comes_first(search):
    for each in TOOLS:
        assert search(each.name)[0] == each.name
        assert search(each.short_name)[0].endswith(f"__{each.short_name}")


@pytest.mark.parametrize(
    "query",
    [
        *(
            "read_file",
            "readFile",
            "READ-FILE",
            "Read File",
            "readfile",
            " `read_file` ",
            "ｒｅａｄ＿ｆｉｌｅ",
        ),
        *("files.read_file", "files/readFile", "mcp__toolway__files__read_file", "elsewhere__read_file"),
        *("raed_file", "ead_file", "read_fil", "read_fille", "xead_file", "files__read_fike"),
    ],
)
def test_a_name_in_any_style_or_with_a_typo_beats_a_tool_that_repeats_its_words(search, query):
    assert search(query)[0] == "files__read_file"


def test_all_tools_with_the_name_come_before_the_rest(search):
    assert set(search("search")[:3]) == {"files__search", "code__search", "tracker__search"}


@pytest.mark.parametrize("name", ["listCommits", "list_commits", "code.list_commits", "`code__listCommits`"])
def test_a_name_in_a_sentence_comes_first(search, name):
    assert search(f"take a screenshot of the page, as {name} says")[0] == "code__listCommits"


def test_several_names_all_come_first(search):
    names = ["shop__menu", "code__search", "acme__submit", "files__read_file"]
    assert set(search(", ".join(names))[:4]) == set(names)


def test_a_brand_or_a_hyphenated_word_in_a_sentence_is_no_name():
    search = Search([*TOOLS, tool("a__youtube"), tool("b__todo")])
    for word in "YouTube", "to-do":
        assert search(f"take a screenshot to capture the visible browser page of {word}")[0].startswith(
            "browser"
        )


def test_the_words_of_a_name_in_another_order_beat_a_longer_name():
    tools = [
        tool("code__get_pull_request_files", "The list of files in a pull request."),
        tool("code__list_pull_requests", "List pull requests by state, author, label and milestone."),
    ]
    assert Search([*TOOLS[:4], *tools])("pull request list")[0] == "code__list_pull_requests"


@pytest.mark.parametrize("quote", "'\"")
def test_quoted_words_count_for_less(search, quote):
    assert search(f"{quote}replicas{quote} song")[0] == "music__play_song"
    assert search(f"replicas {quote}song{quote}")[0] == "kubernetes__scale"


@pytest.mark.parametrize(
    ("value", "kind"),
    [("https://qzx.test", "url"), ("qzx@wvk.test", "email"), ("qzx.txt", "file"), ("2031-05-17", "date")],
)
def test_a_value_stands_for_its_kind(value, kind):
    tools = [tool(f"a__check_{each}") for each in ("stock", "url", "email", "file", "date")]
    assert Search(tools)(f"check {value}")[0] == f"a__check_{kind}"


def test_a_near_miss_among_random_letters_is_not_corrected(search):
    assert search("pagx")[0] == search("pgae wvkqzx")[0] == "browser__take_screenshot"
    assert search("pagx wvkqzx") == []


def test_a_name_made_of_stop_words_is_found():
    assert Search([*TOOLS, tool("id__who_am_i")])("who am I?") == ["id__who_am_i"]


def test_a_real_word_is_not_taken_for_a_typo():
    search = Search([tool("a__chart", "Draw bars."), tool("b__send", "Send a chat message.")])
    assert search("chat")[0] == "b__send"


@pytest.mark.parametrize(
    ("query", "first"),
    [
        pytest.param("screenshots", "browser__take_screenshot", id="plural"),
        pytest.param("commit", "code__listCommits", id="singular of a camelCase part"),
        pytest.param("scaling", "kubernetes__scale", id="verb form"),
        pytest.param("PullRequest", "code__create_pull_request", id="camelCase query"),
        pytest.param("log", "kubernetes__logs", id="not the log in catalog or dialog"),
        pytest.param("heap", "browser__take_heapsnapshot", id="start of a run-together name"),
        pytest.param("snapshot", "browser__take_heapsnapshot", id="end of a run-together name"),
        pytest.param("replic", "kubernetes__scale", id="unfinished word"),
        pytest.param("check out a tag", "code__checkout", id="one word typed as two"),
        pytest.param("screnshot", "browser__take_screenshot", id="typo"),
        pytest.param("kuberntes replcas", "kubernetes__scale", id="two typos"),
        pytest.param("search the tracker", "tracker__search", id="server name"),
        pytest.param("payroll", "acme__submit", id="server description"),
        pytest.param("lunch", "shop__menu", id="title"),
        pytest.param("blocker", "tracker__create_issue", id="enum value"),
        pytest.param("new PR", "code__create_pull_request", id="abbreviation"),
        pytest.param("mkdir", "files__create_directory", id="shell command"),
        pytest.param("new bug", "tracker__create_issue", id="synonym"),
        pytest.param("singer", "music__play_song", id="meaning alone"),
        pytest.param("cafe", "shop__menu", id="accent"),
        pytest.param("天気", "asia__tenki", id="two Japanese characters"),
        pytest.param("我想买火车票", "asia__huoche", id="Chinese sentence"),
        pytest.param("주식", "asia__jusik", id="Korean"),
        pytest.param("截图", "browser__take_screenshot", id="Chinese for an English tool"),
        pytest.param("weather", "asia__tenki", id="English for a Japanese tool"),
        pytest.param("翻訳", "asia__honyaku", id="escaped in the schema"),
        pytest.param("x " * 2000 + "screenshot", "browser__take_screenshot", id="end of a long query"),
    ],
)
def test_the_obvious_tool_comes_first(search, query, first):
    assert search(query)[0] == first


@pytest.mark.parametrize(
    "query",
    ["asdfghjkl", "xyzzy plugh", "qzx_wvk", "zzzzzz", "blorptastic", "鬱鬱", "the of", "", "?!", "\ud800"],
)
def test_nonsense_finds_nothing(search, query):
    assert search(query) == []


def test_a_narrow_query_does_not_fill_up_with_unrelated_tools(search):
    assert "kubernetes__scale" not in search("screenshot", count=len(TOOLS))


def test_equal_tools_keep_the_catalog_order():
    tools = [tool("one__" + "_" * n + "send_mail", "Send a letter by post.") for n in range(23)]
    assert Search(tools)("post a letter", count=50) == [each.name for each in tools]


@pytest.mark.parametrize(
    "schema",
    [
        pytest.param(b'{"title":"zebra","a":' + b'{"a":' * 100_000 + b"1" + b"}" * 100_001, id="deep"),
        pytest.param(takes(zebra={"enum": [f"value{n}" for n in range(100_000)]}), id="wide"),
        pytest.param(takes(zebra={"description": '"é\\' * 100_000}), id="cut inside a string"),
        pytest.param(b'{"title":"zebra \\ud800 \xff"}', id="broken text"),
    ],
)
def test_any_schema_is_searchable_by_its_start(schema):
    assert Search([*TOOLS[:3], tool("odd__one", "", schema)])("zebra") == ["odd__one"]


@pytest.mark.parametrize("ranking", ["hybrid", "keyword"])
def test_no_tools_and_tools_without_words(ranking):
    assert Search([], ranking)("file") == []
    search = Search([tool("__"), TOOLS[0]], ranking)
    assert search("file") == ["files__read_file"]
    assert search("file", hidden=search.names) == []


@pytest.mark.parametrize("ranking", ["hybrid", "keyword"])
def test_a_match_is_weak_when_no_tool_does_the_job(ranking):
    search = Search(TOOLS, ranking)
    for query in "book flights Lisbon", "invoice reminder emails", "xyzzy":
        assert search.rank(query).weak
    for query in "read file", "take_screenshot", "delete branch":
        assert not search.rank(query).weak


def test_a_long_query_is_not_corrected(search):
    numbers = [str(number) for number in range(9000, 9012)]
    assert search(" ".join(["screnshot", *numbers[1:]]))[0] == "browser__take_screenshot"
    assert search(" ".join(["screnshot", *numbers])) == []
