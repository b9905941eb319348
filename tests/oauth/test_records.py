"""The encrypted file that keeps sign-ins when there is no Redis, and the token file that came before it."""

import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.oauth.authority import CLIENT


def version_1(site):
    """The text of a token file with one expired sign-in, which the site's server will renew."""
    site.authority.clients["registered"] = CLIENT["client_secret"]
    site.authority.refresh["the-refresh-token"] = {"resource": site.mock.url}
    stored = Path(__file__).with_name("tokens-1.json").read_text()
    return stored.replace("UPSTREAM", site.mock.url).replace("ISSUER", site.authority.url)


def execute(site, statement):
    with closing(sqlite3.connect(site.vault_file)) as database, database:
        database.execute(statement)


async def test_it_is_private_and_shows_neither_a_token_nor_whose_it_is(site):
    await site.login()
    folder = site.vault_file.parent
    modes = {path.name: path.stat().st_mode & 0o777 for path in [folder, *folder.iterdir()]}
    assert (folder / ".gitignore").read_text() == "/encryption.key\n"
    del modes[".gitignore"]
    assert modes == {"state": 0o700, "vault.db": 0o600, "encryption.key": 0o600}
    for text in (*site.authority.access, *site.authority.refresh, site.mock.url):
        assert (text in site.stored(), text.encode() in site.vault_file.read_bytes()) == (True, False)


async def test_a_record_opens_only_under_its_own_name_and_key(site):
    site.config["upstreams"]["twin"] = dict(site.up)
    await site.login("toolway login twin")
    await site.login()
    del site.config["upstreams"]["twin"]
    site.config["server"]["encryption_key"] = "0123456789abcdef" * 4
    assert "was encrypted with another key" in await site.failure()
    assert await site.login() == 1
    site.config["server"]["encryption_key"] = site.vault_file.with_name("encryption.key").read_text()
    assert await site.failure() is None

    first = "SELECT value FROM records WHERE expires_at IS NULL ORDER BY rowid LIMIT 1"
    execute(site, f"UPDATE records SET value = ({first})")
    assert "is damaged" in await site.failure()
    execute(site, "PRAGMA user_version = 3")
    assert "has version 3, and this Toolway reads 2; upgrade Toolway" in await site.failure()


async def test_upstreams_that_refresh_at_once_lose_none_of_each_others_tokens(site, skip_ahead):
    names = ["up", "b", "c", "d"]
    for name in names:
        site.config["upstreams"][name] = dict(site.up)
        await site.login(f"toolway login {name}")
    client = await site.client()
    skip_ahead(4000)
    assert await asyncio.gather(*(client.run(f"{name}__echo", {"text": name}) for name in names)) == names
    assert [token in site.stored() for token in site.authority.refresh] == [True] * 4


async def test_a_file_of_version_1_is_moved_in_whole_and_refreshes(site):
    contents = json.loads(version_1(site))
    contents["owners"]["shared"]["unused"] = {"https://unused.example": {"tokens": "kept as it is"}}
    site.token_file.parent.mkdir()
    site.token_file.write_text(json.dumps(contents))
    assert await asyncio.gather(site.failure(), site.failure()) == [None, None]
    assert site.authority.grants == ["refresh_token"]
    assert (site.token_file.exists(), '{"tokens": "kept as it is"}' in site.stored()) == (False, True)

    site.token_file.write_text(json.dumps(contents))  # As after a crash before it was deleted.
    assert await site.failure() is None
    assert site.authority.grants == ["refresh_token"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"version": 2, "owners": []}', "has version 2, and this Toolway reads 1; upgrade Toolway"),
        ('{"version": 1, "own', "is damaged; delete it, and sign in again"),
    ],
)
async def test_a_file_that_cannot_be_read_is_named_and_left_alone(site, capsys, text, reason):
    site.token_file.parent.mkdir()
    site.token_file.write_text(text)
    assert await site.failure() == f"{site.token_file} {reason}"
    assert await site.login() == 1
    assert reason in capsys.readouterr().err
    assert site.token_file.read_text() == text


async def test_nobody_is_sent_to_sign_in_if_the_tokens_could_not_be_saved(site, capsys):
    site.vault_file.mkdir(parents=True)
    assert await site.login() == 1
    assert f"Cannot use {site.vault_file}" in capsys.readouterr().err
    assert site.authority.asked == []


async def test_the_token_in_memory_is_used_while_the_file_is_out_of_reach(site, monkeypatch):
    monkeypatch.setattr("gateway.upstreams.oauth.bearer.RECHECK_SECONDS", 0)
    await site.login()
    client = await site.client()
    site.vault_file.unlink()
    site.vault_file.mkdir()
    assert await client.run("up__echo", {"text": "hi"}) == "hi"
    site.authority.access.clear()
    assert "Cannot use" in await client.run("up__echo", {"text": "hi"})
