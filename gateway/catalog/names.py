"""Published names: what every client accepts, and stable from one run to the next."""

import hashlib
import re

MAX_LENGTH = 64
# Clients put a prefix of their own before a listed name.
MAX_LISTED_LENGTH = 40

SEARCH_TOOLS = "search_tools"
EXECUTE_TOOLS = "execute_tools"
READ_TOOLS = "read_tools"
READ_RESULT = "gateway__read_result"
RESERVED = frozenset({SEARCH_TOOLS, EXECUTE_TOOLS, READ_TOOLS, READ_RESULT})

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def published_name(prefix: str, name: str) -> str:
    full = f"{prefix}__{name}" if prefix else name
    safe = _UNSAFE.sub("_", full)
    # Without the hash, all names of one length in another script would be the same underscores.
    if len(safe) <= MAX_LENGTH and full.isascii():
        return safe
    digest = hashlib.sha256(full.encode()).hexdigest()[:8]
    return f"{safe[: MAX_LENGTH - len(digest) - 1]}_{digest}"
