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


def keep_out_of_git(path: Path) -> None:
    """List ``path`` in the ``.gitignore`` beside it, since people commit their config's folder."""
    with path.with_name(".gitignore").open("a+b") as file:
        file.seek(0)
        listed, name = file.read(), path.name.encode()
        if not {name, b"/" + name} & set(listed.splitlines()):
            separator = b"\n" if listed and not listed.endswith(b"\n") else b""
            file.write(separator + b"/" + name + b"\n")
