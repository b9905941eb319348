"""Published names: what every client accepts, and stable from one run to the next."""

import hashlib
import re
from functools import lru_cache
from typing import NamedTuple

from gateway.config.fields import matcher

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


class Names(NamedTuple):
    """Every name under which a person can meet one tool or prompt, for matching the config's globs.

    A glob that takes something away may use any of them. One that grants something does not match a new
    name alone, so that renaming a tool never brings it under a grant such as ``get_*``.

    The prefixed names count only for a glob that spells out a prefix, with ``__``. Otherwise ``*file*``
    would match every tool of an upstream named ``files``.
    """

    upstream: str
    original: str
    bare: tuple[str, ...]  # Without a prefix: the original, the config's new name, and how that is published.
    prefixed: tuple[str, ...]
    tags: tuple[
        str, ...
    ]  # Those of an OpenAPI operation, which `tag:GLOB` matches in an upstream's settings.

    @classmethod
    def of(
        cls, upstream: str, prefix: str, original: str, renamed: str | None = None, tags: tuple[str, ...] = ()
    ) -> "Names":
        short = renamed or original
        bare = {original, short, _UNSAFE.sub("_", short)}
        prefixed = {published_name(prefix, short), f"{prefix or upstream}__{original}"}
        return cls(upstream, original, tuple(bare), tuple(prefixed), tags)

    def restricted_by(self, globs: tuple[str, ...]) -> bool:
        """Test the globs of an upstream's own setting, such as ``exclude``."""
        return bool(globs) and self._match(globs, self.bare)

    def granted_by(self, globs: tuple[str, ...]) -> bool:
        """Test the globs of an upstream's own setting, such as ``include``."""
        return bool(globs) and self._match(globs, (self.original,))

    def path_restricted_by(self, globs: tuple[str, ...]) -> bool:
        """Test globs on ``upstream/name``, such as those of ``deny``."""
        return bool(globs) and self._match_path(globs, self.bare)

    def path_granted_by(self, globs: tuple[str, ...]) -> bool:
        """Test globs on ``upstream/name``, such as those of ``allow``."""
        return bool(globs) and self._match_path(globs, (self.original,))

    def _match(self, globs: tuple[str, ...], bare: tuple[str, ...]) -> bool:
        if any(map(matcher(globs), bare)) or self._match_prefixed(globs, ""):
            return True
        by_tag = _after("tag:", globs)
        by_path = _after(f"{self.upstream.lower()}/", globs)
        return any(map(matcher(by_tag), self.tags)) or (bool(by_path) and self._match(by_path, bare))

    def _match_path(self, globs: tuple[str, ...], bare: tuple[str, ...]) -> bool:
        matches, start = matcher(globs), f"{self.upstream}/"
        return any(matches(start + name) for name in bare) or self._match_prefixed(globs, start)

    def _match_prefixed(self, globs: tuple[str, ...], start: str) -> bool:
        spelt_out = _with_a_prefix(globs)
        return bool(spelt_out) and any(matcher(spelt_out)(start + name) for name in self.prefixed)


@lru_cache(maxsize=4096)
def _with_a_prefix(globs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(glob for glob in globs if "__" in glob.rpartition("/")[2])


@lru_cache(maxsize=4096)
def _after(start: str, globs: tuple[str, ...]) -> tuple[str, ...]:
    """Return the rest of each glob that has this start."""
    return tuple(glob[len(start) :].strip() for glob in globs if glob.lower().startswith(start))
