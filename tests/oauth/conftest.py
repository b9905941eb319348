import sqlite3
import time
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from gateway.store.cipher import Cipher
from tests.oauth.authority import Authority
from tests.support.login import run_login
from tests.support.running import write_config


@pytest.fixture
async def authorities():
    async with AsyncExitStack() as stack:

        async def start(**options):
            authority = await Authority().start(**options)
            stack.push_async_callback(authority.runner.cleanup)
            return authority

        yield start


@dataclass
class Site:
    """An upstream named `up`, its authorization server, and a config for them that tests may change."""

    authority: Authority
    mock: object
    config: dict
    folder: Path
    serve: object

    @property
    def up(self):
        return self.config["upstreams"]["up"]

    @property
    def token_file(self):
        return self.folder / "state" / "tokens.json"

    @property
    def vault_file(self):
        return self.folder / "state" / "vault.db"

    def stored(self):
        """Every record in the vault's file, decrypted."""
        cipher = Cipher(self.vault_file.with_name("encryption.key").read_text().strip())
        with closing(sqlite3.connect(self.vault_file)) as database:
            rows = database.execute("SELECT id, value FROM records").fetchall()
        return b"\n".join(cipher.decrypt(*row) for row in rows).decode()

    async def login(self, command="toolway login up", **options):
        return await run_login(command, write_config(self.folder, self.config), **options)

    async def start(self):
        """A gateway whose first attempts have ended."""
        served = await self.serve(self.config)
        for source in served.gateway.pool.instances():
            await source.settled.wait()
        return served

    async def client(self, **options):
        return await (await self.start()).client(**options)

    async def failure(self):
        (source,) = (await self.start()).gateway.pool.instances()
        return source.failure


@pytest.fixture
async def site(authorities, upstream, serve, tmp_path):
    authority = await authorities()
    mock = authority.protect(await upstream("modern"))
    config = {
        "server": {"state_dir": str(tmp_path / "state")},
        "tool_search": {"ranking": "keyword"},
        "upstreams": {"up": {"url": mock.url, "oauth": True}},
    }
    return Site(authority, mock, config, tmp_path, serve)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the wall clock, by which tokens expire."""

    def skip(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return skip


@pytest.fixture
def attentive(monkeypatch):
    """Gateways look at the stored tokens fifty times a second."""
    monkeypatch.setattr("gateway.upstreams.oauth.bearer.RECHECK_SECONDS", 0.02)
