"""From arguments to a request. The expected spellings are those of the OpenAPI specification's table."""

from decimal import Decimal

import pytest

from gateway.protocol.errors import Refused
from tests.openapi.rig import (
    BINARY,
    STRING,
    STRINGS,
    body,
    document,
    objects,
    operation,
    parameter,
    request_for,
)

VALUES = ("blue", ["blue", "black"], {"R": 100, "G": 200})
FORM = "application/x-www-form-urlencoded"


def taking(*parameters, path="/a", **rest):
    return document({path: {"post": operation("op", *parameters, **rest)}})


@pytest.mark.parametrize(
    ("location", "style", "explode", "spellings"),
    [
        ("path", "simple", False, ("blue", "blue,black", "R,100,G,200")),
        ("path", "simple", True, ("blue", "blue,black", "R=100,G=200")),
        ("path", "label", False, (".blue", ".blue,black", ".R,100,G,200")),
        ("path", "label", True, (".blue", ".blue.black", ".R=100.G=200")),
        ("path", "matrix", False, (";c=blue", ";c=blue,black", ";c=R,100,G,200")),
        ("path", "matrix", True, (";c=blue", ";c=blue;c=black", ";R=100;G=200")),
        ("query", "form", False, ("?c=blue", "?c=blue,black", "?c=R,100,G,200")),
        ("query", "form", True, ("?c=blue", "?c=blue&c=black", "?R=100&G=200")),
        ("query", "spaceDelimited", False, ("?c=blue", "?c=blue%20black", "?c=R%20100%20G%20200")),
        ("query", "pipeDelimited", False, ("?c=blue", "?c=blue%7Cblack", "?c=R%7C100%7CG%7C200")),
        (
            "query",
            "deepObject",
            True,
            ("?c=blue", "?c%5B0%5D=blue&c%5B1%5D=black", "?c%5BR%5D=100&c%5BG%5D=200"),
        ),
    ],
)
def test_each_style_is_spelled_as_the_specification_shows(location, style, explode, spellings):
    path = "/{c}" if location == "path" else "/"
    file = taking(parameter("c", location, {}, style=style, explode=explode), path=path)
    assert tuple(request_for(file, {"c": value}).url.raw_path_qs[1:] for value in VALUES) == spellings


@pytest.mark.parametrize(
    ("collection", "query"), [(None, "c=a,b"), ("multi", "c=a&c=b"), ("pipes", "c=a%7Cb"), ("tsv", "c=a%09b")]
)
def test_swagger_has_its_own_words_for_styles(collection, query):
    declared = {"name": "c", "in": "query", **STRINGS, "collectionFormat": collection}
    file = document({"/a": {"get": operation("op", declared)}}, swagger="2.0")
    assert request_for(file, {"c": ["a", "b"]}).url.raw_query_string == query


def test_scalars_are_spelled_as_json_spells_them():
    values = [True, 5.0, 0.1, Decimal("0.10000000000000000001"), 2**70, None]
    query = request_for(taking(parameter("c", schema={})), {"c": values}).url.raw_query_string
    assert query == "c=true&c=5&c=0.1&c=0.10000000000000000001&c=1180591620717411303424"


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("http://127.0.0.1:1", "http://127.0.0.1:1/v2/a"),
        ("http://127.0.0.1:1/", "http://127.0.0.1:1/v2/a"),
        ("http://127.0.0.1:1/.", "http://127.0.0.1:1/a"),
        ("http://127.0.0.1:1/.?sig=a%2Fb%3a", "http://127.0.0.1:1/a?sig=a%2Fb%3a"),
        ("http://u:p@127.0.0.1:1/x%20y/?key=k", "http://u:p@127.0.0.1:1/x%20y/a?key=k"),
    ],
)
def test_the_file_gives_a_path_to_a_url_that_has_none_and_never_a_host(url, sent):
    servers = [{"url": "https://api.invalid/{version}/", "variables": {"version": {"default": "v2"}}}]
    assert str(request_for({**taking(), "servers": servers}, {}, url=url).url) == sent


SPACES = document(
    {
        "/spaces/{space}": {"get": operation("op", parameter("space", "path", description="Its path."))},
        "/spaces/mine": {"get": operation("mine")},
        "/spaces/{space}/secrets": {"get": operation("secrets")},
        "/spaces/{space}/files/{path}": {
            "get": operation("file", parameter("path", "path", **{"x-multi-segment": True}))
        },
    }
)


@pytest.mark.parametrize(
    "value",
    ["..", ".", "", "a/../b", "a\\..", "..;", "/a", "a//b", "a/secrets", "a/files/b/c", "mine", [None]],
)
def test_a_value_cannot_leave_its_path_or_reach_another_operation(value):
    with pytest.raises(Refused, match="not sent"):
        request_for(SPACES, {"space": value})


def test_a_slash_is_encoded_kept_or_refused_as_the_file_says():
    assert request_for(SPACES, {"space": "a/b?c#%2e"}).url.raw_path_qs == "/spaces/a%2Fb%3Fc%23%252e"
    url = request_for(SPACES, {"space": "a", "path": "b/c d"}, "file").url
    assert url.raw_path_qs == "/spaces/a/files/b/c%20d"
    with pytest.raises(Refused, match="space: it cannot contain a slash"):
        request_for(SPACES, {"space": "a/unlisted"}, "secrets")


@pytest.mark.parametrize(
    ("declared", "value", "reason"),
    [
        (parameter("c", "header"), "a\r\nX-Admin: 1", "printable ASCII"),
        (parameter("c", explode=False), ["a,b"], "separated by ','"),
        (parameter("c", style="deepObject"), {"a][admin": 1}, "bracket"),
        (parameter("c", schema=objects(a=STRING)), {"admin": 1}, "no key 'admin'"),
        (parameter("c", schema=STRING), {"admin": 1}, "no key 'admin'"),
        (parameter("c", schema={"type": "object"}), {"Other": 1}, "another parameter"),
        (parameter("c", schema={"type": "object"}), {"key": 1}, "another parameter"),
        (parameter("c"), [1] * 10_001, "more than 10000 items"),
        (parameter("c", style="deepObject"), {"k" * 30_000: [1] * 9000}, "more than 500 characters"),
        (parameter("c", schema={"anyOf": [STRING, {"type": "null"}]}), {"admin": 1}, "no key 'admin'"),
        (parameter("c", required=True), None, "c is required"),
        (parameter("d"), "a", "no argument 'c'; there are: d, other"),
    ],
)
def test_a_value_cannot_add_a_parameter_or_a_header(declared, value, reason):
    with pytest.raises(Refused, match=reason):
        request_for(taking(declared, parameter("other")), {"c": value}, url="http://127.0.0.1:1?key=k")


def test_reserved_characters_never_end_a_value_even_where_they_are_allowed():
    request = request_for(taking(parameter("c", allowReserved=True)), {"c": "a/b&d=e#+"})
    assert request.url.raw_query_string == "c=a/b%26d%3De%23%2B"


def test_what_the_config_sets_is_no_argument():
    file = taking(parameter("x-key", "header"), parameter("session", "cookie"), parameter("theme", "cookie"))
    headers = {"X-Key": "k", "cookie": "session=s"}
    sent = request_for(file, {"theme": "a; session=x"}, headers=headers).headers
    assert sent["cookie"] == "session=s; theme=a%3B%20session%3Dx"
    for name in "x-key", "session":
        with pytest.raises(Refused, match="no argument"):
            request_for(file, {name: "mine"}, headers=headers)


def test_a_form_follows_its_encoding():
    encoding = {"metadata": {"style": "deepObject", "explode": True}, "ids": {"explode": False}}
    file = taking(requestBody=body(FORM, objects(), encoding=encoding))
    value = {"metadata": {"k": {"n": "v"}}, "ids": [1, 2], "tags": ["a", "b&"], "plain": {"a": 1}, "no": None}
    sent = request_for(file, {"body": value}).body
    assert sent == b"metadata%5Bk%5D%5Bn%5D=v&ids=1,2&tags=a&tags=b%26&plain=%7B%22a%22%3A1%7D"


def test_a_patch_is_a_merge_patch_unless_the_caller_chooses():
    kinds = ["json-patch+json", "apply-patch+cbor", "merge-patch+json"]
    file = taking(requestBody={"content": {f"application/{kind}": {"schema": {}} for kind in kinds}})
    assert request_for(file, {"body": {}}).headers["Content-Type"] == "application/merge-patch+json"
    chosen = request_for(file, {"body": [], "content_type": "application/json-patch+json"})
    assert (chosen.headers["Content-Type"], chosen.body) == ("application/json-patch+json", b"[]")
    with pytest.raises(Refused, match="must be one of"):
        request_for(file, {"body": {}, "content_type": "application/apply-patch+cbor"})


@pytest.mark.parametrize(
    ("media_type", "schema", "value", "sent"),
    [
        (
            "*/*",
            objects(),
            {"a": Decimal("1.00000000000000000001")},
            ("application/json", b'{"a":1.00000000000000000001}'),
        ),
        ("text/plain", STRING, "é", ("text/plain", "é".encode())),
        ("application/octet-stream", BINARY, {"base64": "AP8="}, ("application/octet-stream", b"\0\xff")),
        ("image/*", BINARY, {"base64": "AP8=", "filename": "a.png"}, ("image/png", b"\0\xff")),
    ],
)
def test_a_body_is_sent_in_its_media_type(media_type, schema, value, sent):
    request = request_for(taking(requestBody=body(media_type, schema)), {"body": value})
    assert (request.headers["Content-Type"], request.body) == sent


@pytest.mark.parametrize(
    "file", [{"base64": "?"}, {"text": "", "contentType": "a/b\r\nX: y"}, {"path": "a"}, 1]
)
def test_a_malformed_file_is_refused(file):
    with pytest.raises(Refused, match="body: "):
        request_for(taking(requestBody=body("multipart/form-data", objects(a=BINARY))), {"body": {"a": file}})
