"""``${...}`` in values: variables when the file is read, and route and caller values for each request.

A value that is filled in later is kept as a *blank*: its name between two NUL characters. No variable
can hold a NUL, so text from the environment or an escaped ``$${`` is never expanded a second time.
"""

import re
from collections.abc import Callable

_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_VARIABLE = re.compile(r"(file:.+?|secret:[\w-]+|(?:env:)?[A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)
_FORMS = "${NAME} or ${NAME:-default}, ${file:PATH} or ${secret:NAME}"
_PER_REQUEST = re.compile(r"(?:route|caller)\.[^\s{}]+")
_BLANK = re.compile("\0([^\0]+)\0")


class NoValue(ValueError):
    """References that are well formed, but have no value. Its ``args`` are one message for each."""


class Unreadable(NoValue):
    """A value that was given but cannot be read, so a default must not take its place."""


def expand(text: str, value_of: Callable[[str], str]) -> str:
    """Fill in each reference with ``value_of`` its name, such as ``TOKEN`` or ``file:token.txt``.

    Raises ``NoValue`` if some have none, and ``ValueError`` for one that is malformed.
    """
    missing: list[str] = []

    def replace(match: re.Match[str]) -> str:
        inside, closed = match.groups()
        if inside is None:
            return "${"
        if closed and _PER_REQUEST.fullmatch(inside):
            return f"\0{inside}\0"
        variable = _VARIABLE.fullmatch(inside)
        if not closed or not variable or "${" in inside:
            raise ValueError(f"expected {_FORMS}; write $${{ for a literal ${{")
        name, default = variable.groups()
        try:
            return value_of(name.removeprefix("env:"))
        except NoValue as error:
            if default is None or isinstance(error, Unreadable):
                missing.extend(error.args)
            return default or ""

    if "\0" in text:
        raise ValueError("a value cannot hold a NUL character")
    expanded = _REFERENCE.sub(replace, text)
    if missing:
        raise NoValue(*missing)
    return expanded


def blanks(text: str) -> list[str]:
    """The names still to fill, such as ``route.organisation``."""
    return _BLANK.findall(text)


def fill(text: str, value_of: Callable[[str], str]) -> str:
    return _BLANK.sub(lambda match: value_of(match[1]), text)
