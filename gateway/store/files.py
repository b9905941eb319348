"""Writing a file that holds secrets or that must never be seen half written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, data: bytes) -> Iterator[Path]:
    """Yield a draft that holds ``data``. Unless the block raises, it then replaces ``path`` atomically."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        with (draft := Path(folder, path.name)).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
        draft.replace(path)


def write_private(path: Path, data: bytes) -> None:
    """Replace ``path`` atomically with a file that only this user can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, data) as draft:
        draft.chmod(0o600)
