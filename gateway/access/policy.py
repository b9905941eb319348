"""The one check of ``allow`` and ``deny``, for tools, prompts and resources alike."""

import re
from collections.abc import Sequence

from gateway.catalog.names import Names
from gateway.config.fields import matcher
from gateway.protocol.caller import Identity

# A URI up to its query or fragment, and the rest. A mark inside braces belongs to a template's expression.
_URI_AND_QUERY = re.compile(r"([^?#]*:[^?#]*)(?<!\{)([?#].*)", re.DOTALL)
_NAMES_A_QUERY = re.compile(r":.*\?[^/]*=")


class Policy:
    """One identity's ``allow`` and ``deny`` globs, which match ``upstream/name``."""

    def __init__(self, identity: Identity) -> None:
        self._allow, self._deny = identity.allow, identity.deny
        self.read_only = identity.read_only
        self._open = "*" in identity.allow and not identity.deny

    def permits(self, names: Names) -> bool:
        """Whether the caller may use this tool or prompt."""
        return self._open or (names.path_granted_by(self._allow) and not names.path_restricted_by(self._deny))

    def permits_resource(self, upstream: str, names: Sequence[str], aliases: Sequence[str]) -> bool:
        """One of ``names`` must be allowed, and none of them, nor of ``aliases``, denied."""
        if self._open:
            return True
        if any(matcher(self._deny)(f"{upstream}/{name}") for name in (*names, *aliases)):
            return False
        return any(_allows_resource(glob, f"{upstream}/{name}") for name in names for glob in self._allow)

    def reaches(self, upstream: str) -> bool:
        """Whether anything of this upstream could be permitted. If not, its very name stays hidden."""
        whole = tuple(glob.removesuffix("/*") for glob in self._deny if glob == "*" or glob.endswith("/*"))
        some = tuple(glob.partition("/")[0] if "/" in glob else "*" for glob in self._allow)
        return bool(matcher(some)(upstream)) and not matcher(whole)(upstream)


def _allows_resource(glob: str, name: str) -> bool:
    """A URI's path and its query are matched apart, so that neither can stand in for the other.

    A query needs a glob that spells out one, or that ends in ``*``.
    """
    if not (uri := _URI_AND_QUERY.fullmatch(name)):
        return not _NAMES_A_QUERY.search(glob) and bool(matcher((glob,))(name))
    if glob.endswith("*") and matcher((glob,))(uri[1]):
        return True
    parts = _URI_AND_QUERY.fullmatch(glob)
    return bool(parts and matcher((parts[1],))(uri[1]) and matcher((parts[2],))(uri[2]))
