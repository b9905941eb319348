"""The one way that queries and tools are cut into words."""

import functools
import json
import re
import unicodedata
from itertools import chain

import snowballstemmer  # type: ignore[import-untyped]

from gateway.search.glossary import ENGLISH

_CJK = "\u3040-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
_RUN = re.compile(rf"[{_CJK}]{{1,40}}|[^\W_{_CJK}]{{1,40}}")
_ASCII_RUN = re.compile("[A-Za-z0-9]{1,40}")  # The same, twice as fast.
_CJK_START = re.compile(rf"[{_CJK}]")
_ACCENT = re.compile("[\u0300-\u036f]")
# Before a capital that follows a small letter or digit, or that starts a word after an acronym.
_HUMP = re.compile(r"(?=[A-Z])(?:(?<=[a-z0-9])|(?<=[A-Z])(?=.[a-z][a-z]))")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
_SCHEMA_BYTES = 4096

_STOP_WORD_LIST = """
    a about also am an and any are as at be been being but by can could did do does e for from g had has have
    he her here him his how i if in into is it its just ll m may me might must my of on or our please re s
    shall she should so some such t than that the their them then there these they this those to us ve very
    was we were what when where whether which while who whom why will with would you your
"""
_SCHEMA_KEYWORD_LIST = """
    $defs $ref $schema additionalProperties allOf anyOf array boolean const default definitions description
    enum examples exclusiveMaximum exclusiveMinimum format integer items maxItems maxLength maximum minItems
    minLength minimum null number object oneOf pattern properties propertyNames required string title type
    http://json-schema.org/draft-07/schema# https://json-schema.org/draft/2020-12/schema
"""
_STOP_WORDS = frozenset(_STOP_WORD_LIST.split())
_SCHEMA_KEYWORDS = frozenset(f'"{keyword}"' for keyword in _SCHEMA_KEYWORD_LIST.split())


def runs(text: str) -> list[str]:
    """Unbroken letters and digits, stop words included."""
    return _ASCII_RUN.findall(text) if text.isascii() else _RUN.findall(unicodedata.normalize("NFKC", text))


def words(text: str) -> list[str]:
    """`getPullRequests for café` is `get`, `pull`, `requests`, `getpullrequests` and `cafe`."""
    return list(chain.from_iterable(map(_split, runs(text))))


@functools.lru_cache(maxsize=4096)
def stem(word: str) -> str:
    found: str = snowballstemmer.stemmer("english").stemWord(word)  # Threads cannot share a stemmer.
    return found


@functools.lru_cache(maxsize=16384)
def _split(run: str) -> tuple[str, ...]:
    if _CJK_START.match(run):
        pairs = [run[at : at + 2] for at in range(len(run) - 1)]
        return (*(ENGLISH[pair] for pair in pairs if pair in ENGLISH), *run, *pairs)
    run = _ACCENT.sub("", unicodedata.normalize("NFD", run))
    parts = _HUMP.split(run)
    if len(parts) > 1:
        parts.append(run)
    return tuple(word for part in parts if (word := part.casefold()) and word not in _STOP_WORDS)


def schema_text(schema: bytes) -> str:
    """The names, descriptions and values at a schema's start. It is not parsed, so depth costs nothing."""
    found = _JSON_STRING.findall(schema[:_SCHEMA_BYTES].decode(errors="ignore"))
    strings = ",".join(string for string in found if string not in _SCHEMA_KEYWORDS)
    return " ".join(json.loads(f"[{strings}]", strict=False))
