"""Children that are started from a desktop: its variables, and what its shell prints."""

import shlex
import sys

from tests.support import mock

SERVER = shlex.join([sys.executable, *mock.stdio()["args"]])


async def test_a_child_gets_the_display_but_not_the_ssh_agent(front, monkeypatch, tmp_path):
    desktop = {"DISPLAY": ":7", "WAYLAND_DISPLAY": "wayland-7", "XDG_RUNTIME_DIR": str(tmp_path)}
    for name, value in {**desktop, "SSH_AUTH_SOCK": str(tmp_path / "agent")}.items():
        monkeypatch.setenv(name, value)
    up = await front(command="sh", args=["-c", f"env > seen; exec {SERVER}"], cwd=str(tmp_path))
    await up.text("echo")
    seen = (tmp_path / "seen").read_text().splitlines()
    assert {f"{name}={value}" for name, value in desktop.items()} <= set(seen)
    assert not any(line.startswith("SSH_AUTH_SOCK") for line in seen)


async def test_an_answer_is_matched_behind_terminal_noise(front):
    noisy = rf"""{SERVER} | while read -r line; do printf '\033]0;title\007Working...%s\n' "$line"; done"""
    assert await (await front(command="sh", args=["-c", noisy])).text("echo", text="hi") == "hi"
