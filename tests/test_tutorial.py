"""The tutorial's steps, run in order by a real shell, with the real time and git servers."""

import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.bench.packages import GIT_SERVER, TIME_SERVER
from tests.support.programs import started
from tests.support.running import environment, free_port

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text("utf-8")
COMMAND_AND_OUTPUT = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)")


class Terminal:
    """Runs each command in a shell, and keeps the folder and the variables that it leaves behind."""

    def __init__(self, folder):
        self.folder, self._left_behind = folder, folder / "environment"
        self._environ = environment()
        self._environ["PATH"] = f"{Path(sys.executable).parent}:{self._environ['PATH']}"

    def run(self, command):
        shell = ["bash", "-c", f'exec 2>&1\n{command}\nenv -0 > "$0"', self._left_behind]
        ran = subprocess.run(
            shell, cwd=self.folder, env=self._environ, input="", stdout=subprocess.PIPE, text=True
        )
        self._environ = dict(each.split("=", 1) for each in self._left_behind.read_text().split("\0")[:-1])
        self.folder = Path(self._environ["PWD"])
        return ran.stdout

    def expect(self, command, shown):
        """A reader takes longer to type than the gateway takes to reload, so its status is asked again."""
        pattern = ".*".join(map(re.escape, re.split(r"\s*\.\.\.\s*", shown)))
        deadline = time.monotonic() + 30
        while not re.fullmatch(pattern, output := self.run(command), re.DOTALL):
            assert command == "toolway status", f"$ {command}\n{output}"
            assert time.monotonic() < deadline, output


@pytest.mark.external
def test_each_step_prints_what_is_shown(tmp_path):
    # The page's folder, port and servers become a temporary one, a free one and pinned ones.
    port, config = free_port(), tmp_path / "toolway-tutorial/config.yaml"
    page = PAGE.replace("~/", f"{tmp_path}/").replace(":8000", f":{port}")
    page = page.replace(
        "$ toolway add time", f"$ echo 'server: {{port: {port}}}' > {config}\n$ toolway add time"
    )
    for server in (TIME_SERVER, GIT_SERVER):
        page = page.replace(f"-- uvx {server.name}", f"-- uvx {server.name}=={server.version}")

    terminal = Terminal(tmp_path)
    with ExitStack() as stack:
        for kind, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
            if kind == "sh":  # The second terminal.
                program, *arguments = shlex.split(text)
                command = ["env", "-C", terminal.folder, Path(sys.executable).with_name(program), *arguments]
                gateway = stack.enter_context(started(command, port, tmp_path / "gateway.log"))
                stack.callback(gateway.terminate)
            elif kind == "python":
                (terminal.folder / "zones.py").write_text(text)
            elif kind == "yaml":
                config.write_text(config.read_text() + text)
            else:
                for command, shown in COMMAND_AND_OUTPUT.findall(text):
                    terminal.expect(command, shown)
    assert '"reason":"guard"' in (tmp_path / "gateway.log").read_text()
