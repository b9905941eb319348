"""Legacy session ids. An id carries the revision and the capabilities, and grants nothing.

So there is no session table: an id survives a restart and works on any replica.
"""

import re
import secrets
from functools import cache

from gateway.protocol.codec import Json
from gateway.protocol.messages import object_in
from gateway.protocol.revisions import LEGACY

_LETTERS = {
    "e": ("elicitation", None),
    "f": ("elicitation", "form"),
    "u": ("elicitation", "url"),
    "s": ("sampling", None),
    "t": ("sampling", "tools"),
    "r": ("roots", None),
}
_ID = re.compile(
    rf"((?:{'|'.join(LEGACY)})\.{''.join(f'{letter}?' for letter in _LETTERS)})\.[\w-]{{22}}", re.A
)


def new_session(version: str, capabilities: Json) -> str:
    letters = "".join(
        letter
        for letter, (name, feature) in _LETTERS.items()
        if capabilities.get(name) is not None
        and (feature is None or feature in object_in(capabilities, name))
    )
    return f"{version}.{letters}.{secrets.token_urlsafe(16)}"


def read_session(session: str) -> tuple[str, Json] | None:
    """The revision and the capabilities, or None if no gateway made this id."""
    match = _ID.fullmatch(session)
    return _read_terms(match[1]) if match else None


@cache
def _read_terms(terms: str) -> tuple[str, Json]:
    version, letters = terms.split(".")
    capabilities: Json = {}
    for name, feature in map(_LETTERS.__getitem__, letters):
        capabilities.setdefault(name, {}).update({feature: {}} if feature else {})
    return version, capabilities
