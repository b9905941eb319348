"""What each revision's client is shown, what it can be asked, and what its session id carries."""

import json

import pytest

from gateway.protocol.codec import decode, encode
from gateway.protocol.errors import CannotAsk, RpcError
from gateway.protocol.messages import MESSAGE, SERVER_INFO_KEY, text_block
from gateway.protocol.questions import ELICIT, SAMPLE, adapt_question, check_askable
from gateway.protocol.revisions import MODERN, adapt_error, adapt_result, adapt_tool, drop_server_info
from gateway.server.sessions import new_session, read_session

LINK = {"type": "resource_link", "uri": "a://b", "name": "b"}
AUDIO = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}


def received(result):
    return decode(json.dumps({"result": result}, separators=(",", ":")), MESSAGE).result


def shown(result, version, method="tools/call"):
    return json.loads(encode(adapt_result(method, received(result), version)))


@pytest.mark.parametrize(
    ("version", "value", "texts", "expected"),
    [
        ("2025-11-25", {"a": 1}, [], {"content": [], "structuredContent": {"a": 1}}),
        ("2025-11-25", [1], ["prose"], {"content": [text_block("prose"), text_block("[1]")]}),
        ("2025-11-25", None, [], {"content": []}),
        ("2025-03-26", {"a": 1}, [], {"content": [text_block('{"a":1}')]}),
        ("2025-03-26", {"a": 1}, ['{ "a": 1 }'], {"content": [text_block('{ "a": 1 }')]}),
        ("2025-03-26", {"a": "text"}, ["text"], {"content": [text_block("text")]}),
    ],
)
def test_structured_content_reaches_every_client_once(version, value, texts, expected):
    assert shown({"content": list(map(text_block, texts)), "structuredContent": value}, version) == expected


def test_newer_blocks_are_converted_for_older_clients():
    assert shown({"content": [LINK, AUDIO]}, "2025-06-18")["content"] == [LINK, AUDIO]
    link, audio = shown({"content": [LINK, AUDIO]}, "2025-03-26")["content"]
    assert (json.loads(link["text"]), audio) == (LINK, AUDIO)
    (message,) = shown({"messages": [{"content": AUDIO}]}, "2024-11-05", "prompts/get")["messages"]
    assert message["content"]["resource"]["blob"] == "AA=="


def test_cache_fields_are_private_for_a_modern_client_and_absent_for_a_legacy_one():
    result = {"contents": [], "ttlMs": 5, "cacheScope": "public"}
    modern = shown(result, MODERN, "resources/read")
    assert (modern["resultType"], modern["ttlMs"], modern["cacheScope"]) == ("complete", 5, "private")
    assert shown(result, "2025-11-25", "resources/read") == {"contents": []}


@pytest.mark.parametrize("rest", [{}, {"a": "}}"}, {"a": {}}])
def test_an_upstreams_name_is_dropped_and_the_rest_of_meta_kept(rest):
    drop_server_info(result := received({"_meta": {SERVER_INFO_KEY: {"name": "x"}, **rest}}))
    assert result == ({"_meta": rest} if rest else {})


@pytest.mark.parametrize(
    ("version", "kind", "kept"),
    [
        (MODERN, "array", True),
        ("2025-11-25", "array", False),
        ("2025-11-25", "object", True),
        ("2025-03-26", "object", False),
    ],
)
def test_an_output_schema_is_listed_only_where_it_is_understood(version, kind, kept):
    assert ("outputSchema" in adapt_tool({"outputSchema": {"type": kind}}, version)) is kept


@pytest.mark.parametrize(
    ("code", "modern", "legacy"),
    [(-32002, -32602, -32002), (-32001, -32603, -32001), (-32021, -32021, -32600), (7, 7, 7)],
)
def test_an_error_code_is_one_that_the_era_allows(code, modern, legacy):
    assert [adapt_error(RpcError(code, ""), each)["code"] for each in (MODERN, "2025-11-25")] == [
        modern,
        legacy,
    ]


@pytest.mark.parametrize(
    ("declared", "method", "params", "needed"),
    [
        ({}, ELICIT, {}, {"elicitation": {}}),
        ({"elicitation": {}}, ELICIT, {"mode": "url"}, {"elicitation": {"url": {}}}),
        ({"elicitation": {"url": {}}}, ELICIT, {}, {"elicitation": {"form": {}}}),
        ({"sampling": {}}, SAMPLE, {"tools": [{}]}, {"sampling": {"tools": {}}}),
    ],
)
def test_a_question_needs_the_capability_that_the_refusal_names(declared, method, params, needed):
    with pytest.raises(CannotAsk) as refusal:
        check_askable(declared, method, params)
    assert refusal.value.data == {"requiredCapabilities": needed}
    check_askable(needed, method, params)


def test_only_a_legacy_url_elicitation_has_an_id():
    legacy = adapt_question({"mode": "url"}, modern=False)
    assert legacy["elicitationId"]
    assert adapt_question(legacy, modern=True) == {"mode": "url"}


def test_a_session_id_carries_its_terms():
    capabilities = {"elicitation": {"url": {}}, "sampling": {"tools": {}}, "roots": {}}
    session = new_session("2025-06-18", {**capabilities, "experimental": {}})
    assert read_session(session) == ("2025-06-18", capabilities)
    assert session != new_session("2025-06-18", capabilities)
    assert [read_session(each) for each in ("", session[:-1], session.replace("2025", "2020", 1))] == [
        None
    ] * 3
