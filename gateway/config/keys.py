"""Callers' keys: making one, writing its hash in the config, and telling one that could be guessed."""

import hashlib
import re
import secrets
import string

MIN_KEY_LENGTH = 16
HASH_PREFIX = "sha256:"

_MIN_DISTINCT_CHARACTERS = 6
_HASH = re.compile(rf"{HASH_PREFIX}([0-9a-f]{{64}})", re.IGNORECASE)
# What a shell, a template or a vault should have replaced, and a variable's bare name.
_REFERENCE = re.compile(
    r"\$[A-Za-z_][\w:]*|\$?[({].*[)}]|%\w+%|[<`].*[>`]|[A-Z][A-Z0-9]*(_[A-Z0-9]+)+|(op|vault|env|file|secret):.*"
)
_PLACEHOLDER = re.compile(r"(change|replace)[ _-]?(me|this)|placeholder|password|your[ _-]|[ _-]here$", re.I)
_RUNS = (string.digits * 8, "0123456789abcdef" * 5, string.ascii_lowercase, "qwertyuiopasdfghjklzxcvbnm")


def new_key() -> str:
    """The prefix lets a secret scanner, and a person, tell what it is."""
    while guessable_because(key := f"tw_{secrets.token_hex(24)}"):
        pass
    return key


def digest_of(key: str) -> bytes:
    """A key is long and random, so a fast hash is enough to keep it from whoever reads the config."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def hash_of(key: str) -> str:
    """Return what may stand for this key in the config."""
    return HASH_PREFIX + digest_of(key).hex()


def digest_in(text: str) -> bytes | None:
    """Return the digest, if the text is a key's hash."""
    return bytes.fromhex(found[1]) if (found := _HASH.fullmatch(text)) else None


def guessable_because(key: str) -> str | None:
    """Say why a stranger could guess this key. The reason never quotes it."""
    if _REFERENCE.fullmatch(key):
        return "it looks like a reference that was not filled in, and a variable is written ${NAME}"
    if len(key) < MIN_KEY_LENGTH:
        return f"it has fewer than {MIN_KEY_LENGTH} characters"
    if _PLACEHOLDER.search(key):
        return "it reads like a placeholder"
    repeats_itself = key in (key + key)[1:-1]
    if repeats_itself or len(set(key)) < _MIN_DISTINCT_CHARACTERS or any(key.lower() in run for run in _RUNS):
        return "it follows a simple pattern"
    return None
