"""Keeping known secrets out of every log line, error and page."""

import json
import re
from collections.abc import Iterable

_secrets: dict[str, None] = {}
_pattern: re.Pattern[str] | None = None

# Tokens are refreshed for as long as the gateway runs, so the oldest are forgotten.
_MAX_SECRETS = 5000


def hide(secrets: Iterable[str]) -> None:
    """From now on, ``redact`` removes these too, as they are and as JSON spells them."""
    global _pattern
    for secret in secrets:
        for form in (secret, json.dumps(secret, ensure_ascii=False)[1:-1]):
            _secrets.pop(form, None)
            _secrets[form] = None
    for oldest in list(_secrets)[:-_MAX_SECRETS]:
        del _secrets[oldest]
    if _secrets:
        _pattern = re.compile("|".join(map(re.escape, sorted(_secrets, key=len, reverse=True))))


def redact(text: str) -> str:
    return _pattern.sub("[redacted]", text) if _pattern else text
