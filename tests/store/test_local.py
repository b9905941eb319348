"""What one process keeps by itself: the memory store's bounds, and private files."""

import os
import sys

import pytest

from gateway.config import load_config
from gateway.store import MemoryStore, StoreError, memory, open_store
from gateway.store.files import keep_out_of_git, write_private
from tests.support.running import eventually, write_config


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


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"dist/", b"dist/\n/.env\n"),
        (b"dist/\n", b"dist/\n/.env\n"),
        (b".env.example\n", b".env.example\n/.env\n"),
        (b".env\r\ndist/\r\n", b".env\r\ndist/\r\n"),
    ],
)
def test_a_secret_file_is_added_to_gitignore_once(tmp_path, before, after):
    (tmp_path / ".gitignore").write_bytes(before)
    for _ in range(2):
        keep_out_of_git(tmp_path / ".env")
    assert (tmp_path / ".gitignore").read_bytes() == after


async def test_large_values_have_a_budget_in_bytes_and_never_push_out_small_ones(monkeypatch):
    monkeypatch.setattr(memory, "MAX_LARGE_BYTES", 2 * 8192)
    store = MemoryStore()
    await store.count("calls", 60)
    for key in "abbb":
        await store.put(key, b"x" * 8192, None)
    await store.get("a")
    await store.put("c", b"x" * 8192, None)
    assert [key for key in "abc" if await store.get(key)] == ["a", "c"]
    assert (await store.count("calls", 60))[0] == 2


async def test_an_expired_value_is_freed_without_being_asked_for(monkeypatch):
    monkeypatch.setattr(memory, "SWEEP_INTERVAL", 0.01)
    store, value = MemoryStore(), os.urandom(8192)
    references = sys.getrefcount(value)
    await store.put("lasting", b"1", None)
    await store.put("brief", value, 0.03)
    assert sys.getrefcount(value) > references
    await eventually(lambda: sys.getrefcount(value) == references)
    assert await store.get("lasting") == b"1"
    await store.close()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis+sentinel://one,two", "Name the sentinels and their primary"),
        ("redis+sentinel://one,/main", "Name the sentinels and their primary"),
        ("redis+sentinel://one:port/main", "port or one of its options"),
        ("redis+sentinel://one/main?sentinel_pasword=hunter2", "port or one of its options"),
    ],
)
def test_a_wrong_sentinel_url_is_refused_with_the_cause(url, cause):
    with pytest.raises(StoreError, match=cause):
        open_store(url)


def test_a_sentinel_urls_passwords_are_secrets(tmp_path):
    url = "rediss+sentinel://:first-secret@one:26379,two/main?sentinel_password=second-secret"
    config = load_config(write_config(tmp_path, {"upstreams": {}, "redis": url}))
    assert open_store(config.redis).shared
    assert {"first-secret", "second-secret"} <= set(config.secrets)
