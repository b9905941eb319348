"""When one shared process may list an upstream's tools in place of each caller's own.

An upstream whose only value is ``${caller.dir}`` differs between callers only by what their folders hold. So
one more instance, the *stand-in*, runs on a folder that belongs to nobody. It answers lists and searches and
is never called: a caller's own process starts with their first call.
"""

import os
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from gateway.catalog.listing import Listing
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.codec import digest, encode
from gateway.upstreams.filling import CALLER_DIR

_FOLDER = "_stand-in"  # A caller's folder has no underscore in its name.


def can_have_stand_in(settings: UpstreamSettings) -> bool:
    """Any other value, such as a name or a claim, may give the caller an account with tools of its own."""
    return bool(settings.command) and list(settings.blanks) == [CALLER_DIR]


class StandIns:
    """Decides whether a stand-in's listing is true for a caller, and remembers what that takes."""

    def __init__(self, state_dir: Path) -> None:
        self.folder = str(state_dir / "callers" / _FOLDER)
        self._records = state_dir / "listings"
        self._digests: WeakKeyDictionary[Listing, str] = WeakKeyDictionary()

    def is_true_for(self, folder: str, listing: Listing) -> bool:
        """It is, if the caller's folder is empty too, or if their own process last listed the same."""
        if not (listed := self._digest(listing)):
            return False
        try:
            with os.scandir(folder) as entries:
                if next(entries, None) is None:
                    return True
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        try:
            return self._record(folder, listing).read_text() == listed
        except OSError:
            return False

    def note_own(self, folder: str, listing: Listing) -> None:
        """Record what a caller's own process has listed. Without a record, it is simply started again."""
        with suppress(OSError):
            self._records.mkdir(0o700, exist_ok=True)
            self._record(folder, listing).write_text(self._digest(listing))

    def _record(self, folder: str, listing: Listing) -> Path:
        return self._records / f"{Path(folder).name}.{listing.upstream}"

    def _digest(self, listing: Listing) -> str:
        """A listing that names the stand-in's folder is true for no caller, and has no digest."""
        if listing not in self._digests:
            self._digests[listing] = "" if _FOLDER.encode() in encode(listing.raw) else digest(listing.raw)
        return self._digests[listing]
