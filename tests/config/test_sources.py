"""Secrets from .env, from files and from commands."""

import json
import sys

import pytest

from gateway.config import ConfigError, sources
from tests.support.client import RpcFailure
from tests.support.running import as_process, eventually


def uses(reference, more=""):
    return f"upstreams:\n  a:\n    command: x\n    env: {{V: '{reference}'}}\n{more}"


def value(config):
    return config.upstreams["a"].env["V"]


def command(code, *args):
    return f"secret_commands: {json.dumps({'s': [sys.executable, '-Sc', code, *args]})}"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(load, tmp_path, encoding, newline):
    env = "A=één # Note\nnot a setting\nexport B = 'two ${x}'\nC=\"3\n4\"\nD=lost\n"
    for name, text in ((".env", env), ("token", "hush hush\n")):
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    config = load(uses("${A}|${B}|${C}|${D}|${file:token}"), D="environment")
    assert value(config) == "één|two ${x}|3\n4|environment|hush hush"
    assert "hush hush" in config.secrets


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'A="hush', "expected A=value"),
        (b"A: hush", "expected A=value"),
        (b"set A=hush", "expected A=value"),
        (b"A=hush${B}", "refers to another variable"),
        ("A=“hush”".encode(), "curly quotes"),
        (b'A="C:\\temp\\hush"', "use single quotes"),
        ("A=hushé".encode("cp1252"), "save the file as UTF-8"),
    ],
)
def test_a_doubtful_line_is_an_error_only_where_it_is_used(load, problems, tmp_path, line, cause):
    (tmp_path / ".env").write_bytes(b"B=b\n\n" + line + b"\n")
    assert value(load(uses("${B}"))) == "b"
    error = problems(uses("${A:-default}"))
    assert (".env:3: " in error, cause in error, "hush" in error) == (True, True, False)


def test_the_admin_key_may_be_in_the_env_file_and_a_folder_of_that_name_is_ignored(load, tmp_path):
    (tmp_path / ".env").mkdir()
    assert load("upstreams:").access is None
    (tmp_path / ".env").rmdir()
    (tmp_path / ".env").write_text("TOOLWAY_KEY=u8Rk2mXq7LpZ4vNc9TbW3yHs\n")
    assert load("upstreams:").access.keys["TOOLWAY_KEY"].admin
    (tmp_path / ".env").write_text("TOOLWAY_KEY='half writ")
    with pytest.raises(ConfigError, match="expected TOOLWAY_KEY=value"):
        load("upstreams:")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\n", "is empty"), (b"\x89PNG", "not UTF-8"), (b"x" * 2**21, "larger than")],
    ids=range(4),
)
def test_a_file_without_a_value(load, problems, tmp_path, content, cause):
    if content:
        (tmp_path / "token").write_bytes(content)
    assert cause in problems(uses("${file:token}"))
    assert value(load(uses("${file:token:-none}"))) == "none"


def test_a_command_runs_once_without_a_shell_and_only_if_needed(load, tmp_path):
    printer = command("import sys; open('runs', 'a').write('x'); print(sys.argv[1])", "$(a) ${WHO}; *")
    load(uses("plain", printer))
    assert not load(uses("${secret:s}", printer), flags={"needs": lambda entry: False}).upstreams
    assert not (tmp_path / "runs").exists()
    config = load(uses("${secret:s}|${secret:s}", printer), WHO="me")
    assert (value(config), (tmp_path / "runs").read_text()) == ("$(a) me; *|$(a) me; *", "x")
    assert "$(a) me; *" in config.secrets


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        (
            command("print('hush'); raise SystemExit('the vault is locked')"),
            "exited with 1: the vault is locked",
        ),
        (command("pass"), "is empty"),
        ("secret_commands: {s: [no-such-program]}", "no-such-program: No such file"),
        ("secret_commands: {s: op read x}", "write `s: [PROGRAM, ARG]`"),
        ("secret_commands: {s: [echo, '${secret:s}']}", "cannot use another"),
    ],
)
def test_a_command_that_fails(problems, commands, cause):
    error = problems(uses("${secret:s}", commands))
    assert (cause in error, "hush" in error) == (True, False)


def test_a_command_that_hangs(problems, monkeypatch):
    monkeypatch.setattr(sources, "COMMAND_SECONDS", 0.05)
    assert "did not end within" in problems(uses("${secret:s}", command("import time; time.sleep(60)")))


async def test_a_new_key_needs_no_restart_and_a_missing_one_holds_up_no_revocation(tmp_path, http):
    old, new, bobs = (f"{name}-u8Rk2mXq7LpZ4vNc9TbW3yHs" for name in ("old", "new", "bob"))
    (tmp_path / "alice").write_text(old)
    config = "upstreams:\nauth:\n  keys:\n    alice: ${file:alice}\n"

    async def admitted(key):
        try:
            return bool(await (await served.client(key=key)).tools())
        except RpcFailure:
            return False

    with as_process(tmp_path, config, http) as served:
        (tmp_path / "alice").write_text(new)
        await eventually(lambda: served.events("config.reloaded"))
        assert (await admitted(old), await admitted(new)) == (False, True)

        served.config.write_text(config.replace("alice: ${file:alice}", "bob: ${BOB_KEY}"))
        disabled, *_ = await eventually(lambda: served.events("config.disabled"))
        assert (disabled["kind"], disabled["name"], await admitted(new)) == ("key", "bob", False)

        reloads = len(served.events("config.reloaded"))
        (tmp_path / ".env").write_text(f"BOB_KEY={bobs}\n")
        await eventually(lambda: len(served.events("config.reloaded")) > reloads)
        assert await admitted(bobs)
