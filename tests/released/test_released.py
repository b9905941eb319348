"""What Toolway 0.1.0 stored and documented still opens.

The files beside this one were written by 0.1.0 (commit 669611e) in front of mock upstreams, and `configs/`
holds each config of its manual. Never write them again with a later version. Stored names depend on an
upstream's URL, so the mocks listen on the ports that they had then.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import redis
import yaml

from gateway.config import ConfigError, load_config
from tests.support import mock
from tests.support.client import LEGACY, Client, listening, text_of
from tests.support.programs import Valkey
from tests.support.running import write_config

HERE = Path(__file__).parent
KEY = "Zq7vN2kTfR9xLw4bHc6mYd8sPj3gUa5e"


def bearers_seen_by(up):
    return {request.headers.get("Authorization") for request in up.requests}


def bearer_in(stored):
    return "Bearer " + re.search(r"access-[0-9a-f]+", stored)[0]


@pytest.mark.parametrize("path", sorted(HERE.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_documented_config_loads(tmp_path, path):
    text = path.read_text()
    environ = {name: f"{KEY}{number}" for number, name in enumerate(re.findall(r"\$\{(\w+)\}", text))}
    environ["REDIS_URL"] = "redis://cache:6379"
    config = load_config(write_config(tmp_path, text), environ=environ)
    written = yaml.safe_load(text)["upstreams"]
    assert list(config.upstreams) == [name for name in written if written[name].get("enabled", True)]


async def test_the_token_file_and_the_pin_file_open(serve, upstream, tmp_path):
    (state := tmp_path / "state").mkdir()
    for name in ("tokens.json", "pins.json"):
        shutil.copy(HERE / name, state)
    echo, reply = mock.TOOLS[:2]
    up = await upstream("modern", [echo, {**reply, "description": "Changed."}, mock.tool("new")], port=18411)
    for _ in range(2):  # The second gateway finds what the first has migrated.
        gateway = await serve(
            upstreams={"up": {"url": up.url, "oauth": True}}, server={"state_dir": str(state)}
        )
        client = await gateway.client()
        assert await client.found() == ["up__echo"]
        assert await client.run("up__echo", {"text": "hi"}) == "hi"
    assert bearers_seen_by(up) == {bearer_in((HERE / "tokens.json").read_text())}


@pytest.mark.external
async def test_the_redis_entries_open(serve, upstream, http, tmp_path):
    stored = json.loads((HERE / "redis.json").read_text())
    private, old = await upstream("modern", port=18412), await upstream("legacy", port=18413)
    old.sessions.update(re.findall(r'session\\":\\"(\w+)', json.dumps(stored)))
    old.memory[stored["upstreamSession"]] = "kept"
    with Valkey(tmp_path) as valkey, redis.Redis(port=valkey.port) as database:
        for name, entry in stored["entries"].items():
            match entry:
                case {"string": value}:
                    database.set(name, value, ex=3600)
                case {"hash": fields}:
                    database.hset(name, mapping=fields)
                case {"zset": scores}:  # The scores are times of expiry.
                    database.zadd(name, dict.fromkeys(scores, (database.time()[0] + 3600) * 1000))
        config = {
            "redis": valkey.url,
            "auth": {"keys": {"ann": {"key": KEY, "limits": {"calls_per_minute": 100}}}},
            "upstreams": {
                "private": {"url": private.url, "oauth": True, "identity": "shared"},
                "old": {"url": old.url},
            },
        }
        with pytest.raises(ConfigError, match="encryption_key"):  # The upgrade step of the changelog.
            await serve(config)
        gateway = await serve(config | {"server": {"encryption_key": KEY.encode().hex()}})
        ann = Client(http, f"{gateway.url}/mcp", LEGACY, KEY, session=stored["clientSession"])

        rows, lines = [("gateway__read_result", {"id": stored["resultId"], "call": call}) for call in (0, 1)]
        read = await ann.execute((*rows, "rows[].id"), (*lines, "split(@, '\\n')[199]"))
        assert [each["structuredContent"] for each in read["results"]] == [[1, 2], "line 199"]
        assert int(database.get("toolway:1:rate:caller:key:ann")) == 4 + 2

        assert await ann.run("private__echo", {"text": "hi"}) == "hi"
        assert bearers_seen_by(private) == {bearer_in(json.dumps(stored))}
        assert await ann.run("old__recall") == "kept"
        linked = await ann.request("resources/read", {"uri": "other://unlisted"})
        assert linked["contents"][0]["text"] == f"other://unlisted of {id(old)}"

        logs = [
            {"method": "notifications/message", "params": {"level": level}} for level in ("info", "error")
        ]
        await ann.run("old__reply", {"notify": logs, "result": mock.text("")})
        assert [each["params"]["level"] for each in ann.notifications] == ["error"]
        async with listening(ann) as heard:
            assert text_of((await ann.execute(("old__touch", {"uri": "mock://note"})))["results"][0])
            assert await heard() == ("resources/updated", {"uri": "toolway://old/mock://note"})
