"""``${...}`` in values: the environment when the file is read, route and caller values later.

A value that is filled later is kept as a *blank*: its name between two NUL characters. No variable
can hold a NUL, so text from the environment or an escaped ``$${`` is never expanded a second time.
"""

import re
from collections.abc import Callable, Mapping

_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)
_LATER = re.compile(r"(?:route|caller)\.[^\s{}]+")
_BLANK = re.compile("\0([^\0]+)\0")


def expand(text: str, environ: Mapping[str, str], used: dict[str, str]) -> str:
    """Fill in the environment, noting in ``used`` each variable that was read.

    The ``args`` of its ValueError are one message for each problem.
    """
    missing: list[str] = []

    def replace(match: re.Match[str]) -> str:
        inside, closed = match.groups()
        if inside is None:
            return "${"
        if closed and _LATER.fullmatch(inside):
            return f"\0{inside}\0"
        variable = _VARIABLE.fullmatch(inside)
        if not closed or not variable or "${" in inside:
            raise ValueError("expected ${NAME} or ${NAME:-default}; write $${ for a literal ${")
        name, default = variable.groups()
        if value := environ.get(name):
            used[name] = value
            return value
        if default is not None:
            return default
        state = "is empty" if name in environ else "is not set"
        missing.append(f"the variable {name} {state}; set it, or give a default: ${{{name}:-default}}")
        return ""

    if "\0" in text:
        raise ValueError("a value cannot hold a NUL character")
    expanded = _REFERENCE.sub(replace, text)
    if missing:
        raise ValueError(*missing)
    return expanded


def blanks(text: str) -> list[str]:
    """The names still to fill, such as ``route.organisation``."""
    return _BLANK.findall(text)


def fill(text: str, value_of: Callable[[str], str]) -> str:
    return _BLANK.sub(lambda match: value_of(match[1]), text)
