"""The file that keeps sign-ins when there is no Redis."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.oauth.authority import CLIENT


async def test_it_is_private_versioned_and_keyed_by_owner(site):
    site.config["upstreams"]["twin"] = dict(site.up)
    await site.login()
    before = site.token_file.stat().st_ino
    with site.token_file.open() as earlier:
        await site.login("toolway login twin")
        assert list(json.load(earlier)["owners"]["shared"]) == ["up"]  # Replaced, never rewritten.
    assert site.token_file.stat().st_ino != before

    folder = site.token_file.parent
    modes = {path.name: path.stat().st_mode & 0o777 for path in [folder, *folder.iterdir()]}
    assert modes == {"state": 0o700, "tokens.json": 0o600, "tokens.lock": 0o600}
    stored = json.loads(site.token_file.read_text())
    assert stored["version"] == 1
    tokens = [stored["owners"]["shared"][name][site.mock.url]["tokens"] for name in ("up", "twin")]
    assert [each["access_token"] for each in tokens] == list(site.authority.access)


async def test_upstreams_that_refresh_at_once_lose_none_of_each_others_tokens(site, skip_ahead):
    names = ["up", "b", "c", "d"]
    for name in names:
        site.config["upstreams"][name] = dict(site.up)
        await site.login(f"toolway login {name}")
    client = await site.client()
    skip_ahead(4000)
    assert await asyncio.gather(*(client.run(f"{name}__echo", {"text": name}) for name in names)) == names
    assert [token in site.token_file.read_text() for token in site.authority.refresh] == [True] * 4


async def test_a_file_of_version_1_opens_and_refreshes(site):
    stored = Path(__file__).with_name("tokens-1.json").read_text()
    site.token_file.parent.mkdir()
    site.token_file.write_text(
        stored.replace("UPSTREAM", site.mock.url).replace("ISSUER", site.authority.url)
    )
    site.authority.clients["registered"] = CLIENT["client_secret"]
    site.authority.refresh["the-refresh-token"] = {"resource": site.mock.url}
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
    site.token_file.with_suffix(".lock").mkdir(parents=True)
    assert await site.login() == 1
    assert f"cannot use {site.token_file}: Is a directory" in capsys.readouterr().err
    assert site.authority.asked == []


async def test_the_token_in_memory_is_used_while_the_file_is_out_of_reach(site, monkeypatch):
    monkeypatch.setattr("gateway.upstreams.oauth.bearer.RECHECK_SECONDS", 0)
    await site.login()
    client = await site.client()
    site.token_file.unlink()
    site.token_file.mkdir()
    assert await client.run("up__echo", {"text": "hi"}) == "hi"
    site.authority.access.clear()
    assert "cannot use" in await client.run("up__echo", {"text": "hi"})
