"""``${...}`` in values: variables when the file is read, and route and caller values for each request.

A value that is filled in later is kept as a *blank*: its name between two NUL characters. No variable
can hold a NUL, so text from the environment or an escaped ``$${`` is never expanded a second time.
"""

import re
from collections.abc import Callable, Mapping

_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)
_PER_REQUEST = re.compile(r"(?:route|caller)\.[^\s{}]+")
_BLANK = re.compile("\0([^\0]+)\0")


class NoValue(ValueError):
    """References that are well formed, but have no value. Its ``args`` are one message for each."""


class Variables:
    """Finds the values of variables for one reading of the config, and notes those that were used."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.used: dict[str, str] = {}
        self._environ = environ

    def value(self, name: str) -> str:
        if not (value := self._environ.get(name)):
            state = "is empty" if name in self._environ else "is not set"
            raise NoValue(f"the variable {name} {state}; set it, or give a default: ${{{name}:-default}}")
        self.used[name] = value
        return value


def expand(text: str, value_of: Callable[[str], str]) -> str:
    """Fill in the variables. Raises ``NoValue``, or ``ValueError`` for a malformed reference."""
    missing: list[str] = []

    def replace(match: re.Match[str]) -> str:
        inside, closed = match.groups()
        if inside is None:
            return "${"
        if closed and _PER_REQUEST.fullmatch(inside):
            return f"\0{inside}\0"
        variable = _VARIABLE.fullmatch(inside)
        if not closed or not variable or "${" in inside:
            raise ValueError("expected ${NAME} or ${NAME:-default}; write $${ for a literal ${")
        name, default = variable.groups()
        try:
            return value_of(name)
        except NoValue as error:
            if default is None:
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
