"""The one check of ``allow`` and ``deny``, for tools, prompts and resources alike."""

from collections.abc import Sequence

from gateway.config.fields import matcher
from gateway.protocol.caller import Identity


class Policy:
    """One identity's ``allow`` and ``deny`` globs, which match ``upstream/name``."""

    def __init__(self, identity: Identity) -> None:
        self._allow, self._deny = identity.allow, identity.deny
        self._allows, self._denies = matcher(identity.allow), matcher(identity.deny)
        self._open = "*" in identity.allow and not identity.deny

    def permits(self, upstream: str, *names: str, aliases: Sequence[str] = ()) -> bool:
        """One of ``names`` must be allowed, and none of them, nor of ``aliases``, denied."""
        if self._open:
            return True
        if any(self._denies(f"{upstream}/{name}") for name in (*names, *aliases)):
            return False
        return any(self._allows(f"{upstream}/{name}") for name in names)

    def reaches(self, upstream: str) -> bool:
        """Whether anything of this upstream could be permitted. If not, its very name stays hidden."""
        whole = tuple(glob.removesuffix("/*") for glob in self._deny if glob == "*" or glob.endswith("/*"))
        some = tuple(glob.partition("/")[0] if "/" in glob else "*" for glob in self._allow)
        return bool(matcher(some)(upstream)) and not matcher(whole)(upstream)
