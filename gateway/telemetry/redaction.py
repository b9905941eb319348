"""Hiding known secrets in text that others wrote.

The rule: secrets are hidden in what an upstream writes when it fails, in its notifications, and in the
free text of our logs. They are never looked for in the gateway's own names, fields and URLs, so a value
that happens to be a common word cannot damage those. ``config/secrets.py`` says what counts as a secret.
"""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec
from msgspec import Raw

MARK = "[redacted]"
# The gateway's own tokens are refreshed for as long as it runs, so the oldest are forgotten.
MAX_TEMPORARY = 2000

# Field names and the protocol's fixed words are structure, even if some variable holds the same word.
_STRUCTURE = (
    r'"type":\s*"(?:text|image|audio|resource|resource_link)"|"audience":\s*\[(?:\s*"(?:user|assistant)",?)*\s*\]'
    r'|"level":\s*"(?:notice|warning|critical|emergency)"|"mimeType":\s*"[a-z]+/[\w.+-]+"|"[A-Za-z_]{1,20}":'
)
_STRUCTURE_OR_STRING = re.compile(_STRUCTURE + r'|("(?:[^"\\]++|\\.)*+")')

_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode
_lasting: set[str] = set()
_temporary: dict[str, None] = {}
_known: tuple[str, ...] = ()  # Replaced whole, since other threads log too.
_personal: ContextVar[Callable[[], Iterable[str]]] = ContextVar("personal secrets", default=tuple)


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
    _known = (*_lasting, *_temporary)


@contextmanager
def also_hiding(secrets: Callable[[], Iterable[str]]) -> Iterator[None]:
    """Hide one person's secrets too, within this block and in every task that it starts.

    They stay out of the gateway's list. So no number of people can push one out or slow the others, and
    nobody's choice of a secret can censor another's errors.
    """
    token = _personal.set(secrets)
    try:
        yield
    finally:
        _personal.reset(token)


def spellings(secret: str) -> set[str]:
    """As it is, and as JSON (PHP's and Go's too), Python, HTML and a URL write it."""
    in_json = json.dumps(secret)
    by_go = re.sub("[&<>]", lambda mark: f"\\u{ord(mark[0]):04x}", in_json)
    by_php = in_json.replace("/", "\\/")
    quoted = (in_json, by_php, by_go, json.dumps(secret, ensure_ascii=False), repr(secret))
    raw = secret.encode(errors="replace")
    in_urls = (quote(raw), quote(raw, safe=""), quote_plus(raw))
    return {secret, *(text[1:-1] for text in quoted), html.escape(secret), *in_urls}


def _secrets_in(text: str) -> list[str]:
    """Looking for each is many times faster than one pattern of them all, and nearly always finds none."""
    present = [secret for secret in _known if secret in text]
    present += [secret for secret in _personal.get()() if secret and secret in text]
    return sorted(present, key=len, reverse=True)


def redact(text: str) -> str:
    present = _secrets_in(text)
    return re.sub("|".join(map(re.escape, present)), MARK, text) if present else text


def redact_json(text: str) -> str:
    """Only inside strings, so that it is still JSON when a secret looks like a number."""
    present = _secrets_in(text)
    if not present and "\\" not in text:
        return text

    def redact_string(token: re.Match[str]) -> str:
        # An escape can disguise a secret, so a string that has one is decoded first.
        if token[1] and ("\\" in token[1] or any(secret in token[1] for secret in present)):
            value = json.loads(token[1])
            return token[1] if (clean := redact(value)) == value else json.dumps(clean)
        return token[0]

    return _STRUCTURE_OR_STRING.sub(redact_string, text)


def redact_value(value: Any) -> Any:
    """Redact a JSON value, and leave it ``Raw`` if it was. One that holds no secret is not copied."""
    text = _encode(value).decode()
    if (clean := redact_json(text)) == text:
        return value
    return Raw(clean.encode()) if type(value) is Raw else json.loads(clean)
