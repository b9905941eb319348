"""Keeping known secrets out of every log line, error and page."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

MARK = "[redacted]"
# Tokens are refreshed for as long as the gateway runs, so the oldest are forgotten.
MAX_PASSING = 2000

# A key that is one plain word is a field's name, even if some variable happens to hold that word.
_FIELD_OR_STRING = re.compile(r'"[A-Za-z_]{1,20}":|("(?:[^"\\]++|\\.)*+")')

_lasting: set[str] = set()
_passing: dict[str, None] = {}
_known: tuple[str, ...] = ()  # Longest first. Replaced whole, since other threads log too.


def hide(secrets: Iterable[str], *, lasting: bool = False) -> None:
    """From now on, ``redact`` removes these too. A ``lasting`` one is never pushed out by newer ones."""
    global _known
    for form in (form for secret in secrets if secret for form in _spellings(secret)):
        if lasting:
            _lasting.add(form)
        else:
            _passing.pop(form, None)
            _passing[form] = None
    for oldest in list(_passing)[:-MAX_PASSING]:
        del _passing[oldest]
    _known = tuple(sorted({*_lasting, *_passing}, key=len, reverse=True))


def _spellings(secret: str) -> set[str]:
    """As it is, and as JSON, Python and a URL write it."""
    quoted = (json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret))
    raw = secret.encode(errors="replace")
    return {secret, *(text[1:-1] for text in quoted), quote(raw), quote(raw, safe=""), quote_plus(raw)}


def redact(text: str) -> str:
    # Looking for each is many times faster than one pattern of them all, and nearly always finds none.
    present = [secret for secret in _known if secret in text]
    return re.sub("|".join(map(re.escape, present)), MARK, text) if present else text


def redact_json(text: str) -> str:
    """Only inside strings, so that it is still JSON when a secret looks like a number."""
    # A secret in JSON that is itself in a string has its backslashes doubled, which only decoding undoes.
    if "\\\\" not in text and not any(secret in text for secret in _known):
        return text
    return _FIELD_OR_STRING.sub(_redact_string, text)


def _redact_string(token: re.Match[str]) -> str:
    if token[1] is None or (clean := redact(value := json.loads(token[1]))) == value:
        return token[0]
    return json.dumps(clean)
