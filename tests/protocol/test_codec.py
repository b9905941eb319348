"""The codec changes no value, mends what JSON forbids, and names what it cannot read."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from gateway.protocol.codec import (
    MalformedJson,
    WrongShape,
    clip,
    compact,
    decode_leniently,
    decoder,
    deeper_than,
    encode,
    one_line,
    parse,
)
from gateway.protocol.messages import MESSAGE, salvage_id

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
AWKWARD = ['"', "\\", "[", "{", "]", "}", "/", "\n", "\0", "é", "😀", "\u2028", "NaN", "\\ud800", "a"]
texts = st.lists(st.sampled_from(AWKWARD), max_size=8).map("".join)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
LIST = decoder(list)


def depth(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, items), default=0) if isinstance(value, dict | list) else 0


@seeded
@given(values, st.booleans())
def test_a_value_survives_every_way_through(value, ascii_only):
    spaced = json.dumps(value, indent=1, ensure_ascii=ascii_only).encode()
    assert parse(spaced) == json.loads(encode(value)) == json.loads(compact(Raw(spaced))) == value
    line = one_line({"result": Raw(spaced)})
    assert b"\n" not in line
    assert json.loads(line) == {"result": value}
    assert not deeper_than(depth(value), spaced)
    assert deeper_than(depth(value) - 1, spaced)


@seeded
@given(st.integers(-(10**30), 10**30), st.integers(0, 10**25), st.integers(-400, 400))
def test_numbers_stay_exact(whole, fraction, exponent):
    for text in (f"{whole}", f"{whole}.{fraction}", f"{whole}.{fraction}e{exponent}"):
        assert Decimal(encode(parse(text)).decode()) == Decimal(text)


@seeded
@given(values, texts)
def test_mending_touches_only_what_is_forbidden(value, text):
    sent = json.dumps([value, f"{text}\ud800 \udc00{text}", float("nan"), -float("inf")]).encode()
    assert decode_leniently(sent, LIST, nan_as_null=True) == [value, f"{text}\ufffd \ufffd{text}", None, None]
    with pytest.raises(MalformedJson):
        decode_leniently(sent, LIST, nan_as_null=False)


@seeded
@given(values, st.integers(0, 200), st.binary(max_size=3))
def test_damaged_input_is_read_as_valid_json_or_refused(value, at, junk):
    data = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"a": value}}).encode()
    at %= len(data)
    try:
        message = decode_leniently(data[:at] + junk + data[at + 1 :], MESSAGE, nan_as_null=True)
    except MalformedJson:
        return
    assert isinstance(json.loads(encode(message).decode()), dict)


@seeded
@given(texts, st.integers(-1, 30))
def test_a_clip_is_the_longest_start_that_fits(text, room):
    cut = clip(text, room)
    assert text.startswith(cut)
    assert len(encode(cut)) - 2 <= max(room, 0)
    assert cut == text or len(encode(text[: len(cut) + 1])) - 2 > room


def test_compact_json_has_no_needless_space_or_escape():
    assert compact(Raw(b'{ "a" : [ "\\u00e9\\/", "x y" ] }')) == '{"a":["é/","x y"]}'.encode()


@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (b"[" * 100_000, MalformedJson, "nested too deeply"),
        (b"[1e99999999999999999999]", MalformedJson, "out of range"),
        (b"[1,", MalformedJson, "truncated"),
        (b"{}", WrongShape, "Expected `array`"),
    ],
    ids=["deep", "huge", "cut", "shape"],
)
def test_what_cannot_be_read_says_why(data, kind, cause):
    with pytest.raises(kind, match=cause):
        decode_leniently(data, LIST, nan_as_null=True)


@pytest.mark.parametrize(
    ("data", "found"),
    [
        (b'{"jsonrpc":"2.0","id":7,"result":{"id":8', 7),
        (b'{"id": 7, "jsonrpc": "2.0", "error": 5}', 7),
        (b'{"result":{"id":8,...},"jsonrpc":"2.0","id":7}', 7),
        (b'{"result":...,"id":7,"jsonrpc":"2.0"}\r', 7),
        (b'{"id":7,"jsonrpc":"2.0","method":"ping",', None),
        (b'{"method":"ping","params":...,"jsonrpc":"2.0","id":7}', None),
        (b'{"error":"a log line","id":7}', None),
        (b'{"jsonrpc":"2.0","result":{"id":8,', None),
    ],
)
def test_only_a_responses_own_id_is_salvaged(data, found):
    assert salvage_id(data) == found
