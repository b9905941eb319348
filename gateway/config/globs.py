"""The one meaning of a glob in the config: shell style, ignoring case, and ``*`` crosses ``/``."""

import fnmatch
import re
from collections.abc import Callable
from functools import lru_cache

Matcher = Callable[[str], object]


@lru_cache(maxsize=4096)
def matcher(globs: tuple[str, ...]) -> Matcher:
    """A function that is truthy for a name that any of ``globs`` matches."""
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)", re.IGNORECASE).match
