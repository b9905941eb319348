"""Cuts a page out of a saved text, or finds lines in it. Offsets are in bytes of UTF-8."""

import json
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from gateway.catalog.names import READ_RESULT
from gateway.metatools.definitions import Reading
from gateway.metatools.results import Result
from gateway.protocol.account import Account, Given
from gateway.protocol.codec import Json, clip, encode
from gateway.protocol.errors import Refused

_BYTES_BEFORE_MATCH, _BYTES_AFTER_MATCH = 120, 200
_MAX_MATCH_BYTES = 4096
_MAX_LINE_BYTES = 1000  # The most that ``limit`` and ``context`` allow a line, since JSON can be one line.
_FIRST_SEARCHED_BYTES = 2**18
_LONGEST_CHARACTER = 6  # As JSON: \u001f.
_MAX_PROGRAM_SIZE = 5000  # A search takes time in proportion to this at worst.
_STEPS_A_STRETCH = 2**28  # Bytes times the size of the program.
_MAX_SEARCH_SECONDS = 2
_CLASS_OR_ESCAPE = re.compile(r'\[(?:\\.|[^\\\]])*+\]?|\\.|"', re.DOTALL)

# Gives the bytes of the text from one offset to another.
ReadRange = Callable[[int, int], Awaitable[bytes]]


async def read_page(account: Account, read: ReadRange, size: int, reading: Reading, room: int) -> Result:
    """The text or the matches from ``reading.offset`` on, as an entry of at most ``room`` bytes."""
    longest = {"matches" if reading.find else "text": "", "nextOffset": max(size, 1000)}
    room -= len(encode(Result(READ_RESULT, [], encode(longest)).entry()))
    return Result(
        READ_RESULT, [], encode(await _read(account, read, size, reading, max(room, _LONGEST_CHARACTER)))
    )


async def _read(account: Account, read: ReadRange, size: int, reading: Reading, room: int) -> Json:
    if (offset := reading.offset) > size:
        raise Refused(f"The offset is past the end, which is at {size}.")
    if not reading.find:
        room = min(room, reading.limit * _MAX_LINE_BYTES) if reading.limit else room
        return _text_page(await read(offset, min(offset + room + 3, size)), reading, size, room)
    length = _FIRST_SEARCHED_BYTES
    while True:  # Ever more is read, so that a page of matches costs what it had to pass over.
        end = min(offset + length, size)
        await account.take(end - offset)
        try:
            data = Given(await read(offset, end), end - offset)
            found = await account.run(data.size, _matches, data, reading, room)
        finally:
            account.give_back(end - offset)
        if found["nextOffset"] is not None or end == size:
            return found
        length *= 16


def _compile(reading: Reading) -> Any:
    """In JSON, ``C:\\Users`` is written with two backslashes. The pattern finds it either way."""
    import re2  # type: ignore[import-untyped]

    if reading.regex:
        escapes = {"\\\\": r"(?:\\\\?)", '"': r'(?:\\?")', '\\"': r'(?:\\?")'}
        source = "(?m)" + _CLASS_OR_ESCAPE.sub(lambda token: escapes.get(token[0], token[0]), reading.find)
    else:
        escaped = [json.dumps(reading.find, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True)]
        spellings = dict.fromkeys([reading.find, *escaped, escaped[1].replace("/", "\\/")])
        source = "|".join(map(re2.escape, spellings))
    options = re2.Options()
    options.case_sensitive, options.never_capture, options.log_errors = not reading.ignore_case, True, False
    try:
        pattern = re2.compile(source.encode(), options)
    except re2.error as error:
        raise Refused(
            f"find is not a valid regular expression ({error.args[0].decode(errors='replace')[:100]}). "
            "RE2 has no look-around and no back-reference. Without regex, find is literal text."
        ) from None
    finally:
        re2.purge()  # Its cache would keep 128 patterns of up to 8 MiB each.
    if reading.regex and pattern.programsize > _MAX_PROGRAM_SIZE:
        raise Refused("The regular expression is too large. Use fewer or smaller repetitions.")
    return pattern


def _character_start(data: bytes, at: int) -> int:
    """The first place from ``at`` on where a character starts."""
    while at < len(data) and data[at] & 0xC0 == 0x80:
        at += 1
    return at


def _text_page(data: bytes, reading: Reading, size: int, room: int) -> Json:
    skipped = _character_start(data, 0)
    text = clip(data[skipped:].decode(errors="ignore"), room)
    if reading.limit and len(lines := text.split("\n", reading.limit)) > reading.limit:
        text = text[: len(text) - len(lines[-1])]
    following = reading.offset + skipped + len(text.encode())
    return {"text": text, "nextOffset": following if following < size else None}


def _matches(data: bytes, reading: Reading, room: int) -> Json:
    pattern = _compile(reading)
    matches: list[Json] = []
    offset, position = reading.offset, 0
    deadline = time.thread_time() + _MAX_SEARCH_SECONDS
    # A search cannot be interrupted, so it goes through the data in overlapping stretches of bounded cost.
    stretch = _STEPS_A_STRETCH // pattern.programsize if reading.regex else len(data)
    while position < len(data):
        if not (found := pattern.search(data, position, position + stretch)):
            if position + stretch >= len(data):
                break
            position = _character_start(data, position + stretch * 3 // 4)
            if time.thread_time() > deadline:
                return {"matches": matches, "nextOffset": offset + position}
            continue
        at, past = found.start(), min(found.end(), found.start() + _MAX_MATCH_BYTES)
        earliest, latest = max(at - _BYTES_BEFORE_MATCH, position), past + _BYTES_AFTER_MATCH
        start = _character_start(data, data.rfind(b"\n", earliest, at) + 1 or earliest)
        end = past + len(data[past:latest].partition(b"\n")[0])
        first, last = _with_context(data, start, end, reading.context)
        match: Json = {"offset": offset + first, "text": data[first:last].decode(errors="ignore")}
        fits = len(encode(match)) <= room
        if matches and (not fits or len(matches) == reading.limit or time.thread_time() > deadline):
            return {"matches": matches, "nextOffset": offset + start}
        if not fits:
            match = {"offset": offset + at, "text": ""}
            match["text"] = clip(data[at:end].decode(errors="ignore"), room - len(encode(match)))
            end = at + len(match["text"].encode())
        matches.append(match)
        room -= len(encode(match)) + 1
        # If the line was clipped, the search steps back a little, to show again a match that was cut in two.
        line_is_whole = data[end : end + 1] in (b"\n", b"")
        position = end + 1 if line_is_whole else max(past, at + 1, end - (past - at) + 1)
    return {"matches": matches, "nextOffset": None}


def _with_context(data: bytes, start: int, end: int, lines: int) -> tuple[int, int]:
    """Widen a range by this many lines on each side."""
    if not lines:
        return start, end
    reach = lines * _MAX_LINE_BYTES
    before = b"\n".join(data[max(start - reach, 0) : start].split(b"\n")[-lines - 1 :])
    after = b"\n".join(data[end : end + reach].removesuffix(b"\n").split(b"\n")[: lines + 1])
    return _character_start(data, start - len(before)), end + len(after)
