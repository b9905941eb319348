"""What one process keeps by itself: the memory store's bounds, and private files."""

import pytest

from gateway.store import MemoryStore, memory
from gateway.store.files import write_private


async def test_the_least_recently_used_value_gives_way(monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEYS", 2)
    store = MemoryStore()
    await store.put("a", b"a", None)
    await store.put("b", b"b", None)
    await store.get("a")
    await store.put("c", b"c", None)
    assert [await store.get(key) for key in "abc"] == [b"a", None, b"c"]


def test_a_private_file_is_replaced_whole_and_only_its_owner_reads_it(tmp_path):
    path = tmp_path / "folder/token"
    write_private(path, b"first")
    write_private(path, b"second")
    with pytest.raises(TypeError):
        write_private(path, "not bytes")
    assert path.read_bytes() == b"second"
    assert list(path.parent.iterdir()) == [path]
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
