"""Lines and server-sent events come out the same however the bytes were cut."""

import re
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.protocol.framing import (
    KEEP_ALIVE,
    Event,
    Events,
    Lines,
    Oversized,
    sse_event,
    without_terminal_noise,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
cuts = st.lists(st.integers(0, 200), max_size=30)
PIECES = [
    "data",
    "data:",
    "data: ",
    "event: e",
    "id:",
    ":",
    " ",
    "\r",
    "\n",
    "\r\n",
    "\n\n",
    "x",
    "é😀",
    "\u2028\x85",
]


def fed(parser, data, at=None):
    bounds = range(len(data) + 1) if at is None else [0, *sorted(at), len(data) + 200]
    return [item for start, end in pairwise(bounds) for item in parser.feed(data[start:end])]


def read_whole(text):
    """The HTML standard's algorithm, on the whole text at once."""
    events, name, data, event_id, last_id = [], "", [], None, None
    for line in re.split(r"\r\n|\r|\n", text)[:-1]:
        field, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if not line:
            if joined := "\n".join(data):
                events.append(Event(name or "message", joined.encode()))
            name, data, last_id = "", [], event_id
        elif field == "data":
            data.append(value)
        elif field == "event":
            name = value
        elif field == "id":
            event_id = value or None
    return events, last_id


@seeded
@given(st.lists(st.sampled_from(PIECES), min_size=8, max_size=40), st.booleans(), st.none() | cuts)
def test_events_match_the_standard_however_they_are_cut(pieces, with_bom, at):
    text, parser = "".join(pieces) + "\n\n", Events(10_000)
    events = fed(parser, ("\ufeff" * with_bom + text).encode(), at)
    assert (events, parser.last_id) == read_whole(text)


@seeded
@given(st.lists(st.integers(0, 20), max_size=8), cuts)
def test_only_what_passes_the_limit_is_marked_oversized(sizes, at):
    payloads = [b"x" * size for size in sizes]
    lines = fed(Lines(10), b"".join(each + b"\n" for each in payloads), at)
    events = fed(Events(10), b"".join(b"data:%b\n\n" % each for each in payloads), at)
    expected = [None if len(each) > 10 else each for each in payloads]
    assert [None if type(line) is Oversized else line for line in lines] == expected
    assert [None if type(each.data) is Oversized else each.data for each in events] == [
        each for each in expected if each != b""
    ]


@pytest.mark.parametrize("chunk", [b"x" * 50_000, b"x" * 500 + b"\ndata: "], ids=["one line", "many lines"])
def test_an_oversized_event_keeps_only_its_ends_and_spares_the_next(chunk):
    parser = Events(1000)
    tracemalloc.start()
    parser.feed(b"data: START")
    for _ in range(2_000_000 // len(chunk)):
        parser.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert parser.skipping
    assert peak < 500_000
    huge, small = parser.feed(b"END\n\ndata: next\n\n")
    assert (type(huge.data), huge.data[:5], huge.data[-3:]) == (Oversized, b"START", b"END")
    assert (small, parser.skipping) == (Event("message", b"next"), False)


def test_a_reconnect_forgets_the_unfinished_event_and_its_id():
    parser = Events(100)
    parser.feed(b"retry: 1500\nid: 1\n\nid: a\0b\nretry: soon\n\nid: 2\ndata: half\ndata: of")
    parser.reconnect()
    assert parser.feed(b"data: whole\n\n") == [Event("message", b"whole")]
    assert (parser.last_id, parser.retry_seconds) == ("1", 1.5)


def test_what_the_gateway_writes_reads_back():
    assert fed(Events(100), KEEP_ALIVE + sse_event(b"{}") + KEEP_ALIVE) == [Event("message", b"{}")]


@pytest.mark.parametrize(
    "noise",
    [
        "\x1b[?25l\x1b[0m",
        "\x1b]0;~/work\x07",
        "\x1b]1337;A=b\x1b\\",
        "\ufeff",
        "50%\r100%\r",
        "Loading... ",
        "⠋ wait\x1b[2K",
        "\x1b(B\0",
    ],
)
@pytest.mark.parametrize("message", [b'{"result":"a...\\r"}', b'[{"id":1}]'])
def test_terminal_noise_in_front_of_a_message_is_dropped(noise, message):
    assert without_terminal_noise(noise.encode() + message) == message


@pytest.mark.parametrize("log", [b'Received: {"id":1}', b'[debug] {"id":1}', b'Wait... sent {"id":1}'])
def test_a_message_that_a_log_line_quotes_is_not_taken_for_one(log):
    assert not without_terminal_noise(log).startswith((b"{", b"[{"))
