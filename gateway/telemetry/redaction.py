"""Keeping known secrets out of every log line, error and page."""

import html
import json
import re
from collections.abc import Container, Iterable
from urllib.parse import quote, quote_plus

MARK = "[redacted]"
# Tokens are refreshed for as long as the gateway runs, so the oldest are forgotten.
MAX_TEMPORARY = 2000

# A key that is one plain word is a field's name, even if some variable happens to hold that word.
_FIELD_OR_STRING = re.compile(r'"[A-Za-z_]{1,20}":|("(?:[^"\\]++|\\.)*+")')

_lasting: set[str] = set()
_temporary: dict[str, None] = {}
_known: tuple[str, ...] = ()  # Longest first. Replaced whole, since other threads log too.


def hide(secrets: Iterable[str], *, lasting: bool = False) -> None:
    """From now on, ``redact`` removes these too. A ``lasting`` one is never pushed out by newer ones."""
    global _known
    for form in (form for secret in secrets if secret for form in spellings(secret)):
        if lasting:
            _lasting.add(form)
        else:
            _temporary.pop(form, None)
            _temporary[form] = None
    for oldest in list(_temporary)[:-MAX_TEMPORARY]:
        del _temporary[oldest]
    _known = tuple(sorted({*_lasting, *_temporary}, key=len, reverse=True))


def spellings(secret: str) -> set[str]:
    """As it is, and as JSON (PHP's and Go's too), Python, HTML and a URL write it."""
    in_json = json.dumps(secret)
    by_go = re.sub("[&<>]", lambda mark: f"\\u{ord(mark[0]):04x}", in_json)
    by_php = in_json.replace("/", "\\/")
    quoted = (in_json, by_php, by_go, json.dumps(secret, ensure_ascii=False), repr(secret))
    raw = secret.encode(errors="replace")
    in_urls = (quote(raw), quote(raw, safe=""), quote_plus(raw))
    return {secret, *(text[1:-1] for text in quoted), html.escape(secret), *in_urls}


def redact(text: str, kept: Container[str] = (), *, among: Iterable[str] | None = None) -> str:
    """``among`` gives one person's secrets, longest first, to look for in place of the gateway's."""
    known = _known if among is None else among
    # Looking for each is many times faster than one pattern of them all, and nearly always finds none.
    present = [secret for secret in known if secret in text and secret not in kept]
    return re.sub("|".join(map(re.escape, present)), MARK, text) if present else text


def redact_json(text: str, kept: Container[str] = (), *, among: Iterable[str] | None = None) -> str:
    """Only inside strings, so that it is still JSON when a secret looks like a number."""
    present = [secret for secret in (_known if among is None else among) if secret in text]
    if not present and "\\" not in text:
        return text

    def redact_string(token: re.Match[str]) -> str:
        # An escape can disguise a secret, so a string that has one is decoded first.
        if token[1] and ("\\" in token[1] or any(secret in token[1] for secret in present)):
            value = json.loads(token[1])
            return token[1] if (clean := redact(value, kept, among=among)) == value else json.dumps(clean)
        return token[0]

    return _FIELD_OR_STRING.sub(redact_string, text)
