"""Keys: which are refused, their hashes, `toolway key`, wrong guesses, and names that change hands."""

import asyncio
import json
import time

import pytest

from gateway.access import attempts
from gateway.config import ConfigError, load_config
from gateway.config.keys import hash_of, new_key
from tests.support.client import strong, text_of
from tests.support.mock import stdio
from tests.support.running import eventually, in_process, write_config
from tests.support.teams import command, is_running, keys, knock, whoami


@pytest.mark.parametrize(
    "key",
    [
        *[
            "a",
            "hunter2",
            "$ALICE_KEY",
            "$ALICES_PRODUCTION_KEY",
            "ALICES_PRODUCTION_KEY",
            "%ALICES_PRODUCTION_KEY%",
        ],
        *[
            "${OPS_KEY:-default}",
            "{{ secrets.alices_key }}",
            "$(openssl rand -hex 24)",
            "<put the key in this line>",
        ],
        *["op://Private/Toolway/key", "please-change-me-soon", "x" * 32, "abcdefgh" * 3, "0123456789abcdef"],
    ],
)
def test_a_guessable_key_is_refused_with_the_command_that_makes_one(tmp_path, key):
    with pytest.raises(ConfigError, match=r"auth.keys.alice.*could be guessed.*`toolway key add"):
        load_config(write_config(tmp_path, {"upstreams": {}, "auth": {"keys": {"alice": key}}}), environ={})


@pytest.mark.parametrize(
    "config",
    [
        {"upstreams": {}, "auth": {"keys": {"ops": "${OPS}"}}},
        {"upstreams": {"up": stdio(env={"A": "${DB_PW}"})}},
    ],
)
def test_no_default_is_suggested_for_a_secret(tmp_path, config):
    with pytest.raises(ConfigError, match=r"is not set; set it in the environment or in \.env$"):
        load_config(write_config(tmp_path, config), environ={})


async def test_a_hash_stands_for_its_key_and_is_no_key_itself(serve):
    key = new_key()
    gateway = await serve(upstreams={}, auth={"keys": {"alice": hash_of(key), "short": hash_of("a")}})
    statuses = [(await knock(gateway, key=each))[0] for each in (key, hash_of(key), "a")]
    assert statuses == [200, 401, 401]
    for keys_, said in [
        ({"a": key, "b": hash_of(key)}, "are the same"),
        ({"a": hash_of(key)[:-1]}, "64 hex"),
    ]:
        with pytest.raises(ConfigError, match=said):
            await serve(upstreams={}, auth={"keys": keys_})


async def test_key_add_rotate_and_remove_edit_the_file_and_leave_no_secret_in_it(serve, upstream):
    up = await upstream("modern")
    gateway = await serve(before := f"# Ours.\nupstreams:\n  up: {{url: '{up.url}'}}  # A note.\n")

    async def key(*arguments):
        done = await command("key", *arguments, "-c", gateway.config)
        await gateway.gateway.reload(gateway.load)
        return done.stdout.strip() if done.exit_code == 0 else done.stderr

    alice, bob = await key("add", "alice"), await key("add", "bob", "--read-only", "--deny", "up/echo")
    assert gateway.config.read_text().startswith(before)
    assert "tw_" not in gateway.config.read_text()
    assert [(await knock(gateway, key=each))[0] for each in (None, alice, bob)] == [401, 200, 200]
    assert "already has a key" in await key("add", "alice")
    assert "names no upstream" in await key("add", "carol", "--deny", "typo/*")

    rotated = await key("add", "bob", "--rotate")
    assert (await knock(gateway, key=bob))[0] == 401
    assert await (await gateway.client(key=rotated)).found() == ["up__recall", "up__whoami", "up__history"]
    searched = await command("search", "", "--key", "bob", "--json", "-c", gateway.config)
    assert json.loads(searched.stdout)["tools"][0]["name"] == "up__recall"

    assert "Removed" in await key("remove", "bob")
    assert (await knock(gateway, key=rotated))[0] == 401
    assert "the only key" in await key("remove", "alice")
    assert "did you mean alice" in await key("remove", "alise")


async def test_wrong_keys_are_logged_counted_and_slowed_and_a_right_one_is_not(
    serve, issuer, http, events, monkeypatch
):
    monkeypatch.setattr(attempts, "DELAY_STEP", 60)
    monkeypatch.setattr(attempts, "MAX_DELAY", 3)
    gateway = await serve(upstreams={}, auth=keys(ops={"admin": True}) | issuer.auth())
    assert (await knock(gateway, key=issuer.token("https://other.example.com")))[0] == 401
    for number in range(attempts.UNDELAYED_IN_A_WINDOW):
        assert (await knock(gateway, key=f"a-wrong-guess-{number:08}"))[0] == 401
    started = time.monotonic()
    guesses = [asyncio.create_task(knock(gateway, key=f"a-later-guess-{number:08}")) for number in range(30)]

    async def counted():
        headers = {"Authorization": f"Bearer {strong('ops-key')}"}
        async with http.get(f"{gateway.url}/metrics", headers=headers) as response:
            return 'toolway_auth_failures_total{kind="key"} 40.0' in await response.text()

    await eventually(counted)
    assert (await knock(gateway, key="ops-key"))[0] == 200
    assert not any(each.done() for each in guesses)
    assert {status for status, _, _ in await asyncio.gather(*guesses)} == {401}
    assert time.monotonic() - started > 2.9
    logged = events("auth.failed")
    assert [each["kind"] for each in logged] == ["token"] + ["key"] * (attempts.LOGGED_IN_A_WINDOW - 1)
    assert "audience" in logged[0]["reason"]
    assert {each["address"] for each in logged} == {"127.0.0.1"}
    assert "guess" not in str(logged)


@pytest.mark.parametrize("settings", [{}, {"env": {"FOLDER": "${caller.dir}"}}])
async def test_a_rotation_keeps_a_callers_state_and_a_removal_ends_it(serve, settings):
    def config(**named):
        auth = {"keys": {"other": "other-key", **named}}
        return {
            "upstreams": {"up": stdio(**settings)},
            "auth": auth,
            "tool_search": {"max_output_bytes": 8000},
        }

    gateway = await serve(config(alice="first-key"))
    first = await gateway.client(key="first-key")
    await first.run("up__remember", {"value": "hers"})
    before = await whoami(first)
    answer = await first.execute(("up__echo", {"text": "x" * 20_000}))
    saved = {"id": json.dumps(answer).partition('"resultId": "')[2].partition('"')[0]}

    await gateway.reload(config(alice="second-key"))
    rotated = await gateway.client(key="second-key")
    assert await rotated.run("up__recall") == "hers"
    assert "xxxx" in json.dumps(await rotated.execute(("gateway__read_result", saved)))

    await gateway.reload(config())
    await eventually(lambda: not is_running(before["pid"]))
    await gateway.reload(config(alice="third-key"))
    successor = await gateway.client(key="third-key")
    assert text_of((await successor.execute(("up__recall",)))["results"][0]) == "nothing"
    assert "xxxx" not in json.dumps(await successor.execute(("gateway__read_result", saved)))
    assert (await whoami(successor))["env"].get("FOLDER", "none") != before["env"].get("FOLDER")


async def test_a_name_changes_hands_across_restarts_too(tmp_path, http):
    ids = []
    for key in ("first-key", "second-key", None, "second-key", None, "third-key", "fourth-key"):
        config = {
            "upstreams": {},
            "auth": {"keys": {"other": "other-key", **({"alice": key} if key else {})}},
        }
        async with in_process(tmp_path, config, http) as served:
            ids += [served.gateway.gatekeeper.identity_named("alice").id] if key else []
            await served.reload(config | {"questions": {"max_parked": 5}})
    assert ids[:3] == ["key:alice"] * 3
    assert ids[3] == ids[4] != "key:alice"
