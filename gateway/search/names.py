"""Tool names compared as spellings, whatever their case and separators."""

import re
from collections.abc import Sequence

_SEPARATORS = re.compile(r"[\W_]+")


def spelling(name: str) -> str:
    """`read_file`, `Read-File` and `readFile` are all `readfile`."""
    return _SEPARATORS.sub("", name.casefold())


def nearest_names(name: str, names: Sequence[str], count: int = 3) -> list[str]:
    import difflib

    return difflib.get_close_matches(name, names, count)
