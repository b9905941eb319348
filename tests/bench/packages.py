"""Other people's programs, at pinned versions, installed into the user's cache on first use."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from gateway.config.endpoint import DEFAULT_MODEL
from gateway.search.download import is_complete

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toolway-bench"
KEPT_STATE = {"state_dir": str(CACHE / "state")}  # With it, a run reuses the tools' vectors of earlier ones.
NPM_FLAGS = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
UV = [sys.executable, "-m", "uv", "--quiet"]


@dataclass(frozen=True)
class Package:
    registry: str
    name: str
    version: str
    extras: tuple = ()

    def __str__(self):
        return f"{self.name} {self.version} ({self.registry})"

    @property
    def folder(self):
        return CACHE / f"{self.registry}-{self.name}-{self.version}"

    def program(self, name):
        return self.folder / ("node_modules/.bin" if self.registry == "npm" else "bin") / name

    def install(self):
        if (done := self.folder / "installed").exists():
            return
        print(f"Installing {self} into {self.folder}", file=sys.stderr)
        if self.registry == "npm":
            steps = [["npm", "install", "--prefix", self.folder, *NPM_FLAGS, f"{self.name}@{self.version}"]]
        else:
            wanted = [f"{self.name}=={self.version}", *self.extras]
            steps = [
                [*UV, "venv", "--allow-existing", "--python", sys.executable, self.folder],
                [*UV, "pip", "install", "--compile-bytecode", "--python", self.folder, *wanted],
            ]
        for step in steps:
            subprocess.run(step, check=True, stdout=sys.__stderr__)
        done.touch()


def sentence_model():
    """The folder of Toolway's default model, which is fetched on first use."""
    folder = CACHE / "sentence-model"
    if not is_complete(folder, DEFAULT_MODEL):
        command = [sys.executable, "-m", "gateway.search.download", folder]
        subprocess.run(command, check=True)
    return folder


def use_sentence_model():
    """Give the default model to every Toolway that this process starts, unless the user chose another."""
    os.environ["TOOLWAY_SEARCH_MODEL"] = os.environ.get("TOOLWAY_SEARCH_MODEL") or str(sentence_model())


MCP_HUB = Package("npm", "mcp-hub", "4.2.1")
SUPERGATEWAY = Package("npm", "supergateway", "4.0.0")
NPM_PROXY = Package("npm", "mcp-proxy", "6.11.8")
PYPI_PROXY = Package("pypi", "mcp-proxy", "0.13.0")
FASTMCP = Package("pypi", "fastmcp", "4.2.12", ("uvloop==0.24.0", "httptools==0.9.0"))
GIT_SERVER = Package("pypi", "mcp-server-git", "2026.10.19")
TIME_SERVER = Package("pypi", "mcp-server-time", "2026.10.19")
OLD_SDK = Package("pypi", "mcp", "1.30.0")
